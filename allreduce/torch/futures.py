"""The futures of calls on CPU tensors, which a thread completes."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from allreduce.group.worker import Ticket, Worker, is_on_own_thread


class Herald:
    """Not the pipeline's own thread, because a future's callbacks may make calls and wait."""

    def __init__(self) -> None:
        self.callbacks: Ticket | None = None  # Ends after all that have been added so far.
        self._worker: Worker | None = None

    def future_of(self, work: Any) -> Any:
        future = _Future(self._expect_callback)
        # Python would turn an error in the future itself into a plain RuntimeError.
        future._set_unwrap_func(lambda _: work.wait())
        if is_on_own_thread() or work.is_completed():
            _complete(future, work)
            return future
        if torch._C._current_graph_task_id() >= 0:
            # DDP reads its futures in C++, so the backward pass must raise the fault for them.
            torch.autograd.Variable._execution_engine.queue_callback(work.wait)
        self._worker = self._worker or Worker()
        self._worker.submit(functools.partial(_complete, future, work))
        return future

    def let_callbacks_end(self) -> None:
        """Before a call: theirs come first, or each rank would have an order of its own."""
        if self.callbacks and not is_on_own_thread():
            self.callbacks.wait()
            self.callbacks = None

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()
            self._worker = None

    def _expect_callback(self) -> None:
        if self._worker and not is_on_own_thread():
            self.callbacks = self._worker.submit(lambda: None)


class _Future(torch.futures.Future):  # type: ignore[misc]
    def __init__(self, expect_callback: Callable[[], None]) -> None:
        super().__init__()
        self._expect_callback = expect_callback

    def then(self, callback: Callable[[Any], Any]) -> Any:
        self._expect_callback()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._expect_callback()
        super().add_done_callback(callback)


def _complete(future: Any, work: Any) -> None:
    """Whoever reads the future waits again, and so gets what this wait raises."""
    try:
        work.wait()
    finally:
        future.set_result(work.result())
