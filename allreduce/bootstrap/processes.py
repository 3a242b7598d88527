"""A rank's process, and what Linux tells of it on its own node."""

import functools
import os
import socket
import struct
from pathlib import Path
from typing import NamedTuple

_STATE, _START_TIME = 0, 19  # Fields of /proc/PID/stat, counted from after the name.
_CREDENTIALS = struct.Struct("iII")  # Process, user and group.

# Each poll of a wait asks for it, and in a sandbox a system call can take as long as a launch.
own_pid = functools.cache(os.getpid)
os.register_at_fork(after_in_child=own_pid.cache_clear)


class Process(NamedTuple):
    """The process of a rank, as this rank can see it."""

    host: str
    node: str
    pid: int
    # Its start time, or None if our `/proc` does not show it. Only its lifeline then tells a death.
    birth: str | None

    def is_alive(self) -> bool:
        try:
            return not self.birth or self.pid == os.getpid() or birth_of(self.pid) == self.birth
        except OSError:  # Such as having no descriptor to spare, which tells nothing of it.
            return True

    def is_stopped(self) -> bool:
        """Whether it is known to be stopped, by a signal or by a debugger."""
        try:
            return bool(self.birth) and _fields_of(self.pid)[:1] in ([b"T"], [b"t"])
        except OSError:
            return False


def boot_id() -> str:
    """Name this machine. Its containers have the same name, whatever their host names are."""
    return Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()


def pid_namespace() -> str | None:
    """Name this process's PID namespace, unless its `/proc` numbers the processes of another."""
    is_own = Path("/proc/self").readlink().name == str(os.getpid())
    return str(Path("/proc/self/ns/pid").readlink()) if is_own else None


def birth_of(pid: int) -> str | None:
    """Return a live process's start time, which tells it from a later one with its number."""
    fields = _fields_of(pid)
    return fields[_START_TIME].decode() if fields and fields[_STATE] not in (b"Z", b"X") else None


def user_at(link: socket.socket) -> int:
    """Return the user of the process at the other end of a Unix socket."""
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def _fields_of(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []
