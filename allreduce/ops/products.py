"""Products with a matrix of weights: linear and linear_indexed."""

import math
from typing import Any

import numpy as np

from allreduce.arrays import ceil_div
from allreduce.ops.dispatch import apply
from allreduce.ops.indexing import require_in_range
from allreduce.ops.mapping import look_up, plan_copy
from allreduce.ops.matvec import MAX_ROWS, Part, plan_matvec
from allreduce.ops.op import FLOATS, INDICES, QUANTIZED, LocalOp, Result, require, require_axes
from allreduce.ops.plan import MatrixProduct, Plan
from allreduce.ops.quantization import plan_dequantize
from allreduce.ops.quantized import values_of
from allreduce.ops.view import View, broadcast, constant, merged

_CPU_SLICE_VALUES = 1 << 18  # Of weights that are widened at once, so that they stay in cache.
_GPU_SLICE_BYTES = 64 << 20
_CUBLAS_WORKSPACE_BYTES = 32 << 20  # What its manual advises for Hopper.


def _require_match(x: View, w: View) -> None:
    require_axes(x, "x", "columns")
    require(x.shape[-1] == w.shape[-1], "the rows of x and w must be equally long")


def _multiply_on_cpu(x: Any, w: Any, *expert: int) -> Any:
    outputs, columns = w.shape[-2:]
    rows = values_of(x).reshape(math.prod(x.shape[:-1]), columns)
    result = np.empty((len(rows), outputs), np.float32)
    step = max(1, _CPU_SLICE_VALUES // max(1, columns), len(rows))
    for start in range(0, outputs, step):
        part = slice(start, start + step)
        result[:, part] = rows @ values_of(w, (*expert, part)).T
    return result.reshape(*x.shape[:-1], outputs)


def _linear_rule(x: View, w: View) -> Result:
    require(w.ndim == 2, "w must have the axes [outputs, columns]")
    _require_match(x, w)
    return Result(x.dtype, (*x.shape[:-1], w.shape[0]))


def _linear_on_cpu(out: Any, x: Any, w: Any) -> None:
    out[...] = _multiply_on_cpu(x, w)


def as_matrix(view: View) -> View | None:
    """Join the leading axes, if that leaves rows that cuBLAS can address."""
    (rows,) = merged([view.without_last()])
    columns = view.shape[-1]
    is_apart = rows.count == 1 or rows.strides[0] >= columns * view.itemsize
    if rows.ndim > 1 or not is_apart or (columns > 1 and view.strides[-1] != view.itemsize):
        return None
    return view._replace(shape=(rows.count, columns), strides=(rows.strides[0], view.itemsize))


def _matrix_for(plan: Plan, view: View, dtype: str) -> tuple[View, View | None]:
    """Return a view as a matrix of this dtype, and the scratch memory that stands in, if any."""
    if view.dtype == dtype and (matrix := as_matrix(view)):
        return matrix, None
    stand_in = plan.scratch(dtype, view.shape)
    return _matrix_for(plan, stand_in, dtype)[0], stand_in


def _plan_cublas(plan: Plan, out: View, x: View, w: View) -> None:
    workspace = plan.scratch("uint8", (_CUBLAS_WORKSPACE_BYTES,))
    if w.dtype == x.dtype and (matrix := as_matrix(w)):
        plan.steps.append(MatrixProduct(out, x, matrix, workspace))
        return
    outputs, columns = w.shape
    slices = ceil_div(w.count * x.itemsize, _GPU_SLICE_BYTES)
    step = min(outputs, ceil_div(ceil_div(outputs, slices), 128) * 128)  # Whole tiles of cuBLAS.
    converted = plan.scratch(x.dtype, (step, columns))
    for start in range(0, outputs, step):
        part = w.slice(0, start, start + step)
        matrix = converted.slice(0, 0, part.shape[0])
        (plan_dequantize if w.is_quantized else plan_copy)(plan, matrix, part)
        plan.steps.append(MatrixProduct(out.slice(1, start, start + step), x, matrix, workspace))


def _linear_on_gpu(plan: Plan, out: View, x: View, w: View) -> None:
    if not x.count:
        plan_copy(plan, out, constant(0))
        return
    is_few = x.count // x.shape[-1] <= MAX_ROWS
    # cuBLAS takes one type, and only float32 holds both of two dense ones.
    dtype = x.dtype if is_few or w.is_quantized or w.dtype == x.dtype else "float32"
    rows, rows_stand_in = _matrix_for(plan, x, dtype)
    results, results_stand_in = _matrix_for(plan, out, dtype)
    if rows_stand_in:
        plan_copy(plan, rows_stand_in, x)
    if is_few:
        plan_matvec(plan, rows, [Part(results, [w])])
    else:
        _plan_cublas(plan, results, rows, w)
    if results_stand_in:
        plan_copy(plan, out, results_stand_in)


LINEAR = LocalOp(
    "linear", {"x": FLOATS, "w": FLOATS + QUANTIZED}, _linear_rule, _linear_on_cpu, _linear_on_gpu
)


def linear(x: Any, w: Any, *, out: Any = None) -> Any:
    """Return `x @ w.T` in the dtype of `x`. `w` is dense or quantised."""
    return apply(LINEAR, (x, w), out)


def _indexed_rule(x: View, w: View, experts: View) -> Result:
    require(w.ndim == 3, "w must have the axes [experts, outputs, columns]")
    _require_match(x, w)
    require(w.shape[0], "w has no experts")
    return Result(x.dtype, (*broadcast(x.shape[:-1], experts.shape), w.shape[1]))


def _indexed_on_cpu(out: Any, x: Any, w: Any, experts: Any) -> None:
    require_in_range(experts, w.shape[0])
    choices = np.broadcast_to(experts, out.shape[:-1])
    rows = np.broadcast_to(x, (*choices.shape, x.shape[-1]))
    for expert in np.unique(experts):
        out[choices == expert] = _multiply_on_cpu(rows[choices == expert], w, expert)


def plan_indexed(plan: Plan, x: View, part: Part, experts: View) -> None:
    """The part is as the op has it: its matrices have an axis of experts, and no row is special."""

    def as_one_row(view: View) -> View:
        return view.select([*range(view.ndim - 1), None, -1])

    lookups, matrices = zip(*(look_up(w, 0, 1, experts) for w in part.matrices), strict=True)
    formula = part.formula._replace(inputs=[*map(as_one_row, part.formula.inputs)])
    plan_matvec(
        plan, as_one_row(x), [Part(as_one_row(part.out), matrices, formula)], lookups[0], experts
    )


def _indexed_on_gpu(plan: Plan, out: View, x: View, w: View, experts: View) -> None:
    if not x.count:
        plan_copy(plan, out, constant(0))
        return
    plan_indexed(plan, x, Part(out, [w]), experts)


LINEAR_INDEXED = LocalOp(
    "linear_indexed",
    {"x": FLOATS, "w": FLOATS + QUANTIZED, "experts": INDICES},
    _indexed_rule,
    _indexed_on_cpu,
    _indexed_on_gpu,
)


def linear_indexed(x: Any, w: Any, experts: Any, *, out: Any = None) -> Any:
    """Return each row of `x` times `w[expert].T`, for the expert of that row.

    `experts` broadcasts against the rows: [tokens, 1, columns] with [tokens, k] gives each token
    the results of k experts.
    """
    return apply(LINEAR_INDEXED, (x, w, experts), out)
