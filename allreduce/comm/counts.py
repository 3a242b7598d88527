"""Checks the counts of an exchange, and cuts its arrays into a segment for each rank.

`csrc/host/exchange.cpp` does the cutting, for warm calls too. This file has the errors.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from allreduce._native import Exchange, cut_exchange, register_exchange
from allreduce.arrays import ArrayInfo
from allreduce.backends.call import CollectiveCall
from allreduce.collectives import COLLECTIVES
from allreduce.devices.layout import CPU_PACK_BYTES, GPU_PACK_BYTES
from allreduce.fault.signatures import count_in_words

# Each rank's entries along the first axis: a list, a tuple or an array of integers; or None.
Counts: TypeAlias = Any
GivenCounts = tuple[Counts, ...]  # A call's arguments that are such.

for _row in COLLECTIVES.values():
    if _row.is_exchange:
        register_exchange(_row.name)


class Side(NamedTuple):
    """How a rank's source, or its target, is shared among the ranks."""

    array: int | None  # An index into the call's arrays, if this rank has such a one.
    is_whole: bool  # Whether each rank has a segment of it, or else all of it.
    peer: int | None  # The only rank that has any of it, if there is one.
    counts: int  # An index into the call's counts.


class ExchangeLayout(NamedTuple):
    """All that one rank's pairs depend on, but for the counts and the arrays' lengths."""

    rank: int
    ranks: int
    pack_bytes: int
    source: Side
    target: Side


def exchange_layout(call: CollectiveCall, rank: int, ranks: int) -> ExchangeLayout:
    row = call.row

    def side(index: int) -> Side:
        operand = row.operands[index]
        peer = call.root if row.has_root and not operand.is_whole else None
        counts = row.counts.index(operand.counts)
        return Side(index if index < len(call.arrays) else None, operand.is_whole, peer, counts)

    pack_bytes = GPU_PACK_BYTES if call.on_gpu else CPU_PACK_BYTES
    return ExchangeLayout(rank, ranks, pack_bytes, *map(side, row.source_and_target))


def cut(
    call: CollectiveCall,
    layout: ExchangeLayout,
    shapes: Sequence[Sequence[int]],
    itemsize: int,
    given: GivenCounts,
) -> Exchange:
    """Return what a rank sends and receives, or raise why its counts do not fit its arrays."""
    names, operands = call.row.counts, call.row.operands
    given = given or (None,) * len(names)
    counts = [_checked(*each, layout.ranks) for each in zip(names, given, strict=True)]
    entries = [shape[0] if shape else 1 for shape in shapes]
    own_bytes = {}
    for side in (layout.source, layout.target):
        if side.array is not None:
            name = operands[side.array].name
            fit = _Fit(name, call.arrays[side.array], entries[side.array], itemsize, layout)
            own_bytes[name] = fit.own_bytes(side, names[side.counts], counts[side.counts])
    if len(set(own_bytes.values())) > 1:
        sent, expected = (count_in_words(own_bytes[name], itemsize) for name in ("x", "out"))
        raise ValueError(f"this rank's own part is {sent} of x, but {expected} of out")
    extents = [
        (array.nbytes, each, itemsize) for array, each in zip(call.arrays, entries, strict=True)
    ]
    return cut_exchange(layout, extents, counts)


class _Fit(NamedTuple):
    """An array, as its counts must fit it."""

    name: str
    array: ArrayInfo
    entries: int  # Along its first axis.
    itemsize: int
    layout: ExchangeLayout

    def own_bytes(self, side: Side, argument: str, counts: Sequence[int]) -> int:
        """Return the size of this rank's own part of it, or raise if the counts do not fit."""
        rank, ranks, nbytes = self.layout.rank, self.layout.ranks, self.array.nbytes
        has = f"{self.name} has {self.entries} along its first axis"
        if not side.is_whole:
            if counts and counts[rank] != self.entries:
                raise ValueError(f"{argument}[{rank}] is {counts[rank]}, but {has}")
            return nbytes
        if counts:
            if sum(counts) != self.entries:
                raise ValueError(f"{argument} add up to {sum(counts)}, but {has}")
            return counts[rank] and counts[rank] * nbytes // self.entries
        if nbytes and nbytes // self.itemsize % ranks:
            raise ValueError(
                f"{self.name} has {count_in_words(nbytes, self.itemsize)}, which cannot be cut "
                f"into {ranks} equal parts; pass {argument}"
            )
        return nbytes // ranks


def _checked(name: str, given: Any, ranks: int) -> list[int]:
    """Return counts as plain integers, or none for None."""
    if given is None:
        return []
    counts = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(counts, Sequence) or isinstance(counts, str):
        raise TypeError(f"{name} must be a list, not {type(given).__name__}")
    if len(counts) != ranks:
        raise ValueError(f"{name} must hold one for each of {ranks} ranks, not {len(counts)}")
    for rank, count in enumerate(counts):
        if isinstance(count, bool) or not hasattr(count, "__index__"):
            raise TypeError(f"{name}[{rank}] must be an integer, not {type(count).__name__}")
        if count < 0:
            raise ValueError(f"{name}[{rank}] must not be negative, but is {count}")
    return list(map(operator.index, counts))
