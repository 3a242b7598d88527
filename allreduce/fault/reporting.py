"""Shows a fault once for the job, although every rank raises it.

One rank logs it. A rank that then ends with it, uncaught, says only where it was. But a rank whose
log is not seen in the job's output cannot count on that, and tells all.
"""

import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from types import TracebackType

from allreduce.errors import AllreduceError
from allreduce.fault.history import printable
from allreduce.tracing_state import Line

logger = logging.getLogger("allreduce")

_ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]
_MAX_FAULTS_KEPT = 16


class _StderrHandler(logging.Handler):
    """Writes the log's lines with their time, for as long as the program has no handler."""

    def emit(self, record: logging.LogRecord) -> None:
        if _handlers_of_program() or not sys.stderr:
            return
        try:
            sys.stderr.write(self.format(record) + "\n")  # At once, since ranks share the stream.
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


_handler = _StderrHandler()
_handler.setFormatter(
    logging.Formatter("%(asctime)s.%(msecs)03d allreduce %(levelname)s: %(message)s", "%H:%M:%S")
)
_reported: dict[str, int] = {}  # The rank of this process that has each fault, by its message.
_lock = threading.Lock()


def add_log_handler() -> None:
    logger.addHandler(_handler)


def report(fault: AllreduceError, rank: int, is_own: bool) -> None:
    """Log a rank's fault, as an error unless the job's report is seen and is not its own."""
    if is_seen := is_log_seen():
        _shorten_traceback(str(fault), rank)
    log = logger.debug if is_seen and not is_own else logger.error
    log("rank %d: %s: %s", rank, type(fault).__name__, fault)


def is_log_seen() -> bool:
    """Whether an error that is logged is sure to reach the job's output."""
    handlers = _handlers_of_program()
    is_printed = not handlers or any(map(_prints_errors, handlers))
    return is_printed and logger.isEnabledFor(logging.ERROR)


def _shorten_traceback(message: str, rank: int) -> None:
    with _lock:
        _reported.setdefault(message, rank)
        if len(_reported) > _MAX_FAULTS_KEPT:
            del _reported[next(iter(_reported))]
        if getattr(sys.excepthook, "func", None) is not _show_briefly:
            sys.excepthook = functools.partial(_show_briefly, sys.excepthook)


def _show_briefly(
    show: _ExceptHook, kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    if not _is_reported(error) or hasattr(sys, "ps1"):
        show(kind, error, frames)
        return
    assert isinstance(error, Exception)
    where = printable(str(Line.of_error(error)).rpartition("/")[2])
    brief = kind(f"rank {_reported[str(error)]} stops at {where}; see the job's report")
    for note in getattr(error, "__notes__", ()):
        brief.add_note(note)
    while error.__context__ and _is_reported(error.__context__):
        error = error.__context__
    # The program's own exception may be what the fault is all about.
    brief.__context__ = None if error.__suppress_context__ else error.__context__
    show(kind, brief, None)


def _is_reported(error: BaseException) -> bool:
    return isinstance(error, AllreduceError) and str(error) in _reported


def _prints_errors(handler: logging.Handler) -> bool:
    is_output = getattr(handler, "stream", False) in (sys.stderr, sys.stdout)
    return is_output and handler.level <= logging.ERROR and not handler.filters


def _handlers_of_program() -> list[logging.Handler]:
    return [each for each in _handlers() if each is not _handler]


def _handlers() -> Iterator[logging.Handler]:
    yield from logger.handlers
    if logger.propagate:
        yield from logging.root.handlers
