"""Which calls follow which. That depends on the seed alone, so all ranks draw the same."""

import random
from collections import deque
from collections.abc import Iterator, Sequence

from allreduce.diagnostics.soak.calls import Call, Kind, draw_call

BATCH_CALLS = 256
# Planning a call costs ten times as much as making it. So calls come from a population that fits
# in the plan cache, and of which a few are replaced for each batch.
_POPULATION = 768
_NEWCOMERS = 4
# What is slow is drawn less often, or it would take all the time. Above this size, each octave gets
# the same bytes rather than the same calls.
_COMMON_BYTES = 32 << 10
_COLLECTIVE_WEIGHTS = {"allreduce": 4.0, "allreduce_async": 0.5}
_PATH_WEIGHTS = {"nccl": 0.4, "mpi": 0.25}


def draw_batches(
    generator: random.Random, kinds: Sequence[Kind], sizes: tuple[int, int], ranks: int
) -> Iterator[list[Call]]:
    population: deque[Call] = deque(maxlen=_POPULATION)
    weights: deque[float] = deque(maxlen=_POPULATION)
    while True:
        for kind in generator.choices(kinds, k=_NEWCOMERS if population else _POPULATION):
            population.append(draw_call(generator, kind, sizes, ranks))
            weights.append(_weight(population[-1]))
        yield generator.choices(population, weights, k=BATCH_CALLS)


def _weight(call: Call) -> float:
    collective, path = call.kind.collective, call.kind.path
    weight = _COLLECTIVE_WEIGHTS.get(collective, 1.0) * _PATH_WEIGHTS.get(path, 1.0)
    return weight / max(call.nbytes, _COMMON_BYTES)
