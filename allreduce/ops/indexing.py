"""Ops that read or write where an array of indices says: get_rows, set_rows and take_along."""

import numpy as np

from allreduce.arrays import Array, HostArray
from allreduce.dtypes import DTypeLike
from allreduce.ops.dispatch import apply
from allreduce.ops.map_kernel import look_up, plan_copy
from allreduce.ops.op import (
    DENSE,
    INDICES,
    OP_FLOATS,
    QUANTIZED,
    LocalOp,
    ResultSpec,
    require,
    require_axes,
)
from allreduce.ops.plan import OpPlan
from allreduce.ops.quantization import plan_dequantize, plan_quantize
from allreduce.ops.quantized import HostOperand, Quantized, store, values_of
from allreduce.ops.settings import float_dtype, or_none
from allreduce.ops.view import Shape, TensorView
from allreduce.quant import QUANTIZABLE


def require_in_range(indices: HostArray, extent: int) -> None:
    outside = indices[(indices < 0) | (indices >= extent)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is outside 0 to {extent - 1}")


def _shape_of_rows(table: TensorView, indices: TensorView) -> Shape:
    require(table.ndim > table.is_quantized, "table must have an axis of rows")
    require(table.shape[0] or not indices.count, "table has no rows")
    return indices.shape + table.shape[1:]


def _require_convertible(table: TensorView, dtype: str) -> None:
    holds_floats = table.is_quantized or table.dtype in OP_FLOATS
    if dtype != table.dtype and not (holds_floats and dtype in OP_FLOATS):
        raise TypeError(f"there is no conversion between {table.dtype} and {dtype}")


def _get_rows_rule(table: TensorView, indices: TensorView, dtype: str | None) -> ResultSpec:
    dtype = dtype or ("float32" if table.is_quantized else table.dtype)
    _require_convertible(table, dtype)
    return ResultSpec(dtype, _shape_of_rows(table, indices))


def _get_rows_on_cpu(
    out: HostArray, table: HostOperand, indices: HostArray, dtype: str | None
) -> None:
    require_in_range(indices, table.shape[0])
    converts = isinstance(table, Quantized) or table.dtype != out.dtype
    out[...] = values_of(table, indices) if converts else table[indices]


def _get_rows_on_gpu(
    plan: OpPlan, out: TensorView, table: TensorView, indices: TensorView, dtype: str | None
) -> None:
    lookup, row = look_up(table, 0, 1, indices)
    plan_move = plan_dequantize if table.is_quantized else plan_copy
    plan_move(plan, out, row, lookup, indices.without_last(0, then=row.ndim))


GET_ROWS = LocalOp(
    "get_rows",
    {"table": DENSE + QUANTIZED, "indices": INDICES},
    _get_rows_rule,
    _get_rows_on_cpu,
    _get_rows_on_gpu,
    settings={"dtype": or_none(float_dtype)},
)


def get_rows(
    table: Array | Quantized, indices: Array, dtype: DTypeLike = None, *, out: Array | None = None
) -> Array:
    """Return `table[indices]`, in the table's dtype, or if it is quantised in float32."""
    return apply(GET_ROWS, (table, indices), out, dtype)


def _set_rows_rule(table: TensorView, indices: TensorView, rows: TensorView) -> ResultSpec:
    _require_convertible(table, rows.dtype)
    shape = _shape_of_rows(table, indices)
    require(rows.shape == shape, f"rows must have the shape {list(shape)}")
    return ResultSpec(table.dtype, table.shape)


def _set_rows_on_cpu(
    out: HostOperand, table: HostOperand, indices: HostArray, rows: HostArray
) -> None:
    require_in_range(indices, out.shape[0])
    converts = isinstance(out, Quantized) or rows.dtype != out.dtype
    store(out, values_of(rows) if converts else rows, indices)


def _set_rows_on_gpu(
    plan: OpPlan, out: TensorView, table: TensorView, indices: TensorView, rows: TensorView
) -> None:
    lookup, row = look_up(out, 0, 0, indices)
    plan_move = plan_quantize if out.is_quantized else plan_copy
    plan_move(plan, row, rows, lookup, indices.without_last(0, then=row.ndim))


SET_ROWS = LocalOp(
    "set_rows",
    {"table": DENSE + QUANTIZABLE, "indices": INDICES, "rows": DENSE},
    _set_rows_rule,
    _set_rows_on_cpu,
    _set_rows_on_gpu,
    in_place=("table",),
)


def set_rows(table: Array | Quantized, indices: Array, rows: Array) -> Array:
    """Set `table[indices] = rows` in place, rounding or quantising them, and return the table."""
    return apply(SET_ROWS, (table, indices, rows), table)


def _take_along_rule(x: TensorView, indices: TensorView) -> ResultSpec:
    require_axes(x, "x", "columns")
    require_axes(indices, "indices", "columns")
    require(x.shape[:-1] == indices.shape[:-1], "the shapes must agree on all axes but the last")
    require(x.shape[-1] or not indices.count, "x has no columns")
    return ResultSpec(x.dtype, indices.shape)


def _take_along_on_cpu(out: HostArray, x: HostArray, indices: HostArray) -> None:
    require_in_range(indices, x.shape[-1])
    out[...] = np.take_along_axis(x, indices, -1)


def _take_along_on_gpu(plan: OpPlan, out: TensorView, x: TensorView, indices: TensorView) -> None:
    lookup, first = look_up(x, -1, 1, indices)
    plan_copy(plan, out, first.without_last(0, then=1), lookup, indices)


TAKE_ALONG = LocalOp(
    "take_along",
    {"x": DENSE, "indices": INDICES},
    _take_along_rule,
    _take_along_on_cpu,
    _take_along_on_gpu,
)


def take_along(x: Array, indices: Array, *, out: Array | None = None) -> Array:
    """Return the elements of each row at its own indices, such as those of `top_k`."""
    return apply(TAKE_ALONG, (x, indices), out)
