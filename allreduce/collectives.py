"""The table of collectives. docs/contributing.md shows how to add one."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Operand(NamedTuple):
    """One of a collective's arrays."""

    name: str  # As in the public method.
    access: Literal["read", "write", "write unless root"]
    is_whole: bool = False  # Whether it holds a part for each rank, and not just one.
    is_sent: bool = True  # Or else only the epilogue on this rank takes it.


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

    @functools.cached_property
    def has_norm(self) -> bool:
        """Whether an RMS norm follows the exchange, as its epilogue."""
        return not all(operand.is_sent for operand in self.operands)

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
        return access == "write" or (access == "write unless root" and not is_root)

    def part_count(self, counts: Sequence[int], ranks: int) -> int:
        """Return the elements of one rank's part, or of a list, given each sent array's.

        Raises ValueError if the arrays do not fit together.
        """
        if self.is_list:
            return sum(counts)
        first = self.operands[0]
        part = counts[0] // ranks if first.is_whole else counts[0]
        for operand, count in zip(self.operands, counts, strict=False):
            if operand.is_whole and count != ranks * part:
                raise ValueError(
                    f"{operand.name} must have {ranks} x {part} elements, as many as {first.name} "
                    f"for each rank, but has {count}"
                )
        return part


_ALL_ALGORITHMS = {"oneshot": "oneshot", "twoshot": "twoshot", "ring": "ring"}
# These collectives are each one half of a two-shot allreduce, which is one shot.
_HALVES = {"oneshot": "oneshot", "twoshot": "oneshot", "ring": "ring"}

COLLECTIVES = {
    row.name: row
    for row in (
        Collective(
            "allreduce",
            (Operand("x", "write"),),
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
        ),
        Collective(
            "reduce_scatter",
            (Operand("out", "write"), Operand("x", "read", is_whole=True)),
            _HALVES,
            "{op} {array} a rank",
            reduces=True,
        ),
    )
}
