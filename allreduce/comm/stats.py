"""What `Pipeline.stats` returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from allreduce.arrays import HostArray
from allreduce.devices import layout


@dataclass(frozen=True)
class Stats:
    """One rank's calls that have ended, graph replays included. A list counts once a launch."""

    calls: int
    bytes: int  # Of each call's `x`, or list.
    wait_seconds: tuple[float, ...]  # For each rank: how long this one waited for it to come.


def add_up(counters: Sequence[layout.Struct], waited: Sequence[HostArray], rank: int) -> Stats:
    """Add up some `Counters`, and the seconds that the host and kernels waited for each rank."""
    waits = np.sum(waited, axis=0)
    waits[rank] = 0  # A kernel waits for its own header to land, too.
    calls, nbytes = sum(each.calls for each in counters), sum(each.bytes for each in counters)
    return Stats(calls, nbytes, tuple(waits.tolist()))
