"""Lays out the arrays of some calls in one run of bytes, with guards between them."""

from collections.abc import Iterable
from typing import NamedTuple

from allreduce.arrays import round_up
from allreduce.diagnostics.soak.calls import ALIGNMENT, MAX_LISTED, STEPS, Call
from allreduce.dtypes import ITEMSIZES

_GUARD_BYTES = ALIGNMENT  # At least, on each side of an array.
_SMALLEST_ROOM = 8 << 20


class Placed(NamedTuple):
    call: Call
    arrays: list[slice]  # Of all the bytes, viewed as the call's dtype.
    end: int  # The byte after its last guard.


def room_for(largest: int) -> int:
    """Return the bytes that hold any one call up to this size, and many small ones."""
    arrays = 2 * max(STEPS) * largest
    return round_up(max(_SMALLEST_ROOM, arrays + MAX_LISTED * 4 * ALIGNMENT), ALIGNMENT)


def lay_out(calls: Iterable[Call], room: int) -> list[Placed]:
    """Place calls one after another, up to the first that does not fit."""
    batch = []
    end = 0
    for call in calls:
        itemsize, step = ITEMSIZES[call.kind.dtype], call.step
        arrays = []
        for count in call.counts:
            lowest = (end + _GUARD_BYTES) // itemsize + call.skew
            beyond = lowest + count * abs(step)
            first = lowest if step > 0 else beyond - 1
            arrays.append(slice(first, first + count * step, step))
            end = round_up(beyond * itemsize + _GUARD_BYTES, ALIGNMENT)
        if end > room:
            break
        batch.append(Placed(call, arrays, end))
    return batch
