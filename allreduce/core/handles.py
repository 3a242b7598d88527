"""What `allreduce_async` returns."""

from typing import TYPE_CHECKING, Any, Protocol

from allreduce import arrays
from allreduce.arrays import Library
from allreduce.group.monitor import Monitor
from allreduce.group.worker import Ticket

if TYPE_CHECKING:
    from allreduce.devices.side_streams import Event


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
        if self._ticket:
            self._ticket.wait()
        self._monitor.check()
        return self._array


class GpuHandle:
    def __init__(self, array: Any, library: Library, ended: "Event", monitor: Monitor) -> None:
        self._array = array
        self._library = library
        self._ended = ended
        self._monitor = monitor

    def done(self) -> bool:
        is_done = self._ended.has_passed()
        self._monitor.check()
        return is_done

    def wait(self) -> Any:
        current, _ = arrays.streams_for(self._library, arrays.place_of(self._array)[1], None)
        with self._ended.context:
            self._ended.hold_up(current)
        self._monitor.check()
        return self._array
