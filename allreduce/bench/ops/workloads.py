"""What a case of an op means: its operands, our call on them, and the check of its result."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from allreduce import ops
from allreduce.arrays import NUMPY, Array, HostArray, ceil_div, library_of
from allreduce.bench.ops.cases import OpCase
from allreduce.bench.timers import BoundCall
from allreduce.dtypes import ITEMSIZES, numpy_dtype
from allreduce.quant import FORMATS

FACTOR = 0.5
EPS = 1e-5
TOP_K = 50

_CONTEXT = 4096
_ENDS = (slice(0, 2), slice(-2, None))
# Of the error's norm over the result's: two steps of a 16-bit type, or a long sum's in F32.
_TOLERANCES = {"float32": 1e-4, "float16": 2**-9, "bfloat16": 2**-6}
_TILE_BLOCKS = 1021  # A prime, so that no row of weights is like the next.


@dataclass(frozen=True)
class OperandSpec:
    """Describes a contiguous array, of random values unless it lists its own."""

    dtype: str
    shape: tuple[int, ...]
    format: str | None = None  # Of the blocks that its bytes make up.
    values: Sequence[int] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZES[self.dtype]


def _some_rows(arrays: Sequence[Array], end: slice) -> Sequence[Array]:
    """Cut some rows out of each array. One of a single axis, such as a weight, stays whole."""
    *inputs, out = arrays
    return [*(x[end] if x.ndim > 1 else x for x in inputs), out[end]]


@dataclass(frozen=True)
class Workload:
    """A call of an op, with its operands. Its *arrays* are the inputs, and then the result."""

    bind: Callable[..., BoundCall]  # Takes the arrays.
    inputs: tuple[OperandSpec, ...]
    result: OperandSpec
    # Cuts out the arrays of a small call, whose result is the first or last `end` of the whole.
    part: Callable[[Sequence[Array], slice], Sequence[Array]] = _some_rows

    @property
    def input_bytes(self) -> int:
        return sum(operand.nbytes for operand in self.inputs)

    @property
    def nbytes(self) -> int:
        return self.input_bytes + self.result.nbytes


def into_last(
    function: Callable[..., object], *arguments: Any, **keywords: Any
) -> Callable[..., BoundCall]:
    """Return what binds a function to a workload's arrays, with the last as its `out`."""
    return lambda *arrays: functools.partial(
        function, *arrays[:-1], *arguments, **keywords, out=arrays[-1]
    )


def _calling(op: str, **keywords: Any) -> Callable[..., BoundCall]:
    return into_last(getattr(ops, op), **keywords)


def _unary(case: OpCase) -> Workload:
    x = OperandSpec(case.dtype, case.shape)
    return Workload(_calling(case.op), (x,), x)


def _binary(case: OpCase) -> Workload:
    x = OperandSpec(case.dtype, case.shape)
    return Workload(_calling(case.op), (x, x), x)


def _add_row(case: OpCase) -> Workload:
    x = OperandSpec(case.dtype, case.shape)
    return Workload(_calling("add"), (x, OperandSpec(case.dtype, case.shape[-1:])), x)


def _scale(case: OpCase) -> Workload:
    x = OperandSpec(case.dtype, case.shape)
    return Workload(into_last(ops.scale, FACTOR), (x,), x)


def _cast(case: OpCase) -> Workload:
    target = "float16" if case.dtype == "float32" else "float32"
    x, result = OperandSpec(case.dtype, case.shape), OperandSpec(target, case.shape)
    return Workload(_calling("cast", dtype=target), (x,), result)


def _norm(case: OpCase) -> Workload:
    x, row = OperandSpec(case.dtype, case.shape), OperandSpec(case.dtype, case.shape[-1:])
    inputs = (x, row, row) if case.op == "layer_norm" else (x, row)
    return Workload(_calling(case.op, eps=EPS), inputs, x)


def _sum(case: OpCase) -> Workload:
    x = OperandSpec(case.dtype, case.shape)
    return Workload(_calling("sum"), (x,), OperandSpec(case.dtype, case.shape[:-1]))


def _rope(case: OpCase) -> Workload:
    x, tokens = OperandSpec(case.dtype, case.shape), case.shape[0]
    positions = OperandSpec("int32", (tokens,), values=[i % _CONTEXT for i in range(tokens)])
    return Workload(
        _calling("rope"), (x, positions), x, lambda arrays, end: [x[end] for x in arrays]
    )


def _fwht(case: OpCase) -> Workload:
    x = OperandSpec(case.dtype, case.shape)
    return Workload(_calling("fwht"), (x,), OperandSpec("float32", case.shape))


def _linear(case: OpCase) -> Workload:
    rows, outputs, inputs = case.shape

    def bind(x: Array, weights: Array, out: Array) -> BoundCall:
        matrix = ops.Quantized(weights, case.format) if case.format else weights
        return functools.partial(ops.linear, x, matrix, out=out)

    def part(arrays: Sequence[Array], end: slice) -> Sequence[Array]:
        x, weights, out = arrays
        return x, weights[end], out[:, end]

    shape = (outputs, inputs)
    weights = _blocks(case.format, shape) if case.format else OperandSpec(case.dtype, shape)
    x, result = OperandSpec(case.dtype, (rows, inputs)), OperandSpec(case.dtype, (rows, outputs))
    return Workload(bind, (x, weights), result, part)


def _argsort(case: OpCase) -> Workload:
    x = OperandSpec(case.dtype, case.shape)
    return Workload(_calling("argsort"), (x,), OperandSpec("int64", case.shape))


def _top_k(case: OpCase) -> Workload:
    x, result = OperandSpec(case.dtype, case.shape), OperandSpec("int64", (*case.shape[:-1], TOP_K))
    return Workload(_calling("top_k", k=TOP_K), (x,), result)


def _attention(case: OpCase) -> Workload:
    """Return attention on arrays that lie as PyTorch likes them, heads before tokens."""
    tokens, context, heads, kv_heads, dim = case.shape

    def bind(*arrays: Array) -> BoundCall:
        *operands, length, out = arrays
        queries, keys, values = (operand.swapaxes(1, 2) for operand in operands)
        return functools.partial(
            ops.attention, queries, keys, values, length, out=out.swapaxes(1, 2)
        )

    def part(arrays: Sequence[Array], end: slice) -> Sequence[Array]:
        queries, keys, values, _, out = arrays
        first, last, _ = end.indices(kv_heads)
        group = slice(first * heads // kv_heads, last * heads // kv_heads)
        length = context - tokens + end.indices(tokens)[1]
        return queries[:, group, end], keys[:, end], values[:, end], length, out[:, group, end]

    queries = OperandSpec(case.dtype, (1, heads, tokens, dim))
    cache = OperandSpec(case.dtype, (1, kv_heads, context, dim))
    length = OperandSpec("int32", (1,), values=[context])
    return Workload(bind, (queries, cache, cache, length), queries, part)


def _quantize(case: OpCase) -> Workload:
    name = str(case.format)

    def bind(x: Array, out: Array) -> BoundCall:
        return functools.partial(ops.quantize, x, name, out=ops.Quantized(out, name))

    return Workload(bind, (OperandSpec(case.dtype, case.shape),), _blocks(name, case.shape))


def _dequantize(case: OpCase) -> Workload:
    name = str(case.format)

    def bind(blocks: Array, out: Array) -> BoundCall:
        return functools.partial(ops.dequantize, ops.Quantized(blocks, name), case.dtype, out=out)

    return Workload(bind, (_blocks(name, case.shape),), OperandSpec(case.dtype, case.shape))


def _blocks(name: str, shape: tuple[int, ...]) -> OperandSpec:
    row_bytes = shape[-1] // FORMATS[name].values * FORMATS[name].nbytes
    return OperandSpec("uint8", (*shape[:-1], row_bytes), name)


WORKLOADS: dict[str, Callable[[OpCase], Workload]] = {
    **dict.fromkeys(("exp", "gelu", "silu", "tanh", "softmax"), _unary),
    **dict.fromkeys(("add", "mul", "swiglu"), _binary),
    **dict.fromkeys(("rms_norm", "layer_norm"), _norm),
    "add_row": _add_row,
    "scale": _scale,
    "cast": _cast,
    "sum": _sum,
    "rope": _rope,
    "fwht": _fwht,
    "linear": _linear,
    "argsort": _argsort,
    "top_k": _top_k,
    "attention": _attention,
    "quantize": _quantize,
    "dequantize": _dequantize,
}


class OperandMaker:
    """Makes the arrays of workloads, with the same random values in every run."""

    def __init__(self, module: Any) -> None:
        """Use this module's arrays: NumPy's or CuPy's."""
        self._module = module
        self._random = module.random.default_rng(0)

    def arrays(self, workload: Workload) -> list[Array]:
        result = self._module.empty(workload.result.shape, numpy_dtype(workload.result.dtype))
        return [*map(self.input, workload.inputs), result]

    def input(self, operand: OperandSpec) -> Array:
        if operand.values is not None:
            return self._module.asarray(np.array(operand.values, operand.dtype))
        if operand.format:
            tile = self._module.asarray(_draw_blocks(operand.format))
            tiles = self._module.empty((ceil_div(operand.nbytes, tile.size), tile.size), np.uint8)
            tiles[...] = tile
            return tiles.ravel()[: operand.nbytes].reshape(operand.shape)
        values = self._random.standard_normal(operand.shape, dtype=np.float32)
        if operand.dtype == "bfloat16":  # CuPy's kernels need not know the type.
            bits = values.view(np.uint32) >> np.uint32(16)
            return bits.astype(np.uint16).view(numpy_dtype("bfloat16"))
        return values.astype(operand.dtype, copy=False)


def poison(array: Array) -> None:
    """Make every float NaN, and every index -1."""
    array.view(np.uint8).fill(0xFF)


def is_right(workload: Workload, arrays: Sequence[Array]) -> bool:
    """Whether both ends of the result are what the NumPy implementation gives."""
    for end in _ENDS:
        *inputs, result = map(on_host, workload.part(arrays, end))
        expected = np.empty_like(result)
        workload.bind(*inputs, expected)()
        if not is_close(result, expected):
            return False
    return True


def is_close(result: HostArray, expected: HostArray) -> bool:
    if (tolerance := _TOLERANCES.get(result.dtype.name)) is None:
        return bool(np.array_equal(result, expected))
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    return bool(np.linalg.norm(result - expected) <= tolerance * np.linalg.norm(expected))


def on_host(array: Array) -> Array:
    if isinstance(array, int) or library_of(array) is NUMPY:
        return array
    return array.view(f"u{array.itemsize}").get().view(array.dtype)


@functools.cache
def _draw_blocks(name: str) -> Array:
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
