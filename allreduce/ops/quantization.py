"""Ops between floats and block formats."""

import math

from allreduce.arrays import Array
from allreduce.dtypes import DTypeLike
from allreduce.ops.dispatch import apply
from allreduce.ops.map_kernel import DIRECT, Lookup
from allreduce.ops.op import (
    OP_FLOATS,
    QUANTIZED,
    LocalOp,
    ResultSpec,
    require,
    require_axes,
    require_blocks,
)
from allreduce.ops.plan import THREADS, OpPlan, template
from allreduce.ops.quantized import Quantized, format_named, store, values_of
from allreduce.ops.settings import float_dtype
from allreduce.ops.view import TensorView, counter, pack_width
from allreduce.quant import FORMATS, QUANTIZABLE

PIECE = 32  # The values that a thread decodes at once: `kPieceValues` of `quant/piece.h`.


def block_alignment(view: TensorView) -> int:
    return math.gcd(view.row_alignment, view.itemsize)


def plan_quantize(
    plan: OpPlan,
    out: TensorView,
    x: TensorView,
    lookup: Lookup = DIRECT,
    indices: TensorView | None = None,
) -> None:
    width = pack_width(x)
    plan.launch(
        "blocks",
        template("Quantize", out.dtype, block_alignment(out), width, lookup.name, x.dtype),
        [out.blocks(), x.every(FORMATS[out.dtype].values), indices],
        ("BlockSettings", {**lookup.fields, "step": x.strides[-1]}),
        items_per_block=THREADS,
    )


def plan_dequantize(
    plan: OpPlan,
    out: TensorView,
    q: TensorView,
    lookup: Lookup = DIRECT,
    indices: TensorView | None = None,
) -> None:
    pieces = FORMATS[q.dtype].values // PIECE
    plan.launch(
        "blocks",
        template(
            "Dequantize", q.dtype, block_alignment(q), pack_width(out), lookup.name, out.dtype
        ),
        [
            out.every(PIECE).split(-1, pieces),
            q.blocks().without_last(0, then=1),
            counter(range(pieces)),
            indices and indices.without_last(0, then=1),
        ],
        ("BlockSettings", {**lookup.fields, "step": out.strides[-1]}),
        items_per_block=THREADS,
    )


def _quantize_rule(x: TensorView, format: str) -> ResultSpec:  # noqa: A002
    require(format in QUANTIZABLE, f"{format} is only read; use one of {', '.join(QUANTIZABLE)}")
    require_axes(x, "x", "columns")
    require_blocks(x.shape[-1], format)
    return ResultSpec(format, x.shape)


QUANTIZE = LocalOp(
    "quantize",
    {"x": OP_FLOATS},
    _quantize_rule,
    lambda out, x, **_: store(out, x),
    lambda plan, out, x, **_: plan_quantize(plan, out, x),
    settings={"format": format_named},
)


def quantize(x: Array, format: str, *, out: Quantized | None = None) -> Quantized:  # noqa: A002
    """Return the rows of `x` in a block format, with the bytes that ggml gives them."""
    result: Quantized = apply(QUANTIZE, (x,), out, format)
    return result


DEQUANTIZE = LocalOp(
    "dequantize",
    {"q": QUANTIZED},
    lambda q, dtype: ResultSpec(dtype, q.shape),
    lambda out, q, **_: store(out, values_of(q)),
    lambda plan, out, q, **_: plan_dequantize(plan, out, q),
    settings={"dtype": float_dtype},
)


def dequantize(q: Quantized, dtype: DTypeLike = "float32", *, out: Array | None = None) -> Array:
    """Return the values of a quantised array."""
    return apply(DEQUANTIZE, (q,), out, dtype)
