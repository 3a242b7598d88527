"""Streams of our own, which fork from a caller's stream and join it again."""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

from cuda.bindings import driver as cu

from allreduce.devices.driver import Context, checked, has_passed, new_event
from allreduce.interrupts import uninterrupted


class Event:
    """Its methods need the context of their stream to be current."""

    def __init__(self, context: Context) -> None:
        self.context = context
        with context.aside():
            self._event = new_event()
        context.release_with(self, cu.cuEventDestroy, self._event)

    def record(self, stream: int) -> None:
        checked(cu.cuEventRecord(self._event, stream))

    def hold_up(self, stream: int) -> None:
        """Make a stream wait for what was last recorded."""
        checked(cu.cuStreamWaitEvent(stream, self._event, 0))

    def has_passed(self) -> bool:
        with self.context.aside():
            return has_passed(self._event)


class SideStreams:
    """`home` is given for a caller's stream on another GPU, and is side streams of that GPU."""

    def __init__(self, context: Context, count: int) -> None:
        self.context = context
        self._count = count
        self._event = self.new_event()
        self._loans: deque[tuple[weakref.ref[object], Event]] = deque()
        # A stream that has joined a capture stays in it to its end, and no eager call can use it.
        self._streams: dict[bool, list[int]] = {}

    def is_capturing(self, stream: int) -> bool:
        with self.context:
            return bool(checked(cu.cuStreamIsCapturing(stream)))

    def context_of(self, stream: int) -> int:
        """A default stream is that of our own context."""
        with self.context.aside():
            return int(checked(cu.cuStreamGetCtx(stream)))

    def fork(self, stream: int, home: Self | None = None) -> Sequence[int]:
        """Return the side streams, ordered after all that `stream` holds."""
        home = home or self
        is_capturing = home.is_capturing(stream)
        if is_capturing not in self._streams:
            self._streams[is_capturing] = [uninterrupted(self._create) for _ in range(self._count)]
        sides = self._streams[is_capturing]
        home._pass_on(stream, self, sides)
        return sides

    def join(self, stream: int, sides: Sequence[int], home: Self | None = None) -> None:
        for side in sides:
            self._pass_on(side, home or self, [stream])

    def new_event(self) -> Event:
        return uninterrupted(Event, self.context)

    def lend_event(self, holder: object) -> Event:
        """Return an event that is lent to nobody else while `holder` lives.

        Destroying one for each call would take a finalizer, in which Ctrl-C is lost.
        """
        loans = self._loans
        is_returned = loans and loans[0][0]() is None
        event = loans.popleft()[1] if is_returned else self.new_event()
        loans.rotate(0 if is_returned else -1)
        loans.append((weakref.ref(holder), event))
        return event

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """This needs the context to be current."""
        if nbytes:
            checked(cu.cuMemcpyAsync(target, source, nbytes, stream))

    def _pass_on(self, stream: int, other: Self, their_streams: Sequence[int]) -> None:
        with self.context:
            self._event.record(stream)
        with other.context:
            for waiting in their_streams:
                self._event.hold_up(waiting)

    def _create(self) -> int:
        # At the highest priority, so that no peer waits while this GPU works through other kernels.
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        with self.context.aside():
            highest = checked(cu.cuCtxGetStreamPriorityRange())
            stream: Any = checked(cu.cuStreamCreateWithPriority(flags, highest))
        self.context.release_with(self, cu.cuStreamDestroy, stream)
        return int(stream)
