"""A script that runs an MPI launcher, and sees that its job leaves nothing behind.

It ends the job on SIGTERM, or when its caller dies, which a killed caller could not do itself. It
imports nothing of the package, so that it starts at once and stays small.
"""

import contextlib
import ctypes
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

_GRACE_SECONDS = 2  # Between asking the job to end, and killing it.
_KILL_SECONDS = 10  # A process that is stuck in a driver may never die.
_POLL_SECONDS = 0.01
_IDLE_POLL_SECONDS = 0.1  # Once the job's files have been found.
_AWAITED_SIGNALS = {signal.SIGTERM, signal.SIGCHLD}
_MPI_PREFIXES = ("mpich_", "vader_segment.", "sm_segment.")  # MPICH, and Open MPI 4 and 5.
_SHARED_MAPPING = re.compile(rb" /dev/shm/(\S+)$", re.MULTILINE)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def guarded(command: Sequence[str]) -> list[str]:
    """Return a command that runs this one under a guard, for as long as this process lives."""
    return [sys.executable, "-IS", __file__, str(os.getpid()), *command]


def mpi_files_of(pid: int) -> set[Path]:
    """Return the files in /dev/shm that a rank has mapped, which MPI removes only if finalised.

    Nothing else tells them from another job's.
    """
    try:
        maps = Path(f"/proc/{pid}/maps").read_bytes()
    except (FileNotFoundError, ProcessLookupError, PermissionError):  # It has ended, or is no rank.
        return set()
    names = map(os.fsdecode, _SHARED_MAPPING.findall(maps))
    return {Path("/dev/shm", name) for name in names if name.startswith(_MPI_PREFIXES)}


class _MpiFiles:
    """Finds the job's files while its ranks still live."""

    _SECONDS_TO_MAP = 1  # A file that we have not mapped so long after it appeared is not ours.

    def __init__(self) -> None:
        self.ours: set[Path] = set()
        self._appeared = dict.fromkeys(self._list(), -math.inf)

    def watch(self) -> None:
        """Cheap enough to call often."""
        if not self.ours:
            now = time.monotonic()
            self._appeared = {name: self._appeared.get(name, now) for name in self._list()}
            if any(now - then < self._SECONDS_TO_MAP for then in self._appeared.values()):
                self.note()

    def note(self) -> None:
        self.ours.update(*map(mpi_files_of, _descendants()))

    @staticmethod
    def _list() -> list[str]:
        names = os.listdir("/dev/shm") if os.access("/dev/shm", os.R_OK) else []  # noqa: PTH208
        return [name for name in names if name.startswith(_MPI_PREFIXES)]


def main() -> None:
    caller, command = int(sys.argv[1]), sys.argv[2:]
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED_SIGNALS)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Ranks whose launcher has died stay our descendants.
    files = _MpiFiles()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit codes are lost.
    launcher = subprocess.Popen(command, preexec_fn=_prepare_launcher)
    # The launcher stays in the caller's group, for the terminal. We must survive that group.
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    _await_end(launcher, caller, files)
    if launcher.returncode != 0:  # A job that succeeds may leave a server running on purpose.
        files.note()
        _end_job(launcher, files)
    elif any(map(Path.exists, files.ours)):  # MPICH's launcher would say nothing.
        print(
            "allreduce: a rank exited without finalising MPI, which ends the other ranks too",
            file=sys.stderr,
        )
    for file in files.ours:
        file.unlink(missing_ok=True)
    code = launcher.poll()
    sys.exit(1 if code is None else code if code >= 0 else 128 - code)


def _prepare_launcher() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The ranks would inherit our caller's, too.
    # A launcher would take a closed standard stream for one of its own sockets.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _await_end(launcher: subprocess.Popen[bytes], caller: int, files: _MpiFiles) -> None:
    """Return when the launcher or the caller has ended, or on SIGTERM."""
    while launcher.returncode is None and os.getppid() == caller:
        files.watch()
        if signal.SIGTERM in signal.sigpending():
            return
        signal.sigtimedwait([signal.SIGCHLD], _IDLE_POLL_SECONDS if files.ours else _POLL_SECONDS)
        _reap_children(launcher)


def _end_job(launcher: subprocess.Popen[bytes], files: _MpiFiles) -> None:
    launcher.terminate()
    began = time.monotonic()
    while (pids := _descendants()) and (elapsed := time.monotonic() - began) < _KILL_SECONDS:
        files.watch()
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


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        # It may have ended, or be another user's and hidden.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(int(parent), []).append(int(folder.name))
    family = [os.getpid()]
    for pid in family:  # It grows as we go.
        family += children.pop(pid, [])
    return family[1:]


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


if __name__ == "__main__":
    main()
