"""Starts the ranks of a job on this machine, and ends them. supervisor.py shows the processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType, TracebackType
from typing import IO, NamedTuple, NoReturn, Self

from allreduce.bootstrap import torch_variables
from allreduce.bootstrap.processes import birth_of
from allreduce.bootstrap.world import environment_for_new_job
from allreduce.errors import SetupError
from allreduce.launcher import elastic, supervisor
from allreduce.launcher.mpirun import find_launcher
from allreduce.launcher.mps import mps_if_sharing
from allreduce.launcher.nodes import NCCL_ON_LOOPBACK, node_names, variables_of_node

_TERMINAL_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_STOP_SECONDS = 5
_POLL_SECONDS = 0.02


class WatchedProcess(NamedTuple):
    """A process that is not our child, so that its number may pass to another once it ends."""

    pid: int
    birth: str | None

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(pid, birth_of(pid))

    def is_alive(self) -> bool:
        return self.birth is not None and birth_of(self.pid) == self.birth

    def send_signal(self, number: int) -> None:
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError):  # It has ended just now.
                os.kill(self.pid, number)


class LaunchedJob:
    """A running job, with its supervisors and its MPS daemon. Closing it ends them all.

    Args:
        size: How many ranks to start.
        command: What each rank runs.
        mps: Run a private MPS daemon if there are more ranks than GPUs.
        nodes: How many nodes to simulate, or the name of each rank's.
        environment: Variables for the ranks, on top of this process's own.
        output: A file for all that the job prints. The job then has no terminal, so Ctrl-C reaches
            only this process. By default it shares this process's terminal and standard streams.
        respawns: If given, the job is elastic and has no MPI, and so many lost ranks are replaced.
    """

    def __init__(
        self,
        size: int,
        command: Sequence[str],
        *,
        mps: bool,
        nodes: int | Sequence[str] = 1,
        environment: Mapping[str, str] | None = None,
        output: IO[bytes] | None = None,
        respawns: int | None = None,
    ) -> None:
        self.ranks: dict[int, WatchedProcess] = {}  # Those given to `add_supervised_rank`.
        self._size = size
        self._rank_supervisors: list[WatchedProcess] = []
        self._mpi_files = supervisor.MpiFiles()
        names, variables = node_names(nodes, size), environment_for_new_job()
        own_variables: list[dict[str, str]] = [{}] * size
        if names:
            variables = NCCL_ON_LOOPBACK | variables
            own_variables = list(map(variables_of_node, names))
        if respawns is None:
            launcher = find_launcher()
            variables |= launcher.environment()
            supervised = supervisor.job_command(launcher.command_with(own_variables, command))
        else:
            supervised = supervisor.elastic_job_command(
                elastic.launcher_command(own_variables, command, respawns)
            )
        # Launchers handle these even where `nohup` or a script's `&` has them ignored.
        ignores_terminal = signal.SIG_IGN in map(signal.getsignal, _TERMINAL_SIGNALS)
        with contextlib.ExitStack() as stack:
            if mps:
                variables |= stack.enter_context(mps_if_sharing(size))
            try:
                self._supervisor = subprocess.Popen(
                    supervised,
                    env={**variables, **(environment or {})},
                    stdin=None if output is None else subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=output is not None or ignores_terminal,
                )
            except OSError as error:  # As when the arguments, once joined, are too long.
                raise SetupError(f"the ranks cannot be started: {error.strerror}") from None
            stack.callback(self._stop)
            self._cleanup = stack.pop_all()

    def add_supervised_rank(self, rank: int, pid: int) -> None:
        """Record a rank that runs under `supervisor.rank_command`, once it has started MPI."""
        self.ranks[rank] = WatchedProcess.of(pid)
        self._mpi_files.find([pid])  # The job may end before a supervisor looks.
        with contextlib.suppress(ProcessLookupError):  # A rank's supervisor leads its group.
            self._rank_supervisors.append(WatchedProcess.of(os.getpgid(pid)))

    def wait(self, seconds: float | None) -> int | None:
        """Return the job's exit status, or None if it still runs after so many seconds."""
        try:
            return self._supervisor.wait(seconds)
        except subprocess.TimeoutExpired:
            return None

    def wait_for_ranks(self, seconds: float) -> None:
        """Wait until each of `ranks` has ended, but no longer than this."""
        end = time.monotonic() + seconds
        while any(rank.is_alive() for rank in self.ranks.values()) and time.monotonic() < end:
            time.sleep(_POLL_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> None:
        self._cleanup.__exit__(kind, error, frames)  # So that a failure of MPS hides no other.

    def _stop(self) -> None:
        # Once every rank's supervisor has gone, the launcher ends by itself, as after any job.
        for each in self._rank_supervisors:
            each.send_signal(signal.SIGTERM)
        if len(self._rank_supervisors) == self._size:
            self.wait(_STOP_SECONDS)
        self._supervisor.terminate()
        self._supervisor.wait()
        # Something is left here only if the supervisors were killed.
        for rank in self.ranks.values():
            rank.send_signal(signal.SIGKILL)
        self.wait_for_ranks(_STOP_SECONDS)
        self._mpi_files.remove()


def run_job(
    ranks: int,
    python_arguments: Sequence[str],
    *,
    mps: bool,
    nodes: int = 1,
    seconds: float | None = None,
    environment: Mapping[str, str] | None = None,
    respawns: int | None = None,
) -> int:
    """Run Python with these arguments on every rank, and return the job's exit code."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _exit_cleanly)
    command = [sys.executable, *python_arguments]
    with LaunchedJob(
        ranks, command, mps=mps, nodes=nodes, environment=environment, respawns=respawns
    ) as job:
        if (status := job.wait(seconds)) is None:
            raise SetupError(f"the ranks did not end within {seconds:g} s")
    return supervisor.shell_exit_code(status)


def run_script(
    ranks: int,
    argv: Sequence[str],
    *,
    mps: bool,
    nodes: int,
    is_module: bool,
    for_torch: bool,
    respawns: int | None = None,
) -> int:
    """Run a script on every rank, and return the job's exit code.

    A rank that fails ends the job, unless that is elastic: it is if `respawns` is given.
    With `for_torch` the ranks get torchrun's variables, and their process groups get our backend.
    """
    flags, environment = ["-P"], {}
    if for_torch:
        _require_torch()
        flags.append("-u")  # As torchrun: a log must show at once, and survive an abort.
        environment = torch_variables.for_new_job(ranks) | {"ALLREDUCE_TORCH": "1"}
    if respawns is not None:
        flags.append("-u")  # Or a rank that is killed would take its last lines with it.
    rank_main = str(Path(__file__).with_name("rank_main.py"))
    # As one argument, because launchers take a lone ":" for the start of another program.
    request = {"argv": argv, "is_module": is_module, "for_torch": for_torch}
    arguments = [*flags, rank_main, json.dumps(request | {"is_elastic": respawns is not None})]
    return run_job(
        ranks, arguments, mps=mps, nodes=nodes, environment=environment, respawns=respawns
    )


def _require_torch() -> None:
    """Refuse a PyTorch that we cannot serve, with which the ranks would use its own backends."""
    probe = subprocess.run(
        [sys.executable, "-P", "-c", "import allreduce.torch.takeover"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if probe.returncode:
        last_line = probe.stderr.strip().rpartition("\n")[2].removeprefix("ImportError: ")
        reason = last_line or f"importing PyTorch ended with code {probe.returncode}"
        raise SetupError(f"--torch cannot run: {reason}")


def _exit_cleanly(number: int, frame: FrameType | None) -> NoReturn:
    sys.exit(128 + number)
