"""What `allreduce_async` returns."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from allreduce.arrays import Array, Stream
from allreduce.bootstrap.waiting import Future
from allreduce.fault.monitor import Monitor

if TYPE_CHECKING:
    from allreduce.devices.streams import SideStreams


class Handle(Protocol):
    """A call that runs beside the caller's work. Both methods raise a fault that is known."""

    def done(self) -> bool:
        """Whether the call has ended. This never blocks."""

    def wait(self) -> Array:
        """Order the current stream after the call, or on the CPU block until it has ended.

        Returns the array.
        """


class CpuHandle:
    """A call on the rank's worker thread. It has no future if it was made at once."""

    def __init__(self, array: Array, future: Future | None, monitor: Monitor) -> None:
        self._array = array
        self._future = future
        self._monitor = monitor

    def done(self) -> bool:
        is_done = self._future is None or self._future.is_done
        self._monitor.check()
        return is_done

    def wait(self) -> Array:
        self._monitor.require_own_process()
        if self._future:
            self._future.wait()
        self._monitor.check()
        return self._array


class GpuHandle:
    """A call that has just been queued on a side stream of the arrays' GPU."""

    def __init__(
        self,
        array: Array,
        current_stream: Callable[[], Stream],
        streams: "SideStreams",
        side: Stream,
        monitor: Monitor,
    ) -> None:
        self._array = array
        self._current_stream = current_stream
        self._monitor = monitor
        self._ended = streams.lend_event(self)
        self._ended.record(side)

    def done(self) -> bool:
        self._monitor.require_own_process()
        is_done = self._ended.has_passed()
        self._monitor.check()
        return is_done

    def wait(self) -> Array:
        self._monitor.require_own_process()
        self._ended.wait(self._current_stream())
        self._monitor.check()
        return self._array
