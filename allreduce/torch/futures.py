"""The futures of works on the CPU, and the threads that complete them."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from allreduce.bootstrap.waiting import DaemonTask, Future, is_on_own_thread
from allreduce.torch.compat import runtime

MAX_THREADS = 8  # And as many again for the futures that callbacks make.
_POLL_SECONDS = 0.002


class CpuFutures:
    """Makes futures, and keeps track of their callbacks.

    A thread waits for each future's work, and runs its callbacks, which may make calls and wait.
    Receives end in any order, so while all those threads are busy, one more polls the other works.
    """

    def __init__(self, orders_calls: bool) -> None:
        """`orders_calls`: whether its owner will `let_callbacks_end` before each call."""
        self.callbacks: list[Future] = []  # For each future whose callbacks may not have ended.
        self._orders_calls = orders_calls
        self._lock = threading.Lock()
        self._threads = 0
        self._is_polling = False
        self._queued: dict[WorkFuture, None] = {}  # Those without a thread, in their order.

    def of(self, work: dist.Work) -> torch.futures.Future:
        is_completed = work.is_completed()
        future = torch.futures.Future() if is_completed else WorkFuture(work, self)
        # Python would turn an error in the future itself into a plain RuntimeError.
        runtime.set_unwrap_func(future, lambda _: work.wait())
        if is_completed:
            future.set_result(work.result())
            return future
        if runtime.current_graph_task_id() >= 0:
            # DDP reads its futures in C++, so the backward pass must raise the fault for them.
            runtime.call_after_backward(work.wait)
        with self._lock:
            if self._threads < MAX_THREADS * (1 + is_on_own_thread()):
                DaemonTask(functools.partial(self._serve, future))
                self._threads += 1
                return future
            self._queued[future] = None
            if not self._is_polling:
                DaemonTask(self._poll)
                self._is_polling = True
        return future

    def expect_callback(self, outcome: Future) -> None:
        if self._orders_calls and not outcome.is_done:
            self.callbacks.append(outcome)

    def let_callbacks_end(self) -> None:
        """Wait for the callbacks before a call, or ranks would differ in their order of calls."""
        while self.callbacks and not is_on_own_thread():
            self.callbacks.pop().wait()

    def _serve(self, future: "WorkFuture") -> None:
        while True:
            future.complete()
            with self._lock:
                if not self._queued:
                    self._threads -= 1
                    return
                del self._queued[future := next(iter(self._queued))]

    def _poll(self) -> None:
        while True:
            with self._lock:
                if not (queued := list(self._queued)):
                    self._is_polling = False
                    return
            for future in filter(WorkFuture.has_ended, queued):
                with self._lock:
                    if future not in self._queued:
                        continue
                    del self._queued[future]
                future.complete()
            time.sleep(_POLL_SECONDS)


class WorkFuture(torch.futures.Future):  # type: ignore[misc]
    """The future of a work that has yet to end."""

    def __init__(self, work: dist.Work, futures: CpuFutures) -> None:
        super().__init__()
        self._work = work
        self._futures = futures
        self._outcome = Future()

    def complete(self) -> None:
        """Wait for the work, and run the callbacks."""

        def wait_and_set() -> None:
            try:
                self._work.wait()
            finally:  # Whoever reads the future waits again, and so gets what this wait raised.
                self.set_result(self._work.result())

        self._outcome.fulfil(wait_and_set)

    def has_ended(self) -> bool:
        try:
            return bool(self._work.is_completed())
        except Exception:  # The work raises it again for whoever reads the future.
            return True

    def then(self, callback: Callable[[Any], Any]) -> torch.futures.Future:
        self._futures.expect_callback(self._outcome)
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._futures.expect_callback(self._outcome)
        super().add_done_callback(callback)
