"""Waits on the host. They poll, so that a deadline, an abort or Ctrl-C can end them."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from allreduce.group.worker import OwnThread

_BUSY_SECONDS = 0.02
_NAP_SECONDS = 0.0002


def polls(seconds: float) -> Iterator[float]:
    """Yield the time so far: at once, then after each short pause, and last after `seconds`."""
    start = time.monotonic()
    while True:
        elapsed = time.monotonic() - start
        yield elapsed
        if elapsed > seconds:
            return
        if elapsed < _BUSY_SECONDS:
            os.sched_yield()
        else:
            time.sleep(_NAP_SECONDS)


def becomes_true(condition: Callable[[], object], seconds: float) -> bool:
    return any(condition() for _ in polls(seconds))


class Errand:
    """Runs a function that may block for ever, on a thread that can be abandoned."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._result: Any = None
        self._error: Exception | None = None
        self._thread = OwnThread(
            target=self._run, args=(function,), name="allreduce-errand", daemon=True
        )
        self._thread.start()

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
