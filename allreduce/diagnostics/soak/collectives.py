"""The table of the collectives that a soak makes, and of what each must do to a rank's arrays.

It restates their meaning, and takes nothing from the table by which the pipeline runs them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Final, Literal, NamedTuple

Counts = Sequence[int]
REDUCED: Final = None  # As a segment's sender: the reduction over all ranks.


class Segment(NamedTuple):
    """A stretch of a result. It comes from `start` in the inputs of the rank `sender`."""

    sender: int | None
    start: int
    length: int


class SoakArray(NamedTuple):
    """One of a rank's arrays in a call."""

    length: int
    is_input: bool
    result: Sequence[Segment] = ()  # What the call must write to it, if anything.


Arrays = list[SoakArray | None]  # In the order of the arguments. None is for the root alone.


class SoakCollective(NamedTuple):
    """One way to call a method of the pipeline."""

    method: str
    # A rank's arrays, from the call's counts, that rank and the root.
    arrays: Callable[[Counts, int, int], Arrays]
    # What the call has a count for. Those of pairs are ordered by sender, then by receiver.
    counted: Literal["array", "list", "rank", "pair"] = "array"
    keywords: tuple[str, ...] = ()  # Which the method is given, besides the path and the stream.
    weight: float = 1.0  # How often it is drawn.

    @property
    def reduces(self) -> bool:
        return "op" in self.keywords

    @property
    def has_unequal_counts(self) -> bool:
        return "counts" in self.keywords or "send_counts" in self.keywords

    @property
    def is_exchange(self) -> bool:
        return self.has_unequal_counts or self.method in ("alltoall", "gather", "scatter")


def rows_of(counts: Counts) -> list[Counts]:
    """Return the counts of pairs as a row for each sender."""
    ranks = math.isqrt(len(counts))
    return [counts[start : start + ranks] for start in range(0, len(counts), ranks)]


def _input(length: int) -> SoakArray:
    return SoakArray(length, is_input=True)


def _output(*result: Segment) -> SoakArray:
    return SoakArray(sum(segment.length for segment in result), is_input=False, result=result)


def _in_place(result: Segment) -> SoakArray:
    return SoakArray(result.length, is_input=True, result=[result])


def _part(sender: int | None, counts: Counts, index: int) -> Segment:
    return Segment(sender, sum(counts[:index]), counts[index])


def _allreduce(counts: Counts, rank: int, root: int) -> Arrays:
    return [_in_place(_part(REDUCED, counts, index)) for index in range(len(counts))]


def _allreduce_out(counts: Counts, rank: int, root: int) -> Arrays:
    return [_input(counts[0]), _output(Segment(REDUCED, 0, counts[0]))]


def _reduce(counts: Counts, rank: int, root: int) -> Arrays:
    return _allreduce(counts, rank, root) if rank == root else [_input(counts[0])]


def _broadcast(counts: Counts, rank: int, root: int) -> Arrays:
    return [_in_place(Segment(root, 0, counts[0]))]


def _allgather(counts: Counts, rank: int, root: int) -> Arrays:
    parts = (Segment(sender, 0, count) for sender, count in enumerate(counts))
    return [_input(counts[rank]), _output(*parts)]


def _gather(counts: Counts, rank: int, root: int) -> Arrays:
    return _allgather(counts, rank, root) if rank == root else [_input(counts[rank]), None]


def _scatter(counts: Counts, rank: int, root: int) -> Arrays:
    return [_input(sum(counts)) if rank == root else None, _output(_part(root, counts, rank))]


def _reduce_scatter(counts: Counts, rank: int, root: int) -> Arrays:
    return [_input(sum(counts)), _output(_part(REDUCED, counts, rank))]


def _alltoall(counts: Counts, rank: int, root: int) -> Arrays:
    rows = rows_of(counts)
    parts = (_part(sender, row, rank) for sender, row in enumerate(rows))
    return [_input(sum(rows[rank])), _output(*parts)]


# As in MPI, a name that ends in v has unequal counts.
COLLECTIVES = {
    "allreduce": SoakCollective("allreduce", _allreduce, keywords=("op",), weight=4.0),
    "allreduce_out": SoakCollective("allreduce", _allreduce_out, keywords=("op", "out")),
    "allreduce_many": SoakCollective("allreduce_many", _allreduce, "list", ("op",)),
    "allreduce_async": SoakCollective("allreduce_async", _allreduce, keywords=("op",), weight=0.5),
    "reduce": SoakCollective("reduce", _reduce, keywords=("op", "root")),
    "broadcast": SoakCollective("broadcast", _broadcast, keywords=("root",)),
    "allgather": SoakCollective("allgather", _allgather, "rank"),
    "allgatherv": SoakCollective("allgather", _allgather, "rank", ("counts",)),
    "gather": SoakCollective("gather", _gather, "rank", ("root",)),
    "gatherv": SoakCollective("gather", _gather, "rank", ("root", "counts")),
    "scatter": SoakCollective("scatter", _scatter, "rank", ("root",)),
    "scatterv": SoakCollective("scatter", _scatter, "rank", ("root", "counts")),
    "reduce_scatter": SoakCollective("reduce_scatter", _reduce_scatter, "rank", ("op",)),
    "reduce_scatterv": SoakCollective("reduce_scatter", _reduce_scatter, "rank", ("op", "counts")),
    "alltoall": SoakCollective("alltoall", _alltoall, "pair"),
    "alltoallv": SoakCollective("alltoall", _alltoall, "pair", ("send_counts", "recv_counts")),
}
