"""Keeps a pipeline's eager GPU calls in host order, whichever streams they are queued on."""

import contextlib
import ctypes
from collections import deque
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from allreduce.devices import layout, native
from allreduce.devices.cuda import GpuLaunch
from allreduce.devices.driver import Context, checked, raise_error

# Borrowed arrays share an event in batches: one each would cost small calls more than their launch.
_BATCH_ARRAYS = 64
_BATCH_BYTES = 16 << 20


class StreamOrder:
    def __init__(self, context: Context, log: int) -> None:
        """`log` is the address of this rank's log of calls."""
        self._context = context
        self._batch: dict[int, object] = {}
        self._batch_bytes = 0
        self._borrowed: deque[tuple[Any, object]] = deque()
        self._spare_events: list[Any] = []
        with context.aside():
            self._last_call = _new_event()
        self._queue = layout.Queue(context=context.handle, last_call=int(self._last_call), log=log)
        self._queue_address = ctypes.addressof(self._queue)
        self._native = native.queue()

    @property
    def has_captured(self) -> bool:
        return bool(self._queue.has_captured)

    def queue_kernel(self, launch: GpuLaunch, stream: int) -> None:
        """Queue a call that is one kernel, and log it unless it is being captured."""
        if status := self._native.queue_kernel(self._queue_address, launch.on(stream), stream):
            raise_error(status)

    @contextlib.contextmanager
    def queue_call(self, stream: int) -> Iterator[bool]:
        """Make one call of whatever is queued inside. Yields whether the stream is capturing."""
        with self._context:
            if status := self._native.queue_enter(self._queue_address, stream):
                raise_error(status)
            try:
                yield bool(self._queue.is_capturing)
            finally:
                status = self._native.queue_leave(self._queue_address, stream)
            if status:
                raise_error(status)

    def keep_until_done(self, array: Any, stream: int) -> None:
        """Keep the array of the call just queued alive at least until that call has ended.

        An allocator reuses memory in the order of the array's own stream, and knows of no other.
        """
        if self._queue.is_capturing or id(array) in self._batch:
            return
        self._batch[id(array)] = array
        self._batch_bytes += array.nbytes
        if len(self._batch) < _BATCH_ARRAYS and self._batch_bytes < _BATCH_BYTES:
            return
        with self._context.aside():
            self._return_borrowed()
            event = self._spare_events.pop() if self._spare_events else _new_event()
            checked(cu.cuEventRecord(event, stream))
        self._borrowed.append((event, self._batch))
        self._batch, self._batch_bytes = {}, 0

    def is_idle(self) -> bool:
        """Whether every eager call has ended."""
        with self._context.aside():
            idle = _has_passed(self._last_call)
            self._return_borrowed()
        if idle:
            self._batch, self._batch_bytes = {}, 0
        return idle

    def is_stream_idle(self, stream: int) -> bool:
        with self._context.aside():
            return _is_ready(cu.cuStreamQuery(stream))

    def finish_replays(self) -> None:
        """Block until the GPU is idle: graphs may be replaying on streams that we never saw."""
        with self._context:
            checked(cu.cuCtxSynchronize())

    def close(self) -> None:
        with self._context.aside():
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
