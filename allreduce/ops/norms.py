"""Ops that rescale each row: rms_norm, layer_norm and softmax."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from allreduce.arrays import ceil_div
from allreduce.backends.rmsnorm import normalized, row_means
from allreduce.ops.dispatch import apply
from allreduce.ops.mapping import AS_GIVEN, Formula, input_term
from allreduce.ops.op import FLOATS, LocalOp, Result, require_axes, require_fit
from allreduce.ops.plan import THREADS, WARP, Plan, template
from allreduce.ops.quantized import values_of
from allreduce.ops.settings import finite, not_negative
from allreduce.ops.view import NUMBER, View, ceil_power_of_two, constant, pack_width

_PACKS_A_THREAD = 4
_MAX_HELD_VALUES = 32  # By a thread, in registers. A longer row is read again for each pass.
_LARGEST_BLOCK = 1024
_LARGEST_BLOCK_IN_A_CLUSTER = 512


def row_width(operands: Sequence[View]) -> int:
    """Return a pack's elements, on which the order of a row's sum depends. The result is first."""
    arrays = (view for view in operands if view.dtype != NUMBER)
    return pack_width(*(view.broadcast_to(operands[0].shape) for view in arrays))


def _plan_rows(
    plan: Plan,
    kind: str,
    operands: Sequence[View],
    eps: float = 0,
    has_weights: bool = False,
    width: int = 0,
) -> None:
    """`kind` is a class of `ops/norms.h`."""
    out = operands[0]
    views = [view.broadcast_to(out.shape) for view in operands]
    width = width or row_width(operands)
    packs = out.shape[-1] // width
    wanted = _PACKS_A_THREAD if width > 1 else 4 * _PACKS_A_THREAD
    largest_team = max(_LARGEST_BLOCK, _LARGEST_BLOCK_IN_A_CLUSTER * plan.largest_cluster)
    team = min(ceil_power_of_two(ceil_div(packs, wanted)), largest_team)
    held = ceil_div(packs, team)
    row, held = "Stretch", held if held <= _PACKS_A_THREAD else ceil_power_of_two(held)
    most_held = wanted if has_weights else _MAX_HELD_VALUES // width  # Weights take registers too.
    if held > most_held:
        row, held = "LongRow", min(wanted, 8)
    threads = team if team > WARP else THREADS
    if team > _LARGEST_BLOCK:
        threads = team // plan.largest_cluster
    steps = tuple(view.strides[-1] * width for view in views)
    plan.launch(
        "norms",
        template("Rows", kind, row, team, width, held, out.dtype),
        [view.without_last() for view in views],
        ("RowSettings", {"steps": steps, "packs": packs, "columns": out.shape[-1], "eps": eps}),
        threads=threads,
        items_per_block=ceil_div(threads, team),
        blocks_per_item=ceil_div(team, threads),
    )


def _terms(operands: Sequence[View]) -> list[str]:
    return [input_term(view, position) for position, view in enumerate(operands, 1)]


def _norm_rule(x: View, weight: View | None, bias: View | None = None, *, eps: float) -> Result:
    require_axes(x, "x", "columns")
    require_fit(weight, "weight", x.shape)
    require_fit(bias, "bias", x.shape)
    return Result(x.dtype, x.shape)


def _normalized(values: Any, weight: Any, eps: float) -> Any:
    values = normalized(values, eps)
    return values if weight is None else values * values_of(weight)


def _rms_norm_on_cpu(out: Any, x: Any, weight: Any, eps: float) -> None:
    out[...] = _normalized(values_of(x), weight, eps)


def plan_rms_norm(
    plan: Plan,
    out: View,
    x: View,
    weight: View | None,
    eps: float,
    then: Formula = AS_GIVEN,
    width: int = 0,
) -> None:
    """`width` is that of a pack, by default the `row_width`."""
    inputs = [x, weight or constant(1)]
    kind = template("RmsNorm", *_terms(inputs))
    if then is not AS_GIVEN:
        kind = template("Then", kind, then.at(1 + len(inputs)))
    has_weights = bool(weight or then.inputs)
    _plan_rows(plan, kind, [out, *inputs, *then.inputs], eps, has_weights, width)


RMS_NORM = LocalOp(
    "rms_norm",
    {"x": FLOATS, "weight": FLOATS},
    _norm_rule,
    _rms_norm_on_cpu,
    plan_rms_norm,
    settings={"eps": not_negative},
    optional=("weight",),
    in_place=("x",),
)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Any:
    """Return `x / sqrt(mean(x * x) + eps) * weight`, for each row."""
    return apply(RMS_NORM, (x, weight), out, eps)


def _layer_norm_on_cpu(out: Any, x: Any, weight: Any, bias: Any, eps: float) -> None:
    values = values_of(x)
    values = _normalized(values - row_means(values), weight, eps)
    out[...] = values if bias is None else values + values_of(bias)


def _layer_norm_on_gpu(
    plan: Plan, out: View, x: View, weight: View | None, bias: View | None, eps: float
) -> None:
    inputs = [x, weight or constant(1), bias or constant(-0.0)]
    kind = template("LayerNorm", *_terms(inputs))
    _plan_rows(plan, kind, [out, *inputs], eps, has_weights=bool(weight or bias))


LAYER_NORM = LocalOp(
    "layer_norm",
    {"x": FLOATS, "weight": FLOATS, "bias": FLOATS},
    _norm_rule,
    _layer_norm_on_cpu,
    _layer_norm_on_gpu,
    settings={"eps": not_negative},
    optional=("weight", "bias"),
    in_place=("x",),
)


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> Any:
    """Return `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, for each row."""
    return apply(LAYER_NORM, (x, weight, bias), out, eps)


def _softmax_rule(x: View, mask: View | None, scale: float) -> Result:
    require_axes(x, "x", "columns")
    require_fit(mask, "mask", x.shape)
    return Result(x.dtype, x.shape)


def softmax_in_numpy(scores: Any) -> Any:
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, np.float64, keepdims=True).astype(np.float32)


def _softmax_on_cpu(out: Any, x: Any, mask: Any, scale: float) -> None:
    scores = values_of(x) * scale
    out[...] = softmax_in_numpy(scores if mask is None else scores + values_of(mask))


def _softmax_on_gpu(plan: Plan, out: View, x: View, mask: View | None, scale: float) -> None:
    inputs = [x, constant(scale), *([mask] if mask else [])]
    x_term, scale_term, *mask_term = _terms(inputs)
    scores = template("Apply", "Multiply", x_term, scale_term)
    if mask:
        scores = template("Apply", "Add", scores, *mask_term)
    _plan_rows(plan, template("Softmax", scores), [out, *inputs])


SOFTMAX = LocalOp(
    "softmax",
    {"x": FLOATS, "mask": FLOATS},
    _softmax_rule,
    _softmax_on_cpu,
    _softmax_on_gpu,
    settings={"scale": finite},
    optional=("mask",),
    in_place=("x",),
)


def softmax(x: Any, mask: Any = None, scale: float = 1.0, *, out: Any = None) -> Any:
    """Return the softmax of each row of `x * scale + mask`."""
    return apply(SOFTMAX, (x, mask), out, scale)
