"""Whether this thread is tracing a compiled function, which the layers below `graph` must know."""

import linecache
import sys
import threading
from types import FrameType
from typing import Any, NamedTuple, Protocol

_LIBRARIES = ("allreduce", "contextlib", "copy", "cupy", "numpy", "torch")


class TraceError(TypeError):
    """A compiled function did something that cannot be traced."""


class Symbol:
    """It stands for an array while a function is traced."""

    __slots__ = ()


class Line(NamedTuple):
    file: str
    number: int

    @classmethod
    def of_caller(cls, depth: int = 1) -> "Line":
        """Return the innermost line that is not a library's, from `depth` frames up."""
        frame: FrameType = sys._getframe(depth)
        while frame.f_back and _is_library(frame):
            frame = frame.f_back
        return cls(frame.f_code.co_filename, frame.f_lineno)

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def quoted(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self}: {text}" if text else str(self)


class Recorder(Protocol):
    def record(self, op: Any, operands: Any, out: Any, settings: Any, pipe: Any = None) -> Any:
        """Note a call of an op, and return what stands for its result."""

    def refuse(self, problem: str, advice: str) -> TraceError:
        """Return the error for the caller's line. The trace fails even if that is caught."""


class _Thread(threading.local):
    recorder: Recorder | None = None


thread = _Thread()

OUTLIVED = (
    "a traced array was used outside the call, or the thread, that made it; "
    "have the compiled function return it, alone or in a tuple, list or dict"
)


def refuse_while_tracing() -> None:
    """A pipeline's own methods would run at once, ahead of the ops before them."""
    if thread.recorder:
        raise thread.recorder.refuse(
            "a pipeline's methods cannot be traced",
            "Use ops.allreduce, ops.allgather or ops.reduce_scatter, or call it outside.",
        )


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES
