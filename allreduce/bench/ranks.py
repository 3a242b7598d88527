"""Where a command's ranks run: in a job that it starts, in the user's, or in this process."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from allreduce.bench.context import BenchContext
from allreduce.bootstrap.mpi import MpiBootstrap
from allreduce.bootstrap.world import NO_MPI, launcher_and_size
from allreduce.comm.options import make_options
from allreduce.devices import discovery
from allreduce.errors import ModelError, SetupError
from allreduce.launcher.mpirun import find_library
from allreduce.local import LocalPipeline
from allreduce.pipeline import Pipeline, pipeline_on

NO_MPI_NOTE = "no MPI is installed, so the ranks run in this one process, as with --local"


class RankCountError(Exception):
    """The ranks that were asked for cannot be had, as under a launcher that started others."""


class ToldByRankZeroError(Exception):
    """Stands for an error that rank 0 has too, and prints: one line for the job is enough."""


@dataclass(frozen=True)
class RankRequest:
    """The ranks that the user asks for."""

    count: int | None = None  # None takes the launcher's, or one for each GPU.
    local: bool = False  # Whether all are to run in this process.
    is_restarted: bool = False  # Whether this process is a rank that the command itself started.
    nodes: int = 1  # How many to simulate.

    def launcher(self) -> tuple[str, int] | None:
        """Return the launcher whose rank this is, and its job's size. One rank joins no job."""
        found = launcher_and_size()
        return None if found and self.count == 1 and found[1] > 1 else found


@dataclass(frozen=True)
class Ranks:
    """A command's ranks, and this process's part: it starts them, is one, or holds them all."""

    role: Literal["starter", "rank", "local"]
    count: int
    lacks_mpi: bool = False  # Whether they are local only for want of MPI.

    @classmethod
    def find(cls, request: RankRequest) -> "Ranks":
        """Decide where the ranks run. Call this before anything starts CUDA."""
        launcher, started = request.launcher() or (None, 0)
        if request.nodes > 1 and not request.is_restarted:
            _require_own_job(request, launcher if started > 1 else None)
        elif request.local:
            if started > 1:
                raise RankCountError(f"--local is one process, but {launcher} started {started}")
        elif request.is_restarted or started > 1 or (started == 1 and request.count in (None, 1)):
            if not request.is_restarted and request.count not in (None, started):
                raise RankCountError(
                    f"-n is {request.count}, but the launcher started {started} ranks"
                )
            return cls("rank", started)
        lacks_mpi = not request.local and find_library() is None
        is_local = request.local or lacks_mpi
        if is_local:
            # Ranks on one GPU need a queue each. CUDA reads this once we count the GPUs.
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        count = request.count or max(2, request.nodes, len(discovery.visible_gpus()))
        return cls("local" if is_local else "starter", count, lacks_mpi)

    @contextlib.contextmanager
    def open_context(
        self, device: str, through_torch: bool = False, tensors: bool = False, **options: Any
    ) -> Iterator[BenchContext]:
        """Open a pipeline with these options on "cpu", "gpu" or "auto". Collective.

        Its calls are those of `torch.distributed` if `through_torch`, or else its own, on `tensors`
        or on arrays. Of an error that every rank has, only rank 0 raises the real one.
        """
        shared_error = None
        open_plain = functools.partial(self._open_plain_context, tensors)
        opener = _open_torch_context if through_torch else open_plain
        stack = contextlib.ExitStack()
        try:
            context = stack.enter_context(opener(device == "cpu", options))
        except SetupError as error:
            mpi = sys.modules.get("mpi4py.MPI") if self.role == "rank" else None
            if mpi and mpi.COMM_WORLD.rank and {0, mpi.COMM_WORLD.rank} <= set(error.ranks):
                raise ToldByRankZeroError from error
            raise
        with stack:
            if context.first.gpu:
                import cupy

                # Or each return from a `with` for a device would start a context on GPU 0.
                cupy.cuda.Device(context.first.gpu.index).use()
            try:
                # Where PyTorch cannot use the GPU that we found, our backend takes the CPU.
                if through_torch and device == "gpu" and context.topology.ranks_without_gpu:
                    raise SetupError(
                        "--device gpu cannot run: PyTorch finds no GPU; is it a CPU build?"
                    )
                if tensors and context.on_gpu:
                    _require_gpu_tensors(context)
                yield context
            except (SetupError, ModelError) as error:
                if context.first.monitor.fault():
                    raise
                shared_error = error if context.leads else ToldByRankZeroError()
        if shared_error:
            raise shared_error

    def open_pipeline(self, on_cpu: bool, **options: Any) -> Pipeline | LocalPipeline:
        """Return the pipeline of this process's ranks. Collective."""
        if self.role == "rank":
            device = "cpu" if on_cpu else None
            if self.count != 1:
                return Pipeline(device=device, **options)
            # Starting MPI could abort, on the variables of a launcher that is not ours.
            settled = make_options(device, **options)
            return pipeline_on(MpiBootstrap(None, settled.timeout), settled)
        gpus = 0 if on_cpu else len(discovery.visible_gpus())
        if gpus and (missing := discovery.missing_gpu_package()):
            print(f"allreduce: using the CPU although there is a GPU: {missing}", file=sys.stderr)
            gpus = 0
        devices: list[int | str] = [rank % gpus if gpus else "cpu" for rank in range(self.count)]
        return LocalPipeline(devices, **options)

    @contextlib.contextmanager
    def _open_plain_context(
        self, tensors: bool, on_cpu: bool, options: dict[str, Any]
    ) -> Iterator[BenchContext]:
        kind = BenchContext
        if tensors:  # First, so that PyTorch loads the CUDA libraries that it was built for.
            from allreduce.bench.torch.tensors import TensorContext

            kind = TensorContext
        with self.open_pipeline(on_cpu, **options) as pipe:
            yield kind(pipe)


def _require_own_job(request: RankRequest, launcher: str | None) -> None:
    """Refuse to simulate nodes, unless the command can start a process for each rank."""
    if request.local:
        raise RankCountError(
            "--nodes needs a process for each rank, and --local is one process, as is -g above 1"
        )
    if launcher:
        raise RankCountError(
            f"--nodes is for ranks that the command starts, but {launcher} started these; "
            "give each its ALLREDUCE_NODE_NAME"
        )
    if find_library() is None:
        raise RankCountError(f"--nodes cannot run: {NO_MPI}")


def _require_gpu_tensors(context: BenchContext) -> None:
    from allreduce.bench.torch.tensors import can_use_gpu

    if not all(context.gather(can_use_gpu())):
        raise SetupError("--tensors cannot run: PyTorch finds no GPU; is it a CPU build?")


def _open_torch_context(
    on_cpu: bool, options: dict[str, Any]
) -> contextlib.AbstractContextManager[BenchContext]:
    if on_cpu:
        # PyTorch's optimizers query any GPU that they see, which can start a context on it.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from allreduce.bench.torch.context import open_torch_context

    return open_torch_context({"device": "cpu" if on_cpu else None, **options})
