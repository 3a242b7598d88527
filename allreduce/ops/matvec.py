"""Plans our own kernels for a matrix of weights times a few rows."""

import math
from typing import NamedTuple

from allreduce.devices import layout
from allreduce.ops.mapping import DIRECT, Lookup, plan_copy
from allreduce.ops.plan import THREADS, WARP, Plan, template
from allreduce.ops.quantization import PIECE
from allreduce.ops.view import PACK_BYTES, View, ceil_div, ceil_power_of_two, counter
from allreduce.quant import FORMATS

MOST_ROWS = 8

_SLAB = WARP * PIECE
_LARGEST_SHARE: int = layout.op_layout(1, 1)["kLargestShare"]
_MOST_HELD_ROWS = 4  # Of x, in the registers of the kernel for blocks.


class _Method(NamedTuple):
    header: str
    kernel: str
    arguments: tuple[object, ...]  # The kernel's first.
    threads: int
    # What a block takes, and the outputs of each of its teams.
    rows: int
    outputs: int
    share: int


def plan_matvec(
    plan: Plan, out: View, x: View, w: View, lookup: Lookup = DIRECT, experts: View | None = None
) -> None:
    """`out` is [..., rows, outputs], `x` [..., rows, columns], and `w` [outputs, columns]."""
    rows, outputs = out.shape[-2:]
    if w.is_quantized and not x.is_packed(PACK_BYTES // x.itemsize):
        x, given = plan.scratch(x.dtype, x.shape), x
        plan_copy(plan, x, given)
    method = _for_blocks(plan, out, x, w) if w.is_quantized else _for_floats(x, w)
    fields = {
        **lookup.fields,
        "row_steps": tuple(view.strides[-2] for view in (out, x, w)),
        "column_steps": tuple(view.strides[-1] for view in (out, x, w)),
        "weights_end": _end_of(w.as_bytes(), lookup) if w.is_quantized else 0,
        "rows": rows,
        "outputs": outputs,
        "columns": w.shape[-1],
        "share": method.share,
    }
    plan.launch(
        method.header,
        template(method.kernel, w.dtype, *method.arguments, method.rows, lookup.name, x.dtype),
        [
            *(view.without_last(2, then=2) for view in (out, x, w)),
            counter(range(0, rows, method.rows)),
            counter(range(0, outputs, method.outputs), then=1),
            experts and experts.without_last(0, then=2),
        ],
        ("MatVecSettings", fields),
        threads=method.threads,
    )


def _end_of(matrix: View, experts: Lookup) -> int:
    axes = [*zip(matrix.shape, matrix.strides, strict=True), (experts.extent, experts.stride)]
    return 1 + sum(max(0, (extent - 1) * stride) for extent, stride in axes)


def _for_floats(x: View, w: View) -> _Method:
    rows = ceil_power_of_two(x.shape[-2])
    width = PACK_BYTES // w.itemsize
    width = width if x.is_packed(width) and w.is_packed(width) else 1
    team = THREADS if w.shape[-1] >= 2 * THREADS * width else WARP
    share, in_flight = (2, 4) if rows == 1 else (4, 2)
    arguments = (width, team, share, in_flight)
    outputs = THREADS // team * share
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


def _for_blocks(plan: Plan, out: View, x: View, w: View) -> _Method:
    """Each multiprocessor gets one block, unless the shares would be too large."""
    *leading, all_rows, outputs = out.shape
    rows = min(ceil_power_of_two(all_rows), _MOST_HELD_ROWS)
    # More outputs a step pay only where computing takes longer than reading.
    step = 4 if _slab_bytes(w) < 256 or rows == _MOST_HELD_ROWS else 2
    teams, team_warps = _fit_teams(plan, x, w, rows, step)

    products = math.prod(leading) * ceil_div(all_rows, rows)
    fewest_blocks = ceil_div(outputs, teams * _LARGEST_SHARE)
    waves = ceil_div(products * fewest_blocks, plan.multiprocessors)
    share = ceil_div(outputs, waves * plan.multiprocessors // products * teams)

    arguments = (math.gcd(w.row_alignment, w.as_bytes().shape[-1]), team_warps, step)
    threads = teams * team_warps * WARP
    return _Method("matvec_blocks", "BlockMatVec", arguments, threads, rows, teams * share, share)
