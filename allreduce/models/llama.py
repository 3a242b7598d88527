"""The Llama family's arithmetic, on one rank's share of the weights.

Every rank has the whole residual. It computes its own heads and feed-forward columns, whose
results are summed: two allreduces a layer.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from allreduce import ops
from allreduce.models.config import EMBEDDING, OUTPUT, Config
from allreduce.pipeline import Pipeline


class Cache(NamedTuple):
    """Each is [layers, context, kv_heads, dim]."""

    keys: Any
    values: Any


class Llama:
    def __init__(
        self, config: Config, weights: Mapping[str, Any], frequencies: Any, pipe: Pipeline
    ) -> None:
        self._config, self._weights = config, weights
        self._frequencies, self._pipe = frequencies, pipe

    def forward(self, rows: Any, positions: Any, length: Any, cache: Cache) -> Any:
        """Add tokens to the cache, and return their states, of [tokens, hidden].

        Args:
            rows: Each token's row of this rank's embedding.
            length: What the cache then holds, as an array without axes.
        """
        residual = self._sum(ops.get_rows(self._weights[EMBEDDING], rows, cache.keys.dtype))
        for layer, (keys, values) in enumerate(zip(*cache, strict=True)):
            block = f"blk.{layer}"
            x = self._norm(residual, f"{block}.attn_norm")
            heads = self._attend(x, block, positions, length, keys, values)
            ops.add(residual, self._sum(self._linear(heads, f"{block}.attn_output")), out=residual)

            x = self._norm(residual, f"{block}.ffn_norm")
            gate, up = (self._linear(x, f"{block}.ffn_{name}") for name in ("gate", "up"))
            down = self._linear(ops.swiglu(gate, up), f"{block}.ffn_down")
            ops.add(residual, self._sum(down), out=residual)
        return self._norm(residual, "output_norm")

    def logits(self, states: Any) -> Any:
        """Return float32 of [tokens, vocabulary]. Each rank computes some of the columns."""
        logits = ops.linear(ops.cast(states, "float32"), self._weights[OUTPUT])
        if self._pipe.size > 1:
            by_rank = ops.allgather(logits[None], self._pipe)
            logits = by_rank.swapaxes(0, 1).reshape(len(states), -1)
        return logits[:, : self._config.vocabulary]

    def _attend(
        self, x: Any, block: str, positions: Any, length: Any, keys: Any, values: Any
    ) -> Any:
        tokens, dim = len(x), self._config.head_dim
        if not keys.size:  # This rank has no heads.
            return x[:, :0]
        q, k, v = (
            self._linear(x, f"{block}.attn_{name}").reshape(tokens, -1, dim) for name in "qkv"
        )
        if self._config.architecture == "qwen3":
            q, k = self._norm(q, f"{block}.attn_q_norm"), self._norm(k, f"{block}.attn_k_norm")
        q, k = self._rope(q, positions), self._rope(k, positions)
        ops.set_rows(keys, positions, k)
        ops.set_rows(values, positions, v)
        return ops.attention(q, keys, values, length).reshape(tokens, -1)

    def _linear(self, x: Any, name: str) -> Any:
        product, bias = (
            ops.linear(x, self._weights[f"{name}.weight"]),
            self._weights.get(f"{name}.bias"),
        )
        return product if bias is None else ops.add(product, bias)

    def _norm(self, x: Any, name: str) -> Any:
        return ops.rms_norm(x, self._weights[f"{name}.weight"], self._config.eps)

    def _rope(self, x: Any, positions: Any) -> Any:
        pairing = self._config.rope_pairing
        return ops.rope(x, positions, pairing=pairing, frequencies=self._frequencies)

    def _sum(self, x: Any) -> Any:
        return ops.allreduce(x, self._pipe) if self._pipe.size > 1 else x
