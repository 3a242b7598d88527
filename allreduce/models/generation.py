"""Generates a reply: samples one token after another, and streams their text.

`Sampling` chooses a token, `generate_tokens` is the loop, and `Generation` is what the user gets.
"""

import time
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from allreduce.arrays import HostArray
from allreduce.errors import ModelError
from allreduce.models.all_or_none import broadcast
from allreduce.models.decoder import Decoder
from allreduce.models.text import Tokenizer
from allreduce.ops.settings import at_least, finite, not_negative, or_none, read_each
from allreduce.pipeline import Pipeline


def _probability(value: float) -> float:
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
    """How the next token is chosen. The fields are the arguments of `Model.generate`."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        read_each(_CHECKS, vars(self).values())

    def candidates(self, vocabulary: int) -> int:
        """Return how many tokens have a chance."""
        return min(self.top_k or vocabulary, vocabulary) if self.temperature else 1

    def draw(self, logits: HostArray, random: np.random.Generator) -> int:
        """Draw from logits that are sorted with the largest first, and return the index."""
        with np.errstate(over="ignore"):  # A tiny temperature leaves only the best.
            totals = np.exp((logits.astype(np.float64) - logits[0]) / self.temperature).cumsum()
        kept = totals[: np.searchsorted(totals, self.top_p * totals[-1]) + 1]
        return int(np.searchsorted(kept, random.random() * kept[-1]))


def generate_tokens(
    decoder: Decoder,
    pipe: Pipeline,
    prompt: Sequence[int],
    sampling: Sampling,
    max_tokens: int | None,
) -> Iterator[int]:
    """Collective. Yield up to `max_tokens` tokens after a prompt, each computed when asked for."""
    sequence, random = list(prompt), np.random.default_rng(sampling.seed)
    count = sampling.candidates(decoder.config.vocabulary)
    while len(sequence) - len(prompt) != max_tokens:
        tokens, logits = decoder.candidates(sequence, count)
        if not np.isfinite(logits[0]):
            raise ModelError(
                f"the model gave a logit of {logits[0]} after {len(sequence):,} tokens: its "
                "weights are damaged, or its values overflow float16 and need the dtype bfloat16"
            )
        if count > 1:  # Rank 0 decides, since others may draw or round differently.
            tokens = broadcast(pipe, tokens[[sampling.draw(logits, random)]])
        sequence.append(int(tokens[0]))
        yield sequence[-1]


class Generation:
    """An iterator over the pieces of a reply, which are computed as they are asked for.

    Attributes:
        prompt: The prompt's tokens.
        tokens: The reply's tokens so far, without the one that ended it.
        text: The pieces so far, joined.
        has_stopped: Whether the model has ended the reply itself.
    """

    def __init__(self, prompt: Sequence[int], source: Iterator[int], tokenizer: Tokenizer) -> None:
        self.prompt = list(prompt)
        self.tokens: list[int] = []
        self.text = ""
        self.has_stopped = False
        self._seconds: list[float] = []  # That each token took.
        self._pieces = tokenizer.stream(
            self._until_stop(source, tokenizer.stop_tokens), after=prompt
        )

    @property
    def prompt_seconds(self) -> float | None:
        """The time to the first token."""
        return self._seconds[0] if self._seconds else None

    @property
    def tokens_per_second(self) -> float | None:
        """The speed from the third token on, since the second may wait for the compiler."""
        steady = self._seconds[2:]
        return len(steady) / sum(steady) if steady else None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        piece = next(self._pieces)
        self.text += piece
        return piece

    def _until_stop(self, source: Iterator[int], stop_tokens: Container[int]) -> Iterator[int]:
        """Pass tokens on until one ends the reply, and record each with its time."""
        start = time.perf_counter()
        for token in source:
            self._seconds.append(time.perf_counter() - start)
            if token in stop_tokens:
                self.has_stopped = True
                return
            self.tokens.append(token)
            yield token
            start = time.perf_counter()
