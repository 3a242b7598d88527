"""`Pipeline.stats`: the tallies of a rank's devices and of its host, added up."""

from dataclasses import dataclass

import numpy as np

from allreduce.comm.rank import Rank
from allreduce.interrupts import guarded


@dataclass(frozen=True)
class Stats:
    """One rank's calls that have ended, graph replays included. A list counts once a launch."""

    calls: int
    bytes: int  # Of each call's `x`, or list.
    wait_seconds: tuple[float, ...]  # For each rank: how long this one waited for it to come.


def stats_of(rank: Rank) -> Stats:
    all_counters = guarded(rank.all_counters)
    waits = rank.monitor.waited_seconds.copy()
    for counters in all_counters:
        nanoseconds = np.array(counters.waited_ns[: len(waits)])
        waits[: len(nanoseconds)] += nanoseconds / 1e9
    waits[rank.bootstrap.rank] = 0  # A kernel waits for its own header to land, too.
    return Stats(
        sum(counters.calls for counters in all_counters),
        sum(counters.bytes for counters in all_counters),
        tuple(waits.tolist()),
    )
