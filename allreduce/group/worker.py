"""A thread that makes calls in order.

It is no executor: Python waits for those at exit, before a stuck call could be aborted, and Ctrl-C
in a wait for their futures can leave a lock held for ever.
"""

import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from allreduce.errors import SetupError
from allreduce.interrupts import deliver_interrupt

_NAP_SECONDS = 0.05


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


class Ticket:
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
            if self._bell.acquire(timeout=_NAP_SECONDS):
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
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Ticket, Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = OwnThread("worker", self._run)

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
