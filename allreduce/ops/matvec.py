"""Plans our own kernels for a matrix of weights times a few rows."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from allreduce.devices import layout
from allreduce.ops.mapping import AS_GIVEN, DIRECT, Formula, Lookup, plan_copy
from allreduce.ops.plan import THREADS, WARP, Plan, template
from allreduce.ops.quantization import PIECE
from allreduce.ops.view import PACK_BYTES, View, ceil_div, ceil_power_of_two, counter
from allreduce.quant import FORMATS

MOST_ROWS = 8
MOST_MATRICES: int = layout.op_layout(1, 1)["kMostMatrices"]

_SLAB = WARP * PIECE
_LARGEST_SHARE: int = layout.op_layout(1, 1)["kLargestShare"]
_MOST_HELD_ROWS = 4  # Of x, in the registers of the kernel for blocks.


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
    method = _for_blocks(plan, x, parts) if w.is_quantized else _for_floats(x, parts[0])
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


def _for_floats(x: View, part: Part) -> _Method:
    w = part.matrices[0]
    rows = ceil_power_of_two(x.shape[-2])
    width = PACK_BYTES // w.itemsize
    width = width if x.is_packed(width) and w.is_packed(width) else 1
    team = THREADS if w.shape[-1] >= 2 * THREADS * width else WARP
    share, in_flight = (2, 4) if rows == 1 else (4, 2)
    arguments = (width, team, share, in_flight)
    outputs = THREADS // team * share // len(part.matrices)
    return _Method("matvec_dense", "DenseMatVec", arguments, THREADS, rows, outputs, share)


def _fit_teams(plan: Plan, x: View, w: View, rows: int, step: int) -> tuple[int, int]:
    """Return a block's teams and the warps of each, as registers and shared memory allow."""
    weights_and_totals = 2 * step * (_slab_bytes(w) + 2 * PACK_BYTES) + 4 * rows * _LARGEST_SHARE
    slab_of_x = WARP * (PIECE * x.itemsize + PACK_BYTES)
    slabs = ceil_div(w.shape[-1], _SLAB)
    warps = 8 if rows == _MOST_HELD_ROWS else 16
    while True:
        team_warps = ceil_div(slabs, ceil_div(slabs, warps))
        if warps * weights_and_totals + team_warps * slab_of_x <= plan.shared_bytes:
            return warps // team_warps, team_warps
        warps -= 1


def _slab_bytes(w: View) -> int:
    return _SLAB // FORMATS[w.dtype].values * w.itemsize


def _for_blocks(plan: Plan, x: View, parts: Sequence[Part]) -> _Method:
    """Each multiprocessor gets one block, unless the shares would be too large."""
    *leading, all_rows, _ = parts[0].out.shape
    w, factors = parts[0].matrices[0], len(parts[0].matrices)
    rows = min(ceil_power_of_two(all_rows), _MOST_HELD_ROWS)
    # More lines a step pay only where computing takes longer than reading.
    step = 4 if _slab_bytes(w) < 256 or rows == _MOST_HELD_ROWS else 2
    teams, team_warps = _fit_teams(plan, x, w, rows, step)

    def blocks_with(share: int) -> int:
        return sum(ceil_div(part.out.shape[-1] * factors, teams * share) for part in parts)

    products = math.prod(leading) * ceil_div(all_rows, rows)
    waves = ceil_div(products * blocks_with(_LARGEST_SHARE), plan.multiprocessors)
    room = waves * plan.multiprocessors // products
    share = next(each for each in itertools.count(factors, factors) if blocks_with(each) <= room)

    alignment = math.gcd(w.row_alignment, w.as_bytes().shape[-1])
    is_settled = all(each.slot in plan.settled for part in parts for each in part.matrices)
    arguments = (alignment, team_warps, step, is_settled)
    threads, outputs = teams * team_warps * WARP, teams * share // factors
    return _Method("matvec_blocks", "BlockMatVec", arguments, threads, rows, outputs, share)
