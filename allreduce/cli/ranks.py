"""Where a measuring command's ranks run: in a job that it starts, in yours, or in this process."""

import argparse
import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from allreduce.backends.select import PATHS, TRANSPORTS
from allreduce.bench.context import BenchContext
from allreduce.bootstrap.mpi import MpiBootstrap
from allreduce.bootstrap.world import launcher_and_size
from allreduce.cli.flags import IN_JSON, UsageError, add_launch_flags
from allreduce.comm.options import Options, make_options
from allreduce.devices import discovery
from allreduce.errors import ModelError, SetupError
from allreduce.launcher.job import run_job
from allreduce.launcher.mpirun import find_library
from allreduce.local import LocalPipeline
from allreduce.pipeline import Pipeline, pipeline_on

NO_MPI_NOTE = "no MPI is installed, so the ranks run in this one process, as with --local"


def add_rank_flags(parser: argparse.ArgumentParser, *, may_be_local: bool = True) -> None:
    add_launch_flags(parser, ranks_required=False)
    add = parser.add_argument
    parser.set_defaults(local=False)
    if may_be_local:
        add("--local", action="store_true", help="run every rank in this process, with no MPI")
    add("--device", type=str.lower, choices=("auto", "cpu", "gpu"), default="auto")
    add("--as-rank", choices=("terminal", "plain"), help=argparse.SUPPRESS)


def add_way_flags(parser: argparse.ArgumentParser) -> None:
    add = functools.partial(parser.add_argument, type=str.lower)
    add("--path", choices=PATHS, help="(ALLREDUCE_PATH, or auto)")
    add("--transport", choices=TRANSPORTS, help="(ALLREDUCE_TRANSPORT, or auto)")


def is_on_terminal(flags: argparse.Namespace) -> bool:
    outputs = sys.stdout, sys.stderr  # None if closed.
    return flags.as_rank == "terminal" or all(each and each.isatty() for each in outputs)


def launcher_of(flags: argparse.Namespace) -> tuple[str, int] | None:
    """Return the launcher whose rank this is, and its job's size. `-n 1` stays out of any job."""
    found = launcher_and_size()
    return None if found and flags.ranks == 1 and found[1] > 1 else found


@dataclass(frozen=True)
class Ranks:
    # This process starts the ranks, is one of them, or holds them all.
    role: Literal["starter", "rank", "local"]
    count: int
    on_terminal: bool
    lacks_mpi: bool = False

    @classmethod
    def find(cls, flags: argparse.Namespace) -> "Ranks":
        """Call this before anything starts CUDA."""
        launcher, started = launcher_of(flags) or (None, 0)
        on_terminal = is_on_terminal(flags)
        if flags.local:
            if started > 1:
                raise UsageError(f"--local is one process, but {launcher} started {started}")
        elif flags.as_rank or started > 1 or (started == 1 and flags.ranks in (None, 1)):
            if not flags.as_rank and flags.ranks not in (None, started):
                raise UsageError(f"-n is {flags.ranks}, but the launcher started {started} ranks")
            return cls("rank", started, on_terminal)
        lacks_mpi = not flags.local and find_library() is None
        is_local = flags.local or lacks_mpi
        if is_local:
            # Ranks on one GPU need a queue each. CUDA reads this once we count the GPUs.
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        count = flags.ranks or max(2, len(discovery.visible_gpus()))
        return cls("local" if is_local else "starter", count, on_terminal, lacks_mpi)

    def run(
        self, flags: argparse.Namespace, work: Callable[[], int], seconds: float | None = None
    ) -> int:
        """Do `work` on the ranks, and return the exit code. `seconds` limits a job of ours."""
        if self.role == "starter":
            # The ranks write to the launcher, so they cannot tell whether there is a terminal.
            role = f"--as-rank={'terminal' if self.on_terminal else 'plain'}"
            command, *others = flags.command_line
            line = json.dumps([command, role, *others], ensure_ascii=False)
            arguments = ["-m", "allreduce", IN_JSON, line]
            mps = not flags.no_mps and flags.device != "cpu"
            return run_job(self.count, arguments, mps=mps, seconds=seconds)
        try:
            return work()
        except _ToldByTheLeaderError:
            return 1

    @contextlib.contextmanager
    def context(
        self, on_cpu: bool, through_torch: bool = False, **options: Any
    ) -> Iterator[BenchContext]:
        """Collective. Of an error that every rank has, only rank 0's is printed."""
        shared_error = None
        open_context = _torch_team if through_torch else self._plain_team
        stack = contextlib.ExitStack()
        try:
            context = stack.enter_context(open_context(on_cpu, options))
        except SetupError as error:
            mpi = sys.modules.get("mpi4py.MPI") if self.role == "rank" else None
            if mpi and mpi.COMM_WORLD.rank and {0, mpi.COMM_WORLD.rank} <= set(error.ranks):
                raise _ToldByTheLeaderError from error
            raise
        with stack:
            if context.first.gpu:
                import cupy

                # Or each return from a `with` for a device would start a context on GPU 0.
                cupy.cuda.Device(context.first.gpu.index).use()
            try:
                yield context
            except (SetupError, ModelError) as error:
                if context.first.monitor.fault():
                    raise
                shared_error = error if context.leads else _ToldByTheLeaderError()
        if shared_error:
            raise shared_error

    def open_pipeline(self, on_cpu: bool, **options: Any) -> Pipeline | LocalPipeline:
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
    def _plain_team(self, on_cpu: bool, options: dict[str, Any]) -> Iterator[BenchContext]:
        with self.open_pipeline(on_cpu, **options) as pipe:
            yield BenchContext(pipe)


def _torch_team(
    on_cpu: bool, options: dict[str, Any]
) -> contextlib.AbstractContextManager[BenchContext]:
    if on_cpu:
        # PyTorch's optimizers query any GPU that they see, which can start a context on it.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from allreduce.bench.torch.context import open_context

    return open_context({"device": "cpu" if on_cpu else None, **options})


class _ToldByTheLeaderError(Exception):
    """Every rank has the same error, and one line is enough."""


def read_options(**flags: Any) -> tuple[dict[str, Any], Options]:
    """Return the pipeline's arguments that were given, and what they and the environment make."""
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return given, make_options(**given)
    except ValueError as error:
        raise UsageError(str(error)) from None


def settle_device(flags: argparse.Namespace, options: Options, needs: dict[str, Any]) -> None:
    """Refuse what needs a GPU where none is used. `needs` says which such flags were given."""
    source = "--transport" if flags.transport else "ALLREDUCE_TRANSPORT"
    needs = {
        "--device gpu": flags.device == "gpu",
        f"{source} {options.transport}": options.transport in ("peer", "pinned"),
        **needs,
    }
    for flag in filter(needs.get, needs):
        if flags.device == "cpu":
            raise UsageError(f"{flag} needs a GPU, but --device is cpu")
        if options.transport == "shared":
            raise UsageError(f"{flag} needs a GPU, but {source} is shared, which is for the CPU")
        if not discovery.visible_gpus():
            raise UsageError(f"{flag} needs a GPU, and there is none")
        if missing := discovery.missing_gpu_package():
            raise UsageError(f"{flag} needs a GPU: {missing}")
    if options.transport == "shared":
        flags.device = "cpu"
