"""Ops that reduce axes: sum, mean, repeat_back and argmax."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from allreduce.arrays import Array, HostArray, ceil_div
from allreduce.ops.copies import by_tiles, tile_shape
from allreduce.ops.dispatch import apply
from allreduce.ops.op import OP_FLOATS, LocalOp, ResultSpec, require, require_axes
from allreduce.ops.plan import THREADS, WARP, OpPlan, template
from allreduce.ops.quantized import values_of
from allreduce.ops.settings import extents, flag, integers, or_none
from allreduce.ops.view import (
    ABSENT,
    Shape,
    TensorView,
    ceil_power_of_two,
    counter,
    merged,
    pack_width,
)

MAX_INDEXED_COLUMNS = (1 << 31) - 1  # A kernel keeps a value and its column in 64 bits.

_PACKS_A_THREAD = 8
_MAX_ROW_GROUP_SIZE = 256
_BUSY_THREADS = 2048  # On each multiprocessor.

# Classes of `ops/reduce.h`, with the class and the dtype of their partial results.
_PARTIALS = {"Sum": ("Sum", "float32"), "Argmax": ("Largest", "int64")}


def _plan_reduction(
    plan: OpPlan, out: TensorView, x: TensorView, axes: Sequence[int], policy: str, divisor: int = 1
) -> None:
    """Plan a reduction of some axes of `x` into `out`, which has its other axes."""
    kept = x.select(axis for axis in range(x.ndim) if axis not in axes)
    reduced = x.select(sorted(axes, key=lambda axis: -abs(x.strides[axis])))
    (reduced,) = merged([reduced._replace(alignment=kept.without_last(0, then=1).row_alignment)])
    width = pack_width(reduced)
    packs = reduced.every(width)
    # Neighbouring threads read neighbouring elements, whether of one result or of several.
    strides = [abs(stride) for stride in merged([kept])[0].strides if stride]
    is_across = min(strides, default=math.inf) < abs(reduced.strides[-1])
    group_size = ceil_power_of_two(packs.count // _PACKS_A_THREAD)
    group_size = 1 if is_across else min(group_size, _MAX_ROW_GROUP_SIZE)
    parts = min(
        plan.multiprocessors * _BUSY_THREADS // (out.count * group_size),
        packs.count // (4 * _PACKS_A_THREAD * group_size),
    )
    part_packs = ceil_div(packs.count, max(parts, 1))

    def launch(target: TensorView, firsts: range, policy: str, divisor: int) -> None:
        threads = group_size if group_size > WARP else THREADS
        fields = {"reduced": [ABSENT.broadcast_to(packs.shape), packs], "part_packs": part_packs}
        plan.launch(
            "reduce",
            template("Reduce", policy, group_size, width, target.dtype, x.dtype),
            [target, kept, counter(firsts, then=out.ndim)],
            ("ReduceSettings", {**fields, "divisor": divisor}),
            threads=threads,
            items_per_block=threads // group_size,
        )

    if parts <= 1:
        launch(out, range(1), policy, divisor)
        return
    firsts = range(0, packs.count, part_packs)
    partial_policy, partial_dtype = _PARTIALS[policy]
    partials = plan.scratch(partial_dtype, (len(firsts), *out.shape))
    launch(partials, firsts, partial_policy, 1)
    _plan_reduction(plan, out, partials, [0], policy, divisor)


def _chosen_axes(ndim: int, axis: Shape | None) -> Shape:
    if axis is None:
        return tuple(range(ndim))
    for each in axis:
        require(-ndim <= each < ndim, f"there is no axis {each}")
    axes = tuple(each % ndim for each in axis)
    require(len(set(axes)) == len(axes), f"{axis} names an axis twice")
    return axes


def _sum_rule(x: TensorView, axis: Shape | None, keepdims: bool) -> ResultSpec:
    axes = _chosen_axes(x.ndim, axis)
    kept = (None if each in axes else each for each in range(x.ndim))
    return ResultSpec(
        x.dtype, x.select(each for each in kept if keepdims or each is not None).shape
    )


def _total(x: HostArray, axes: Shape) -> HostArray:
    # In F64, since NumPy adds in pairs only along memory, and else loses small terms.
    total: HostArray = values_of(x).sum(axes, dtype=np.float64)
    return total


def _sum_on_cpu(
    averages: bool, out: HostArray, x: HostArray, axis: Shape | None, keepdims: bool
) -> None:
    total = _total(x, _chosen_axes(x.ndim, axis)) / (x.size // out.size if averages else 1)
    out[...] = np.reshape(total, out.shape).astype(np.float32)


def _sum_on_gpu(
    averages: bool, plan: OpPlan, out: TensorView, x: TensorView, axis: Shape | None, keepdims: bool
) -> None:
    axes = _chosen_axes(x.ndim, axis)
    if keepdims:
        out = out.select(each for each in range(x.ndim) if each not in axes)
    _plan_reduction(plan, out, x, axes, "Sum", x.count // out.count if averages else 1)


SUM, MEAN = (
    LocalOp(
        name,
        {"x": OP_FLOATS},
        _sum_rule,
        functools.partial(_sum_on_cpu, name == "mean"),
        functools.partial(_sum_on_gpu, name == "mean"),
        settings={"axis": or_none(integers), "keepdims": flag},
    )
    for name in ("sum", "mean")
)

Axes = int | Sequence[int] | None


def sum(x: Array, axis: Axes = -1, keepdims: bool = False, *, out: Array | None = None) -> Array:  # noqa: A001
    """Return the sum over the last axis, over other axes, or with None over all."""
    return apply(SUM, (x,), out, axis, keepdims)


def mean(x: Array, axis: Axes = -1, keepdims: bool = False, *, out: Array | None = None) -> Array:
    """Return the mean over the last axis, over other axes, or with None over all."""
    return apply(MEAN, (x,), out, axis, keepdims)


def _repeat_back_rule(x: TensorView, shape: Shape) -> ResultSpec:
    tile_shape(x.shape, shape)
    return ResultSpec(x.dtype, shape)


def _repeat_back_on_cpu(out: HostArray, x: HostArray, shape: Shape) -> None:
    tiled = by_tiles(ABSENT.broadcast_to(x.shape), shape).shape
    total = _total(x.reshape(tiled), tuple(range(0, len(tiled), 2)))
    out[...] = np.reshape(total, shape).astype(np.float32)


def _repeat_back_on_gpu(plan: OpPlan, out: TensorView, x: TensorView, shape: Shape) -> None:
    tiled = by_tiles(x, shape)
    padded = out.broadcast_to(tile_shape(x.shape, shape))
    _plan_reduction(plan, padded, tiled, range(0, tiled.ndim, 2), "Sum")


REPEAT_BACK = LocalOp(
    "repeat_back",
    {"x": OP_FLOATS},
    _repeat_back_rule,
    _repeat_back_on_cpu,
    _repeat_back_on_gpu,
    settings={"shape": extents},
)


def repeat_back(x: Array, shape: Sequence[int], *, out: Array | None = None) -> Array:
    """Return the sum of the tiles of this shape, which undoes a broadcast or a `repeat`."""
    return apply(REPEAT_BACK, (x,), out, shape)


def _argmax_rule(x: TensorView) -> ResultSpec:
    require_axes(x, "x", "columns")
    require(0 < x.shape[-1] <= MAX_INDEXED_COLUMNS, "a row must have 1 to 2^31 - 1 elements")
    return ResultSpec("int64", x.shape[:-1])


def _argmax_on_cpu(out: HostArray, x: HostArray) -> None:
    out[...] = values_of(x).argmax(-1)


ARGMAX = LocalOp(
    "argmax",
    {"x": OP_FLOATS},
    _argmax_rule,
    _argmax_on_cpu,
    lambda plan, out, x: _plan_reduction(plan, out, x, [x.ndim - 1], "Argmax"),
)


def argmax(x: Array, *, out: Array | None = None) -> Array:
    """Return the index of each row's first largest element. NaN is the largest."""
    return apply(ARGMAX, (x,), out)
