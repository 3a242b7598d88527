"""Reads a rank's share of a checkpoint onto its device."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from allreduce import ops
from allreduce.arrays import ceil_div
from allreduce.dtypes import numpy_dtype
from allreduce.errors import ModelError
from allreduce.models.checkpoint import EMBEDDING, OUTPUT, Checkpoint, Progress, Tensor
from allreduce.models.files.stored import bytes_of
from allreduce.models.places import Place
from allreduce.models.sharding import share_of
from allreduce.quant import FORMATS

_CHUNK_VALUES = 4 << 20  # That are on their way at once.
_ALIGNMENT = 256


@dataclass(frozen=True)
class _Part:
    tensor: Tensor
    rows: range
    columns: range
    dtype: str  # Once it is loaded.
    padding: int = 0  # Rows of zeros.

    @property
    def row_bytes(self) -> int:
        return bytes_of(self.dtype, len(self.columns))

    @property
    def nbytes(self) -> int:
        return (len(self.rows) + self.padding) * self.row_bytes


class Loader:
    """Matrices come to be in the format `quant`, or else in their own blocks, or else in `dtype`.
    The weights of norms are float32."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: str, quant: str | None, rank: int, ranks: int
    ) -> None:
        self._checkpoint, self._rank = checkpoint, rank
        self._dtypes = {name: self._choose_dtype(name, dtype, quant) for name in checkpoint.tensors}
        stored = [(name, tensor.dtype) for name, tensor in checkpoint.tensors.items()]
        self.share = share_of(checkpoint.config, [*stored, *self._dtypes.items()], rank, ranks)
        self._parts = {name: part for name in self._dtypes if (part := self._find_part(name))}
        sizes = (ceil_div(each.nbytes, _ALIGNMENT) * _ALIGNMENT for each in self._parts.values())
        *self._starts, self.nbytes = itertools.accumulate(sizes, initial=0)

    def load(self, place: Place, progress: Progress) -> dict[str, Any]:
        """Return the arrays by their tensors' names."""
        # One allocation, since the driver would round each of many up to 2 MiB.
        memory, arrays = place.zeros((self.nbytes,), "uint8"), {}
        for (name, part), start in zip(self._parts.items(), self._starts, strict=True):
            shape = len(part.rows) + part.padding, part.row_bytes
            data = memory[start : start + part.nbytes].reshape(shape)
            for rows in _fill(data, part, place):
                progress(start + rows * part.row_bytes, self.nbytes)
            array = _typed(data, part.dtype)
            arrays[name] = array if _is_matrix(name) else array[0]
            if name == EMBEDDING and OUTPUT not in self._parts:
                arrays[OUTPUT] = _typed(data[:-1], part.dtype)
        progress(self.nbytes, self.nbytes)
        return arrays

    def _choose_dtype(self, name: str, dtype: str, quant: str | None) -> str:
        tensor = self._checkpoint.tensors[name]
        if not _is_matrix(name):
            return dtype if name.endswith(".bias") else "float32"
        if quant and tensor.shape[1] % FORMATS[quant].values:
            raise ModelError(
                f"{self._checkpoint.name} cannot be quantised to {quant}: the rows of {name} have "
                f"{tensor.shape[1]} values, which is no multiple of {FORMATS[quant].values}"
            )
        return quant or (tensor.dtype if tensor.dtype in FORMATS else dtype)

    def _find_part(self, name: str) -> _Part | None:
        tensor, share, dtype = self._checkpoint.tensors[name], self.share, self._dtypes[name]
        rows, columns = map(range, tensor.shape)
        *_, module, kind = name.split(".")
        if name in (EMBEDDING, OUTPUT):
            # The embedding's last row stands for the tokens of other ranks.
            padding = share.padded_vocabulary - len(share.vocabulary) + (name == EMBEDDING)
            return _Part(tensor, share.vocabulary, columns, dtype, padding)
        if (span := self._spans().get(module)) is None:
            return _Part(tensor, rows, columns, dtype)
        if module not in ("attn_output", "ffn_down"):
            return _Part(tensor, *((span, columns) if kind == "weight" else (rows, span)), dtype)
        if kind == "weight":
            return _Part(tensor, rows, span, dtype)
        return None if self._rank else _Part(tensor, rows, columns, dtype)  # The sum has it once.

    def _spans(self) -> dict[str, range]:
        """Return this rank's outputs of the matrices that widen, and its columns of the others."""
        share, dim = self.share, self._checkpoint.config.head_dim
        queries, keys = (
            range(heads.start * dim, heads.stop * dim) for heads in (share.heads, share.kv_heads)
        )
        return {
            **dict.fromkeys(("attn_q", "attn_output"), queries),
            **dict.fromkeys(("attn_k", "attn_v"), keys),
            **dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), share.feed_forward),
        }


def _is_matrix(name: str) -> bool:
    return not name.endswith(("norm.weight", ".bias"))


def _typed(data: Any, dtype: str) -> Any:
    return ops.Quantized(data, dtype) if dtype in FORMATS else data.view(numpy_dtype(dtype))


def _fill(data: Any, part: _Part, place: Place) -> Iterator[int]:
    """Read a part into rows of bytes, and yield how many of them are done."""
    source = part.tensor.dtype
    step = max(1, _CHUNK_VALUES // max(1, len(part.columns)))
    for start in range(0, len(part.rows) if part.columns else 0, step):
        rows = part.rows[start : start + step]
        chunk = place.upload(part.tensor.read(rows, part.columns))
        chunk = ops.Quantized(chunk, source) if source in FORMATS else chunk
        target = _typed(data[start : start + len(rows)], part.dtype)
        if source == part.dtype:
            ops.copy(chunk, out=target)
        else:
            values = ops.dequantize(chunk) if source in FORMATS else chunk
            (ops.quantize if part.dtype in FORMATS else ops.cast)(values, part.dtype, out=target)
        yield start + len(rows)
