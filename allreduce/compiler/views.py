"""NumPy's rules for views, on forms. Each returns the view's form and how many bytes in it lies."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from allreduce.arrays import ArrayInfo
from allreduce.ops.view import PACK_BYTES

_cached = functools.lru_cache(4096)

Derived = tuple[Any, int]


def _stride_bytes(meta: Any) -> int:
    library, _, dtype, *_ = meta
    return int(dtype.itemsize) if library.strides_count_elements else 1


def _derive(meta: Any, axes: Sequence[tuple[int, int]], skipped: int = 0) -> Derived:
    """`axes` are extents and strides. Those, and `skipped`, count as the library does."""
    library, device, dtype, _, _, misalignment, block_format = meta
    shape, strides = tuple(extent for extent, _ in axes), tuple(stride for _, stride in axes)
    offset = skipped * _stride_bytes(meta) if all(shape) else 0
    misalignment = (misalignment + offset) % PACK_BYTES
    return (library, device, dtype, shape, strides, misalignment, block_format), offset


@_cached
def footprint(meta: Any) -> ArrayInfo:
    """Return an array's bytes as an array of their own. Its dtype need not be one that ops take."""
    _, _, dtype, shape, strides, *_ = meta
    unit = _stride_bytes(meta)
    axes = [(size, stride * unit) for size, stride in zip(shape, strides, strict=True) if size > 1]
    nbytes = math.prod(shape) * dtype.itemsize
    return ArrayInfo(None, "uint8", nbytes, ((dtype.itemsize, 1), *reversed(axes)), 0)


@_cached
def indexed(meta: Any, index: tuple[Any, ...]) -> Derived:
    """`index` has integers, None, Ellipsis, and a tuple in place of each slice."""
    shape, strides = meta[3:5]
    spare = len(shape) - sum(each not in (None, ...) for each in index)
    if spare < 0:
        raise IndexError(f"too many indices for an array of {len(shape)} axes")
    if index.count(...) > 1:
        raise IndexError("an index can have only one ellipsis")
    given, axes, skipped = iter(zip(shape, strides, strict=True)), [], 0
    for each in index if ... in index else (*index, ...):
        if each is None:
            axes.append((1, 0))
        elif each is ...:
            axes += [next(given) for _ in range(spare)]
        elif isinstance(each, tuple):
            extent, stride = next(given)
            taken = range(extent)[slice(*each)]
            axes.append((len(taken), stride * taken.step))
            skipped += stride * taken.start
        else:
            extent, stride = next(given)
            if not -extent <= each < extent:
                raise IndexError(f"index {each} is outside an axis of {extent}")
            skipped += stride * (each % extent)
    return _derive(meta, axes, skipped)


@_cached
def permuted(meta: Any, order: tuple[int, ...]) -> Derived:
    shape, strides = meta[3:5]
    if sorted(axis + len(shape) * (axis < 0) for axis in order) != list(range(len(shape))):
        raise ValueError(f"{list(order)} is no order of {len(shape)} axes")
    return _derive(meta, [(shape[axis], strides[axis]) for axis in order])


@_cached
def reshaped(meta: Any, wanted: tuple[int, ...]) -> Derived | None:
    """Return None if only a copy can have that shape."""
    shape, strides = meta[3:5]
    count, known = math.prod(shape), math.prod(extent for extent in wanted if extent != -1)
    extents = [count // known if extent == -1 and known else extent for extent in wanted]
    if wanted.count(-1) > 1 or min(extents, default=0) < 0 or math.prod(extents) != count:
        raise ValueError(f"cannot reshape {list(shape)} to {list(wanted)}")
    given = [axis for axis in zip(shape, strides, strict=True) if axis[0] > 1 and count]
    # From the fastest axis: `left` elements are still to be dealt out, at `stride` apart.
    axes, left, stride = [], 1, meta[2].itemsize // _stride_bytes(meta)
    for extent in reversed(extents):
        while count and left % extent:
            next_extent, next_stride = given.pop()
            if left > 1 and next_stride != left * stride:
                return None
            left, stride = left * next_extent, stride if left > 1 else next_stride
        axes.append((extent, stride))
        left, stride = left // max(extent, 1), stride * extent
    return _derive(meta, axes[::-1])
