"""Products with a matrix of weights: linear and linear_indexed.

On a GPU, a few rows go to one of our three mat-vec kernels, and more go to cuBLAS. A *line* is a
row of weights, as in `ops/matvec.h`.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from allreduce.arrays import Array, HostArray, ceil_div
from allreduce.devices import layout
from allreduce.ops.dispatch import apply
from allreduce.ops.indexing import require_in_range
from allreduce.ops.map_kernel import AS_GIVEN, DIRECT, Formula, Lookup, look_up, plan_copy
from allreduce.ops.op import (
    INDICES,
    OP_FLOATS,
    QUANTIZED,
    LocalOp,
    ResultSpec,
    require,
    require_axes,
)
from allreduce.ops.plan import THREADS, WARP, CublasGemm, OpPlan, template
from allreduce.ops.quantization import PIECE, plan_dequantize
from allreduce.ops.quantized import HostOperand, Quantized, values_of
from allreduce.ops.view import (
    PACK_BYTES,
    TensorView,
    broadcast,
    ceil_power_of_two,
    constant,
    counter,
    merged,
)
from allreduce.quant import FORMATS

MAX_MATVEC_ROWS = 8
MAX_MATRICES: int = layout.ops.MAX_MATRICES

_SLAB = WARP * PIECE
_MAX_SHARE: int = layout.ops.MAX_SHARE
_MAX_HELD_ROWS = 4  # Of x, in the registers of the kernel for blocks.
_MAX_WARPS = 16  # Of a block, that multiply.

_TILE_FETCHERS: int = layout.ops.TILE_FETCHERS
_TILE_LINES = 16
_TILE_COLUMNS_A_WARP = 4 * PIECE
_MAX_TILED_LINES = 256  # Of a block.
_TILED_BYTES_AHEAD = 54 << 10  # Fewer leave the memory idle, and behind more x waits too long.
_MAX_STAGES = 16

_CPU_SLICE_VALUES = 1 << 18  # Of weights that are widened at once, so that they stay in cache.
_GPU_SLICE_BYTES = 64 << 20
_CUBLAS_WORKSPACE_BYTES = 32 << 20  # What its manual advises for Hopper.


class MatVecPart(NamedTuple):
    """One result of a mat-vec. Each element is a formula of the sums with one or two matrices."""

    out: TensorView  # [..., rows, outputs], as are the formula's inputs.
    matrices: Sequence[TensorView]  # [outputs, columns]
    formula: Formula = AS_GIVEN


class _MatVecKernel(NamedTuple):
    """The kernel that was chosen for a mat-vec, and how its work is divided."""

    header: str
    name: str
    arguments: tuple[object, ...]  # The first ones of its template.
    threads: int
    rows: int  # Of x, for a block.
    outputs: int  # Of a block.
    share: int  # The lines of a row group.


def plan_matvec(
    plan: OpPlan,
    x: TensorView,
    parts: Sequence[MatVecPart],
    lookup: Lookup = DIRECT,
    experts: TensorView | None = None,
) -> None:
    """Plan one kernel that multiplies `x`, of [..., rows, columns], by the matrices of all parts.

    The matrices must have one dtype, strides and row alignment.
    """
    matrices = [w for part in parts for w in part.matrices]
    w, rows = matrices[0], parts[0].out.shape[-2]
    if w.is_quantized and not x.is_packed(PACK_BYTES // x.itemsize):
        x, given = plan.scratch(x.dtype, x.shape), x
        plan_copy(plan, x, given)
    is_settled = all(each.slot in plan.settled for each in matrices)
    if w.is_quantized:
        kernel = _tile_kernel(plan, x, parts, is_settled) or _block_kernel(
            plan, x, parts, is_settled
        )
    else:
        kernel = _dense_kernel(x, parts[0], is_settled)
    outputs = tuple(part.out.shape[-1] for part in parts)
    padded = (ceil_div(count, kernel.outputs) * kernel.outputs for count in outputs)
    *firsts, total = itertools.accumulate(padded, initial=0)
    # The kernel itself moves along the last two axes of these, which are the rows and the outputs.
    arrays = [
        *(part.out for part in parts),
        *(each.select([None, 0]) for each in matrices),
        x.without_last(then=1),
    ]
    results = []
    for part in parts:
        results.append(template("Part", part.out.dtype, part.formula.at(len(arrays))))
        arrays += part.formula.inputs
    fields = {
        **lookup.fields,
        "row_steps": tuple(view.strides[-2] for view in arrays),
        "output_steps": tuple(view.strides[-1] for view in arrays),
        "x_step": x.strides[-1],
        "weight_step": w.strides[-1],
        "weights_ends": tuple(
            _end_of(each.as_bytes(), lookup) for each in matrices if w.is_quantized
        ),
        "outputs": outputs,
        "first_outputs": tuple(firsts),
        "columns": w.shape[-1],
        "rows": rows,
        "share": kernel.share,
    }
    work = template("Product", lookup.name, x.dtype, len(parts[0].matrices), *results)
    plan.launch(
        kernel.header,
        template(kernel.name, w.dtype, *kernel.arguments, kernel.rows, work),
        [
            *(view.without_last(2, then=2) for view in arrays),
            counter(range(0, rows, kernel.rows)),
            counter(range(0, total, kernel.outputs), then=1),
            experts and experts.without_last(0, then=2),
        ],
        ("MatVecSettings", fields),
        threads=kernel.threads,
        spreads=w.is_quantized,
    )


def _end_of(matrix: TensorView, experts: Lookup) -> int:
    axes = [*zip(matrix.shape, matrix.strides, strict=True), (experts.extent, experts.stride)]
    return 1 + sum(max(0, (extent - 1) * stride) for extent, stride in axes)


def _dense_kernel(x: TensorView, part: MatVecPart, is_settled: bool) -> _MatVecKernel:
    w = part.matrices[0]
    rows = ceil_power_of_two(x.shape[-2])
    width = PACK_BYTES // w.itemsize
    width = width if x.is_packed(width) and w.is_packed(width) else 1
    group_size = THREADS if w.shape[-1] >= 2 * THREADS * width else WARP
    share, in_flight = (2, 4) if rows == 1 else (4, 2)
    arguments = (width, group_size, share, in_flight, is_settled)
    outputs = THREADS // group_size * share // len(part.matrices)
    return _MatVecKernel("matvec_dense", "DenseMatVec", arguments, THREADS, rows, outputs, share)


def _fit_row_groups(
    plan: OpPlan, x: TensorView, w: TensorView, rows: int, step: int
) -> tuple[int, int]:
    """Return a block's row groups and the warps of each, as registers and shared memory allow."""
    weights_and_totals = 2 * step * (_slab_bytes(w) + 2 * PACK_BYTES) + 4 * rows * _MAX_SHARE
    slab_of_x = WARP * (PIECE * x.itemsize + PACK_BYTES)
    slabs = ceil_div(w.shape[-1], _SLAB)
    warps = _MAX_WARPS // 2 if rows == _MAX_HELD_ROWS else _MAX_WARPS
    while True:
        group_warps = ceil_div(slabs, ceil_div(slabs, warps))
        if warps * weights_and_totals + group_warps * slab_of_x <= plan.shared_bytes:
            return warps // group_warps, group_warps
        warps -= 1


def _slab_bytes(w: TensorView) -> int:
    return _SLAB // FORMATS[w.dtype].values * w.itemsize


def _share_of_lines(
    plan: OpPlan, parts: Sequence[MatVecPart], rows: int, row_groups: int, max_share: int
) -> int:
    """Return a row group's lines: so many that each multiprocessor gets one block, if they fit."""
    *leading, all_rows, _ = parts[0].out.shape
    factors = len(parts[0].matrices)

    def blocks_with(share: int) -> int:
        return sum(ceil_div(part.out.shape[-1] * factors, row_groups * share) for part in parts)

    products = math.prod(leading) * ceil_div(all_rows, rows)
    waves = ceil_div(products * blocks_with(max_share), plan.multiprocessors)
    room = waves * plan.multiprocessors // products
    return next(each for each in itertools.count(factors, factors) if blocks_with(each) <= room)


def _alignment(w: TensorView) -> int:
    """Return what the addresses and the lengths of all lines are multiples of."""
    return math.gcd(w.row_alignment, w.as_bytes().shape[-1])


def _tile_kernel(
    plan: OpPlan, x: TensorView, parts: Sequence[MatVecPart], is_settled: bool
) -> _MatVecKernel | None:
    w, columns = parts[0].matrices[0], x.shape[-1]
    suits = (
        plan.architecture >= 90
        and parts[0].out.shape[-2] == 1
        and x.dtype != "float32"
        and w.dtype != "q1_0"  # Its pieces have no codes.
        and (w.dtype, x.dtype) != ("q8_0", "bfloat16")  # Its codes are too long.
        and columns % (2 * _TILE_COLUMNS_A_WARP) == 0
        and _alignment(w) == PACK_BYTES
    )
    if not suits:
        return None
    warps = min(columns // _TILE_COLUMNS_A_WARP, _MAX_WARPS)
    line_bytes = warps * _TILE_COLUMNS_A_WARP // FORMATS[w.dtype].values * w.itemsize
    tile_bytes = _TILE_LINES * (line_bytes + PACK_BYTES) + PACK_BYTES
    # Another rank's block shares the multiprocessor, and keeps the memory busy too.
    resident, ahead = (
        (2, _TILED_BYTES_AHEAD * 2 // 3) if plan.is_shared else (1, _TILED_BYTES_AHEAD)
    )
    stages = min(max(2, ceil_div(ahead, tile_bytes)), _MAX_STAGES)
    x_and_totals = columns * x.itemsize + 4 * warps * _MAX_TILED_LINES
    if stages * tile_bytes + x_and_totals > plan.shared_bytes:
        return None
    share = _share_of_lines(plan, parts, 1, 1, _MAX_TILED_LINES)
    arguments = (columns, ceil_div(share, _TILE_LINES), stages, resident, is_settled)
    threads, outputs = (warps + _TILE_FETCHERS) * WARP, share // len(parts[0].matrices)
    return _MatVecKernel("matvec_tiles", "TileMatVec", arguments, threads, 1, outputs, share)


def _block_kernel(
    plan: OpPlan, x: TensorView, parts: Sequence[MatVecPart], is_settled: bool
) -> _MatVecKernel:
    w, factors = parts[0].matrices[0], len(parts[0].matrices)
    rows = min(ceil_power_of_two(parts[0].out.shape[-2]), _MAX_HELD_ROWS)
    # More lines a step pay only where computing takes longer than reading.
    step = 4 if _slab_bytes(w) < 256 or rows == _MAX_HELD_ROWS else 2
    row_groups, group_warps = _fit_row_groups(plan, x, w, rows, step)
    share = _share_of_lines(plan, parts, rows, row_groups, _MAX_SHARE)
    arguments = (_alignment(w), group_warps, step, is_settled)
    threads, outputs = row_groups * group_warps * WARP, row_groups * share // factors
    return _MatVecKernel("matvec_blocks", "BlockMatVec", arguments, threads, rows, outputs, share)


def _require_match(x: TensorView, w: TensorView) -> None:
    require_axes(x, "x", "columns")
    require(x.shape[-1] == w.shape[-1], "the rows of x and w must be equally long")


def _multiply_on_cpu(x: HostArray, w: HostOperand, *expert: int) -> HostArray:
    outputs, columns = w.shape[-2:]
    rows = values_of(x).reshape(math.prod(x.shape[:-1]), columns)
    result = np.empty((len(rows), outputs), np.float32)
    step = max(1, _CPU_SLICE_VALUES // max(1, columns), len(rows))
    for start in range(0, outputs, step):
        part = slice(start, start + step)
        result[:, part] = rows @ values_of(w, (*expert, part)).T
    return result.reshape(*x.shape[:-1], outputs)


def _linear_rule(x: TensorView, w: TensorView) -> ResultSpec:
    require(w.ndim == 2, "w must have the axes [outputs, columns]")
    _require_match(x, w)
    return ResultSpec(x.dtype, (*x.shape[:-1], w.shape[0]))


def _linear_on_cpu(out: HostArray, x: HostArray, w: HostOperand) -> None:
    out[...] = _multiply_on_cpu(x, w)


def as_matrix(view: TensorView) -> TensorView | None:
    """Join the leading axes, if that leaves rows that cuBLAS can address."""
    (rows,) = merged([view.without_last()])
    columns = view.shape[-1]
    is_apart = rows.count == 1 or rows.strides[0] >= columns * view.itemsize
    if rows.ndim > 1 or not is_apart or (columns > 1 and view.strides[-1] != view.itemsize):
        return None
    return view._replace(shape=(rows.count, columns), strides=(rows.strides[0], view.itemsize))


def _matrix_for(plan: OpPlan, view: TensorView, dtype: str) -> tuple[TensorView, TensorView | None]:
    """Return a view as a matrix of this dtype, and the scratch memory that stands in, if any."""
    if view.dtype == dtype and (matrix := as_matrix(view)):
        return matrix, None
    stand_in = plan.scratch(dtype, view.shape)
    return _matrix_for(plan, stand_in, dtype)[0], stand_in


def _plan_cublas(plan: OpPlan, out: TensorView, x: TensorView, w: TensorView) -> None:
    workspace = plan.scratch("uint8", (_CUBLAS_WORKSPACE_BYTES,))
    if w.dtype == x.dtype and (matrix := as_matrix(w)):
        plan.steps.append(CublasGemm(out, x, matrix, workspace))
        return
    outputs, columns = w.shape
    slices = ceil_div(w.count * x.itemsize, _GPU_SLICE_BYTES)
    step = min(outputs, ceil_div(ceil_div(outputs, slices), 128) * 128)  # Whole tiles of cuBLAS.
    converted = plan.scratch(x.dtype, (step, columns))
    for start in range(0, outputs, step):
        part = w.slice(0, start, start + step)
        matrix = converted.slice(0, 0, part.shape[0])
        (plan_dequantize if w.is_quantized else plan_copy)(plan, matrix, part)
        plan.steps.append(CublasGemm(out.slice(1, start, start + step), x, matrix, workspace))


def _linear_on_gpu(plan: OpPlan, out: TensorView, x: TensorView, w: TensorView) -> None:
    if not x.count:
        plan_copy(plan, out, constant(0))
        return
    is_few = x.count // x.shape[-1] <= MAX_MATVEC_ROWS
    # cuBLAS takes one type, and only float32 holds both of two dense ones.
    dtype = x.dtype if is_few or w.is_quantized or w.dtype == x.dtype else "float32"
    rows, rows_stand_in = _matrix_for(plan, x, dtype)
    results, results_stand_in = _matrix_for(plan, out, dtype)
    if rows_stand_in:
        plan_copy(plan, rows_stand_in, x)
    if is_few:
        plan_matvec(plan, rows, [MatVecPart(results, [w])])
    else:
        _plan_cublas(plan, results, rows, w)
    if results_stand_in:
        plan_copy(plan, out, results_stand_in)


LINEAR = LocalOp(
    "linear",
    {"x": OP_FLOATS, "w": OP_FLOATS + QUANTIZED},
    _linear_rule,
    _linear_on_cpu,
    _linear_on_gpu,
)


def linear(x: Array, w: Array | Quantized, *, out: Array | None = None) -> Array:
    """Return `x @ w.T` in the dtype of `x`. `w` is dense or quantised."""
    return apply(LINEAR, (x, w), out)


def _indexed_rule(x: TensorView, w: TensorView, experts: TensorView) -> ResultSpec:
    require(w.ndim == 3, "w must have the axes [experts, outputs, columns]")
    _require_match(x, w)
    require(w.shape[0], "w has no experts")
    return ResultSpec(x.dtype, (*broadcast(x.shape[:-1], experts.shape), w.shape[1]))


def _indexed_on_cpu(out: HostArray, x: HostArray, w: HostOperand, experts: HostArray) -> None:
    require_in_range(experts, w.shape[0])
    choices = np.broadcast_to(experts, out.shape[:-1])
    rows = np.broadcast_to(x, (*choices.shape, x.shape[-1]))
    for expert in np.unique(experts):
        out[choices == expert] = _multiply_on_cpu(rows[choices == expert], w, expert)


def plan_indexed(plan: OpPlan, x: TensorView, part: MatVecPart, experts: TensorView) -> None:
    """Plan `linear_indexed`. The part's matrices have an axis of experts; each row is a mat-vec."""

    def as_one_row(view: TensorView) -> TensorView:
        return view.select([*range(view.ndim - 1), None, -1])

    lookups, matrices = zip(*(look_up(w, 0, 1, experts) for w in part.matrices), strict=True)
    formula = part.formula._replace(inputs=[*map(as_one_row, part.formula.inputs)])
    plan_matvec(
        plan,
        as_one_row(x),
        [MatVecPart(as_one_row(part.out), matrices, formula)],
        lookups[0],
        experts,
    )


def _indexed_on_gpu(
    plan: OpPlan, out: TensorView, x: TensorView, w: TensorView, experts: TensorView
) -> None:
    if not x.count:
        plan_copy(plan, out, constant(0))
        return
    plan_indexed(plan, x, MatVecPart(out, [w]), experts)


LINEAR_INDEXED = LocalOp(
    "linear_indexed",
    {"x": OP_FLOATS, "w": OP_FLOATS + QUANTIZED, "experts": INDICES},
    _indexed_rule,
    _indexed_on_cpu,
    _indexed_on_gpu,
)


def linear_indexed(
    x: Array, w: Array | Quantized, experts: Array, *, out: Array | None = None
) -> Array:
    """Return each row of `x` times `w[expert].T`, for the expert of that row.

    `experts` broadcasts against the rows: [tokens, 1, columns] with [tokens, k] gives each token
    the results of k experts.
    """
    return apply(LINEAR_INDEXED, (x, w, experts), out)
