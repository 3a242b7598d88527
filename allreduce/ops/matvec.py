"""Plans our own kernels for a matrix of weights times a few rows."""

import math

from allreduce.ops.mapping import DIRECT, Lookup, plan_copy
from allreduce.ops.plan import THREADS, WARP, Plan, template
from allreduce.ops.view import PACK_BYTES, View, ceil_power_of_two, counter

MOST_ROWS = 8


def plan_matvec(
    plan: Plan, out: View, x: View, w: View, lookup: Lookup = DIRECT, experts: View | None = None
) -> None:
    """`out` is [..., rows, outputs], `x` [..., rows, columns], and `w` [outputs, columns]."""
    rows, outputs = out.shape[-2:]
    batch = ceil_power_of_two(rows)
    if w.is_quantized:
        if not x.is_packed(PACK_BYTES // x.itemsize):
            x, given = plan.scratch(x.dtype, x.shape), x
            plan_copy(plan, x, given)
        header, shape, threads, per_block = _for_blocks(plan, w, batch, out.count // rows)
    else:
        header, shape, threads, per_block = _for_floats(x, w, batch)
    fields = {
        **lookup.fields,
        "row_steps": tuple(view.strides[-2] for view in (out, x, w)),
        "column_steps": tuple(view.strides[-1] for view in (out, x, w)),
        "rows": rows,
        "outputs": outputs,
        "columns": w.shape[-1],
    }
    plan.launch(
        header,
        template("MatVec", shape, batch, lookup.name, x.dtype),
        [
            *(view.without_last(2, then=1) for view in (out, x, w)),
            counter(range(0, outputs, per_block)),
            experts and experts.without_last(0, then=1),
        ],
        ("MatVecSettings", fields),
        threads=threads,
    )


def _for_floats(x: View, w: View, batch: int) -> tuple[str, str, int, int]:
    """Return the header, the method, and a block's threads and outputs."""
    width = PACK_BYTES // w.itemsize
    width = width if x.is_packed(width) and w.is_packed(width) else 1
    team = THREADS if w.shape[-1] >= 2 * THREADS * width else WARP
    together = 2 if batch == 1 else 4
    method = template("DenseDots", w.dtype, width, team, together, 4 if batch == 1 else 2)
    return "dense_dots", method, THREADS, THREADS // team * together


def _for_blocks(plan: Plan, w: View, batch: int, outputs: int) -> tuple[str, str, int, int]:
    alignment = math.gcd(w.row_alignment, w.as_bytes().shape[-1])
    together, warps, stages = 4, 4, 2 if w.dtype == "q8_0" and batch > 4 else 3
    method = template("BlockDots", w.dtype, alignment, together, stages)
    return "block_dots", method, warps * WARP, warps * together
