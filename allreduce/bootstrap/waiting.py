"""Waits on the host. They poll, so that a deadline, an abort or Ctrl-C can end them."""

import functools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from allreduce.errors import SetupError
from allreduce.interrupts import deliver_interrupt, uninterrupted

_FUTURE_NAP_SECONDS = 0.05


class OwnThread(threading.Thread):
    """A thread of the package's, and not of the program's. It starts at once."""

    def __init__(self, role: str, function: Callable[[], object]) -> None:
        super().__init__(target=function, name=f"allreduce-{role}", daemon=True)
        # That weak set runs Python wherever a thread is collected, and Ctrl-C would be lost there.
        threading._dangling.discard(self)  # type: ignore[attr-defined]
        try:
            self.start()
        except RuntimeError as error:
            advice = "check `ulimit -v`, `ulimit -u` and the container's limit of processes"
            raise SetupError(f"cannot start the {role} thread ({error}); {advice}") from None


def is_on_own_thread() -> bool:
    return isinstance(threading.current_thread(), OwnThread)


class Future:
    """The outcome of a call on a worker."""

    def __init__(self) -> None:
        self.is_done = False
        self.result: Any = None
        self.error: BaseException | None = None
        self._bell = threading.Lock()
        self._bell.acquire()

    def wait(self, seconds: float = math.inf) -> bool:
        """Return whether the call has ended."""
        # Each waiter passes the bell on. If Ctrl-C keeps one from it, the rest wake from a nap.
        start = time.monotonic()
        while not self.is_done and (elapsed := time.monotonic() - start) < seconds:
            deliver_interrupt(elapsed)
            if self._bell.acquire(timeout=_FUTURE_NAP_SECONDS):
                self._bell.release()
        return self.is_done

    def fulfil(self, function: Callable[[], Any]) -> None:
        try:
            self.result = function()
        except BaseException as error:
            self.error = error
        self.is_done = True
        self._bell.release()


class Worker:
    """A thread that makes calls in order.

    It is no `ThreadPoolExecutor`: Python waits for those at exit, before a stuck call could be
    aborted, and Ctrl-C in a wait for their futures can leave a lock held for ever.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future, Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = OwnThread("worker", self._run)

    def submit(self, function: Callable[[], Any]) -> Future:
        future = Future()
        self._jobs.put((future, function))
        return future

    def stop(self) -> None:
        """Finish the calls, and end the thread."""
        self._jobs.put(None)
        self._thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            Future.fulfil(*job)
            del job  # Or the last call's arrays would live on.


_BUSY_SECONDS = 0.02
_NAP_SECONDS = 0.0002
# Of a longer gap between two readings of a clock, the rest is time spent stopped.
_MAX_GAP_SECONDS = 0.2


class AwakeClock:
    """Counts the seconds in which this process ran, if it is read often.

    A scheduler that suspends a job stops all its ranks, and none of them is at fault for that.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last = time.monotonic(), time.process_time()

    def read(self) -> float:
        before, self._last = self._last, (time.monotonic(), time.process_time())
        gap, busy = self._last[0] - before[0], self._last[1] - before[1]
        # Another thread may have kept this one from the GIL, and then the process was busy.
        self._seconds += min(gap, max(busy, _MAX_GAP_SECONDS))
        return self._seconds


def polls(seconds: float) -> Iterator[float]:
    """Yield the time so far: at once, then after each short pause, and last after `seconds`."""
    yield 0.0
    clock = AwakeClock()
    while (elapsed := clock.read()) <= seconds:
        if elapsed < _BUSY_SECONDS:
            os.sched_yield()
        else:
            time.sleep(_NAP_SECONDS)
        yield elapsed
    yield elapsed


def becomes_true(condition: Callable[[], object], seconds: float) -> bool:
    return any(condition() for _ in polls(seconds))


class DaemonTask:
    """Runs a function that may block for ever, on a thread that can be abandoned."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._result: Any = None
        self._error: Exception | None = None
        self._thread = uninterrupted(OwnThread, "errand", functools.partial(self._run, function))

    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self) -> None:
        self._thread.join()

    def result(self) -> Any:
        """Once it is done: return what the function returned, or raise what it raised."""
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self, function: Callable[[], Any]) -> None:
        try:
            self._result = function()
        except Exception as error:
            self._error = error
