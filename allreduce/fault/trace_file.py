"""The file of `ALLREDUCE_TRACE`, to which all the processes of a job add events.

It is JSON in the Trace Event Format, with an event on each line, and is whole after each write.
Two of its bytes serve as locks, which Linux drops with a process, however that ends.
"""

import errno
import fcntl
import os
import re
import stat
import threading
import time
import weakref
from collections.abc import Sequence

from allreduce.bootstrap.waiting import becomes_true
from allreduce.errors import SetupError

_USERS, _WRITER = 0, 1  # The first is held by every process of the job, until it exits.
_HEAD = b'{"otherData":{"origin_ns":"%d"},"traceEvents":['
_END = b"\n]}\n"
_MAX_LINE_BYTES = 1 << 16
_OPEN_SECONDS = 10.0


class TraceFile:
    """This process's access to the file. Its times count from `origin_ns`."""

    def __init__(self, path: str) -> None:
        """Empty the file, unless a process that still runs has written to it."""
        self.path = path
        self._lock = threading.Lock()  # The file's own locks do not tell threads apart.
        self._file = file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o666)
        weakref.finalize(self, os.close, file).atexit = False  # Pipelines close later than that.
        if not stat.S_ISREG(os.fstat(file).st_mode):
            raise OSError(errno.EINVAL, "it is no plain file")
        if self._try_lock(_USERS, fcntl.LOCK_EX):
            os.ftruncate(file, 0)
            self._write(_HEAD % time.time_ns() + _END, 0)
        if not becomes_true(lambda: self._try_lock(_USERS, fcntl.LOCK_SH), _OPEN_SECONDS):
            raise OSError(errno.EBUSY, "another process keeps it locked")
        if not (origin := re.search(rb'"origin_ns":"(\d+)"', os.pread(file, 64, 0))):
            raise OSError(errno.EBUSY, "it was overwritten while a job was using it")
        self.origin_ns = int(origin[1])

    def is_at_its_path(self) -> bool:
        return os.fstat(self._file).st_nlink > 0 and os.access(self.path, os.F_OK)

    def add(self, events: Sequence[str], seconds: float) -> bool:
        """Add events, unless another writer keeps the file locked for so long."""
        if not self._lock.acquire(timeout=seconds):  # A signal's handler may have broken in on it.
            return False
        try:
            if is_ours := becomes_true(lambda: self._try_lock(_WRITER, fcntl.LOCK_EX), seconds):
                self._append(events)
            return is_ours
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _WRITER)
            self._lock.release()

    def _append(self, events: Sequence[str]) -> None:
        end, is_first = self._end_of_events()
        text = ("\n" if is_first else ",\n") + ",\n".join(events)
        try:
            self._write(text.encode() + _END, end)
        except OSError:  # A full disk has room for the end where it was.
            os.ftruncate(self._file, end + len(_END))
            self._write(_END, end)
            raise

    def _end_of_events(self) -> tuple[int, bool]:
        """Return where the next event goes, and whether it is the first."""
        size = os.fstat(self._file).st_size
        end = size - len(_END)
        tail = os.pread(self._file, len(_END) + 1, max(end - 1, 0))
        if tail.endswith(_END):
            return end, tail.startswith(b"[")
        # A process was killed as it wrote, and its last line goes.
        start = max(size - _MAX_LINE_BYTES, 0)
        tail = os.pread(self._file, _MAX_LINE_BYTES, start)
        comma, bracket = tail.rfind(b",\n"), tail.rfind(b"[\n")
        if max(comma, bracket) < 0:
            raise OSError(errno.EBUSY, "it was overwritten while the job was using it")
        end = start + max(comma, bracket + 1)
        os.ftruncate(self._file, end)
        return end, comma < bracket

    def _write(self, text: bytes, offset: int) -> None:
        while text:
            written = os.pwrite(self._file, text, offset)
            text, offset = text[written:], offset + written

    def _try_lock(self, byte: int, kind: int) -> bool:
        try:
            fcntl.lockf(self._file, kind | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True


_opened: dict[str, TraceFile] = {}  # They stay open, so that a later pipeline adds to the file.
_opening = threading.Lock()


def open_trace_file(path: str) -> TraceFile:
    with _opening:
        try:
            if path not in _opened or not _opened[path].is_at_its_path():
                _opened.pop(path, None)
                _opened[path] = TraceFile(path)
        except OSError as error:
            problem = f"ALLREDUCE_TRACE: cannot write to {path!r}: {error.strerror}"
            raise SetupError(problem) from None
        return _opened[path]
