"""A model before it is loaded, wherever it comes from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from allreduce.models.config import Config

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
