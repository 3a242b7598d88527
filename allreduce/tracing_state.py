"""Tells the layers below the compiler whether this thread is tracing a compiled function, and keeps
them from being traced by PyTorch's compiler."""

import functools
import linecache
import operator
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

from allreduce._native import TracingState

Result = TypeVar("Result")

_LIBRARIES = (
    "allreduce",
    "concurrent",
    "contextlib",
    "copy",
    "cupy",
    "numpy",
    "threading",
    "torch",
)
_OWN_USERS = "allreduce.bench."


class TraceError(TypeError):
    """A compiled function did something that cannot be traced."""


class Symbol:
    """The base of what stands for an array while a function is traced."""

    __slots__ = ()


class Line(NamedTuple):
    """A line of the user's source code, for errors to point at."""

    file: str
    number: int

    @classmethod
    def of_caller(cls, depth: int = 1) -> "Line":
        """Return the innermost line that is not a library's, from `depth` frames up."""
        frame: FrameType = sys._getframe(depth)
        while is_library(frame.f_globals.get("__name__")) and frame.f_back:
            frame = frame.f_back
        return tuple.__new__(cls, (frame.f_code.co_filename, frame.f_lineno))  # Twice as quick.

    @classmethod
    def of_error(cls, error: Exception) -> "Line":
        """Return the innermost line of an error's traceback that is not a library's."""
        for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
            if not is_library(frame.f_globals.get("__name__")):
                return cls(frame.f_code.co_filename, number)
        return cls.of_caller()

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def quoted(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self}: {text}" if text else str(self)


class Tracer(Protocol):
    """What the ops hand their calls to while a function is traced."""

    def record(self, op: Any, operands: Any, out: Any, settings: Any, pipe: Any = None) -> Any:
        """Note a call of an op, and return what stands for its result."""

    def refuse(self, problem: str, advice: str) -> TraceError:
        """Return the error for the caller's line. The trace fails even if that is caught."""


# Each thread has its own `tracer`, while it traces. It is native, since every warm call reads it.
thread = TracingState()
_disabled_call: Callable[..., Any] | None = None

OUTLIVED = (
    "a traced array was used outside the call, or the thread, that made it; "
    "have the compiled function return it, alone or in a tuple, list or dict"
)


def refuse_while_tracing() -> None:
    """Raise if this thread is tracing: a pipeline's method would run ahead of the ops before it."""
    if thread.tracer:
        raise thread.tracer.refuse(
            "a pipeline's methods cannot be traced",
            "Use ops.allreduce, ops.allgather or ops.reduce_scatter, or call it outside.",
        )


def untraced_call(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function so that `torch.compile` leaves it alone. It fails on much of our Python."""
    global _disabled_call
    if "torch._dynamo" not in sys.modules:
        return function(*arguments)
    _disabled_call = _disabled_call or sys.modules["torch"].compiler.disable(operator.call)
    result: Result = _disabled_call(function, *arguments)
    return result


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether a module is no part of the user's program."""
    return module is not None and (
        module.partition(".")[0] in _LIBRARIES and not module.startswith(_OWN_USERS)
    )
