"""What `allreduce_async` returns."""

from typing import TYPE_CHECKING, Any, Protocol

from allreduce import arrays
from allreduce.arrays import Library
from allreduce.bootstrap.waiting import Future
from allreduce.fault.monitor import Monitor
from allreduce.interrupts import guarded

if TYPE_CHECKING:
    from allreduce.devices.streams import SideStreams


class Handle(Protocol):
    """A call that runs beside the caller's work. Both methods raise a fault that is known."""

    def done(self) -> bool:
        """Whether the call has ended. This never blocks."""

    def wait(self) -> Any:
        """Order the current stream after the call, or on the CPU block until it has ended.

        Returns the array.
        """


class CpuHandle:
    def __init__(self, array: Any, future: Future | None, monitor: Monitor) -> None:
        """`future` is None for a call that has been made already."""
        self._array = array
        self._future = future
        self._monitor = monitor

    def done(self) -> bool:
        is_done = self._future is None or self._future.is_done
        self._monitor.check()
        return is_done

    def wait(self) -> Any:
        self._monitor.require_own_process()
        if self._future:
            self._future.wait()
        self._monitor.check()
        return self._array


class GpuHandle:
    def __init__(self, array: Any, library: Library, side: "SideStreams", monitor: Monitor) -> None:
        """The caller records `ended` after the call."""
        self._array = array
        self._library = library
        self.ended = side.lend_event(self)
        self._monitor = monitor

    def done(self) -> bool:
        self._monitor.require_own_process()
        is_done = guarded(self.ended.has_passed)
        self._monitor.check()
        return is_done

    def wait(self) -> Any:
        self._monitor.require_own_process()
        guarded(self._hold_up_current_stream)
        self._monitor.check()
        return self._array

    def _hold_up_current_stream(self) -> None:
        current, _ = arrays.streams_for(self._library, arrays.locate(self._array)[1], None)
        with self.ended.context:
            self.ended.wait_event(current)
