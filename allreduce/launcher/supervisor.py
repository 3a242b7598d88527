"""The supervisor: a script that runs something, and cleans up even if its own parent is killed.

It supervises a whole job, one rank, or an MPS daemon:

    caller
      supervisor of MPS -> nvidia-cuda-mps-control
      supervisor of the job -> mpiexec -> supervisor of a rank (test jobs only) -> rank

In an elastic job, `elastic.py` stands in for mpiexec.

Every supervisor stops what it runs when it gets SIGTERM, or when its parent dies. So that it starts
at once and stays small, it runs under `python -IS`, and can import only the standard library.
"""

import contextlib
import math
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

MPS_FOLDER_VARIABLES = ("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY")
RANK_EXITED = "exited"  # A rank's supervisor sends this word, and the rank's exit status.

_GRACE_SECONDS = 2  # Between asking a job to end, and killing it.
_KILL_SECONDS = 10  # A process that is stuck in a driver may never die.
_POLL_SECONDS = 0.01
_IDLE_POLL_SECONDS = 0.1
_MPS_QUIT = "quit -t 2\n"  # After so many seconds the daemon no longer waits for its clients.
_MPS_CONTROL_SECONDS = 15
_MPI_PREFIXES = ("mpich_", "vader_segment.", "sm_segment.")  # MPICH, and Open MPI 4 and 5.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

_SCRIPT = (sys.executable, "-IS", __file__)


def job_command(mpiexec: Sequence[str]) -> list[str]:
    """Return a command that runs an MPI launcher for no longer than this process lives."""
    return [*_SCRIPT, "job", str(os.getpid()), *mpiexec]


def elastic_job_command(launcher: Sequence[str]) -> list[str]:
    """The same for the launcher of an elastic job, which gets a folder as its last argument."""
    return [*_SCRIPT, "elastic", str(os.getpid()), *launcher]


def rank_command(address: Path, output: Path, program: Sequence[str]) -> list[str]:
    """Return a command for an MPI launcher, which runs `program` as a supervised rank.

    The supervisor connects to the Unix socket at `address`. The program gets that connection's
    descriptor as its last argument, and its output is appended to `output`.
    """
    return [*_SCRIPT, "rank", str(address), str(output), *program]


def mps_command(control: str) -> list[str]:
    """Return a command that runs an MPS daemon for no longer than this process lives.

    It prints the daemon's folder once the daemon is up.
    """
    return [*_SCRIPT, "mps", str(os.getpid()), control]


def shell_exit_code(status: int) -> int:
    """Return the code that a shell gives a process with this `Popen.returncode`."""
    return status if status >= 0 else 128 - status


class MpiFiles:
    """A job's files in /dev/shm, which MPI itself removes only if it is finalised.

    Only the ranks' mappings tell them from another job's, so they must be found while ranks live.
    """

    _SECONDS_TO_MAP = 1  # A file that no rank has mapped so long after it appeared is not ours.

    def __init__(self) -> None:
        self.found: set[Path] = set()
        self._appeared = dict.fromkeys(self._list(), -math.inf)

    def find(self, pids: Iterable[int]) -> None:
        """Remember the files that these processes have mapped."""
        for pid in pids:
            mapped = re.findall(rb"(?m) /dev/shm/(\S+)$", _read_process_file(pid, "maps"))
            names = (name for name in map(os.fsdecode, mapped) if name.startswith(_MPI_PREFIXES))
            self.found.update(Path("/dev/shm", name) for name in names)

    def watch(self, list_pids: Callable[[], Iterable[int]]) -> None:
        """Look for files only if one has just appeared, which is cheap enough to do often."""
        if not self.found:
            now = time.monotonic()
            self._appeared = {name: self._appeared.get(name, now) for name in self._list()}
            if any(now - then < self._SECONDS_TO_MAP for then in self._appeared.values()):
                self.find(list_pids())

    def remove(self) -> None:
        for file in self.found:
            file.unlink(missing_ok=True)

    @staticmethod
    def _list() -> list[str]:
        names = os.listdir("/dev/shm") if os.access("/dev/shm", os.R_OK) else []  # noqa: PTH208
        return [name for name in names if name.startswith(_MPI_PREFIXES)]


class _Lifetime:
    """A supervisor's time to run, which is over on SIGTERM or when its parent dies."""

    def __init__(self, parent: int) -> None:
        self._parent = parent
        self._is_terminated = False
        self._wakeups, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        # Either may be inherited as ignored or blocked. Ignoring SIGCHLD loses exit codes.
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, self._on_signal)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

    def is_over(self) -> bool:
        return self._is_terminated or os.getppid() != self._parent

    def sleep(self, seconds: float) -> None:
        """Sleep, but wake on SIGTERM or when a child ends."""
        poller = select.poll()
        poller.register(self._wakeups, select.POLLIN)
        if poller.poll(1000 * seconds):
            os.read(self._wakeups, 1024)

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGTERM:
            self._is_terminated = True


def _supervise_job(parent: str, *mpiexec: str) -> int:
    """Run an MPI launcher. Unless it succeeds, kill every process that descends from it."""
    lifetime, files = _Lifetime(int(parent)), MpiFiles()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Ranks whose launcher has died stay our descendants.
    launcher = subprocess.Popen(mpiexec, preexec_fn=_prepare_launcher)
    # The launcher stays in the caller's group, for the terminal. We must survive that group.
    _lead_process_group()
    while launcher.returncode is None and not lifetime.is_over():
        files.watch(_descendants)
        lifetime.sleep(_IDLE_POLL_SECONDS if files.found else _POLL_SECONDS)
        _reap_children(launcher)
    if launcher.returncode != 0:  # A job that succeeds may leave a server running on purpose.
        files.find(_descendants())
        _kill_job(launcher, files)
    elif any(map(Path.exists, files.found)):  # MPICH's launcher would say nothing.
        print(
            "allreduce: a rank exited without finalising MPI, which ends the other ranks too",
            file=sys.stderr,
        )
    files.remove()
    status = launcher.poll()
    return 1 if status is None else shell_exit_code(status)


def _supervise_elastic_job(parent: str, *launcher: str) -> int:
    """Do the same, with a temporary folder for the job's store."""
    import fcntl
    import tempfile

    with tempfile.TemporaryDirectory(prefix="allreduce-job-", ignore_cleanup_errors=True) as folder:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)  # Or systemd may clear it out.
        return _supervise_job(parent, *launcher, folder)


def _prepare_launcher() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The ranks would inherit our caller's mask.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # So the job ends even if we are killed.


def _kill_job(launcher: subprocess.Popen[bytes], files: MpiFiles) -> None:
    launcher.terminate()
    began = time.monotonic()
    while (pids := _descendants()) and (elapsed := time.monotonic() - began) < _KILL_SECONDS:
        files.watch(_descendants)
        if elapsed > _GRACE_SECONDS:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError, PermissionError):  # Gone, or not ours.
                    os.kill(pid, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)
        _reap_children(launcher)
    if pids:
        print(f"allreduce: processes {pids} of the job cannot be killed", file=sys.stderr)


def _reap_children(launcher: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ChildProcessError):  # There is no child left.
        while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if child.si_pid == launcher.pid:
                launcher.wait()
            else:
                os.waitpid(child.si_pid, 0)


def _supervise_rank(address: str, output_file: str, *program: str) -> int:
    """Run one rank. If it ends, report that on its connection, and stay.

    A launcher that saw the rank die would kill all the others, which hides who died and of what.
    """
    import socket

    lifetime, files = _Lifetime(os.getppid()), MpiFiles()
    _lead_process_group()  # So that the group holds only this rank and what it starts.
    with (
        Path(output_file).open("ab") as output,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link,
    ):
        link.connect(address)
        link.set_inheritable(True)
        # Descriptors stay open, because MPI reaches its launcher through one.
        rank = subprocess.Popen(
            [*program, str(link.fileno())], stdout=output, stderr=output, close_fds=False
        )
        while rank.poll() is None and not lifetime.is_over():
            files.watch(lambda: [rank.pid])
            lifetime.sleep(_IDLE_POLL_SECONDS)
        if rank.returncode is None:
            files.find([rank.pid])
            rank.kill()
        elif not lifetime.is_over():  # Else the launcher's SIGTERM ended both of us.
            with contextlib.suppress(ConnectionError):  # The caller has gone, and needs no report.
                link.send(f"{RANK_EXITED} {rank.returncode}".encode())
        while not lifetime.is_over():
            lifetime.sleep(_IDLE_POLL_SECONDS)
        status = rank.wait()
    files.remove()
    os.killpg(os.getpid(), signal.SIGTERM)
    return int(status != 0)


def _supervise_mps(parent: str, control: str) -> int:
    """Run an MPS daemon in a temporary folder."""
    import tempfile

    lifetime = _Lifetime(int(parent))
    with tempfile.TemporaryDirectory(prefix="allreduce-mps-", ignore_cleanup_errors=True) as folder:
        os.environ.update(dict.fromkeys(MPS_FOLDER_VARIABLES, folder))
        _control_mps([control, "-d"], "")
        try:
            os.write(sys.stdout.fileno(), os.fsencode(folder) + b"\n")
            while not lifetime.is_over():
                lifetime.sleep(_IDLE_POLL_SECONDS)
        finally:
            _control_mps([control], _MPS_QUIT)
    return 0


def _control_mps(command: list[str], orders: str) -> None:
    try:
        # The daemon would hold a pipe for its output open.
        subprocess.run(
            command,
            input=orders.encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            timeout=_MPS_CONTROL_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(str(error))


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in (int(folder.name) for folder in Path("/proc").glob("[0-9]*")):
        if parent := re.search(rb"\nPPid:\s*(\d+)", _read_process_file(pid, "status")):
            children.setdefault(int(parent[1]), []).append(pid)
    family = [os.getpid()]
    for pid in family:  # It grows as we go.
        family += children.pop(pid, [])
    return family[1:]


def _read_process_file(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except (FileNotFoundError, ProcessLookupError, PermissionError):  # Ended, or another user's.
        return b""


def _lead_process_group() -> None:
    if os.getpgrp() != os.getpid():  # The leader of a session may not call setpgid.
        os.setpgid(0, 0)


def _prctl(option: int, value: int) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _open_standard_streams() -> None:
    """Put /dev/null in place of closed ones, or a pipe or socket would be taken for a stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def main() -> None:
    roles: dict[str, Callable[..., int]] = {
        "job": _supervise_job,
        "elastic": _supervise_elastic_job,
        "rank": _supervise_rank,
        "mps": _supervise_mps,
    }
    _open_standard_streams()
    sys.exit(roles[sys.argv[1]](*sys.argv[2:]))


if __name__ == "__main__":
    main()
