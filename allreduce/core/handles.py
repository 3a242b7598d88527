"""What `allreduce_async` returns."""

import concurrent.futures
from typing import TYPE_CHECKING, Any, Protocol

from allreduce import arrays
from allreduce.arrays import Library
from allreduce.group.monitor import Monitor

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
    def __init__(
        self, array: Any, future: concurrent.futures.Future[Any] | None, monitor: Monitor
    ) -> None:
        """`future` is None for a call that has been made already."""
        self._array = array
        self._futures = [future] if future else []
        self._monitor = monitor

    def done(self) -> bool:
        is_done = all(future.done() for future in self._futures)
        self._monitor.check()
        return is_done

    def wait(self) -> Any:
        concurrent.futures.wait(self._futures)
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
