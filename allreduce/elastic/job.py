"""Finds the elastic job that this process belongs to: its store, and this process's seat."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from allreduce.bootstrap import world
from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.folder import FolderBootstrap, FolderStore
from allreduce.bootstrap.mpi import MpiBootstrap
from allreduce.bootstrap.torchrun import TorchJob
from allreduce.errors import SetupError

if TYPE_CHECKING:
    from allreduce.bootstrap.lasting_store import TimedStore

_ADVICE = (
    "Start the job with `allreduce run --elastic`; or on several nodes start each rank by itself, "
    "with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
)


class ElasticJob(NamedTuple):
    """Where the members of an elastic pipeline meet."""

    name: str
    store: "FolderStore | TimedStore | _LoneStore"
    bootstrap_class: Callable[[Any, int, int, float], Bootstrap]
    seat: int
    seats: int  # How many processes found the job.

    def bootstrap_for(self, generation: int, rank: int, size: int, timeout: float) -> Bootstrap:
        bootstrap = self.bootstrap_class(self.store.part(keys_of(generation)), rank, size, timeout)
        bootstrap.job_name = self.name
        return bootstrap


def keys_of(generation: int) -> str:
    """Name the part of the store that a generation's bootstrap uses."""
    return f"generation/{generation}"


def find_job(comm: object, timeout: float) -> ElasticJob:
    """Return this process's job. With no launcher, that is a world of one."""
    seat = world.own_seat()
    if launcher := not seat and world.launcher_that_ends_jobs():
        problem = f"elastic=True cannot work under {launcher}, which ends every rank when one dies"
        raise SetupError(f"{problem}. {_ADVICE}")
    if comm is not None:
        raise ValueError(
            f"an elastic pipeline takes no `comm`, since MPI cannot regroup. {_ADVICE}"
        )
    if seat:
        store = FolderStore(seat.folder)
        return ElasticJob(seat.folder, store, FolderBootstrap, seat.number, seat.seats)
    if world.has_store():
        return _in_torch_store(timeout)
    if world.SEAT_VARIABLE in os.environ:
        raise SetupError(
            "a rank of `allreduce run --elastic` started this process, which cannot take its "
            "place; create the pipeline in the rank's own process, or start this one with `exec`"
        )
    return ElasticJob("", _LoneStore(), lambda *_: MpiBootstrap(None, timeout), 0, 1)


def _in_torch_store(timeout: float) -> ElasticJob:
    job = TorchJob.of_environment(may_be_extra=True)
    try:
        from allreduce.bootstrap.lasting_store import TimedStoreBootstrap, open_lasting_store
    except ImportError as error:
        raise SetupError(
            "the ranks of an elastic job that `allreduce run --elastic` has not started meet in "
            f"PyTorch's store, but PyTorch cannot be imported: {error}"
        ) from error
    store = open_lasting_store(job, timeout).part("allreduce/elastic")
    return ElasticJob(f"{job.host}:{job.port}", store, TimedStoreBootstrap, job.rank, job.size)


class _LoneStore:
    """The `Store` of a job that is this process alone."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def part(self, name: str) -> "_LoneStore":
        return _LoneStore()

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def get(self, key: str) -> bytes:
        return self._values[key]

    def append(self, key: str, value: str) -> None:
        self._values[key] = self._values.get(key, b"") + value.encode()

    def compare_set(self, key: str, expected: Literal[""], value: str) -> bytes:
        return self._values.setdefault(key, value.encode())
