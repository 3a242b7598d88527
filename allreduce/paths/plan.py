"""What a path prepares once for each form of call."""

from typing import Any, Protocol

from allreduce.arrays import ArrayInfo
from allreduce.devices import layout
from allreduce.group.signatures import make_header


class Plan(Protocol):
    header: bytes
    checks_itself: bool  # Whether its kernel compares the ranks' headers.
    capturable: bool

    def run(self, address: int, stream: int, alike: bool) -> None:
        """Reduce the array at `address`. `alike`: every rank is known to have this very header."""


class AlonePlan:
    """In a world of one, every reduction of an array is the array."""

    header = make_header("allreduce")
    checks_itself = True
    capturable = True

    def run(self, address: int, stream: int, alike: bool) -> None:
        pass


def describe_array(call: Any, array: ArrayInfo) -> None:
    """Write an array's count and strides into a kernel's parameter."""
    if len(array.axes) > layout.MAX_AXES:
        raise ValueError(f"the array has more than {layout.MAX_AXES} strided axes; pass a copy")
    call.array.count = array.count
    call.array.axis_count = len(array.axes)
    call.array.axes[: len(array.axes)] = array.axes
