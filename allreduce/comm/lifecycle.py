"""How ranks take one call at a time, and are closed or left. Both kinds of pipeline share this."""

import functools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Protocol, Self, TypeVar, TypeVarTuple

from allreduce._native import Lock
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.errors import describe_exception
from allreduce.fault.history import for_this_line
from allreduce.interrupts import guarded
from allreduce.tracing_state import refuse_while_tracing, untraced_call

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# How long a rank that is failing or leaving waits for anything.
HURRY_SECONDS = 1.0


class _Shield(Protocol):
    def __call__(self, function: Callable[[], Result], /) -> Result:
        """Call a function where no signal's handler can break into it."""


class Lifecycle(ABC):
    """Ranks of this process that are open until they close, with their peers, or leave alone."""

    def __init__(self, shield: _Shield) -> None:
        self.is_open = True
        self._pid = os.getpid()  # A forked child is no rank, and must not close for one.
        self._lock = Lock()
        self._shield = shield

    def require_open(self) -> None:
        if not self.is_open:
            raise ValueError("the pipeline is closed")

    def close(self) -> None:
        """Finish queued calls, wait for the other ranks, and free everything."""
        if self._is_own_and_open():
            refuse_while_tracing()
            self._run_locked(self._uninterrupted, self._close)

    def leave(self, reason: str, hurry: bool) -> None:
        """Close without the other ranks. Only those that still need this one are failed."""
        if self._is_own_and_open():
            self._require_no_call()
            self._uninterrupted(functools.partial(self._seize_and_leave, reason, hurry))

    @abstractmethod
    def break_off(self, reason: str) -> None:
        """End the call that another thread is waiting in."""

    @abstractmethod
    def _close(self) -> None:
        """Close, unless another thread has done so. The caller's thread holds the lock."""

    @abstractmethod
    def _leave(self, reason: str, hurry: bool) -> None:
        """Leave, while open and holding the lock."""

    def _uninterrupted(self, function: Callable[[], Result]) -> Result:
        return self._shield(for_this_line(function))

    def _mark_closed(self) -> None:
        self.is_open = False
        exit_policy.forget(self.leave)

    def _is_own_and_open(self) -> bool:
        return self.is_open and os.getpid() == self._pid

    def _run_locked(self, method: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Make a call. Wherever it is interrupted, the lock and its scopes are left."""
        self._require_no_call()
        result: Result = guarded(self._lock.run, untraced_call, method, *arguments)
        return result

    def _require_no_call(self) -> None:
        if self._lock.is_owned():
            raise RuntimeError("the pipeline was called from within one of its own calls")

    def _seize_and_leave(self, reason: str, hurry: bool) -> None:
        if not self._lock.acquire(HURRY_SECONDS):
            self.break_off(reason)
            self._lock.acquire(math.inf)
        try:
            if self.is_open:
                self._leave(reason, hurry)
        finally:
            self._lock.release()


class PipelineBase:
    """What `Pipeline` and `LocalPipeline` share: closing, and the `with` block."""

    _lifecycle: Lifecycle
    _communicators: Sequence[Any]  # For `Communicator.of`, which lies above this file.
    allreduce: Callable[..., Any]
    synchronize: Callable[..., None]

    def close(self) -> None:
        """Finish queued calls, wait for the other ranks, and free everything.

        Raises a fault that has not been raised yet. Closing again does nothing.
        """
        self._lifecycle.close()

    def __enter__(self) -> Self:
        self._lifecycle.require_open()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                self.close()
            else:
                exit_policy.leave_for(error, self._lifecycle.leave)
        except BaseException as interrupt:  # It may have come before either could begin.
            self._lifecycle.leave(describe_exception(interrupt), True)
            raise
