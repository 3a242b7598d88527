"""Tells whether a process of this node still runs."""

from pathlib import Path

_STATE, _START_TIME = 0, 19  # Fields of /proc/PID/stat, counted from after the name.


def birth_of(pid: int) -> str | None:
    """Return a live process's start time, which tells it from a later one with its number."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[_STATE] in (b"Z", b"X") else fields[_START_TIME].decode()
