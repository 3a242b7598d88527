"""Joins the ranks that torchrun or its like has started, through PyTorch's store, without MPI."""

import functools
import os
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.mpi import MpiBootstrap
from allreduce.bootstrap.waiting import DaemonTask, becomes_true
from allreduce.bootstrap.world import is_child_of_torch_rank, started_by_torchrun
from allreduce.errors import SetupError, in_one_line

if TYPE_CHECKING:
    import torch.distributed as dist

_NUMBERS, _PORTS = range(1 << 31), range(1, 1 << 16)
# A thread of PyTorch's that gave up just after we did would abort a Python that is exiting.
_NEVER = timedelta(days=7)


class TorchJob(NamedTuple):
    """What the launcher's variables tell a rank."""

    rank: int
    size: int
    host: str  # Of the store.
    port: int
    has_agent_store: bool  # Whether torchrun's agent serves the store. Else rank 0 does.

    @classmethod
    def of_environment(cls, may_be_extra: bool = False) -> "TorchJob":
        """With `may_be_extra`, the rank may lie beyond the size."""
        size = _number("WORLD_SIZE", _NUMBERS[1:])
        rank = _number("RANK", _NUMBERS if may_be_extra else range(size))
        host, port = os.environ["MASTER_ADDR"], _number("MASTER_PORT", _PORTS)
        has_agent_store = os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return cls(rank, size, host, port, has_agent_store)

    @property
    def serves_store(self) -> bool:
        return self.rank == 0 and not self.has_agent_store

    def describe_store(self) -> str:
        server = "torchrun's" if self.has_agent_store else "rank 0's"
        return f"{server} store at {self.host}:{self.port}"

    def connect(self, timeout: float) -> "dist.Store":
        """Open a connection of its own, so that no other's requests can hold up its own."""
        import torch.distributed as dist

        # PyTorch tries again and again, past its timeout and deaf to Ctrl-C.
        connecting = DaemonTask(lambda: dist.TCPStore(self.host, self.port, timeout=_NEVER))
        if not becomes_true(connecting.is_done, timeout):
            raise SetupError(
                f"{self.describe_store()} did not answer within {timeout:g} s. Check MASTER_ADDR "
                "and MASTER_PORT, and that every rank creates the Pipeline.",
                [] if self.has_agent_store else [0],
            )
        return connecting.result()


def join_torch_job(timeout: float) -> Bootstrap | None:
    """Return a new bootstrap of all ranks, or None if torchrun did not start them. Collective.

    It needs no process group, and disturbs none.
    """
    if not started_by_torchrun():
        return None
    if os.environ["WORLD_SIZE"] == "1":
        return MpiBootstrap(None, timeout)
    job = TorchJob.of_environment()
    if is_child_of_torch_rank():
        # It may as well be a wrapper that has loaded PyTorch, so a world of one could be wrong.
        raise SetupError(
            f"a process above this one is rank {job.rank} of torchrun's job, so this one cannot "
            "join. For a world of one, start it without RANK and WORLD_SIZE."
        )
    try:
        import torch.distributed as dist

        from allreduce.bootstrap.store import StoreBootstrap, fresh_part_of
    except ImportError as error:
        raise SetupError(
            f"torchrun or its like started {job.size} processes, which find each other through "
            f"PyTorch's store, but PyTorch cannot be imported: {error}"
        ) from error
    try:
        if job.serves_store:
            _serve(job.host, job.port)
        # Jobs that share a rendezvous endpoint may share its store.
        prefix = f"allreduce/pipelines/{os.getenv('TORCHELASTIC_RUN_ID', '')}"
        shared = dist.PrefixStore(prefix, job.connect(timeout))
        store = fresh_part_of(shared, job.rank, job.size, timeout)
    except dist.DistError as error:
        raise SetupError(f"{job.describe_store()} failed: {in_one_line(error)}") from None
    return StoreBootstrap(store, job.rank, job.size, timeout)


@functools.cache
def _serve(host: str, port: int) -> "dist.Store":
    """Serve the store from now on, or peers could come to their next pipeline as it ends.

    `init_process_group` shares this server, whichever comes first.
    """
    import torch.distributed as dist

    return dist.TCPStore(host, port, is_master=True, multi_tenant=True, wait_for_workers=False)


def _number(variable: str, allowed: range) -> int:
    text = os.environ[variable]
    if not text.isdecimal() or int(text) not in allowed:
        raise SetupError(f"{variable} must be from {allowed[0]} to {allowed[-1]}, not {text!r}")
    return int(text)
