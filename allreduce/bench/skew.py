"""The counts of an all-to-all in a mixture of experts: uneven, and different at every step."""

import functools

import numpy as np

from allreduce.arrays import HostArray

STEPS = 24
_SEED = 0
_CONCENTRATION = 8  # Of the Dirichlet distribution: the larger, the more the senders agree.
_IDLE_PAIRS = 1 / 8


@functools.cache
def skewed_counts(rows: int, ranks: int) -> HostArray:
    """Return the rows that travel, by step, sender and receiver. No rank sends more than `rows`.

    The receivers' popularity follows Zipf's law, in an order that changes with the step.
    """
    random = np.random.default_rng(_SEED)
    counts = np.empty((STEPS, ranks, ranks), int)
    for step in counts:
        popularity = 1 / (1 + random.permutation(ranks))
        shares = random.dirichlet(_CONCENTRATION * popularity, ranks)
        step[...] = random.multinomial(random.integers(rows - rows // 2, rows + 1, ranks), shares)
    counts[random.random(counts.shape) < _IDLE_PAIRS] = 0
    return counts
