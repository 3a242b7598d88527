"""Makes a work's arrays on the device, and checks its result against NumPy's."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from allreduce.arrays import NUMPY, library_of
from allreduce.bench.ops.works import Operand, Work
from allreduce.dtypes import numpy_dtype
from allreduce.quant import FORMATS

_ENDS = (slice(0, 2), slice(-2, None))
# Of the error's norm over the result's: two steps of a 16-bit type, or a long sum's in F32.
_TOLERANCES = {"float32": 1e-4, "float16": 2**-9, "bfloat16": 2**-6}
_TILE_BLOCKS = 1021  # A prime, so that no row of weights is like the next.


class Maker:
    def __init__(self, module: Any) -> None:
        """`module` is NumPy or CuPy."""
        self._module = module
        self._random = module.random.default_rng(0)

    def arrays(self, work: Work) -> list[Any]:
        result = self._module.empty(work.result.shape, numpy_dtype(work.result.dtype))
        return [*map(self.input, work.inputs), result]

    def input(self, operand: Operand) -> Any:
        if operand.values is not None:
            return self._module.asarray(np.array(operand.values, operand.dtype))
        if operand.format:
            tile = self._module.asarray(_draw_blocks(operand.format))
            tiles = self._module.empty((-(-operand.nbytes // tile.size), tile.size), np.uint8)
            tiles[...] = tile
            return tiles.ravel()[: operand.nbytes].reshape(operand.shape)
        values = self._random.standard_normal(operand.shape, dtype=np.float32)
        if operand.dtype == "bfloat16":  # CuPy's kernels need not know the type.
            bits = values.view(np.uint32) >> np.uint32(16)
            return bits.astype(np.uint16).view(numpy_dtype("bfloat16"))
        return values.astype(operand.dtype, copy=False)


def poison(array: Any) -> None:
    """Every float becomes NaN, and every index -1."""
    array.view(np.uint8).fill(0xFF)


def is_right(work: Work, arrays: Sequence[Any]) -> bool:
    """Whether both ends of the result are what the NumPy implementation gives."""
    for end in _ENDS:
        *inputs, result = map(on_host, work.part(arrays, end))
        expected = np.empty_like(result)
        work.call(*inputs, expected)
        if not is_close(result, expected):
            return False
    return True


def is_close(result: Any, expected: Any) -> bool:
    if (tolerance := _TOLERANCES.get(result.dtype.name)) is None:
        return bool(np.array_equal(result, expected))
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    return bool(np.linalg.norm(result - expected) <= tolerance * np.linalg.norm(expected))


def on_host(array: Any) -> Any:
    if isinstance(array, int) or library_of(array) is NUMPY:
        return array
    return array.view(f"u{array.itemsize}").get().view(array.dtype)


@functools.cache
def _draw_blocks(name: str) -> Any:
    """Return the bytes of some valid blocks, with values small enough for sums in F16."""
    kind, random = FORMATS[name], np.random.default_rng(0)
    with np.errstate(all="ignore"):
        if kind.encode:
            values = random.standard_normal((_TILE_BLOCKS, kind.values), dtype=np.float32)
            return kind.encode(values).ravel()
        blocks = random.integers(0, 256, (_TILE_BLOCKS, kind.nbytes), dtype=np.uint8)
        largest = np.abs(kind.decode(blocks)).max(axis=1)
    # Of like size too, or a few blocks would hide errors in the others.
    sound = blocks[(largest > 1) & (largest < 16)]
    return sound[random.integers(0, len(sound), _TILE_BLOCKS)].ravel()
