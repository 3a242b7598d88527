"""Plans our own kernels for a matrix of weights times a few rows."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from allreduce.arrays import ceil_div
from allreduce.devices import layout
from allreduce.ops.mapping import AS_GIVEN, DIRECT, Formula, Lookup, plan_copy
from allreduce.ops.plan import THREADS, WARP, Plan, template
from allreduce.ops.quantization import PIECE
from allreduce.ops.view import PACK_BYTES, View, ceil_power_of_two, counter
from allreduce.quant import FORMATS

MAX_ROWS = 8
MAX_MATRICES: int = layout.op_layout(1, 1)["kMaxMatrices"]

_SLAB = WARP * PIECE
_LARGEST_SHARE: int = layout.op_layout(1, 1)["kLargestShare"]
_MAX_HELD_ROWS = 4  # Of x, in the registers of the kernel for blocks.
_MAX_WARPS = 16  # Of a block, that multiply.

_TILE_FETCHERS: int = layout.op_layout(1, 1)["kTileFetchers"]
_TILE_LINES = 16
_TILE_COLUMNS_A_WARP = 4 * PIECE
_MAX_TILED_LINES = 256  # Of a block.
_TILED_BYTES_AHEAD = 54 << 10  # Fewer leave the memory idle, and behind more x waits too long.
_MAX_STAGES = 16


class Part(NamedTuple):
    """A result, whose every element is a formula of the sums with one or two matrices."""

    out: View  # [..., rows, outputs], as are the formula's inputs.
    matrices: Sequence[View]  # [outputs, columns]
    formula: Formula = AS_GIVEN


class _Method(NamedTuple):
    header: str
    kernel: str
    arguments: tuple[object, ...]  # The kernel's first.
    threads: int
    # What a block takes, and the lines of each of its teams.
    rows: int
    outputs: int
    share: int


def plan_matvec(
    plan: Plan,
    x: View,
    parts: Sequence[Part],
    lookup: Lookup = DIRECT,
    experts: View | None = None,
) -> None:
    """`x` is [..., rows, columns]. All matrices have one dtype, strides and row alignment."""
    matrices = [w for part in parts for w in part.matrices]
    w, rows = matrices[0], parts[0].out.shape[-2]
    if w.is_quantized and not x.is_packed(PACK_BYTES // x.itemsize):
        x, given = plan.scratch(x.dtype, x.shape), x
        plan_copy(plan, x, given)
    is_settled = all(each.slot in plan.settled for each in matrices)
    if w.is_quantized:
        method = _for_tiles(plan, x, parts, is_settled) or _for_blocks(plan, x, parts, is_settled)
    else:
        method = _for_floats(x, parts[0], is_settled)
    outputs = tuple(part.out.shape[-1] for part in parts)
    padded = (ceil_div(count, method.outputs) * method.outputs for count in outputs)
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
        "share": method.share,
    }
    work = template("Product", lookup.name, x.dtype, len(parts[0].matrices), *results)
    plan.launch(
        method.header,
        template(method.kernel, w.dtype, *method.arguments, method.rows, work),
        [
            *(view.without_last(2, then=2) for view in arrays),
            counter(range(0, rows, method.rows)),
            counter(range(0, total, method.outputs), then=1),
            experts and experts.without_last(0, then=2),
        ],
        ("MatVecSettings", fields),
        threads=method.threads,
        spreads=w.is_quantized,
    )


def _end_of(matrix: View, experts: Lookup) -> int:
    axes = [*zip(matrix.shape, matrix.strides, strict=True), (experts.extent, experts.stride)]
    return 1 + sum(max(0, (extent - 1) * stride) for extent, stride in axes)


def _for_floats(x: View, part: Part, is_settled: bool) -> _Method:
    w = part.matrices[0]
    rows = ceil_power_of_two(x.shape[-2])
    width = PACK_BYTES // w.itemsize
    width = width if x.is_packed(width) and w.is_packed(width) else 1
    team = THREADS if w.shape[-1] >= 2 * THREADS * width else WARP
    share, in_flight = (2, 4) if rows == 1 else (4, 2)
    arguments = (width, team, share, in_flight, is_settled)
    outputs = THREADS // team * share // len(part.matrices)
    return _Method("matvec_dense", "DenseMatVec", arguments, THREADS, rows, outputs, share)


def _fit_teams(plan: Plan, x: View, w: View, rows: int, step: int) -> tuple[int, int]:
    """Return a block's teams and the warps of each, as registers and shared memory allow."""
    weights_and_totals = 2 * step * (_slab_bytes(w) + 2 * PACK_BYTES) + 4 * rows * _LARGEST_SHARE
    slab_of_x = WARP * (PIECE * x.itemsize + PACK_BYTES)
    slabs = ceil_div(w.shape[-1], _SLAB)
    warps = _MAX_WARPS // 2 if rows == _MAX_HELD_ROWS else _MAX_WARPS
    while True:
        team_warps = ceil_div(slabs, ceil_div(slabs, warps))
        if warps * weights_and_totals + team_warps * slab_of_x <= plan.shared_bytes:
            return warps // team_warps, team_warps
        warps -= 1


def _slab_bytes(w: View) -> int:
    return _SLAB // FORMATS[w.dtype].values * w.itemsize


def _share_of_lines(plan: Plan, parts: Sequence[Part], rows: int, teams: int, largest: int) -> int:
    """Return a team's lines. Each multiprocessor gets one block, unless they would be too many."""
    *leading, all_rows, _ = parts[0].out.shape
    factors = len(parts[0].matrices)

    def blocks_with(share: int) -> int:
        return sum(ceil_div(part.out.shape[-1] * factors, teams * share) for part in parts)

    products = math.prod(leading) * ceil_div(all_rows, rows)
    waves = ceil_div(products * blocks_with(largest), plan.multiprocessors)
    room = waves * plan.multiprocessors // products
    return next(each for each in itertools.count(factors, factors) if blocks_with(each) <= room)


def _alignment(w: View) -> int:
    """Of the addresses and the lengths of the lines."""
    return math.gcd(w.row_alignment, w.as_bytes().shape[-1])


def _for_tiles(plan: Plan, x: View, parts: Sequence[Part], is_settled: bool) -> _Method | None:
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
    return _Method("matvec_tiles", "TileMatVec", arguments, threads, 1, outputs, share)


def _for_blocks(plan: Plan, x: View, parts: Sequence[Part], is_settled: bool) -> _Method:
    w, factors = parts[0].matrices[0], len(parts[0].matrices)
    rows = min(ceil_power_of_two(parts[0].out.shape[-2]), _MAX_HELD_ROWS)
    # More lines a step pay only where computing takes longer than reading.
    step = 4 if _slab_bytes(w) < 256 or rows == _MAX_HELD_ROWS else 2
    teams, team_warps = _fit_teams(plan, x, w, rows, step)
    share = _share_of_lines(plan, parts, rows, teams, _LARGEST_SHARE)
    arguments = (_alignment(w), team_warps, step, is_settled)
    threads, outputs = teams * team_warps * WARP, teams * share // factors
    return _Method("matvec_blocks", "BlockMatVec", arguments, threads, rows, outputs, share)
