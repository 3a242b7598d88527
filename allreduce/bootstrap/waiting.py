"""Waits on the host, and the threads that run what could block.

Waits poll, so that a deadline, an abort or Ctrl-C can end them. A call that cannot be polled runs
on a `Worker` or as a `DaemonTask`, and its outcome is waited for instead.
"""

import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from allreduce._native import WorkQueue
from allreduce.errors import SetupError
from allreduce.interrupts import deliver_interrupt, uninterrupted

_BUSY_SECONDS = 0.02  # For so long a wait only yields the processor. Then it sleeps.
_NAP_SECONDS = 0.0002
_FUTURE_NAP_SECONDS = 0.05
# Of a longer gap between two readings of a clock, the rest is time spent stopped.
_MAX_GAP_SECONDS = 0.2


class AwakeClock:
    """Counts the seconds in which this process ran, if it is read often.

    A scheduler that suspends a job stops all its ranks, and none of them is at fault for that.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._wall, self._cpu = time.monotonic(), time.process_time()

    def read(self) -> float:
        wall, cpu = time.monotonic(), time.process_time()
        gap, busy = wall - self._wall, cpu - self._cpu
        self._wall, self._cpu = wall, cpu
        # Another thread may have kept this one from the GIL, and then the process was busy.
        self._seconds += min(gap, max(busy, _MAX_GAP_SECONDS))
        return self._seconds


class Stopwatch:
    """Tells one who looks now and then for how long a number has been the same, and not 0."""

    def __init__(self) -> None:
        self._number, self._clock = 0, AwakeClock()

    def seconds_at(self, number: int) -> float:
        if not number or number != self._number:
            self._number, self._clock = number, AwakeClock()
        return self._clock.read()


def polls(seconds: float) -> Iterator[float]:
    """Yield the time so far: at once, then after each short pause, and last after `seconds`."""
    yield 0.0
    # Most waits end while busy, and so never pay for an `AwakeClock`'s system calls. The one
    # gap that ends this phase may have been a pause, so it does not count.
    start, busy_seconds = time.monotonic(), min(seconds, _BUSY_SECONDS)
    while (elapsed := time.monotonic() - start) < busy_seconds:
        os.sched_yield()
        yield elapsed
    clock = AwakeClock()
    while (elapsed := busy_seconds + clock.read()) <= seconds:
        time.sleep(_NAP_SECONDS)
        yield elapsed
    yield elapsed


def becomes_true(condition: Callable[[], object], seconds: float) -> bool:
    """Poll a condition, and return whether it held within `seconds`."""
    return any(condition() for _ in polls(seconds))


class OwnThread(threading.Thread):
    """A daemon thread that belongs to the package, and not to the program. It starts at once."""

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


def _nap_until(is_done: Callable[[], bool], nap: Callable[[float], object], seconds: float) -> bool:
    """Wait for another thread, whose end cuts a nap short. Ctrl-C can come between the naps."""
    start = time.monotonic()
    while not is_done() and (elapsed := time.monotonic() - start) < seconds:
        deliver_interrupt(elapsed)
        nap(_FUTURE_NAP_SECONDS)
    return is_done()


class Future:
    """The result or the error of a call that another thread makes. Ctrl-C can end a wait for it."""

    def __init__(self) -> None:
        self.is_done = False
        self.result: Any = None
        self.error: BaseException | None = None
        self._pending = threading.Lock()  # Held until the call has ended.
        self._pending.acquire()

    def wait(self, seconds: float = math.inf) -> bool:
        """Wait for at most `seconds`, and return whether the call has ended."""
        return _nap_until(lambda: self.is_done, self._nap, seconds)

    def fulfil(self, function: Callable[[], Any]) -> None:
        """Make the call on this thread, keep its outcome, and wake the waiters."""
        try:
            self.result = function()
        except BaseException as error:
            self.error = error
        self.is_done = True
        self._pending.release()

    def _nap(self, seconds: float) -> None:
        # Each waiter passes the lock on. If Ctrl-C keeps one from that, the rest wake by the clock.
        if self._pending.acquire(timeout=seconds):
            self._pending.release()


class Worker:
    """A thread that makes calls in order.

    It is no `ThreadPoolExecutor`: Python waits for those at exit, before a stuck call could be
    aborted, and Ctrl-C in a wait for their futures can leave a lock held for ever.
    """

    def __init__(self) -> None:
        self.queue = WorkQueue()  # The native executor adds jobs of its own.
        self._thread = OwnThread("worker", self._run)

    def submit(self, function: Callable[[], Any]) -> Future:
        future = Future()
        self.queue.put((future, function))
        return future

    def wait(self, seconds: float = math.inf) -> bool:
        """Wait for at most `seconds`, and return whether all calls have ended."""
        return _nap_until(self.queue.is_idle, self.queue.wait, seconds)

    def stop(self) -> None:
        """Finish the calls, and end the thread."""
        self.queue.put(None)
        self._thread.join()
        self.queue.free_ended_jobs()

    def _run(self) -> None:
        while call := self.queue.get():
            Future.fulfil(*call)
            del call  # Or the last call's arrays would live on.


class DaemonTask:
    """A thread that fulfils one `Future`, for a function that may block for ever.

    It can be abandoned. It is done only once its thread has ended, and so has let go of the
    function and all that it refers to.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self._future = Future()
        fulfil = functools.partial(self._future.fulfil, function)
        self._thread = uninterrupted(OwnThread, "task", fulfil)

    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self) -> None:
        self._thread.join()

    def result(self) -> Any:
        """Return what the function returned, or raise what it raised. The task must be done."""
        if self._future.error is not None:
            raise self._future.error
        return self._future.result
