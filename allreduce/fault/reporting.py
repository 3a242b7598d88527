"""Shows a fault once for the job, although every rank raises it.

One rank logs it. A rank that then ends with it, uncaught, says only where it was.
"""

import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import NamedTuple

from allreduce.errors import AllreduceError
from allreduce.fault.history import printable
from allreduce.tracing_state import Line

logger = logging.getLogger("allreduce")

_ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]
_MAX_FAULTS_KEPT = 16


class _Reported(NamedTuple):
    """A fault of one of this process's ranks."""

    rank: int
    is_own: bool  # Whether that rank made the job's report.
    is_logged_to_stderr: bool  # Whether the program lets the log be seen there.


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
_reported: dict[str, _Reported] = {}  # By message.
_lock = threading.Lock()


def add_log_handler() -> None:
    logger.addHandler(_handler)


def report(fault: AllreduceError, rank: int, is_own: bool) -> None:
    """Log a rank's fault. It is an error only if the job's report `is_own`."""
    message = str(fault)
    with _lock:
        if is_own or message not in _reported:  # A process may have several ranks.
            _reported[message] = _Reported(rank, is_own, _is_logged_to_stderr())
        if len(_reported) > _MAX_FAULTS_KEPT:
            del _reported[next(iter(_reported))]
        if getattr(sys.excepthook, "func", None) is not _show_briefly:
            sys.excepthook = functools.partial(_show_briefly, sys.excepthook)
    (logger.error if is_own else logger.debug)("rank %d: %s: %s", rank, type(fault).__name__, fault)


def _show_briefly(
    show: _ExceptHook, kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    if not (reported := _reported_elsewhere(error)) or hasattr(sys, "ps1"):
        show(kind, error, frames)
        return
    assert isinstance(error, Exception)
    where = printable(str(Line.of_error(error)).rpartition("/")[2])
    brief = kind(f"rank {reported.rank} stops at {where}; see the job's report")
    while error.__context__ and _reported_elsewhere(error.__context__):
        error = error.__context__
    # The program's own exception may be what the fault is all about.
    brief.__context__ = None if error.__suppress_context__ else error.__context__
    show(kind, brief, None)


def _reported_elsewhere(error: BaseException) -> _Reported | None:
    """Return a fault that another rank, or the log, shows."""
    reported = _reported.get(str(error)) if isinstance(error, AllreduceError) else None
    return reported if reported and (reported.is_logged_to_stderr or not reported.is_own) else None


def _is_logged_to_stderr() -> bool:
    handlers = _handlers_of_program()
    return logger.isEnabledFor(logging.ERROR) and (
        not handlers or any(getattr(each, "stream", None) is sys.stderr for each in handlers)
    )


def _handlers_of_program() -> list[logging.Handler]:
    return [each for each in _handlers() if each is not _handler]


def _handlers() -> Iterator[logging.Handler]:
    yield from logger.handlers
    if logger.propagate:
        yield from logging.root.handlers
