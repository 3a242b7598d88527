"""The forward pass of Llama, Qwen2 and Qwen3 on one rank's shard of the weights.

Every rank has the whole residual. It computes its own heads and feed-forward columns, and the
row-parallel matrix after each sums the ranks' results: two allreduces a layer. sharding.py has the
scheme.
"""

from dataclasses import dataclass
from typing import NamedTuple

from allreduce import ops
from allreduce.arrays import Array
from allreduce.models.checkpoint import EMBEDDING, OUTPUT, ModelConfig
from allreduce.pipeline import Pipeline

Weights = dict[str, Array | ops.Quantized]  # A rank's shards, by the names of their tensors.


class KVCache(NamedTuple):
    """A rank's keys and values. Each is [layers, context, kv_heads, dim], or one layer of that."""

    keys: Array
    values: Array


class Llama:
    """One rank's shard of a transformer of the Llama family."""

    def __init__(
        self, config: ModelConfig, weights: Weights, frequencies: Array, pipe: Pipeline
    ) -> None:
        self._config, self._weights, self._pipe = config, weights, pipe
        self._layers = [_with_prefix(f"blk.{layer}.", weights) for layer in range(config.layers)]
        # One trace serves every layer, so a prompt of a new length hardly waits for it. A prompt's
        # products outlast their launches, so a CUDA graph would gain nothing.
        layer = _Layer(config, frequencies, pipe)
        self._add_layer = ops.compile(layer.add_to, graphs=False, retrace=False)

    def forward(self, rows: Array, positions: Array, length: Array, cache: KVCache) -> Array:
        """Add tokens to the cache, and return their hidden states, of [tokens, hidden].

        Args:
            rows: Each token's row in this rank's shard of the embedding.
            positions: Each token's position in the sequence.
            length: How many tokens the cache then holds, as an array without axes.
        """
        embedded = ops.get_rows(self._weights[EMBEDDING], rows, cache.keys.dtype)
        residual = _allreduce(embedded, self._pipe)
        for weights, *cached in zip(self._layers, *cache, strict=True):
            self._add_layer(residual, weights, positions, length, KVCache(*cached))
        return ops.rms_norm(residual, self._weights["output_norm.weight"], self._config.eps)

    def logits(self, states: Array) -> Array:
        """Return float32 of [tokens, vocabulary], gathered from the ranks' shards of it."""
        logits = ops.linear(ops.cast(states, "float32"), self._weights[OUTPUT])
        if self._pipe.size > 1:
            by_rank = ops.allgather(logits[None], self._pipe)
            logits = by_rank.swapaxes(0, 1).reshape(len(states), -1)
        return logits[:, : self._config.vocabulary]


@dataclass(frozen=True)
class _Layer:
    """A transformer block. It takes its weights as arguments, so that it can be any layer."""

    config: ModelConfig
    frequencies: Array
    pipe: Pipeline

    def add_to(
        self, residual: Array, weights: Weights, positions: Array, length: Array, cache: KVCache
    ) -> None:
        """Add attention, and then the feed-forward network, to the residual in place."""
        x = self._norm(residual, weights, "attn_norm")
        heads = self._attend(x, weights, positions, length, cache)
        ops.add(residual, self._row_parallel(heads, weights, "attn_output"), out=residual)

        x = self._norm(residual, weights, "ffn_norm")
        gated = ops.swiglu(_linear(x, weights, "ffn_gate"), _linear(x, weights, "ffn_up"))
        ops.add(residual, self._row_parallel(gated, weights, "ffn_down"), out=residual)

    def _attend(
        self, x: Array, weights: Weights, positions: Array, length: Array, cache: KVCache
    ) -> Array:
        tokens, dim = len(x), self.config.head_dim
        if not cache.keys.size:  # This rank has no heads.
            return x[:, :0]
        q, k, v = (_linear(x, weights, f"attn_{name}").reshape(tokens, -1, dim) for name in "qkv")
        if self.config.architecture == "qwen3":
            q, k = self._norm(q, weights, "attn_q_norm"), self._norm(k, weights, "attn_k_norm")
        q, k = self._rope(q, positions), self._rope(k, positions)
        ops.set_rows(cache.keys, positions, k)
        ops.set_rows(cache.values, positions, v)
        return ops.attention(q, cache.keys, cache.values, length).reshape(tokens, -1)

    def _row_parallel(self, x: Array, weights: Weights, name: str) -> Array:
        return _allreduce(_linear(x, weights, name), self.pipe)

    def _norm(self, x: Array, weights: Weights, name: str) -> Array:
        return ops.rms_norm(x, weights[f"{name}.weight"], self.config.eps)

    def _rope(self, x: Array, positions: Array) -> Array:
        pairing = self.config.rope_pairing
        return ops.rope(x, positions, pairing=pairing, frequencies=self.frequencies)


def _linear(x: Array, weights: Weights, name: str) -> Array:
    """Apply this rank's shard of a linear layer. A column-parallel one needs nothing more."""
    product, bias = ops.linear(x, weights[f"{name}.weight"]), weights.get(f"{name}.bias")
    return product if bias is None else ops.add(product, bias)


def _allreduce(x: Array, pipe: Pipeline) -> Array:
    return ops.allreduce(x, pipe) if pipe.size > 1 else x


def _with_prefix(prefix: str, weights: Weights) -> Weights:
    """Return the weights whose names have a prefix, under the rest of their names."""
    return {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
