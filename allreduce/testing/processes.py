"""Starts a job's processes, and sees that every one of them ends."""

import contextlib
import fcntl
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from allreduce.cli.mpirun import find_launcher
from allreduce.errors import SetupError
from allreduce.group.processes import birth_of
from allreduce.testing import folder, shipping
from allreduce.testing.failures import describe_exit, with_output

_START_SECONDS = 120
_STOP_SECONDS = 5
_POLL_SECONDS = 0.02

# All ranks are on this machine, so NCCL can stay on loopback; and they share its cores.
_DEFAULTS = {"NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

# MPICH removes these only when it is finalised, so every failed job would leave one.
_MPICH_FILE = re.compile(rb" (/dev/shm/mpich_\w+)$", re.MULTILINE)


class Processes:
    """The launcher and the ranks under it. They end when `stack` closes."""

    def __init__(
        self, stack: contextlib.ExitStack, size: int, environment: Mapping[str, str]
    ) -> None:
        self.links: dict[int, socket.socket] = {}
        self.pids: dict[int, int] = {}
        self._births: dict[int, str | None] = {}
        self._mpi_files: set[bytes] = set()
        self.files = folder.Folder(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="allreduce-job-"))
        )
        self.files.output.touch()
        self._output = stack.enter_context(self.files.output.open(errors="replace"))
        self._lock = stack.enter_context(self.files.lock.open("wb"))
        fcntl.flock(self._lock, fcntl.LOCK_EX)  # The keepers let the ranks live while it is held.
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(str(self.files.socket))
            listener.listen(size)
            self._launcher = self._launch(size, environment)
            stack.callback(self._stop)
            self._greet(stack, listener, size)

    def is_alive(self, rank: int) -> bool:
        birth = birth_of(self.pids[rank])
        return birth is not None and birth == self._births[rank]

    def send_signal(self, rank: int, number: int) -> None:
        if self.is_alive(rank):
            with contextlib.suppress(ProcessLookupError):  # It has ended just now.
                os.kill(self.pids[rank], number)

    def notify_all(self, notice: str) -> None:
        for link in self.links.values():
            with contextlib.suppress(ConnectionError):  # Reading the link will tell of its end.
                link.send(notice.encode(), socket.MSG_NOSIGNAL)

    def new_output(self) -> str:
        return self._output.read()

    def await_ranks(self, seconds: float) -> None:
        """Wait until every rank has ended, but no longer than this."""
        end = time.monotonic() + seconds
        while any(map(self.is_alive, self.pids)) and time.monotonic() < end:
            time.sleep(_POLL_SECONDS)

    def _launch(self, size: int, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        launcher, files = find_launcher(), self.files
        variables = {**_DEFAULTS, **os.environ, **launcher.environment(), **environment}
        # So that the ranks import the same `allreduce` as this process.
        entries = [environment.get("PYTHONPATH"), *shipping.search_path()]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
        script = Path(__file__).with_name("keeper.py")
        keeper = [sys.executable, "-I", script, files.socket, files.lock, files.output]
        worker = [sys.executable, "-Pu", "-m", "allreduce.testing.worker", files.path]
        with files.output.open("ab") as output:
            # In its own session, so that Ctrl-C reaches only the caller, which then ends the job.
            return subprocess.Popen(
                list(map(str, [*launcher.command(size), *keeper, folder.EXITED, *worker])),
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
            if (status := self._launcher.poll()) is not None:
                raise self._start_error(f"the launcher {describe_exit(status)}")
            if time.monotonic() > end:
                raise self._start_error(f"{len(self.links)} ranks came up in {_START_SECONDS} s")
            for link in readable([listener, *unnamed], _POLL_SECONDS):
                if link is listener:
                    unnamed.append(stack.enter_context(listener.accept()[0]))
                else:
                    unnamed.remove(link)
                    self._register(link)

    def _register(self, link: socket.socket) -> None:
        notice, numbers = receive(link)
        if notice != folder.READY:
            how = describe_exit(numbers[0]) if notice else "was ended by the launcher"
            raise self._start_error(f"a rank {how}")
        rank, pid = numbers
        if rank in self.links:
            raise self._start_error("the launcher is not that of mpi4py's MPI")
        self.links[rank], self.pids[rank], self._births[rank] = link, pid, birth_of(pid)
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # Its keeper will report.
            self._mpi_files.update(_MPICH_FILE.findall(Path(f"/proc/{pid}/maps").read_bytes()))

    def _start_error(self, reason: str) -> SetupError:
        return SetupError(with_output(f"the job did not start: {reason}", self.new_output()))

    def _stop(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        for urge in (self._launcher.terminate, self._launcher.kill):
            try:
                self._launcher.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                urge()
        self._launcher.wait()
        for rank in self.pids:  # Any whose keeper was killed first.
            self.send_signal(rank, signal.SIGKILL)
        self.await_ranks(_STOP_SECONDS)
        for file in self._mpi_files:
            Path(file.decode()).unlink(missing_ok=True)


def readable(links: list[socket.socket], seconds: float) -> list[socket.socket]:
    poller = select.poll()  # select() fails in a process with over 1024 open files.
    for link in links:
        poller.register(link, select.POLLIN)
    # An hour at most, because poll() counts milliseconds in an int.
    ready = dict(poller.poll(1000 * min(max(seconds, 0), 3600)))
    return [link for link in links if link.fileno() in ready]


def receive(link: socket.socket) -> tuple[str, list[int]]:
    """Return a notice and its numbers. The notice is empty if the rank and its keeper are gone."""
    try:
        notice, *numbers = link.recv(folder.NOTICE_BYTES).decode().split(" ")
    except ConnectionResetError:
        return "", []
    return notice, list(map(int, numbers))
