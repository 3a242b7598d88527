"""A thread that makes calls in order.

It is no executor: Python waits for those at exit, before a stuck call could be aborted, and Ctrl-C
in a wait for their futures can leave a lock held for ever.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any

_NAP_SECONDS = 0.05


class OwnThread(threading.Thread):
    """A thread of the package's, and not of the program's."""


def is_on_own_thread() -> bool:
    return isinstance(threading.current_thread(), OwnThread)


class Ticket:
    """The outcome of a call on a worker."""

    def __init__(self) -> None:
        self.is_done = False
        self.result: Any = None
        self.error: BaseException | None = None
        self._bell = threading.Lock()
        self._bell.acquire()

    def wait(self) -> None:
        # Each waiter passes the bell on. If Ctrl-C keeps one from it, the rest wake from a nap.
        while not self.is_done:
            if self._bell.acquire(timeout=_NAP_SECONDS):
                self._bell.release()

    def fulfil(self, function: Callable[[], Any]) -> None:
        try:
            self.result = function()
        except BaseException as error:
            self.error = error
        self.is_done = True
        self._bell.release()


class Worker:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Ticket, Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = OwnThread(target=self._run, name="allreduce-worker", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], Any]) -> Ticket:
        ticket = Ticket()
        self._jobs.put((ticket, function))
        return ticket

    def stop(self) -> None:
        """Finish the calls, and end the thread."""
        self._jobs.put(None)
        self._thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            Ticket.fulfil(*job)
            del job  # Or the last call's arrays would live on.
