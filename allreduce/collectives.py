"""The table of collectives. docs/contributing.md shows how to add one."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Operand(NamedTuple):
    """One of a collective's arrays."""

    name: str  # As in the public method.
    access: Literal["read", "write", "write if root", "write unless root"]
    is_whole: bool = False  # Whether it holds a part for each rank, and not just one.
    is_sent: bool = True  # Or else it stays on this rank, as an epilogue's arrays and feedback do.
    counts: str = ""  # In an exchange, the argument that gives its entries for each rank.
    is_roots_only: bool = False  # Whether the other ranks have none. It comes last.


@dataclass(frozen=True)
class Collective:
    """What the planner and the backends must know of a collective."""

    name: str
    operands: tuple[Operand, ...]  # In the order in which the kernels take them.
    # For each of our paths that it can take, the algorithm whose kernels then run.
    algorithms: Mapping[str, str]
    description: str  # For a mismatch: a template of `op`, `array` and the header's `detail`.
    reduces: bool = False
    is_allreduce: bool = False  # Whether it runs the kernels of allreduce.
    is_list: bool = False  # Whether it takes any number of its one operand.
    has_norm: bool = False  # Whether an RMS norm follows the exchange, as its epilogue.
    with_counts: str | None = None  # The row that stands for it when counts are given.

    @functools.cached_property
    def counts(self) -> tuple[str, ...]:
        """The names of its arguments that are counts."""
        return tuple(dict.fromkeys(operand.counts for operand in self.operands if operand.counts))

    @property
    def is_exchange(self) -> bool:
        """Whether each pair of ranks has its own count, which is an argument of the plan."""
        return bool(self.counts)

    @property
    def has_two_levels(self) -> bool:
        return "hierarchical" in self.algorithms

    @functools.cached_property
    def has_root(self) -> bool:
        return any(each.is_roots_only or each.access.endswith("root") for each in self.operands)

    @functools.cached_property
    def has_whole(self) -> bool:
        return any(operand.is_whole for operand in self.operands)

    @property
    def source_and_target(self) -> tuple[int, int]:
        """The indices of `x` and `out`, for a collective that has both."""
        return (0, 1) if self.operands[0].access == "read" else (1, 0)

    @functools.cached_property
    def written(self) -> Mapping[bool, Sequence[bool]]:
        """Whether a rank `writes` each operand, by whether it is the root."""
        indices = range(len(self.operands))
        return {is_root: [self.writes(i, is_root) for i in indices] for is_root in (False, True)}

    def operand(self, index: int) -> Operand:
        return self.operands[0 if self.is_list else index]

    def writes(self, index: int, is_root: bool) -> bool:
        """Whether a rank writes one of the arrays, or only reads it."""
        access = self.operand(index).access
        return access in ("write", "write if root" if is_root else "write unless root")

    def part_count(self, counts: Sequence[int], ranks: int) -> int:
        """Return the elements of one rank's part, or of a list, given each sent array's.

        Raises ValueError if the arrays do not fit together.
        """
        if self.is_list:
            return sum(counts)
        if self.is_exchange:
            return 0
        first = self.operands[0]
        part = counts[0] // ranks if first.is_whole else counts[0]
        for operand, count in zip(self.operands, counts, strict=False):
            if operand.is_whole and count != ranks * part:
                raise ValueError(
                    f"{operand.name} must have {ranks} x {part} elements, as many as {first.name} "
                    f"for each rank, but has {count}"
                )
            if not operand.is_whole and count != part:
                raise ValueError(
                    f"{operand.name} has {count} elements, but {first.name} has {part}"
                )
        return part


# Ranks that are all one group have only the lower level of `hierarchical`.
_ALL_ALGORITHMS = {
    "oneshot": "oneshot",
    "twoshot": "twoshot",
    "ring": "ring",
    "hierarchical": "twoshot",
}
# These collectives are each one half of a two-shot allreduce, which is one shot.
_HALVES = dict.fromkeys(_ALL_ALGORITHMS, "oneshot") | {"ring": "ring"}
# In an exchange no two ranks want the same bytes, or their counts differ. A detour gains nothing.
_EXCHANGE = dict.fromkeys(("oneshot", "twoshot", "ring"), "exchange")

COLLECTIVES = {
    row.name: row
    for row in (
        Collective(
            "allreduce",
            (Operand("out", "write"), Operand("x", "read")),  # A lone array is both.
            _ALL_ALGORITHMS,
            "{op} {array}",
            reduces=True,
            is_allreduce=True,
        ),
        Collective(
            "allreduce_many",
            (Operand("arrays", "write"),),
            _ALL_ALGORITHMS,
            "{op} {array} of a list with digest {detail.digest:08x}",
            reduces=True,
            is_allreduce=True,
            is_list=True,
        ),
        Collective(
            "allreduce_rmsnorm",
            (
                Operand("x", "write"),
                Operand("residual", "write", is_sent=False),
                Operand("weight", "read", is_sent=False),
            ),
            _ALL_ALGORITHMS,
            "{array} in rows of {detail.norm_columns}",
            reduces=True,
            is_allreduce=True,
            has_norm=True,
        ),
        Collective(
            "broadcast",
            (Operand("x", "write unless root"),),
            _HALVES,
            "{array} from rank {detail.root}",
        ),
        Collective(
            "allgather",
            (Operand("x", "read"), Operand("out", "write", is_whole=True)),
            _HALVES,
            "{array} a rank",
            with_counts="allgatherv",
        ),
        Collective(
            "reduce_scatter",
            (Operand("out", "write"), Operand("x", "read", is_whole=True)),
            _HALVES,
            "{op} {array} a rank",
            reduces=True,
            with_counts="reduce_scatterv",
        ),
        Collective(
            "reduce",
            (Operand("x", "write if root"),),
            _ALL_ALGORITHMS,
            "{op} {array} to rank {detail.root}",
            reduces=True,
        ),
        Collective(
            "alltoall",
            (
                Operand("x", "read", is_whole=True, counts="send_counts"),
                Operand("out", "write", is_whole=True, counts="recv_counts"),
            ),
            _EXCHANGE,
            "{array}",
        ),
        Collective(
            "gather",
            (
                Operand("x", "read", counts="counts"),
                Operand("out", "write", is_whole=True, counts="counts", is_roots_only=True),
            ),
            _EXCHANGE,
            "{array} to rank {detail.root}",
        ),
        Collective(
            "scatter",
            (
                Operand("out", "write", counts="counts"),
                Operand("x", "read", is_whole=True, counts="counts", is_roots_only=True),
            ),
            _EXCHANGE,
            "{array} from rank {detail.root}",
        ),
        Collective(
            "allgatherv",
            (
                Operand("x", "read", counts="counts"),
                Operand("out", "write", is_whole=True, counts="counts"),
            ),
            _EXCHANGE,
            "{array} with counts",
        ),
        Collective(
            "reduce_scatterv",
            (
                Operand("out", "write", counts="counts"),
                Operand("x", "read", is_whole=True, counts="counts"),
            ),
            _EXCHANGE,
            "{op} {array} with counts",
            reduces=True,
        ),
    )
}

_FEEDBACK = Operand("feedback", "write", is_sent=False)
# The rows of an allreduce that has feedback, by the index of that among its arrays.
WITH_FEEDBACK = {
    len(sent): dataclasses.replace(COLLECTIVES["allreduce"], operands=(*sent, _FEEDBACK))
    for sent in ([Operand("x", "write")], [*COLLECTIVES["allreduce"].operands])
}
