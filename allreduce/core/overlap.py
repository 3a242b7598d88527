"""Finds arrays that share memory. Only addresses are compared, so they may lie on a GPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from allreduce.arrays import ArrayInfo

_MOST_WORK = 100_000  # For NumPy's solver. Only contrived strides need more.


def overlaps(arrays: Sequence[ArrayInfo], addresses: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield the indices of each two arrays that share a byte."""
    spans = sorted(
        (address + array.span[0], address + array.span[1], index)
        for index, (array, address) in enumerate(zip(arrays, addresses, strict=True))
        if array.count
    )
    for place, (_, end, first) in enumerate(spans):
        for later in range(place + 1, len(spans)):
            start, _, second = spans[later]
            if start >= end:
                break
            if _share(*(arrays[index].in_numpy(addresses[index]) for index in (first, second))):
                yield min(first, second), max(first, second)


def is_segment(part: ArrayInfo, whole: ArrayInfo, addresses: Sequence[int], segment: int) -> bool:
    """Whether `part` is that segment of `whole`, element for element."""
    # The two agree everywhere if they do at the ends, and at each axis's first step.
    steps = [*np.cumprod([extent for extent, _ in part.axes[:-1]], dtype=np.int64).tolist(), 1]
    return all(
        addresses[0] + _offset(part, element)
        == addresses[1] + _offset(whole, segment * part.count + element)
        for element in (0, *steps, part.count - 1)
        if element < part.count
    )


def _offset(array: ArrayInfo, element: int) -> int:
    offset = 0
    for extent, stride in array.axes:
        element, index = divmod(element, extent)
        offset += index * stride
    return offset


def _share(first: Any, second: Any) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
