"""Builds a kernel's parameter: a `Call`, then its arrays, then their axes."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from allreduce.arrays import ArrayInfo
from allreduce.devices import layout

MAX_AXES = 32
MAX_LISTED_ARRAYS = 256

_CALL_BYTES = ctypes.sizeof(layout.Call)
_ARRAY_BYTES = ctypes.sizeof(layout.Array)
_AXIS_BYTES = ctypes.sizeof(layout.Axis)
_NOT_IN_THE_LIST = 1 << 63


class KernelView(NamedTuple):
    """How a kernel finds the elements of its arrays."""

    name: str  # A class of `array.h`.
    array_bytes: int  # The room in the parameter.


# A launch takes 4 KiB of parameters, and since CUDA 12.1 just under 32 KiB.
VIEWS = {
    "dense": KernelView("DenseView", _ARRAY_BYTES + _AXIS_BYTES),
    "ragged": KernelView("RaggedView", _ARRAY_BYTES + _AXIS_BYTES),
    "dense rows": KernelView("DenseView", 3 * _ARRAY_BYTES),
    "strided": KernelView("StridedView", 2 * (_ARRAY_BYTES + MAX_AXES * _AXIS_BYTES)),
    "list": KernelView("ListView", 4096 - _CALL_BYTES),
    "long list": KernelView("ListView", 32760 - _CALL_BYTES),
}


class Parameter:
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
    ) -> None:
        """`template` is a `Call` to copy.

        With `starts`, the arrays are a list, and begin at those units. Without, each is one part of
        `part_count` elements, or has such a segment for each rank.
        """
        axes, offsets = _pool_axes(arrays)
        entries_bytes = len(arrays) * _ARRAY_BYTES
        self.view = "strided" if starts is None else _list_view(entries_bytes + len(axes))
        memory = bytearray(template) + bytes(entries_bytes) + axes
        memory = memory.ljust(_CALL_BYTES + VIEWS[self.view].array_bytes, b"\0")
        self.call = layout.Call.from_buffer(memory)
        self.call.array_count = len(arrays)
        self._first = layout.Array.from_buffer(memory, _CALL_BYTES)
        self._bases = np.ndarray(len(arrays), np.uint64, memory, _CALL_BYTES, (_ARRAY_BYTES,))
        for index, array in enumerate(arrays):
            entry = layout.Array.from_buffer(memory, _CALL_BYTES + index * _ARRAY_BYTES)
            entry.count, entry.axis_count = array.count, len(array.axes)
            entry.axes_offset = entries_bytes - index * _ARRAY_BYTES + offsets[index]
            if starts is not None:
                entry.first_unit = starts[index]
            else:
                entry.count, entry.first_unit = part_count, _NOT_IN_THE_LIST if index else 0

    def set_pointers(self, addresses: Sequence[int]) -> None:
        """Point the next launch at these arrays."""
        if len(addresses) == 1:
            self._first.base = addresses[0]
        else:
            self._bases[:] = addresses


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
        run = bytes((layout.Axis * len(axes))(*axes))
        if run not in starts:
            starts[run] = len(pool)
            pool += run
        offsets.append(starts[run])
    return bytes(pool), offsets
