"""Models with random weights, in the shapes of well-known ones. They need no file."""

import functools
import zlib
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from allreduce import ops
from allreduce.arrays import Array, HostArray
from allreduce.dtypes import numpy_dtype
from allreduce.models.checkpoint import OUTPUT, Checkpoint, ModelConfig, Tensor
from allreduce.quant import FORMATS

_LLAMA = ModelConfig("llama", 32, 4096, 11008, 32, 32, 128, 32000, 4096, rope_pairing="adjacent")
_LLAMA3 = replace(_LLAMA, kv_heads=8, vocabulary=128256, context=8192, rope_base=5e5)
SHAPES = {
    "llama2-7b": _LLAMA,
    "llama3-8b": replace(_LLAMA3, feed_forward=14336),
    "llama3-70b": replace(_LLAMA3, layers=80, hidden=8192, feed_forward=28672, heads=64),
    "qwen3-8b": ModelConfig("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960, 1e-6, 1e6),
    "tiny": ModelConfig("llama", 2, 256, 768, 4, 2, 64, 512, 1024, rope_pairing="adjacent"),
}

_POOL_VALUES = 1 << 22
_STRIDE = 1_000_003  # A prime: in blocks, from the start of one row to that of the next.


def random_checkpoint(shape: str, dtype: str) -> Checkpoint:
    """Return random weights whose matrices are in `dtype`: a float type, or a block format."""
    config = SHAPES[shape]
    shapes = config.required_tensors() | {OUTPUT: (config.vocabulary, config.hidden)}
    tensors: dict[str, Tensor] = {
        name: _Ones(extents) if extents[0] == 1 else _Random(name, extents, dtype, config.hidden)
        for name, extents in shapes.items()
    }
    return Checkpoint(shape, config, tensors, {})


@dataclass(frozen=True)
class _Ones:
    """The weight of a norm."""

    shape: tuple[int, int]
    dtype: str = "float32"

    def read(self, rows: range, columns: range) -> HostArray:
        return np.ones((len(rows), len(columns)), np.float32)


@dataclass(frozen=True)
class _Random:
    """A random matrix. Each row is a stretch of one pool, so it is made at the speed of a copy."""

    name: str
    shape: tuple[int, int]
    dtype: str
    hidden: int

    def read(self, rows: range, columns: range) -> HostArray:
        pool = _pool(self.dtype, self.hidden)
        blocks, width = pool.shape
        values = _POOL_VALUES // blocks
        numbers = zlib.crc32(self.name.encode()) + np.arange(rows.start, rows.stop)
        starts = numbers * _STRIDE % (blocks - self.shape[1] // values) + columns.start // values
        windows = sliding_window_view(pool.ravel(), len(columns) // values * width)
        return np.asarray(windows[starts * width])


@functools.cache
def _pool(dtype: str, hidden: int) -> Array:
    """Return a row for each block. A product with such weights keeps the size of its input."""
    values = np.random.default_rng(0).standard_normal(_POOL_VALUES, np.float32) * hidden**-0.5
    if block := FORMATS.get(dtype):
        return ops.quantize(values.reshape(-1, block.values), dtype).data
    return values.astype(numpy_dtype(dtype))[:, None]
