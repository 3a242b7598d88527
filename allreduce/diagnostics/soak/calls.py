"""The calls of a soak, as plain data, and how one is drawn."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allreduce.arrays import ceil_div
from allreduce.dtypes import ITEMSIZES

ALIGNMENT = 64  # In bytes. Plans tell addresses apart up to this.
COLLECTIVES = (
    "allreduce",
    "allreduce_many",
    "allreduce_async",
    "broadcast",
    "allgather",
    "reduce_scatter",
)
MOVERS = ("broadcast", "allgather")  # They take no op.
STEPS = (1, 1, 1, 1, 1, 1, 2, -1)
MAX_LISTED = 5


class Kind(NamedTuple):
    """What decides a call's kernels, but for its size and layout."""

    collective: str
    path: str
    dtype: str
    op: str | None


@dataclass(frozen=True)
class Call:
    kind: Kind
    counts: tuple[int, ...]  # Of each array, in the order of the arguments.
    root: int = 0
    step: int = 1  # Between elements, as in a slice.
    skew: int = 0  # The elements by which each array lies past an aligned address.

    @property
    def nbytes(self) -> int:
        """Of the largest array, or of a whole list."""
        total = sum if self.kind.collective == "allreduce_many" else max
        return total(self.counts) * ITEMSIZES[self.kind.dtype]

    def __str__(self) -> str:
        collective, path, dtype, op = self.kind
        detail = f" from rank {self.root}" if collective == "broadcast" else f" {op}" * bool(op)
        arrays = ", ".join(f"{dtype}[{count}]" for count in self.counts)
        layout = f"step {self.step}, {self.skew * ITEMSIZES[dtype]} bytes past alignment"
        return f"{collective}{detail} of {arrays} ({layout}) by {path}"


def draw_kinds(
    generator: random.Random,
    ways: Sequence[tuple[str, str]],
    reductions: Sequence[tuple[str, str]],
    count: int,
) -> list[Kind]:
    """Return about `count` kinds, among which is every way and every reduction.

    A way is a collective and a path, and a reduction a dtype and an op.
    """
    deck = generator.sample(reductions, len(reductions))
    for_reducers, for_movers = itertools.cycle(deck), itertools.cycle(deck)
    kinds = []
    for collective, path in ways:
        for _ in range(min(len(deck), ceil_div(count, len(ways)))):
            if collective in MOVERS:
                kinds.append(Kind(collective, path, next(for_movers)[0], None))
            else:
                kinds.append(Kind(collective, path, *next(for_reducers)))
    return kinds


def draw_call(generator: random.Random, kind: Kind, sizes: tuple[int, int], ranks: int) -> Call:
    """Its size is log-uniform between the two `sizes`, and rounded down to whole elements."""
    itemsize, (low, high) = ITEMSIZES[kind.dtype], sizes
    nbytes = round((low + 1) * ((high + 1) / (low + 1)) ** generator.random()) - 1
    counts = counts_for(kind.collective, nbytes // itemsize, ranks)
    if kind.collective == "allreduce_many":
        cuts = generator.choices(range(counts[0] + 1), k=generator.randrange(MAX_LISTED))
        bounds = sorted([0, *cuts, counts[0]])
        counts = tuple(end - start for start, end in itertools.pairwise(bounds))
    skew = generator.choice((0, generator.randrange(ALIGNMENT // itemsize)))
    return Call(kind, counts, generator.randrange(ranks), generator.choice(STEPS), skew)


def counts_for(collective: str, count: int, ranks: int) -> tuple[int, ...]:
    """Return the counts of a collective's arrays, of which the largest has about `count`."""
    part = count // ranks
    pairs = {"allgather": (part, ranks * part), "reduce_scatter": (ranks * part, part)}
    return pairs.get(collective, (count,))
