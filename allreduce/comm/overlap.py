"""Finds arrays that share memory. Only addresses are compared, so they may lie on a GPU."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from allreduce.arrays import ArrayInfo, HostArray

_MAX_WORK = 100_000  # For NumPy's solver. Only contrived strides need more.
_MAX_PITCHES = 4  # That are tried, the commonest first.


class _Span(NamedTuple):
    """An array's lowest byte, and the one after its highest."""

    start: int
    end: int
    number: int
    array: ArrayInfo


def overlaps(
    arrays: Sequence[ArrayInfo], addresses: Sequence[int], written: Container[int] | None = None
) -> Iterator[tuple[int, int]]:
    """Yield the indices of each two arrays that share a byte, if at least one is `written`.

    By default all are.
    """
    spans = sorted(
        (address + array.span[0], address + array.span[1], index)
        for index, (array, address) in enumerate(zip(arrays, addresses, strict=True))
        if array.count
    )
    for cluster in _clusters(spans):
        members = [_Span(*span, arrays[span[2]]) for span in cluster]
        for first, second in _candidates(members, written):
            pair = min(first.number, second.number), max(first.number, second.number)
            if first.start == second.start or _share(
                *(arrays[index].in_numpy(addresses[index]) for index in pair)
            ):
                yield pair


def _clusters(spans: Sequence[tuple[int, int, int]]) -> Iterator[Sequence[tuple[int, int, int]]]:
    """Yield the runs of two or more sorted spans that have no gap between them."""
    first = reach = 0
    for position, (start, end, _) in enumerate(spans):
        if start >= reach:
            if position - first > 1:
                yield spans[first:position]
            first = position
        if end > reach:
            reach = end
    if len(spans) - first > 1:
        yield spans[first:]


def _candidates(
    spans: Sequence[_Span], written: Container[int] | None
) -> Iterator[tuple[_Span, _Span]]:
    """Yield the pairs that may share a byte, by a sweep over memory as the rows of a matrix.

    The columns of a matrix all have nearly the same span, but differ modulo its pitch.
    """
    pitch = _choose_pitch(spans)
    # The columns that earlier arrays take, in order. The widths in one list differ by less than
    # twice, so that bisection finds those that reach a given column.
    lists: defaultdict[tuple[int, bool], list[tuple[int, int, _Span]]] = defaultdict(list)
    for span in spans:
        is_written = written is None or span.number in written
        left, width = span.start % pitch, _width(span.array, pitch)
        lefts = (left, left - pitch) if left + width > pitch else (left,)  # It may wrap around.
        near: dict[int, _Span] = {}
        for (bits, are_written), earlier in lists.items():
            for left in lefts if is_written or are_written else ():
                low = bisect.bisect(earlier, (left - (1 << bits),))
                high = bisect.bisect(earlier, (left + width,))
                unended = [each for each in earlier[low:high] if each[2].end > span.start]
                earlier[low:high] = unended
                near |= {other.number: other for _, right, other in unended if right > left}
        yield from ((other, span) for other in near.values())
        for left in lefts:
            bisect.insort(lists[width.bit_length(), is_written], (left, left + width, span))


def _choose_pitch(spans: Sequence[_Span]) -> int:
    """Return the pitch of which the arrays take the smallest part. Any other is right too."""
    strides = Counter(
        abs(stride)
        for span in spans
        for _, stride in span.array.axes
        if abs(stride) > span.array.itemsize
    )
    common = [stride for stride, _ in strides.most_common(_MAX_PITCHES)]
    pitches = {*common, math.gcd(*common) or 1}
    return min(pitches, key=lambda pitch: sum(_width(each.array, pitch) for each in spans) / pitch)


def _width(array: ArrayInfo, pitch: int) -> int:
    """Return how many columns an array may take, from that of its lowest byte."""
    reach = sum((extent - 1) * (abs(stride) % pitch) for extent, stride in array.axes)
    return min(reach + array.itemsize, pitch)


def is_segment(part: ArrayInfo, whole: ArrayInfo, addresses: Sequence[int], start: int) -> bool:
    """Whether `part` is the stretch of `whole` from element `start` on, element for element."""
    if addresses[0] != addresses[1] + _offset(whole, start):
        return False
    # The stretch has the whole's faster axes, and a run of the next one. Both arrays' are merged.
    inner = 1
    for index, (extent, stride) in enumerate(whole.axes):
        if start % (inner * extent) + part.count <= inner * extent:
            axes = (*whole.axes[:index], (part.count // inner, stride))
            return part.count == 1 or (start % inner == 0 and part.axes == axes)
        inner *= extent
    return False


def _offset(array: ArrayInfo, element: int) -> int:
    offset = 0
    for extent, stride in array.axes:
        element, index = divmod(element, extent)
        offset += index * stride
    return offset


def _share(first: HostArray, second: HostArray) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
