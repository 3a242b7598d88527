"""The Llama family's arithmetic, on one rank's share of the weights.

Every rank has the whole residual. It computes its own heads and feed-forward columns, whose
results are summed: two allreduces a layer.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from allreduce import ops
from allreduce.models.checkpoint import EMBEDDING, OUTPUT, Config
from allreduce.pipeline import Pipeline

Weights = dict[str, Any]


class Cache(NamedTuple):
    """Each is [layers, context, kv_heads, dim], or one layer of that."""

    keys: Any
    values: Any


class Llama:
    def __init__(self, config: Config, weights: Weights, frequencies: Any, pipe: Pipeline) -> None:
        self._config, self._weights, self._pipe = config, weights, pipe
        self._layers = [_under(f"blk.{layer}.", weights) for layer in range(config.layers)]
        # One trace serves every layer, so a prompt of a new length hardly waits for it. A prompt's
        # products outlast their launches, so a graph would gain nothing.
        layer = _Layer(config, frequencies, pipe)
        self._add_layer = ops.compile(layer.add_to, graphs=False, retrace=False)

    def forward(self, rows: Any, positions: Any, length: Any, cache: Cache) -> Any:
        """Add tokens to the cache, and return their states, of [tokens, hidden].

        Args:
            rows: Each token's row of this rank's embedding.
            length: What the cache then holds, as an array without axes.
        """
        residual = _sum(ops.get_rows(self._weights[EMBEDDING], rows, cache.keys.dtype), self._pipe)
        for weights, *cached in zip(self._layers, *cache, strict=True):
            self._add_layer(residual, weights, positions, length, Cache(*cached))
        return ops.rms_norm(residual, self._weights["output_norm.weight"], self._config.eps)

    def logits(self, states: Any) -> Any:
        """Return float32 of [tokens, vocabulary]. Each rank computes some of the columns."""
        logits = ops.linear(ops.cast(states, "float32"), self._weights[OUTPUT])
        if self._pipe.size > 1:
            by_rank = ops.allgather(logits[None], self._pipe)
            logits = by_rank.swapaxes(0, 1).reshape(len(states), -1)
        return logits[:, : self._config.vocabulary]


@dataclass(frozen=True)
class _Layer:
    config: Config
    frequencies: Any
    pipe: Pipeline

    def add_to(
        self, residual: Any, weights: Weights, positions: Any, length: Any, cache: Cache
    ) -> None:
        x = self._norm(residual, weights, "attn_norm")
        heads = self._attend(x, weights, positions, length, cache)
        ops.add(residual, _sum(_linear(heads, weights, "attn_output"), self.pipe), out=residual)

        x = self._norm(residual, weights, "ffn_norm")
        gated = ops.swiglu(_linear(x, weights, "ffn_gate"), _linear(x, weights, "ffn_up"))
        ops.add(residual, _sum(_linear(gated, weights, "ffn_down"), self.pipe), out=residual)

    def _attend(self, x: Any, weights: Weights, positions: Any, length: Any, cache: Cache) -> Any:
        tokens, dim = len(x), self.config.head_dim
        if not cache.keys.size:  # This rank has no heads.
            return x[:, :0]
        q, k, v = (_linear(x, weights, f"attn_{name}").reshape(tokens, -1, dim) for name in "qkv")
        if self.config.architecture == "qwen3":
            q, k = self._norm(q, weights, "attn_q_norm"), self._norm(k, weights, "attn_k_norm")
        q, k = self._rope(q, positions), self._rope(k, positions)
        ops.set_rows(cache.keys, positions, k)
        ops.set_rows(cache.values, positions, v)
        return ops.attention(q, *cache, length).reshape(tokens, -1)

    def _norm(self, x: Any, weights: Weights, name: str) -> Any:
        return ops.rms_norm(x, weights[f"{name}.weight"], self.config.eps)

    def _rope(self, x: Any, positions: Any) -> Any:
        pairing = self.config.rope_pairing
        return ops.rope(x, positions, pairing=pairing, frequencies=self.frequencies)


def _linear(x: Any, weights: Weights, name: str) -> Any:
    product, bias = ops.linear(x, weights[f"{name}.weight"]), weights.get(f"{name}.bias")
    return product if bias is None else ops.add(product, bias)


def _sum(x: Any, pipe: Pipeline) -> Any:
    return ops.allreduce(x, pipe) if pipe.size > 1 else x


def _under(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
