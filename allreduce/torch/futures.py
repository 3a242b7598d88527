"""The futures of calls on CPU tensors."""

from collections.abc import Callable
from typing import Any

import torch

from allreduce.bootstrap.waiting import DaemonTask, is_on_own_thread


class Futures:
    """Each is completed by a thread of its own, since its callbacks may make calls and wait."""

    def __init__(self) -> None:
        self.callbacks: list[DaemonTask] = []  # The threads that may still be running some.

    def of(self, work: Any) -> Any:
        future = _Future(self.callbacks)
        # Python would turn an error in the future itself into a plain RuntimeError.
        future._set_unwrap_func(lambda _: work.wait())
        if work.is_completed():
            future.set_result(work.result())
            return future
        if torch._C._current_graph_task_id() >= 0:
            # DDP reads its futures in C++, so the backward pass must raise the fault for them.
            torch.autograd.Variable._execution_engine.queue_callback(work.wait)
        future.complete_after(work)
        return future

    def let_callbacks_end(self) -> None:
        """Before a call: theirs come first, or each rank would have an order of its own."""
        while self.callbacks and not is_on_own_thread():
            self.callbacks.pop().wait()


class _Future(torch.futures.Future):  # type: ignore[misc]
    def __init__(self, callbacks: list[DaemonTask]) -> None:
        super().__init__()
        self._callbacks = callbacks
        self._daemon_task: DaemonTask | None = None

    def complete_after(self, work: Any) -> None:
        def complete() -> None:
            try:
                work.wait()
            finally:  # Whoever reads the future waits again, and so gets what this wait raised.
                self.set_result(work.result())

        self._daemon_task = DaemonTask(complete)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        self._expect_callback()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._expect_callback()
        super().add_done_callback(callback)

    def _expect_callback(self) -> None:
        if self._daemon_task:
            self._callbacks.append(self._daemon_task)
