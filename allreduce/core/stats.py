"""`Pipeline.stats`: the tallies of a rank's devices and of its host, added up."""

from dataclasses import dataclass

import numpy as np

from allreduce.core.rank import Rank
from allreduce.interrupts import guarded


@dataclass(frozen=True)
class Stats:
    """One rank's calls that have ended, graph replays included. A list counts once a launch."""

    calls: int
    bytes: int  # Of each call's `x`, or list.
    wait_seconds: tuple[float, ...]  # For each rank: how long this one waited for it to come.


def stats_of(rank: Rank) -> Stats:
    tallies = guarded(rank.tallies)
    waits = rank.monitor.waited_seconds.copy()
    for tally in tallies:
        nanoseconds = np.array(tally.waited_ns[: len(waits)])
        waits[: len(nanoseconds)] += nanoseconds / 1e9
    waits[rank.group.rank] = 0  # A kernel waits for its own header to land, too.
    return Stats(
        sum(tally.calls for tally in tallies),
        sum(tally.bytes for tally in tallies),
        tuple(waits.tolist()),
    )
