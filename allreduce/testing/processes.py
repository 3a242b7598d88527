"""Starts a job's processes, and sees that every one of them ends."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from allreduce.bootstrap.processes import birth_of
from allreduce.bootstrap.world import environment_for_new_job
from allreduce.errors import SetupError
from allreduce.launcher import guard
from allreduce.launcher.mpirun import find_launcher
from allreduce.testing import folder, notices, shipping
from allreduce.testing.failures import describe_exit, with_output
from allreduce.testing.notices import Notice

_START_SECONDS = 120
_STOP_SECONDS = 5
_POLL_SECONDS = 0.02

# All ranks are on this machine, so NCCL can stay on loopback; and they share its cores.
_DEFAULTS = {"NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


class Processes:
    """The launcher, its guard, and the ranks under it. They end when `stack` closes."""

    def __init__(
        self, stack: contextlib.ExitStack, size: int, environment: Mapping[str, str]
    ) -> None:
        self.links: dict[int, socket.socket] = {}
        self.pids: dict[int, int] = {}
        self._births: dict[int, str | None] = {}
        self._mpi_files: set[Path] = set()
        self.files = folder.Folder(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="allreduce-job-"))
        )
        self.files.output.touch()
        self._output = stack.enter_context(
            self.files.output.open(encoding="utf-8", errors="replace")
        )
        self._lock = stack.enter_context(self.files.lock.open("wb"))
        fcntl.flock(self._lock, fcntl.LOCK_EX)  # The keepers let the ranks live while it is held.
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(str(self.files.socket))
            listener.listen(size)
            self._guard = self._launch(size, environment)
            stack.callback(self._stop)
            self._greet(stack, listener, size)
        # For the keepers to remove, should this process be killed before the guard has seen them.
        self._lock.write(b"\n".join(map(bytes, self._mpi_files)))
        self._lock.flush()

    def is_alive(self, rank: int) -> bool:
        birth = birth_of(self.pids[rank])
        return birth is not None and birth == self._births[rank]

    def send_signal(self, rank: int, number: int) -> None:
        if self.is_alive(rank):
            with contextlib.suppress(ProcessLookupError):  # It has ended just now.
                os.kill(self.pids[rank], number)

    def notify_all(self, notice: Notice) -> None:
        notices.send(self.links.values(), notice)

    def new_output(self) -> str:
        return self._output.read()

    def await_ranks(self, seconds: float) -> None:
        """Wait until every rank has ended, but no longer than this."""
        end = time.monotonic() + seconds
        while any(map(self.is_alive, self.pids)) and time.monotonic() < end:
            time.sleep(_POLL_SECONDS)

    def _launch(self, size: int, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        launcher, files = find_launcher(), self.files
        variables = _DEFAULTS | environment_for_new_job() | launcher.environment() | {**environment}
        # So that the ranks import the same `allreduce` as this process.
        entries = [environment.get("PYTHONPATH"), *shipping.search_path()]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
        script = Path(__file__).with_name("keeper.py")
        keeper = [sys.executable, "-IS", script, files.socket, files.lock, files.output]
        worker = [sys.executable, "-Pu", "-m", "allreduce.testing.worker", files.path]
        command = [*launcher.command(size), *keeper, notices.EXITED, *worker]
        with files.output.open("ab") as output:
            # In its own session, so that Ctrl-C reaches only the caller, which then ends the job.
            return subprocess.Popen(
                guard.guarded(list(map(str, command))),
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def _greet(self, stack: contextlib.ExitStack, listener: socket.socket, size: int) -> None:
        unnamed: list[socket.socket] = []
        end = time.monotonic() + _START_SECONDS
        while len(self.links) < size:
            if (status := self._guard.poll()) is not None:
                raise self._start_error(f"the launcher {describe_exit(status)}")
            if time.monotonic() > end:
                raise self._start_error(f"{len(self.links)} ranks came up in {_START_SECONDS} s")
            for link in notices.readable([listener, *unnamed], _POLL_SECONDS):
                if link is listener:
                    unnamed.append(stack.enter_context(listener.accept()[0]))
                else:
                    unnamed.remove(link)
                    self._register(link, size)

    def _register(self, link: socket.socket, size: int) -> None:
        try:
            notices.require_own_user(link)
            kind, numbers, _ = notices.receive(link)
        except ValueError as error:
            raise self._start_error(f"it got {error}") from None
        if kind != notices.READY:
            how = describe_exit(*numbers) if kind == notices.EXITED else "was ended by the launcher"
            raise self._start_error(f"a rank {how}")
        rank, pid = numbers
        if rank not in range(size) or pid <= 0:
            raise self._start_error(f"process {pid} claims to be rank {rank} of {size}")
        if rank in self.links:
            raise self._start_error("the launcher is not that of mpi4py's MPI")
        self.links[rank], self.pids[rank], self._births[rank] = link, pid, birth_of(pid)
        self._mpi_files |= guard.mpi_files_of(pid)  # The job may end before its guard looks.

    def _start_error(self, reason: str) -> SetupError:
        return SetupError(with_output(f"the job did not start: {reason}", self.new_output()))

    def _stop(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        try:
            self._guard.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._guard.terminate()
            self._guard.wait()
        for rank in self.pids:  # Any whose keeper and guard were killed first.
            self.send_signal(rank, signal.SIGKILL)
        self.await_ranks(_STOP_SECONDS)
        for file in self._mpi_files:
            file.unlink(missing_ok=True)
