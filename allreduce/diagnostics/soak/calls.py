"""The calls of a soak, as plain data, and how they are drawn at random.

What is drawn depends on the seed alone, so all ranks make the same calls.
"""

import functools
import itertools
import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from allreduce.backends.select import OUR_PATHS
from allreduce.bench.context import BenchContext
from allreduce.diagnostics.soak.collectives import COLLECTIVES, Arrays, SoakCollective, rows_of
from allreduce.dtypes import ITEMSIZES

ALIGNMENT = 64  # In bytes. Plans tell addresses apart up to this.
STRIDES = (1, 1, 1, 1, 1, 1, 2, -1)  # Drawn evenly, so most arrays are contiguous.
MAX_LISTED = 5  # The arrays of one allreduce_many.
_ZERO_CHANCE = 0.25  # For each of several unequal counts.

BATCH_CALLS = 256
# Planning a call costs ten times as much as making it. So calls come from a population that fits
# in the plan cache, and of which a few are replaced for each batch.
_POPULATION = 768
_REPLACED_PER_BATCH = 4
# What is slow is drawn less often, or it would take all the time. Above this size, each octave gets
# the same bytes rather than the same calls.
_COMMON_BYTES = 32 << 10
_PATH_WEIGHTS = {"nccl": 0.4, "mpi": 0.25}


class CallKind(NamedTuple):
    """What a call does, apart from the size and the layout of its arrays."""

    collective: str  # A key of `COLLECTIVES`.
    path: str
    dtype: str
    op: str | None

    @property
    def row(self) -> SoakCollective:
        return COLLECTIVES[self.collective]


@dataclass(frozen=True)
class SoakCall:
    """One call of a soak."""

    kind: CallKind
    ranks: int
    counts: Sequence[int]  # In elements, one for each of what the collective's row has `counted`.
    root: int = 0
    stride: int = 1  # In elements, as the step of a slice.
    offset: int = 0  # The elements by which each array lies past an aligned address.

    @functools.cached_property
    def arrays(self) -> list[Arrays]:
        """Each rank's arrays."""
        return [self.kind.row.arrays(self.counts, rank, self.root) for rank in range(self.ranks)]

    @functools.cached_property
    def lengths(self) -> list[int]:
        """The elements of each array, on the rank where it has the most."""
        by_argument = zip(*self.arrays, strict=True)
        return [max(array.length for array in arrays if array) for arrays in by_argument]

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of the largest array, or of a whole list."""
        total = sum if self.kind.row.counted == "list" else max
        return total(self.lengths) * ITEMSIZES[self.kind.dtype]

    def keywords(self, rank: int) -> dict[str, Any]:
        """Return a rank's arguments that are not arrays."""
        known = {"op": self.kind.op, "root": self.root, "counts": self.counts}
        if self.kind.row.counted == "pair":
            rows = rows_of(self.counts)
            known |= {"send_counts": rows[rank], "recv_counts": [row[rank] for row in rows]}
        return {name: known[name] for name in self.kind.row.keywords if name in known}

    def __str__(self) -> str:
        kind, dtype, row = self.kind, self.kind.dtype, self.kind.row
        name = f"{kind.collective} {kind.op}" if kind.op else kind.collective
        arrays = ", ".join(f"{dtype}[{length}]" for length in self.lengths)
        details = [f"root {self.root}"] if "root" in row.keywords else []
        if row.has_unequal_counts:
            details += [f"counts {rows_of(self.counts) if row.counted == 'pair' else self.counts}"]
        details += [f"step {self.stride}", f"{self.offset * ITEMSIZES[dtype]} bytes past alignment"]
        return f"{name} of {arrays} ({', '.join(details)}) by {kind.path}"


def draw_kinds(
    generator: random.Random,
    paths: Sequence[str],
    reductions: Sequence[tuple[str, str]],
    count: int,
) -> list[CallKind]:
    """Return every collective on every path, with as many reductions as `count` kinds allow.

    A reduction is a dtype and an op. None is taken twice before all have been taken.
    """
    pairs = [
        (collective, path)
        for collective, path in itertools.product(COLLECTIVES, paths)
        if path != "hierarchical" or not COLLECTIVES[collective].is_exchange
    ]
    deck = generator.sample(reductions, len(reductions))
    for_reducers, for_movers = itertools.cycle(deck), itertools.cycle(deck)
    kinds = []
    for collective, path in pairs:
        for _ in range(min(len(deck), max(1, count // len(pairs)))):
            if COLLECTIVES[collective].reduces:
                kinds.append(CallKind(collective, path, *next(for_reducers)))
            else:
                kinds.append(CallKind(collective, path, next(for_movers)[0], None))
    return kinds


def draw_call(
    generator: random.Random, kind: CallKind, sizes: tuple[int, int], ranks: int
) -> SoakCall:
    """Return a call whose size is log-uniform between the two `sizes`, in whole elements."""
    itemsize, (low, high) = ITEMSIZES[kind.dtype], sizes
    nbytes = round((low + 1) * ((high + 1) / (low + 1)) ** generator.random()) - 1
    counts = _draw_counts(generator, kind.row, nbytes // itemsize, ranks)
    offset = generator.choice((0, generator.randrange(ALIGNMENT // itemsize)))
    root, stride = generator.randrange(ranks), generator.choice(STRIDES)
    return SoakCall(kind, ranks, counts, root, stride, offset)


def _draw_counts(
    generator: random.Random, row: SoakCollective, total: int, ranks: int
) -> list[int]:
    """Return the counts of a call whose largest array, or whole list, has about `total`."""
    if row.counted == "list":
        return _cut(generator, total, generator.randint(1, MAX_LISTED))
    if row.counted == "array":
        return [total]
    if not row.has_unequal_counts:
        return [total // ranks] * (ranks**2 if row.counted == "pair" else ranks)
    parts = _cut(generator, total, ranks)
    if row.counted == "rank":
        return parts
    # Each row and each column has every part at most once, so that no array exceeds the total.
    busiest = generator.randrange(ranks)
    return [
        part if sender == busiest else generator.choice((0, part, generator.randint(0, part)))
        for sender in range(ranks)
        for part in parts[sender:] + parts[:sender]
    ]


def _cut(generator: random.Random, total: int, pieces: int) -> list[int]:
    """Return random counts that add up to `total`, often with zeros among them."""
    cuts = [
        0 if generator.random() < _ZERO_CHANCE else generator.randint(0, total)
        for _ in range(pieces - 1)
    ]
    counts = [end - start for start, end in itertools.pairwise([0, *sorted(cuts), total])]
    return generator.sample(counts, pieces)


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
    weight = call.kind.row.weight * _PATH_WEIGHTS.get(call.kind.path, 1.0)
    return weight / max(call.nbytes, _COMMON_BYTES)


def find_paths(context: BenchContext) -> tuple[list[str], str | None]:
    """Return the paths that these ranks can take, and why NCCL is left out, if so. Collective."""
    options = context.first.options
    path = options.path if context.on_gpu else options.cpu_path
    if path != "auto":
        return [path], None
    paths = ["auto"]
    choice, transports = context.default_choice(), context.first.transports
    if choice.transport in transports.workspaces or context.size == 1:
        paths += [path for path in OUR_PATHS if path != "ring" or not options.reproducible]
    if any(
        (each.device.gpu is not None) == context.on_gpu
        for each in transports.group_workspaces.values()
    ):
        paths.append("hierarchical")
    if options.transport != "auto":  # The other paths would go round it.
        return paths, None
    if not context.on_gpu:
        return [*paths, "mpi"], None
    problem = context.connect_nccl()
    return [*paths, "mpi"] if problem else [*paths, "nccl", "mpi"], problem
