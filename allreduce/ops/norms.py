"""Ops that rescale each row: rms_norm, layer_norm and softmax."""

from collections.abc import Sequence

import numpy as np

from allreduce.arrays import Array, HostArray, ceil_div
from allreduce.backends.rmsnorm import normalized, row_means
from allreduce.ops.dispatch import apply
from allreduce.ops.map_kernel import AS_GIVEN, Formula, input_term
from allreduce.ops.op import OP_FLOATS, LocalOp, ResultSpec, require_axes, require_fit
from allreduce.ops.plan import THREADS, WARP, OpPlan, template
from allreduce.ops.quantized import values_of
from allreduce.ops.settings import finite, not_negative
from allreduce.ops.view import NUMBER, TensorView, ceil_power_of_two, constant, pack_width

_PACKS_A_THREAD = 4
_MAX_HELD_VALUES = 32  # By a thread, in registers. A longer row is read again for each pass.
_MAX_BLOCK_THREADS = 1024
_MAX_CLUSTERED_BLOCK_THREADS = 512


def row_width(operands: Sequence[TensorView]) -> int:
    """Return a pack's elements, on which the order of a row's sum depends. The result is first."""
    arrays = (view for view in operands if view.dtype != NUMBER)
    return pack_width(*(view.broadcast_to(operands[0].shape) for view in arrays))


def _plan_rows(
    plan: OpPlan,
    kind: str,
    operands: Sequence[TensorView],
    eps: float = 0,
    has_weights: bool = False,
    width: int = 0,
) -> None:
    """Plan the kernel that gives each row to a row group. `kind` is a class of `ops/norms.h`."""
    out = operands[0]
    views = [view.broadcast_to(out.shape) for view in operands]
    width = width or row_width(operands)
    packs = out.shape[-1] // width
    wanted = _PACKS_A_THREAD if width > 1 else 4 * _PACKS_A_THREAD
    max_group_size = max(_MAX_BLOCK_THREADS, _MAX_CLUSTERED_BLOCK_THREADS * plan.max_cluster_size)
    group_size = min(ceil_power_of_two(ceil_div(packs, wanted)), max_group_size)
    held = ceil_div(packs, group_size)
    row, held = "Stretch", held if held <= _PACKS_A_THREAD else ceil_power_of_two(held)
    max_held = wanted if has_weights else _MAX_HELD_VALUES // width  # Weights take registers too.
    if held > max_held:
        row, held = "LongRow", min(wanted, 8)
    threads = group_size if group_size > WARP else THREADS
    if group_size > _MAX_BLOCK_THREADS:
        threads = group_size // plan.max_cluster_size
    steps = tuple(view.strides[-1] * width for view in views)
    plan.launch(
        "norms",
        template("Rows", kind, row, group_size, width, held, out.dtype),
        [view.without_last() for view in views],
        ("RowSettings", {"steps": steps, "packs": packs, "columns": out.shape[-1], "eps": eps}),
        threads=threads,
        items_per_block=ceil_div(threads, group_size),
        blocks_per_item=ceil_div(group_size, threads),
    )


def _terms(operands: Sequence[TensorView]) -> list[str]:
    return [input_term(view, position) for position, view in enumerate(operands, 1)]


def _norm_rule(
    x: TensorView, weight: TensorView | None, bias: TensorView | None = None, *, eps: float
) -> ResultSpec:
    require_axes(x, "x", "columns")
    require_fit(weight, "weight", x.shape)
    require_fit(bias, "bias", x.shape)
    return ResultSpec(x.dtype, x.shape)


def _normalized(values: HostArray, weight: HostArray | None, eps: float) -> HostArray:
    scaled: HostArray = normalized(values, eps)
    return scaled if weight is None else scaled * values_of(weight)


def _rms_norm_on_cpu(out: HostArray, x: HostArray, weight: HostArray | None, eps: float) -> None:
    out[...] = _normalized(values_of(x), weight, eps)


def plan_rms_norm(
    plan: OpPlan,
    out: TensorView,
    x: TensorView,
    weight: TensorView | None,
    eps: float,
    then: Formula = AS_GIVEN,
    width: int = 0,
) -> None:
    """Plan `rms_norm` and an epilogue. `width` is that of a pack, by default the `row_width`."""
    inputs = [x, weight or constant(1)]
    kind = template("RmsNorm", *_terms(inputs))
    if then is not AS_GIVEN:
        kind = template("Then", kind, then.at(1 + len(inputs)))
    has_weights = bool(weight or then.inputs)
    _plan_rows(plan, kind, [out, *inputs, *then.inputs], eps, has_weights, width)


RMS_NORM = LocalOp(
    "rms_norm",
    {"x": OP_FLOATS, "weight": OP_FLOATS},
    _norm_rule,
    _rms_norm_on_cpu,
    plan_rms_norm,
    settings={"eps": not_negative},
    optional=("weight",),
    in_place=("x",),
)


def rms_norm(
    x: Array, weight: Array | None = None, eps: float = 1e-6, *, out: Array | None = None
) -> Array:
    """Return `x / sqrt(mean(x * x) + eps) * weight`, for each row."""
    return apply(RMS_NORM, (x, weight), out, eps)


def _layer_norm_on_cpu(
    out: HostArray, x: HostArray, weight: HostArray | None, bias: HostArray | None, eps: float
) -> None:
    values = values_of(x)
    values = _normalized(values - row_means(values), weight, eps)
    out[...] = values if bias is None else values + values_of(bias)


def _layer_norm_on_gpu(
    plan: OpPlan,
    out: TensorView,
    x: TensorView,
    weight: TensorView | None,
    bias: TensorView | None,
    eps: float,
) -> None:
    inputs = [x, weight or constant(1), bias or constant(-0.0)]
    kind = template("LayerNorm", *_terms(inputs))
    _plan_rows(plan, kind, [out, *inputs], eps, has_weights=bool(weight or bias))


LAYER_NORM = LocalOp(
    "layer_norm",
    {"x": OP_FLOATS, "weight": OP_FLOATS, "bias": OP_FLOATS},
    _norm_rule,
    _layer_norm_on_cpu,
    _layer_norm_on_gpu,
    settings={"eps": not_negative},
    optional=("weight", "bias"),
    in_place=("x",),
)


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Array:
    """Return `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, for each row."""
    return apply(LAYER_NORM, (x, weight, bias), out, eps)


def _softmax_rule(x: TensorView, mask: TensorView | None, scale: float) -> ResultSpec:
    require_axes(x, "x", "columns")
    require_fit(mask, "mask", x.shape)
    return ResultSpec(x.dtype, x.shape)


def softmax_in_numpy(scores: HostArray) -> HostArray:
    powers: HostArray = np.exp(scores - scores.max(-1, keepdims=True))
    totals: HostArray = powers.sum(-1, np.float64, keepdims=True).astype(np.float32)
    return powers / totals


def _softmax_on_cpu(out: HostArray, x: HostArray, mask: HostArray | None, scale: float) -> None:
    scores = values_of(x) * scale
    out[...] = softmax_in_numpy(scores if mask is None else scores + values_of(mask))


def _softmax_on_gpu(
    plan: OpPlan, out: TensorView, x: TensorView, mask: TensorView | None, scale: float
) -> None:
    inputs = [x, constant(scale), *([mask] if mask else [])]
    x_term, scale_term, *mask_term = _terms(inputs)
    scores = template("Apply", "Multiply", x_term, scale_term)
    if mask:
        scores = template("Apply", "Add", scores, *mask_term)
    _plan_rows(plan, template("Softmax", scores), [out, *inputs])


SOFTMAX = LocalOp(
    "softmax",
    {"x": OP_FLOATS, "mask": OP_FLOATS},
    _softmax_rule,
    _softmax_on_cpu,
    _softmax_on_gpu,
    settings={"scale": finite},
    optional=("mask",),
    in_place=("x",),
)


def softmax(
    x: Array, mask: Array | None = None, scale: float = 1.0, *, out: Array | None = None
) -> Array:
    """Return the softmax of each row of `x * scale + mask`."""
    return apply(SOFTMAX, (x, mask), out, scale)
