"""What a case means: its operands, our call on them, and the parts of them that are checked."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from allreduce import ops
from allreduce.bench.ops.cases import Case
from allreduce.dtypes import ITEMSIZES
from allreduce.quant import FORMATS

FACTOR = 0.5
EPS = 1e-5
TOP_K = 50

_CONTEXT = 4096


@dataclass(frozen=True)
class Operand:
    """A contiguous array, of random values unless it lists its own."""

    dtype: str
    shape: tuple[int, ...]
    format: str | None = None  # Of the blocks that its bytes make up.
    values: Sequence[int] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZES[self.dtype]


def _some_rows(arrays: Sequence[Any], end: slice) -> Sequence[Any]:
    """An input of one axis, such as a norm's weight, serves every row."""
    *inputs, out = arrays
    return [*(x[end] if x.ndim > 1 else x for x in inputs), out[end]]


@dataclass(frozen=True)
class Work:
    """Its *arrays* are the inputs, and then the result."""

    call: Callable[..., object]  # Takes the arrays.
    inputs: tuple[Operand, ...]
    result: Operand
    # Cuts out the arrays of a small call, whose result is the first or last `end` of the whole.
    part: Callable[[Sequence[Any], slice], Sequence[Any]] = _some_rows

    @property
    def input_bytes(self) -> int:
        return sum(operand.nbytes for operand in self.inputs)

    @property
    def nbytes(self) -> int:
        return self.input_bytes + self.result.nbytes


def _calling(op: str, **keywords: Any) -> Callable[..., object]:
    function = getattr(ops, op)
    return lambda *arrays: function(*arrays[:-1], **keywords, out=arrays[-1])


def _unary(case: Case) -> Work:
    x = Operand(case.dtype, case.shape)
    return Work(_calling(case.op), (x,), x)


def _binary(case: Case) -> Work:
    x = Operand(case.dtype, case.shape)
    return Work(_calling(case.op), (x, x), x)


def _add_row(case: Case) -> Work:
    x = Operand(case.dtype, case.shape)
    return Work(_calling("add"), (x, Operand(case.dtype, case.shape[-1:])), x)


def _scale(case: Case) -> Work:
    x = Operand(case.dtype, case.shape)
    return Work(lambda x, out: ops.scale(x, FACTOR, out=out), (x,), x)


def _cast(case: Case) -> Work:
    target = "float16" if case.dtype == "float32" else "float32"
    x, result = Operand(case.dtype, case.shape), Operand(target, case.shape)
    return Work(_calling("cast", dtype=target), (x,), result)


def _norm(case: Case) -> Work:
    x, row = Operand(case.dtype, case.shape), Operand(case.dtype, case.shape[-1:])
    inputs = (x, row, row) if case.op == "layer_norm" else (x, row)
    return Work(_calling(case.op, eps=EPS), inputs, x)


def _sum(case: Case) -> Work:
    x = Operand(case.dtype, case.shape)
    return Work(_calling("sum"), (x,), Operand(case.dtype, case.shape[:-1]))


def _rope(case: Case) -> Work:
    x, tokens = Operand(case.dtype, case.shape), case.shape[0]
    positions = Operand("int32", (tokens,), values=[i % _CONTEXT for i in range(tokens)])
    return Work(_calling("rope"), (x, positions), x, lambda arrays, end: [x[end] for x in arrays])


def _fwht(case: Case) -> Work:
    x = Operand(case.dtype, case.shape)
    return Work(_calling("fwht"), (x,), Operand("float32", case.shape))


def _linear(case: Case) -> Work:
    rows, outputs, inputs = case.shape

    def call(x: Any, weights: Any, out: Any) -> object:
        matrix = ops.Quantized(weights, case.format) if case.format else weights
        return ops.linear(x, matrix, out=out)

    def part(arrays: Sequence[Any], end: slice) -> Sequence[Any]:
        x, weights, out = arrays
        return x, weights[end], out[:, end]

    shape = (outputs, inputs)
    weights = _blocks(case.format, shape) if case.format else Operand(case.dtype, shape)
    x, result = Operand(case.dtype, (rows, inputs)), Operand(case.dtype, (rows, outputs))
    return Work(call, (x, weights), result, part)


def _argsort(case: Case) -> Work:
    x = Operand(case.dtype, case.shape)
    return Work(_calling("argsort"), (x,), Operand("int64", case.shape))


def _top_k(case: Case) -> Work:
    x, result = Operand(case.dtype, case.shape), Operand("int64", (*case.shape[:-1], TOP_K))
    return Work(_calling("top_k", k=TOP_K), (x,), result)


def _attention(case: Case) -> Work:
    """The arrays lie as PyTorch likes them, heads before tokens."""
    tokens, context, heads, kv_heads, dim = case.shape

    def call(*arrays: Any) -> object:
        *operands, length, out = arrays
        queries, keys, values = (operand.swapaxes(1, 2) for operand in operands)
        return ops.attention(queries, keys, values, length, out=out.swapaxes(1, 2))

    def part(arrays: Sequence[Any], end: slice) -> Sequence[Any]:
        queries, keys, values, _, out = arrays
        first, last, _ = end.indices(kv_heads)
        group = slice(first * heads // kv_heads, last * heads // kv_heads)
        length = context - tokens + end.indices(tokens)[1]
        return queries[:, group, end], keys[:, end], values[:, end], length, out[:, group, end]

    queries = Operand(case.dtype, (1, heads, tokens, dim))
    cache = Operand(case.dtype, (1, kv_heads, context, dim))
    length = Operand("int32", (1,), values=[context])
    return Work(call, (queries, cache, cache, length), queries, part)


def _quantize(case: Case) -> Work:
    name = str(case.format)

    def call(x: Any, out: Any) -> object:
        return ops.quantize(x, name, out=ops.Quantized(out, name))

    return Work(call, (Operand(case.dtype, case.shape),), _blocks(name, case.shape))


def _dequantize(case: Case) -> Work:
    name = str(case.format)

    def call(blocks: Any, out: Any) -> object:
        return ops.dequantize(ops.Quantized(blocks, name), case.dtype, out=out)

    return Work(call, (_blocks(name, case.shape),), Operand(case.dtype, case.shape))


def _blocks(name: str, shape: tuple[int, ...]) -> Operand:
    row_bytes = shape[-1] // FORMATS[name].values * FORMATS[name].nbytes
    return Operand("uint8", (*shape[:-1], row_bytes), name)


WORKS: dict[str, Callable[[Case], Work]] = {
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
