"""Holds each rank to one core, where the host's share of a call costs the most."""

import contextlib
import os
from pathlib import Path

from allreduce.bench.context import BenchContext
from allreduce.bootstrap.world import launcher_local_rank
from allreduce.errors import SetupError, name_ranks


def hold_to_one_core() -> None:
    """Hold this process's threads to a core, as if its launcher had bound it there.

    Call this before the pipeline and PyTorch count the cores.
    """
    cores = sorted(os.sched_getaffinity(0))
    own = {cores[(launcher_local_rank() or 0) % len(cores)]}
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):  # It has ended.
            os.sched_setaffinity(int(thread.name), own)


def require_own_cores(context: BenchContext) -> None:
    """Raise SetupError if two ranks were held to the same core. Collective."""
    cores = context.gather(min(os.sched_getaffinity(0)))
    machines = [member.machine for member in context.topology.members]
    places = list(zip(machines, cores, strict=True))
    if sharers := [rank for rank, place in enumerate(places) if places.count(place) > 1]:
        raise SetupError(
            f"--one-core needs a core for each rank, but {name_ranks(sharers)} would share; "
            "use fewer ranks"
        )
