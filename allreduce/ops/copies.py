"""Ops that move elements: copy, cast, concat and repeat."""

from collections.abc import Sequence

import numpy as np

from allreduce.arrays import Array, HostArray
from allreduce.dtypes import DTypeLike
from allreduce.ops.dispatch import apply, named
from allreduce.ops.map_kernel import plan_copy
from allreduce.ops.op import DENSE, OP_FLOATS, QUANTIZED, LocalOp, ResultSpec, require
from allreduce.ops.plan import OpPlan
from allreduce.ops.quantized import HostOperand, Quantized, values_of
from allreduce.ops.settings import extents, float_dtype, integer
from allreduce.ops.view import Shape, TensorView


def _copy_on_cpu(out: HostOperand, x: HostOperand) -> None:
    if isinstance(x, Quantized):
        out, x = out.data, x.data
    out[...] = x


def _copy_on_gpu(plan: OpPlan, out: TensorView, x: TensorView) -> None:
    if x.is_quantized:
        out, x = out.as_bytes(), x.as_bytes()
    plan_copy(plan, out, x)


COPY = LocalOp(
    "copy",
    {"x": DENSE + QUANTIZED},
    lambda x: ResultSpec(x.dtype, x.shape),
    _copy_on_cpu,
    _copy_on_gpu,
    in_place=("x",),
)


def copy(x: Array | Quantized, *, out: Array | Quantized | None = None) -> Array:
    """Return the bits of `x`, dense or quantised, in a contiguous array or in `out`."""
    return apply(COPY, (x,), out)


def _cast_on_cpu(out: HostArray, x: HostArray, dtype: str) -> None:
    out[...] = x if x.dtype == out.dtype else values_of(x)


CAST = LocalOp(
    "cast",
    {"x": OP_FLOATS},
    lambda x, dtype: ResultSpec(dtype, x.shape),
    _cast_on_cpu,
    lambda plan, out, x, dtype: plan_copy(plan, out, x),
    settings={"dtype": float_dtype},
    in_place=("x",),
)


def cast(x: Array, dtype: DTypeLike, *, out: Array | None = None) -> Array:
    """Return `x` in another float type, rounded to nearest even."""
    return apply(CAST, (x,), out, dtype)


def _concat_rule(*arrays: TensorView, axis: int) -> ResultSpec:
    require(arrays, "there must be at least one array")
    first = arrays[0]
    if any(view.dtype != first.dtype for view in arrays):
        raise TypeError("the arrays must have one dtype")
    require(-first.ndim <= axis < first.ndim, f"there is no axis {axis}")
    axis %= first.ndim
    others = {(view.ndim, *view.shape[:axis], *view.shape[axis + 1 :]) for view in arrays}
    require(len(others) == 1, f"the shapes must agree on all axes but {axis}")
    extent = sum(view.shape[axis] for view in arrays)
    return ResultSpec(first.dtype, (*first.shape[:axis], extent, *first.shape[axis + 1 :]))


def _concat_on_cpu(out: HostArray, *arrays: HostArray, axis: int) -> None:
    np.concatenate(arrays, axis, out=out)


def _concat_on_gpu(plan: OpPlan, out: TensorView, *arrays: TensorView, axis: int) -> None:
    start = 0
    for view in arrays:
        plan_copy(plan, out.slice(axis, start, start + view.shape[axis]), view)
        start += view.shape[axis]


CONCAT = LocalOp(
    "concat",
    {"arrays": DENSE},
    _concat_rule,
    _concat_on_cpu,
    _concat_on_gpu,
    settings={"axis": integer},
)


def concat(arrays: Sequence[Array], axis: int = 0, *, out: Array | None = None) -> Array:
    """Return the arrays joined along an axis."""
    if not isinstance(arrays, list | tuple):
        raise named(TypeError("arrays must be a list"), CONCAT, (arrays,))
    return apply(CONCAT, arrays, out, axis)


def tile_shape(whole: Shape, tile: Shape) -> Shape:
    """Check that a tile's copies can fill a shape, and give it as many axes."""
    padded = (1,) * (len(whole) - len(tile)) + tile
    fits = len(padded) == len(whole) and not any(
        outer % inner if inner else outer for outer, inner in zip(whole, padded, strict=True)
    )
    require(fits, f"copies of {list(tile)} cannot fill {list(whole)}")
    return padded


def by_tiles(whole: TensorView, tile: Shape) -> TensorView:
    """Cut each axis in two: which copy of the tile, and where in it."""
    for axis, extent in reversed(list(enumerate(tile_shape(whole.shape, tile)))):
        whole = whole.split(axis, extent)
    return whole


def _repeat_rule(x: TensorView, shape: Shape) -> ResultSpec:
    tile_shape(shape, x.shape)
    return ResultSpec(x.dtype, shape)


def _repeat_on_cpu(out: HostArray, x: HostArray, shape: Shape) -> None:
    tile = tile_shape(shape, x.shape)
    out[...] = np.tile(x, [outer // inner for outer, inner in zip(shape, tile, strict=True)])


def _repeat_on_gpu(plan: OpPlan, out: TensorView, x: TensorView, shape: Shape) -> None:
    plan_copy(plan, by_tiles(out, x.shape), by_tiles(x, x.shape))


REPEAT = LocalOp(
    "repeat",
    {"x": DENSE},
    _repeat_rule,
    _repeat_on_cpu,
    _repeat_on_gpu,
    settings={"shape": extents},
)


def repeat(x: Array, shape: Sequence[int], *, out: Array | None = None) -> Array:
    """Return an array of this shape, tiled with copies of `x`."""
    return apply(REPEAT, (x,), out, shape)
