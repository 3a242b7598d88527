"""`Checkpoint`: a model before it is loaded, described alike whatever kind of file it is in.

Tensors go by their names in GGUF, such as "blk.0.attn_q.weight". Each is a matrix, and a vector is
a matrix of one row. A linear layer's weight has a row for each output and a column for each input.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from allreduce.arrays import HostArray

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"

# Rows and columns, by the names of tensors.
TensorShapes = dict[str, tuple[int, int]]
# Is called with the bytes that have been read or written so far, and the total.
Progress = Callable[[int, int], object]


@dataclass(frozen=True)
class ModelConfig:
    """A model's hyperparameters, from which the names and shapes of its tensors follow."""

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
    rope_divisors: tuple[float, ...] = ()  # With RoPE scaling: what divides each frequency.

    def rope_frequencies(self) -> HostArray:
        """Return the angle by which each pair of a head's values turns per position."""
        unscaled = self.rope_base ** (-np.arange(0, self.head_dim, 2) / self.head_dim)
        return np.asarray(unscaled / (self.rope_divisors or 1), np.float32)

    def matrices(self) -> TensorShapes:
        """Return the shapes of one layer's weight matrices."""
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

    def required_tensors(self) -> TensorShapes:
        """Return the shapes of the tensors that every such model has."""
        layer = self.matrices() | dict.fromkeys(("attn_norm", "ffn_norm"), (1, self.hidden))
        if self.architecture == "qwen3":
            layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (1, self.head_dim))
        return {
            EMBEDDING: (self.vocabulary, self.hidden),
            "output_norm.weight": (1, self.hidden),
            **self._in_each_layer(layer, "weight"),
        }

    def optional_tensors(self) -> TensorShapes:
        """Return the shapes of the biases, and of the output matrix, which a tied model lacks."""
        biases = {name: (1, outputs) for name, (outputs, _) in self.matrices().items()}
        return {OUTPUT: (self.vocabulary, self.hidden), **self._in_each_layer(biases, "bias")}

    def _in_each_layer(self, shapes: TensorShapes, kind: str) -> TensorShapes:
        return {
            f"blk.{layer}.{name}.{kind}": shape
            for layer in range(self.layers)
            for name, shape in shapes.items()
        }


class Tensor(Protocol):
    """A tensor of a checkpoint, which is read part by part."""

    @property
    def dtype(self) -> str:
        """A float type, or a block format."""

    @property
    def shape(self) -> tuple[int, int]:
        """Its rows and columns, counted in values."""

    def read(self, rows: range, columns: range) -> HostArray:
        """Return a new matrix of just that part: floats, or the bytes of whole blocks."""


@dataclass(frozen=True)
class Checkpoint:
    """A model's config, its tensors, which are not read yet, and where its tokenizer is."""

    name: str  # For messages.
    config: ModelConfig
    tensors: Mapping[str, Tensor]  # All that `config` requires, and some that it allows.
    text: Path | Mapping[str, Any]  # The folder or the GGUF metadata that has the tokenizer.
