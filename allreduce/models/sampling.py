"""Chooses the next token among the likeliest."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from allreduce.ops.settings import at_least, finite, not_negative, or_none, read_each


def _probability(value: Any) -> float:
    if not 0 < finite(value) <= 1:
        raise ValueError(f"must be above 0 and at most 1, not {value}")
    return float(value)


_CHECKS = {
    "temperature": not_negative,
    "top_k": or_none(at_least(1)),
    "top_p": _probability,
    "seed": or_none(at_least(0)),
}


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        read_each(_CHECKS, vars(self).values())

    def candidates(self, vocabulary: int) -> int:
        """Return how many tokens have a chance."""
        return min(self.top_k or vocabulary, vocabulary) if self.temperature else 1

    def draw(self, logits: Any, random: np.random.Generator) -> int:
        """Return a place among logits that are sorted, the largest first."""
        with np.errstate(over="ignore"):  # A tiny temperature leaves only the best.
            totals = np.exp((logits.astype(np.float64) - logits[0]) / self.temperature).cumsum()
        kept = totals[: np.searchsorted(totals, self.top_p * totals[-1]) + 1]
        return int(np.searchsorted(kept, random.random() * kept[-1]))
