"""`Decoder`: runs a model on a sequence of tokens, and keeps its KV cache.

Prefill, which takes several tokens at once, runs layer by layer. Decoding a single token is one
compiled function. Its inputs and results lie in pinned memory, which both the host and the GPU
reach, so on a GPU a token is one launch of a CUDA graph, and nothing else.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from allreduce import ops
from allreduce.arrays import Array, HostArray
from allreduce.errors import ContextFullError
from allreduce.models.checkpoint import ModelConfig
from allreduce.models.device import ModelDevice
from allreduce.models.llama import KVCache, Llama
from allreduce.models.sharding import ModelShard
from allreduce.pipeline import Pipeline

_MAX_BATCH = 512  # The tokens of one forward pass.
_MAX_LOGITS = 8 << 20  # That one forward pass returns.


class Candidates(NamedTuple):
    """The likeliest next tokens and their logits, the best first."""

    tokens: Array
    logits: Array


class Decoder:
    """One rank's loaded model with its KV cache. Every rank must make the same calls."""

    def __init__(
        self,
        llama: Llama,
        config: ModelConfig,
        shard: ModelShard,
        cache: KVCache,
        pipe: Pipeline,
        device: ModelDevice,
    ) -> None:
        self.tokens: list[int] = []  # Those in the cache. Deleting the last ones truncates it.
        self.context: int = cache.keys.shape[1]
        self.config = config
        self._llama, self._shard, self._cache = llama, shard, cache
        self._pipe, self._device = pipe, device
        with device.current():
            # For each token: its row of the embedding, its position, and the length up to it.
            self._host_inputs, self._inputs = device.pinned((3, _MAX_BATCH), "int32")
            host_tokens, tokens = device.pinned((1, config.vocabulary), "int64")
            host_logits, logits = device.pinned((1, config.vocabulary), "float32")
        self._host_outputs = Candidates(host_tokens, host_logits)
        self._outputs = Candidates(tokens, logits)
        self.compile()

    def compile(self, **switches: bool) -> None:
        """Compile the decoding of one token anew, with these switches of `ops.compile`."""
        self._decode = ops.compile(_write_candidates, retrace=False, **switches)

    def candidates(self, sequence: list[int], count: int) -> Candidates:
        """Return the `count` likeliest tokens to follow a sequence, as NumPy arrays.

        The prefix that the cache has in common with the sequence is reused, and the rest dropped.
        """
        require_room(len(sequence), self.context)
        if sequence[:-1] != self.tokens:
            del self.tokens[_common_prefix_length(self.tokens, sequence[:-1]) :]
        for batch in _batches(sequence[len(self.tokens) :], _MAX_BATCH):
            forward = self._decode if len(batch) == 1 else _write_candidates
            self._run(forward, batch, self._outputs, count)
        return Candidates(*(each[0, :count].copy() for each in self._host_outputs))

    def logits(self, tokens: Sequence[int]) -> HostArray:
        """Add tokens to the cache, and return the logits after each."""
        require_room(len(self.tokens) + len(tokens), self.context)
        logits, done = np.empty((len(tokens), self.config.vocabulary), np.float32), 0
        batch_size = min(_MAX_BATCH, max(1, _MAX_LOGITS // self.config.vocabulary))
        for batch in _batches(tokens, batch_size):
            with self._device.current():
                found = self._device.download(self._run(_all_logits, batch))
            logits[done : done + len(batch)] = found
            done += len(batch)
        return logits

    def _run(
        self, forward: Callable[..., Array], batch: Sequence[int], *arguments: object
    ) -> Array:
        """Run a forward pass that adds a batch of tokens to the cache, and wait for it."""
        own, zero_row = self._shard.vocabulary, self._shard.padded_vocabulary
        count, start = len(batch), len(self.tokens)
        self._host_inputs[:, :count] = (
            [token - own.start if token in own else zero_row for token in batch],
            range(start, start + count),
            range(start + 1, start + count + 1),
        )
        with self._device.current():
            try:
                result = forward(self._llama, self._inputs[:, :count], self._cache, *arguments)
                self._pipe.synchronize()
            finally:  # The next pass overwrites the inputs.
                self._device.synchronize()
            if count > 1:
                self._device.empty_cache()
        self.tokens += batch
        return result


def require_room(length: int, context: int) -> None:
    """Raise `ContextFullError` if so many tokens do not fit in the cache."""
    if length > context:
        raise context_full(context, f"{length:,} are needed")


def context_full(context: int, need: str) -> ContextFullError:
    """Return the error for a full cache. `need` says what did not fit."""
    return ContextFullError(
        f"the context is full: it holds {context:,} tokens, and {need}; "
        "load the model with a larger context, or use less of it"
    )


def _hidden_states(llama: Llama, inputs: Array, cache: KVCache) -> Array:
    # Copied to the device once, or each layer would read them from the host's memory.
    rows, positions, lengths = ops.copy(inputs)
    return llama.forward(rows, positions, lengths[-1, ...], cache)


def _all_logits(llama: Llama, inputs: Array, cache: KVCache) -> Array:
    return llama.logits(_hidden_states(llama, inputs, cache))


def _write_candidates(
    llama: Llama, inputs: Array, cache: KVCache, out: Candidates, count: int
) -> None:
    logits = llama.logits(_hidden_states(llama, inputs, cache)[-1:])
    best = ops.argmax(logits)[:, None] if count == 1 else ops.top_k(logits, count)
    ops.copy(best, out=out.tokens[:, :count])
    ops.take_along(logits, best, out=out.logits[:, :count])


def _batches(tokens: Sequence[int], size: int) -> list[Sequence[int]]:
    return [tokens[start : start + size] for start in range(0, len(tokens), size)]


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
