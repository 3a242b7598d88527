"""Runs a model on a sequence of tokens, and keeps its KV cache.

Several tokens at once run layer by layer. A single token is one compiled function. Tokens and
choices pass through memory that both the host and the GPU can reach, so on a GPU that step is one
launch of a graph, and nothing else.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from allreduce import ops
from allreduce.errors import ContextFullError
from allreduce.models.checkpoint import Config
from allreduce.models.llama import Cache, Llama
from allreduce.models.places import Place
from allreduce.models.sharding import Share
from allreduce.ops.view import Shape
from allreduce.pipeline import Pipeline

BATCH = 512
_LOGITS_AT_ONCE = 8 << 20


class Candidates(NamedTuple):
    """The likeliest next tokens, the best first."""

    tokens: Any
    logits: Any


def cache_shape(config: Config, share: Share, context: int) -> Shape:
    return config.layers, context, len(share.kv_heads), config.head_dim


def require_room(length: int, context: int) -> None:
    if length > context:
        raise context_full(context, f"{length:,} are needed")


def context_full(context: int, need: str) -> ContextFullError:
    return ContextFullError(
        f"the context is full: it holds {context:,} tokens, and {need}; "
        "load the model with a larger context, or use less of it"
    )


class Decoder:
    def __init__(
        self, llama: Llama, config: Config, share: Share, cache: Cache, pipe: Pipeline, place: Place
    ) -> None:
        self.tokens: list[int] = []  # Those in the cache.
        self.context: int = cache.keys.shape[1]
        self.config = config
        self._llama, self._share, self._cache = llama, share, cache
        self._pipe, self._place = pipe, place
        with place.current():
            self._given, self._inputs = place.window((3, BATCH), "int32")
            windows = (place.window((1, config.vocabulary), each) for each in ("int64", "float32"))
            self._found, self._outputs = map(Candidates._make, zip(*windows, strict=True))
        self.compile()

    def compile(self, **switches: bool) -> None:
        """The switches are those of `ops.compile`."""
        self._step = ops.compile(_rank_next, retrace=False, **switches)

    def candidates(self, sequence: list[int], count: int) -> Candidates:
        """Return what may follow a sequence. Of the cache, all is kept that begins it too."""
        require_room(len(sequence), self.context)
        if sequence[:-1] != self.tokens:
            del self.tokens[_common_length(self.tokens, sequence[:-1]) :]
        for batch in _batches(sequence[len(self.tokens) :], BATCH):
            step = self._step if len(batch) == 1 else _rank_next
            self._run(step, batch, self._outputs, count)
        return Candidates(*(each[0, :count].copy() for each in self._found))

    def logits(self, tokens: Sequence[int]) -> Any:
        """Add tokens to the cache, and return the logits after each."""
        require_room(len(self.tokens) + len(tokens), self.context)
        logits, done = np.empty((len(tokens), self.config.vocabulary), np.float32), 0
        for batch in _batches(tokens, min(BATCH, max(1, _LOGITS_AT_ONCE // logits.shape[1]))):
            with self._place.current():
                found = self._place.download(self._run(_all_logits, batch))
            logits[done : done + len(batch)] = found
            done += len(batch)
        return logits

    def _run(self, step: Callable[..., Any], batch: Sequence[int], *arguments: Any) -> Any:
        own, elsewhere = self._share.vocabulary, self._share.padded_vocabulary
        count, start = len(batch), len(self.tokens)
        self._given[:, :count] = (
            [token - own.start if token in own else elsewhere for token in batch],
            range(start, start + count),
            range(start + 1, start + count + 1),
        )
        with self._place.current():
            try:
                result = step(self._llama, self._inputs[:, :count], self._cache, *arguments)
                self._pipe.synchronize()
            finally:  # The next step overwrites the inputs.
                self._place.finish()
            if count > 1:
                self._place.trim()
        self.tokens += batch
        return result


def _states(llama: Llama, inputs: Any, cache: Cache) -> Any:
    rows, positions, lengths = ops.copy(inputs)  # Each layer would else ask the host.
    return llama.forward(rows, positions, lengths[-1, ...], cache)


def _all_logits(llama: Llama, inputs: Any, cache: Cache) -> Any:
    return llama.logits(_states(llama, inputs, cache))


def _rank_next(llama: Llama, inputs: Any, cache: Cache, out: Candidates, count: int) -> None:
    logits = llama.logits(_states(llama, inputs, cache)[-1:])
    best = ops.argmax(logits)[:, None] if count == 1 else ops.top_k(logits, count)
    ops.copy(best, out=out.tokens[:, :count])
    ops.take_along(logits, best, out=out.logits[:, :count])


def _batches(tokens: Sequence[int], size: int) -> list[Sequence[int]]:
    return [tokens[start : start + size] for start in range(0, len(tokens), size)]


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))
