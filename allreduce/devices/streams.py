"""Events, our side streams, and the order of a rank's GPU calls across streams."""

import contextlib
import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from cuda.bindings import driver as cu

from allreduce.arrays import Array, Stream
from allreduce.devices import layout, native
from allreduce.devices.cuda import GpuLaunch
from allreduce.devices.driver import (
    Context,
    checked,
    has_passed,
    is_ready,
    new_event,
    require_success,
)
from allreduce.interrupts import uninterrupted


class Event:
    """A CUDA event of one GPU. Its methods leave the caller's context as it was."""

    def __init__(self, context: Context) -> None:
        self._context, self._native = context, native.queue()
        with context.aside():
            self._handle = int(new_event())
        context.release_with(self, cu.cuEventDestroy, self._handle)

    def record(self, stream: Stream) -> None:
        require_success(self._native.record_event(self._context.handle, self._handle, stream))

    def wait(self, stream: Stream, context: Context | None = None) -> None:
        """Make a stream wait for what was last recorded. `context` is for one of another GPU."""
        owner = context or self._context
        require_success(self._native.wait_event(owner.handle, self._handle, stream))

    def link(self, source: Stream, target: Stream, context: Context) -> None:
        """Make `target`, whose context may be another GPU's, wait for all that `source` holds."""
        own, link = self._context.handle, self._native.link_streams
        require_success(link(own, self._handle, source, context.handle, target))

    def has_passed(self) -> bool:
        return is_ready(self._native.query_event(self._context.handle, self._handle))


class SideStreams:
    """Streams that fork from a caller's stream, and join it again: the package's one way to do so.

    For a caller's stream on another GPU, `home` is the side streams of that GPU.
    """

    def __init__(self, context: Context, count: int = 1, adopted: Stream | None = None) -> None:
        self.context = context
        self._count, self._adopted = count, adopted
        self._event = self.new_event()
        self._loans: dict[weakref.ref[object], Event] = {}
        self._ended_loans: list[weakref.ref[object]] = []
        # A stream that has joined a capture stays in it to its end, and no eager call can use it.
        self._streams: dict[bool, list[Stream]] = {}

    @classmethod
    def adopting(cls, gpu: int, stream: Stream) -> Self:
        """Return side streams that consist of another library's one stream."""
        return cls(Context(checked(cu.cuDeviceGet(gpu))), adopted=stream)

    def is_capturing(self, stream: Stream) -> bool:
        status, find = ctypes.c_uint32(), native.queue().capture_status
        require_success(find(self.context.handle, stream, ctypes.byref(status)))
        return bool(status)

    def context_of(self, stream: Stream) -> int:
        """Return the handle of a stream's context. A default stream is that of our own."""
        with self.context.aside():
            return int(checked(cu.cuStreamGetCtx(stream)))

    def fork(self, stream: Stream, home: Self | None = None) -> Sequence[Stream]:
        """Return the side streams, ordered after all that `stream` holds."""
        home = home or self
        sides = [self._adopted] if self._adopted else self._own(home.is_capturing(stream))
        for side in sides:
            home._event.link(stream, side, self.context)
        return sides

    def join(self, stream: Stream, sides: Sequence[Stream], home: Self | None = None) -> None:
        """Order `stream` after all that the side streams hold."""
        for side in sides:
            self._event.link(side, stream, (home or self).context)

    def new_event(self) -> Event:
        return uninterrupted(Event, self.context)

    def lend_event(self, holder: object) -> Event:
        """Return an event that is lent to nobody else while `holder` lives.

        Destroying one for each call would take a finalizer, in which Ctrl-C is lost.
        """
        ended = self._ended_loans
        event = self._loans.pop(ended.pop()) if ended else self.new_event()
        self._loans[weakref.ref(holder, ended.append)] = event  # That callback runs no Python.
        return event

    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        """Queue a copy. This needs the context to be current."""
        if nbytes:
            checked(cu.cuMemcpyAsync(target, source, nbytes, stream))

    def _own(self, is_capturing: bool) -> Sequence[Stream]:
        if is_capturing not in self._streams:
            self._streams[is_capturing] = [uninterrupted(self._create) for _ in range(self._count)]
        return self._streams[is_capturing]

    def _create(self) -> Stream:
        # At the highest priority, so that no peer waits while this GPU works through other kernels.
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        with self.context.aside():
            highest = checked(cu.cuCtxGetStreamPriorityRange())
            stream: Any = checked(cu.cuStreamCreateWithPriority(flags, highest))
        self.context.release_with(self, cu.cuStreamDestroy, stream)
        return int(stream)


# Borrowed arrays share an event in batches: one each would cost small calls more than their launch.
_BATCH_ARRAYS = 64
_BATCH_BYTES = 16 << 20


class StreamOrder:
    """Keeps a rank's GPU calls in host order, whichever streams they are queued on."""

    def __init__(self, context: Context, log: int) -> None:
        """`log` is the address of this rank's log of calls."""
        self.context = context
        self._batch: dict[int, object] = {}
        self._batch_bytes = 0
        self._borrowed: deque[tuple[Any, object]] = deque()
        self._spare_events: list[Any] = []
        self._events: list[Any] = []
        self._last_call, self._last_captured_call = self._new_event(), self._new_event()
        self._queue = layout.Queue(
            context=context.handle,
            last_call=int(self._last_call),
            last_captured_call=int(self._last_captured_call),
            log=log,
        )
        self._queue_address = ctypes.addressof(self._queue)
        self._native = native.queue()

    @property
    def has_captured(self) -> bool:
        return bool(self._queue.has_captured)

    def queue_kernel(self, launch: GpuLaunch, stream: Stream) -> None:
        """Queue a call that is one kernel, and log it unless it is being captured."""
        if status := self._native.queue_kernel(self._queue_address, launch.on(stream), stream):
            require_success(status)  # Called only on failure, which spares warm calls a frame.

    def enter(self, stream: Stream) -> bool:
        """Begin a call on a stream, and return whether it is capturing."""
        require_success(self._native.queue_enter(self._queue_address, stream))
        return bool(self._queue.is_capturing)

    def leave(self, stream: Stream) -> None:
        require_success(self._native.queue_leave(self._queue_address, stream))

    def queue_call(self, stream: Stream, queue: Callable[[bool], object]) -> None:
        """Make one call of what a function queues. It is told whether the stream is capturing."""
        with self.context:
            is_capturing = self.enter(stream)
            try:
                queue(is_capturing)
                self.leave(stream)
            except BaseException:  # What was queued must still be waited for.
                self._native.queue_leave(self._queue_address, stream)
                raise

    @contextlib.contextmanager
    def own_capture(self) -> Iterator[None]:
        """Capture a graph whose replays are queued as calls, so that no wait need look for them."""
        had_captured = self._queue.has_captured
        try:
            yield
        finally:
            self._queue.has_captured = had_captured

    def keep_until_done(self, arrays: Iterable[Array], stream: Stream) -> None:
        """Keep the arrays of the call just queued alive at least until that call has ended.

        An allocator reuses memory in the order of the array's own stream, and knows of no other.
        """
        if self._queue.is_capturing:
            return
        for array in arrays:
            if id(array) not in self._batch:
                self._batch[id(array)] = array
                self._batch_bytes += array.nbytes
        if len(self._batch) < _BATCH_ARRAYS and self._batch_bytes < _BATCH_BYTES:
            return
        with self.context.aside():
            self._return_borrowed()
            event = (
                spares.pop() if (spares := self._spare_events) else uninterrupted(self._new_event)
            )
            checked(cu.cuEventRecord(event, stream))
        self._borrowed.append((event, self._batch))
        self._batch, self._batch_bytes = {}, 0

    def is_idle(self) -> bool:
        """Whether every eager call has ended."""
        with self.context.aside():
            idle = has_passed(self._last_call)
            self._return_borrowed()
        if idle:
            self._batch, self._batch_bytes = {}, 0
        return idle

    def is_stream_idle(self, stream: Stream) -> bool:
        """Whether all that a stream holds has ended."""
        return is_ready(self._native.query_stream(self.context.handle, stream))

    def finish_replays(self) -> None:
        """Block until the GPU is idle: graphs may be replaying on streams that we never saw."""
        with self.context:
            checked(cu.cuCtxSynchronize())

    def close(self) -> None:
        with self.context.aside():
            while self._events:
                cu.cuEventDestroy(self._events.pop())
        self._borrowed.clear()

    def _new_event(self) -> Any:
        with self.context.aside():
            self._events.append(new_event())
        return self._events[-1]

    def _return_borrowed(self) -> None:
        while self._borrowed and has_passed(self._borrowed[0][0]):
            self._spare_events.append(self._borrowed.popleft()[0])
