"""Builds a kernel's parameter: a `Call`, then its arrays, an exchange's pairs, and the axes."""

from collections.abc import Sequence
from typing import NamedTuple

from allreduce import _native
from allreduce.arrays import ArrayInfo
from allreduce.devices import layout

MAX_AXES = 32
MAX_LISTED_ARRAYS = 256

PAIR_BYTES: int = layout.Pair.SIZE
_CALL_BYTES: int = layout.Call.SIZE
_ARRAY_BYTES: int = layout.Array.SIZE
_AXIS_BYTES: int = layout.Axis.SIZE
_NOT_IN_THE_LIST = 1 << 63


class KernelView(NamedTuple):
    """How a kernel finds the elements of its arrays."""

    name: str  # A class of `array.h`.
    array_bytes: int  # The room in the parameter.


# A launch takes 4 KiB of parameters, and since CUDA 12.1 just under 32 KiB.
VIEWS = {
    "dense": KernelView("DenseView", 2 * _ARRAY_BYTES),
    "ragged": KernelView("RaggedView", _ARRAY_BYTES + _AXIS_BYTES),
    "dense rows": KernelView("DenseView", 3 * _ARRAY_BYTES),
    "flat": KernelView("StridedView", 2 * _ARRAY_BYTES + _AXIS_BYTES),
    "strided": KernelView("StridedView", 2 * (_ARRAY_BYTES + MAX_AXES * _AXIS_BYTES)),
    "feedback": KernelView("StridedView", 3 * (_ARRAY_BYTES + MAX_AXES * _AXIS_BYTES)),
    "list": KernelView("ListView", 4096 - _CALL_BYTES),
    "long list": KernelView("ListView", 32760 - _CALL_BYTES),
}


class Parameter(_native.Parameter):
    """The bytes that a kernel is launched with, and the places in them where addresses go.

    `call` is what a device takes, and `view` names the kernels that have room for it.
    """

    def __init__(
        self,
        template: layout.Struct,
        arrays: Sequence[ArrayInfo] = (),
        *,
        starts: Sequence[int] | None = None,
        part_count: int = 0,
        pairs: int = 0,
        has_feedback: bool = False,
    ) -> None:
        """`template` is a `Call` to copy.

        With `starts`, the arrays are a list, and begin at those units. Without, each is one part of
        `part_count` elements, or has such a segment for each rank. Feedback comes last.
        """
        axes, offsets = _pool_axes(arrays)
        entries_bytes = len(arrays) * _ARRAY_BYTES + pairs * PAIR_BYTES
        plain_view = "feedback" if has_feedback else "strided"
        self.view = plain_view if starts is None else _list_view(entries_bytes + len(axes))
        entries = (
            layout.Array(
                count=part_count if starts is None else array.count,
                first_unit=_NOT_IN_THE_LIST * bool(index) if starts is None else starts[index],
                axis_count=len(array.axes),
                is_stand_in=array.axes[-1][1] == 0,
                axes_offset=entries_bytes - index * _ARRAY_BYTES + offsets[index],
            )
            for index, array in enumerate(arrays)
        )
        content = b"".join([bytes(template), *map(bytes, entries), bytes(pairs * PAIR_BYTES), axes])
        nbytes = _CALL_BYTES + VIEWS[self.view].array_bytes + pairs * PAIR_BYTES
        super().__init__(content.ljust(nbytes, b"\0"))
        self.call.array_count, self.call.has_feedback = len(arrays), has_feedback


def _list_view(array_bytes: int) -> str:
    for view in ("list", "long list"):
        if array_bytes <= VIEWS[view].array_bytes:
            return view
    raise ValueError("the list's arrays have too many different strides; pass copies of some")


def _pool_axes(arrays: Sequence[ArrayInfo]) -> tuple[bytes, list[int]]:
    """Return the distinct runs of axes, and where each array's begins."""
    pool = bytearray()
    starts: dict[bytes, int] = {}
    offsets = []
    for array in arrays:
        if len(array.axes) > MAX_AXES:
            raise ValueError(f"the array has more than {MAX_AXES} strided axes; pass a copy")
        # No kernel reads the slowest extent, so all contiguous arrays share one axis.
        axes = (*array.axes[:-1], (0, array.axes[-1][1]))
        run = b"".join(bytes(layout.Axis(extent=extent, stride=stride)) for extent, stride in axes)
        if run not in starts:
            starts[run] = len(pool)
            pool += run
        offsets.append(starts[run])
    return bytes(pool), offsets
