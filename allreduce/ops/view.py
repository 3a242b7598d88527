"""`TensorView`: an operand without its memory, which is all that shape rules and plans see."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from allreduce.arrays import ceil_div
from allreduce.dtypes import ITEMSIZES
from allreduce.quant import FORMATS

Shape = tuple[int, ...]

NUMBER = "number"  # The dtype of a Python number, whose F32 bits travel in place of an address.
PACK_BYTES = 16  # A *pack* is the elements that a thread moves with one instruction.
_ITEMSIZES = {**ITEMSIZES, "uint16": 2, **{name: block.nbytes for name, block in FORMATS.items()}}

# A *slot* is an index into a call's addresses: its result's, its operands', its scratch memory's,
# and 0.
RESULT, SCRATCH, NOWHERE = 0, -2, -1


class TensorView(NamedTuple):
    """The dtype and layout of an operand, which lies `offset` bytes after the address in `slot`.

    Strides count bytes. A quantised view's shape counts values, and its last stride is that of its
    blocks.
    """

    dtype: str
    shape: Shape = ()
    strides: Shape = ()
    slot: int = NOWHERE
    offset: int = 0
    alignment: int = PACK_BYTES  # Of the first element.

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_quantized(self) -> bool:
        return self.dtype in FORMATS

    @property
    def itemsize(self) -> int:
        return _ITEMSIZES[self.dtype]

    @property
    def row_alignment(self) -> int:
        """The alignment that the first elements of all rows have."""
        pitches = zip(self.shape[:-1], self.strides, strict=False)
        return math.gcd(self.alignment, *(stride for extent, stride in pitches if extent > 1))

    def is_packed(self, width: int) -> bool:
        """Whether the rows consist of whole, aligned packs of this many elements."""
        return (
            self.shape[-1] % width == 0
            and self.strides[-1] == self.itemsize
            and self.row_alignment % min(PACK_BYTES, width * self.itemsize) == 0
        )

    def select(self, axes: Iterable[int | None]) -> "TensorView":
        """Keep these axes, in this order, and the first element of the rest. None is a new axis."""
        pairs = [
            (1, 0) if each is None else (self.shape[each], self.strides[each]) for each in axes
        ]
        return self._with_axes(pairs)

    def without_last(self, count: int = 1, *, then: int = 0) -> "TensorView":
        """Drop the last axes, and `then` add some of extent 1."""
        return self.select([*range(self.ndim - count), *[None] * then])

    def slice(self, axis: int, start: int, stop: int) -> "TensorView":
        moved = start * self.strides[axis]
        shape = list(self.shape)
        shape[axis] = min(stop, shape[axis]) - start
        alignment = math.gcd(self.alignment, moved)
        return self._replace(shape=tuple(shape), offset=self.offset + moved, alignment=alignment)

    def split(self, axis: int, inner: int) -> "TensorView":
        """Cut an axis in two, of which the second has this extent."""
        pairs = list(zip(self.shape, self.strides, strict=True))
        extent, stride = pairs[axis]
        index = axis % self.ndim
        pairs[index : index + 1] = [(ceil_div(extent, inner), stride * inner), (inner, stride)]
        return self._with_axes(pairs)

    def every(self, step: int, axis: int = -1) -> "TensorView":
        """Keep every so many elements of an axis, from the first."""
        index = axis % self.ndim
        return self.split(axis, step).select(i for i in range(self.ndim + 1) if i != index + 1)

    def broadcast_to(self, shape: Shape) -> "TensorView":
        view = self.select([*[None] * (len(shape) - self.ndim), *range(self.ndim)])
        axes = zip(view.shape, view.strides, strict=True)
        return view._replace(
            shape=shape, strides=tuple(0 if extent == 1 else stride for extent, stride in axes)
        )

    def blocks(self) -> "TensorView":
        """Count a quantised view's last axis in blocks."""
        count = self.shape[-1] // FORMATS[self.dtype].values
        return self._replace(shape=(*self.shape[:-1], count))

    def as_bytes(self) -> "TensorView":
        """Return a quantised view as the uint8 array that holds its blocks."""
        *rows, blocks = self.blocks().shape
        shape = (*rows, blocks * self.itemsize)
        return self._replace(dtype="uint8", shape=shape, strides=(*self.strides[:-1], 1))

    def _with_axes(self, pairs: Sequence[tuple[int, int]]) -> "TensorView":
        return self._replace(
            shape=tuple(extent for extent, _ in pairs), strides=tuple(stride for _, stride in pairs)
        )


ABSENT = TensorView(NUMBER)


def contiguous(dtype: str, shape: Shape, slot: int, offset: int = 0) -> TensorView:
    """Return the view of a C-contiguous array."""
    view = TensorView(dtype, shape, (), slot, offset)
    stored = view.blocks().shape if view.is_quantized else shape
    strides = (view.itemsize * math.prod(stored[axis + 1 :]) for axis in range(len(shape)))
    return view._replace(strides=tuple(strides))


def constant(value: float) -> TensorView:
    """Return a number that is fixed in the plan, as an operand."""
    return TensorView(NUMBER, offset=float_bits(value))


def counter(values: range, *, then: int = 0) -> TensorView:
    """Return a view whose addresses are these values. `then` adds axes of extent 1."""
    return TensorView(NUMBER, (len(values),), (values.step,), offset=values.start).without_last(
        0, then=then
    )


def merged(views: Sequence[TensorView]) -> list[TensorView]:
    """Broadcast views against each other, and join the axes that all of them allow."""
    shape = broadcast(*(view.shape for view in views))
    views = [view.broadcast_to(shape) for view in views]
    axes: list[tuple[int, list[int]]] = []
    for axis, extent in enumerate(shape):
        if extent == 1:
            continue
        strides = [view.strides[axis] for view in views]
        if axes and axes[-1][1] == [stride * extent for stride in strides]:
            extent *= axes.pop()[0]
        axes.append((extent, strides))
    return [
        view._with_axes([(extent, strides[index]) for extent, strides in axes] or [(1, 0)])
        for index, view in enumerate(views)
    ]


def broadcast(*shapes: Shape) -> Shape:
    ndim = max(map(len, shapes))
    result = []
    for extents in zip(*((1,) * (ndim - len(shape)) + shape for shape in shapes), strict=True):
        others = set(extents) - {1}
        if len(others) > 1:
            raise ValueError("the shapes do not broadcast")
        result.append(max(others, default=1))
    return tuple(result)


def pack_width(*views: TensorView) -> int:
    """Return how many elements of a row a thread can move at once in all these views."""
    width = PACK_BYTES // max(view.itemsize for view in views)
    return width if all(view.is_packed(width) for view in views) else 1


def float_bits(value: float) -> int:
    return ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value


def ceil_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
