"""A thread that makes calls in order."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_NAME = "allreduce-worker"


def is_on_worker() -> bool:
    return threading.current_thread().name == _NAME


class Worker:
    """Not an executor, which Python waits for at exit, before a stuck call could be aborted."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=_NAME, daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((function, future))
        return future

    def stop(self) -> None:
        """Finish the calls, and end the thread."""
        self._jobs.put(None)
        self._thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            function, future = job
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            del job, function, future  # Or the last call's arrays would live on.
