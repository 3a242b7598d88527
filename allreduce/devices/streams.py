"""Keeps a pipeline's eager GPU calls in host order, whichever streams they are queued on."""

from collections import deque
from typing import Any

from cuda.bindings import driver as cu

from allreduce.devices.driver import Context, checked

_PER_THREAD_STREAM = 2  # One handle for a different stream in each thread.


class StreamOrder:
    """`is_capturing`, `follow` and `record` need the context to be current."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._last_stream: int | None = None
        self._borrowed: deque[tuple[Any, object]] = deque()
        self._spare_events: list[Any] = []
        self.has_captured = False
        with context.aside():
            self._last_call = _new_event()

    def is_capturing(self, stream: int) -> bool:
        capturing = bool(checked(cu.cuStreamIsCapturing(stream)))
        self.has_captured |= capturing
        return capturing

    def follow(self, stream: int) -> None:
        """Order what is next queued on `stream` after the last call."""
        if stream != self._last_stream or stream == _PER_THREAD_STREAM:
            checked(cu.cuStreamWaitEvent(stream, self._last_call, 0))
            self._last_stream = stream

    def record(self, stream: int, borrowed: object = None) -> None:
        """Note the end of a call, and keep the array `borrowed` alive until then.

        An allocator reuses memory in the order of the array's own stream, and knows of no other.
        """
        checked(cu.cuEventRecord(self._last_call, stream))
        if self._borrowed or borrowed is not None:
            with self.context.aside():
                self._return_borrowed()
                if borrowed is not None:
                    event = self._spare_events.pop() if self._spare_events else _new_event()
                    checked(cu.cuEventRecord(event, stream))
                    self._borrowed.append((event, borrowed))

    def is_idle(self) -> bool:
        """Whether every eager call has ended."""
        with self.context.aside():
            idle = _has_passed(self._last_call)
            self._return_borrowed()
        return idle

    def is_stream_idle(self, stream: int) -> bool:
        with self.context.aside():
            return _is_ready(cu.cuStreamQuery(stream))

    def finish_replays(self) -> None:
        """Block until the GPU is idle: graphs may be replaying on streams that we never saw."""
        with self.context:
            checked(cu.cuCtxSynchronize())

    def close(self) -> None:
        with self.context.aside():
            for event in (self._last_call, *self._spare_events, *dict(self._borrowed)):
                cu.cuEventDestroy(event)
        self._borrowed.clear()

    def _return_borrowed(self) -> None:
        while self._borrowed and _has_passed(self._borrowed[0][0]):
            self._spare_events.append(self._borrowed.popleft()[0])


def _new_event() -> Any:
    return checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


def _has_passed(event: Any) -> bool:
    return _is_ready(cu.cuEventQuery(event))


def _is_ready(result: tuple[Any, ...]) -> bool:
    if result[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
        return False
    checked(result)
    return True
