"""The lock that lets one call at a time into a pipeline."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, TypeVarTuple

from allreduce.comm.rank import HURRY_SECONDS
from allreduce.interrupts import state, undo_scopes

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class CallLock:
    def __init__(self) -> None:
        self.held: Any = threading.RLock()  # Not to be taken twice, but it knows its owner.

    def run(self, method: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Make a call. Wherever it is interrupted, the lock and its scopes are left."""
        depth = len(state.undos)
        self.require_no_call()
        try:
            with self.held:
                return method(*arguments)
        except BaseException:
            self.recover(depth)
            raise

    def recover(self, depth: int) -> None:
        """After an exception, which may have come just as a `with` block was ending."""
        undo_scopes(depth)
        if self.held._is_owned():
            self.held.release()

    def require_no_call(self) -> None:
        if self.held._is_owned():
            raise RuntimeError("the pipeline was called from within one of its own calls")

    @contextlib.contextmanager
    def seized(self, break_off: Callable[[], None]) -> Iterator[None]:
        """For leaving. If another thread stays in a call, `break_off` must end that."""
        if not self.held.acquire(timeout=HURRY_SECONDS):
            break_off()
            self.held.acquire()
        try:
            yield
        finally:
            self.held.release()
