"""What `allreduce_async` returns."""

from typing import TYPE_CHECKING, Any, Protocol

from allreduce import arrays
from allreduce.arrays import Library
from allreduce.group.monitor import Monitor
from allreduce.group.worker import Ticket
from allreduce.interrupts import guarded

if TYPE_CHECKING:
    from allreduce.devices.side_streams import SideStreams


class Handle(Protocol):
    """A call that runs beside the caller's work. Both methods raise a fault that is known."""

    def done(self) -> bool:
        """Whether the call has ended. This never blocks."""

    def wait(self) -> Any:
        """Order the current stream after the call, or on the CPU block until it has ended.

        Returns the array.
        """


class CpuHandle:
    def __init__(self, array: Any, ticket: Ticket | None, monitor: Monitor) -> None:
        """`ticket` is None for a call that has been made already."""
        self._array = array
        self._ticket = ticket
        self._monitor = monitor

    def done(self) -> bool:
        is_done = self._ticket is None or self._ticket.is_done
        self._monitor.check()
        return is_done

    def wait(self) -> Any:
        self._monitor.require_own_process()
        if self._ticket:
            self._ticket.wait()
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
        current, _ = arrays.streams_for(self._library, arrays.place_of(self._array)[1], None)
        with self.ended.context:
            self.ended.hold_up(current)
