"""Waits on the host. They poll, so that a deadline, an abort or Ctrl-C can end them."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from allreduce.group.worker import OwnThread
from allreduce.interrupts import uninterrupted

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


class Errand:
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
