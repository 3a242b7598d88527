"""Keeps our state whole when a signal's handler raises, as Ctrl-C's does.

Python runs handlers on the main thread only, but between any two bytecodes. So code that acquires
or frees something runs `uninterrupted`, on another thread. Collectives cannot afford a thread, and
use the other tools here.
"""

import _thread
import contextlib
import functools
import itertools
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# A wait for peers that ends within this time is not broken off, so that the ranks stay in step.
GRACE_SECONDS = 1.0
_NAP_SECONDS = 0.05  # A signal that lands on another thread does not wake the main one.

logger = logging.getLogger("allreduce")


class _InterruptState(threading.local):
    """A thread's shielded call, if it runs one, and what undoes the scopes that it is in."""

    def __init__(self) -> None:
        self.call: _ShieldedCall | None = None
        self.undos: list[Callable[[], object]] = []


state = _InterruptState()


def uninterrupted(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Call a function where no signal's handler can break into it, and wait for its end.

    An interrupt that comes meanwhile reaches the function only in `deliver_interrupt`, and is
    raised here once the function has ended.
    """
    if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return function(*arguments)
    call = _ShieldedCall(functools.partial(function, *arguments))
    try:
        call.finish()
        outcome: Result = call.outcome.pop()
    except BaseException as interrupt:
        call.interrupts.append(interrupt)
        while not call.is_done or call.records:
            with contextlib.suppress(BaseException):  # A second Ctrl-C adds nothing to the first.
                call.finish()
        call.interrupts.clear()
        call.outcome.clear()
        raise
    if not call.has_failed:
        return outcome
    try:
        raise outcome  # type: ignore[misc]
    finally:
        del outcome  # Else a cycle through its traceback would keep its frames alive.


def deliver_interrupt(waited_seconds: float) -> None:
    """Raise the interrupt that `uninterrupted` is holding back, once a wait has grown long."""
    if waited_seconds > GRACE_SECONDS and state.call and state.call.interrupts:
        raise state.call.interrupts.pop()


def once(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """Return a call of a native function that takes effect only the first time.

    No bytecode runs between the call and the note of it, so a handler can safely make it again.
    """
    return functools.partial(next, itertools.starmap(function, [arguments]), None)


class made_once(Generic[Result]):  # noqa: N801
    """A cached property that acquires something. It does so `uninterrupted`, and only once.

    Since Python 3.12, `functools.cached_property` lets every thread that finds no value make one.
    """

    def __init__(self, make: Callable[[Any], Result]) -> None:
        self._make, self._name = make, make.__name__

    def __get__(self, instance: object, owner: type | None = None) -> Result:
        return self if instance is None else uninterrupted(self._get, instance)  # type: ignore[return-value]

    def _get(self, instance: object) -> Result:
        attributes = vars(instance)
        with attributes.setdefault(f"_lock_of_{self._name}", threading.Lock()):
            if self._name not in attributes:
                attributes[self._name] = self._make(instance)  # From now on it hides this object.
        value: Result = attributes[self._name]
        return value


class Scope:
    """A `with` block that changes the thread's state, such as its CUDA context.

    An interrupt can keep Python from calling `__exit__`. So `__enter__` first adds to `state.undos`
    what undoes its change, for `undo_scopes`. That must not raise, and must bear being repeated.
    """

    def __exit__(self, *exception: object) -> None:
        if undos := state.undos:  # Else this is a generator that an interrupt left suspended.
            undos[-1]()
            undos.pop()


def undo_scopes(depth: int) -> None:
    """Leave the scopes that were entered since `state.undos` had this length."""
    while len(state.undos) > depth:
        state.undos.pop()()


def guarded(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Call a function, and leave the scopes that an interrupt has left open in it."""
    depth = len(state.undos)
    try:
        return function(*arguments)
    except BaseException:
        undo_scopes(depth)
        raise


def _is_logged_here(record: logging.LogRecord) -> bool:
    """Hand a shielded call's records to its caller, which may be a handler in the log's lock."""
    if state.call:
        state.call.records.append(record)
    return state.call is None


logger.addFilter(_is_logged_here)


class _ShieldedCall:
    """A call on a thread of its own, where no signal's handler runs.

    It is no `threading.Thread`, since starting one of those is not safe from interrupts.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self.is_done = self.has_failed = False
        self.outcome: list[Any] = []  # The result, or the exception.
        self.interrupts: list[BaseException] = []
        self.records: list[logging.LogRecord] = []
        self._function = function
        self._running = threading.Lock()
        self._running.acquire()
        self._start = once(_thread.start_new_thread, self._run_on_thread, ())

    def finish(self) -> None:
        """Start the call unless it has started, and wait for its end."""
        try:
            self._start()
        except RuntimeError as error:
            if not str(error).startswith("can't"):  # It is a handler's, and not Python's own.
                raise
            self._run()  # With no thread to be had, an unprotected call is better than none.
            self._end()
        while not self.is_done or self.records:
            if self.records:
                logger.handle(self.records.pop(0))
            else:
                self._running.acquire(timeout=_NAP_SECONDS)

    def _run_on_thread(self) -> None:
        state.call = self
        self._run()
        # Before 3.13, `threading` would list a thread that it did not start for ever.
        threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]
        self._end()

    def _run(self) -> None:
        try:
            self.outcome.append(self._function())
        except BaseException as error:
            self.has_failed = True
            self.outcome.append(error)

    def _end(self) -> None:
        self._function = self._start = tuple  # They would keep the arguments alive.
        self.is_done = True
        self._running.release()
