"""The calls of a soak, as plain data, and how they are drawn at random.

What is drawn depends on the seed alone, so all ranks make the same calls.
"""

import itertools
import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allreduce.arrays import ceil_div
from allreduce.backends.select import OUR_PATHS
from allreduce.bench.context import BenchContext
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
MOVERS = ("broadcast", "allgather")  # They only move data, and take no op.
STRIDES = (1, 1, 1, 1, 1, 1, 2, -1)  # Drawn evenly, so most arrays are contiguous.
MAX_LISTED = 5  # The arrays of one allreduce_many.

BATCH_CALLS = 256
# Planning a call costs ten times as much as making it. So calls come from a population that fits
# in the plan cache, and of which a few are replaced for each batch.
_POPULATION = 768
_REPLACED_PER_BATCH = 4
# What is slow is drawn less often, or it would take all the time. Above this size, each octave gets
# the same bytes rather than the same calls.
_COMMON_BYTES = 32 << 10
_COLLECTIVE_WEIGHTS = {"allreduce": 4.0, "allreduce_async": 0.5}
_PATH_WEIGHTS = {"nccl": 0.4, "mpi": 0.25}


class CallKind(NamedTuple):
    """What a call does, apart from the size and the layout of its arrays."""

    collective: str
    path: str
    dtype: str
    op: str | None


@dataclass(frozen=True)
class SoakCall:
    """One call of a soak."""

    kind: CallKind
    counts: tuple[int, ...]  # Of each array, in the order of the arguments.
    root: int = 0
    stride: int = 1  # In elements, as the step of a slice.
    offset: int = 0  # The elements by which each array lies past an aligned address.

    @property
    def nbytes(self) -> int:
        """The size of the largest array, or of a whole list."""
        total = sum if self.kind.collective == "allreduce_many" else max
        return total(self.counts) * ITEMSIZES[self.kind.dtype]

    def __str__(self) -> str:
        kind, dtype = self.kind, self.kind.dtype
        detail = f" {kind.op}" if kind.op else ""
        if kind.collective == "broadcast":
            detail = f" from rank {self.root}"
        arrays = ", ".join(f"{dtype}[{count}]" for count in self.counts)
        layout = f"step {self.stride}, {self.offset * ITEMSIZES[dtype]} bytes past alignment"
        return f"{kind.collective}{detail} of {arrays} ({layout}) by {kind.path}"


def draw_kinds(
    generator: random.Random,
    collectives: Sequence[str],
    paths: Sequence[str],
    reductions: Sequence[tuple[str, str]],
    count: int,
) -> list[CallKind]:
    """Return about `count` kinds, with every collective on every path, and every reduction.

    A reduction is a dtype and an op.
    """
    pairs = list(itertools.product(collectives, paths))
    deck = generator.sample(reductions, len(reductions))
    for_reducers, for_movers = itertools.cycle(deck), itertools.cycle(deck)
    kinds = []
    for collective, path in pairs:
        for _ in range(min(len(deck), ceil_div(count, len(pairs)))):
            if collective in MOVERS:
                kinds.append(CallKind(collective, path, next(for_movers)[0], None))
            else:
                kinds.append(CallKind(collective, path, *next(for_reducers)))
    return kinds


def draw_call(
    generator: random.Random, kind: CallKind, sizes: tuple[int, int], ranks: int
) -> SoakCall:
    """Return a call whose size is log-uniform between the two `sizes`, in whole elements."""
    itemsize, (low, high) = ITEMSIZES[kind.dtype], sizes
    nbytes = round((low + 1) * ((high + 1) / (low + 1)) ** generator.random()) - 1
    counts = counts_for(kind.collective, nbytes // itemsize, ranks)
    if kind.collective == "allreduce_many":
        cuts = generator.choices(range(counts[0] + 1), k=generator.randrange(MAX_LISTED))
        bounds = sorted([0, *cuts, counts[0]])
        counts = tuple(end - start for start, end in itertools.pairwise(bounds))
    offset = generator.choice((0, generator.randrange(ALIGNMENT // itemsize)))
    return SoakCall(kind, counts, generator.randrange(ranks), generator.choice(STRIDES), offset)


def counts_for(collective: str, count: int, ranks: int) -> tuple[int, ...]:
    """Return the counts of a collective's arrays, of which the largest has about `count`."""
    part = count // ranks
    pairs = {"allgather": (part, ranks * part), "reduce_scatter": (ranks * part, part)}
    return pairs.get(collective, (count,))


def draw_batches(
    generator: random.Random, kinds: Sequence[CallKind], sizes: tuple[int, int], ranks: int
) -> Iterator[list[SoakCall]]:
    """Yield batches of calls without end."""
    population: deque[SoakCall] = deque(maxlen=_POPULATION)
    weights: deque[float] = deque(maxlen=_POPULATION)
    while True:
        for kind in generator.choices(kinds, k=_REPLACED_PER_BATCH if population else _POPULATION):
            population.append(draw_call(generator, kind, sizes, ranks))
            weights.append(_weight(population[-1]))
        yield generator.choices(population, weights, k=BATCH_CALLS)


def _weight(call: SoakCall) -> float:
    collective, path = call.kind.collective, call.kind.path
    weight = _COLLECTIVE_WEIGHTS.get(collective, 1.0) * _PATH_WEIGHTS.get(path, 1.0)
    return weight / max(call.nbytes, _COMMON_BYTES)


def find_paths(context: BenchContext) -> tuple[list[str], str | None]:
    """Return the paths that these ranks can take, and why NCCL is left out, if so. Collective."""
    options = context.first.options
    path = options.path if context.on_gpu else options.cpu_path
    if path != "auto":
        return [path], None
    paths = ["auto"]
    if context.default_choice().transport:
        paths += [path for path in OUR_PATHS if path != "ring" or not options.reproducible]
    if options.transport != "auto":  # The other paths would go round it.
        return paths, None
    if not context.on_gpu:
        return [*paths, "mpi"], None
    problem = context.connect_nccl()
    return [*paths, "mpi"] if problem else [*paths, "nccl", "mpi"], problem
