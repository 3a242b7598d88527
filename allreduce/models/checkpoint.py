"""A model before it is loaded, wherever it comes from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"


@dataclass(frozen=True)
class Config:
    architecture: str  # "llama", "qwen2" or "qwen3"
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int  # The longest that the model was trained for.
    eps: float = 1e-5
    rope_base: float = 10000.0
    rope_pairing: str = "halves"  # As `ops.rope` takes it.
    rope_divisors: tuple[float, ...] = ()  # Of each pair's frequency, if they are scaled.

    def rope_frequencies(self) -> Any:
        unscaled = self.rope_base ** (-np.arange(0, self.head_dim, 2) / self.head_dim)
        return (unscaled / (self.rope_divisors or 1)).astype(np.float32)

    def matrices(self) -> dict[str, tuple[int, int]]:
        """Return the outputs and the columns of each matrix of a layer."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "attn_q": (queries, self.hidden),
            "attn_k": (keys, self.hidden),
            "attn_v": (keys, self.hidden),
            "attn_output": (self.hidden, queries),
            "ffn_gate": (self.feed_forward, self.hidden),
            "ffn_up": (self.feed_forward, self.hidden),
            "ffn_down": (self.hidden, self.feed_forward),
        }

    def required_tensors(self) -> dict[str, tuple[int, int]]:
        """Return their rows and columns. A vector is one row."""
        layer = self.matrices() | dict.fromkeys(("attn_norm", "ffn_norm"), (1, self.hidden))
        if self.architecture == "qwen3":
            layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (1, self.head_dim))
        return {
            EMBEDDING: (self.vocabulary, self.hidden),
            "output_norm.weight": (1, self.hidden),
            **self._in_each_layer(layer, "weight"),
        }

    def optional_tensors(self) -> dict[str, tuple[int, int]]:
        """Without an output matrix, the embedding serves as that."""
        biases = {name: (1, outputs) for name, (outputs, _) in self.matrices().items()}
        return {OUTPUT: (self.vocabulary, self.hidden), **self._in_each_layer(biases, "bias")}

    def _in_each_layer(
        self, shapes: dict[str, tuple[int, int]], kind: str
    ) -> dict[str, tuple[int, int]]:
        return {
            f"blk.{layer}.{name}.{kind}": shape
            for layer in range(self.layers)
            for name, shape in shapes.items()
        }


Progress = Callable[[int, int], object]  # Takes the bytes that are read or written, and all.


class Tensor(Protocol):
    @property
    def dtype(self) -> str:
        """A float type, or a block format."""

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of its values. A vector is one row."""

    def read(self, rows: range, columns: range) -> Any:
        """Return a new NumPy matrix of just that part: floats, or the bytes of whole blocks."""


@dataclass(frozen=True)
class Checkpoint:
    name: str  # For messages.
    config: Config
    tensors: Mapping[str, Tensor]  # All that `config` requires, and some that it allows.
    # Where the tokenizer is: in a folder, or in a GGUF file's metadata.
    text: Path | Mapping[str, Any]
