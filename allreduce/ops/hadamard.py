"""The fast Walsh-Hadamard transform."""

from typing import Any

import numpy as np

from allreduce.ops.dispatch import apply
from allreduce.ops.mapping import plan_copy
from allreduce.ops.op import FLOATS, LocalOp, Result, require, require_axes
from allreduce.ops.plan import WARP, Plan, template
from allreduce.ops.view import View, ceil_power_of_two, merged

_WIDTH = 4
_LONGEST = 32768
# For each size of tile: its warps, and the packs of each thread.
_TILES = {2048: (4, 4), 4096: (4, 8), 8192: (8, 8), 16384: (8, 16)}


def _rule(x: View) -> Result:
    require_axes(x, "x", "columns")
    columns = x.shape[-1]
    fits = 2 <= columns <= _LONGEST and columns == ceil_power_of_two(columns)
    require(fits, f"a row's length must be a power of two from 2 to {_LONGEST}")
    return Result("float32", x.shape)


def _on_cpu(out: Any, x: Any) -> None:
    columns = x.shape[-1]
    values = np.array(x, np.float32, order="C")
    for bit in range(columns.bit_length() - 1):
        low, high = values.reshape(-1, 2, 1 << bit).swapaxes(0, 1)
        low[...], high[...] = low + high, low - high
    out[...] = values * columns**-0.5


def _on_gpu(plan: Plan, out: View, x: View) -> None:
    columns = x.shape[-1]
    tile = min(max(columns, min(_TILES)), max(_TILES))
    warps, packs = _TILES[tile]
    views = merged([out, x])
    width = _WIDTH if all(view.is_packed(_WIDTH) for view in views) else 1
    if width == 1 and tile > min(_TILES):  # A large tile of single elements is too slow to compile.
        packed = plan.scratch("float32", x.shape)
        transformed = plan.scratch("float32", x.shape)
        plan_copy(plan, packed, x)
        _on_gpu(plan, transformed, packed)
        plan_copy(plan, out, transformed)
        return
    plan.launch(
        "fwht",
        template("Fwht", columns, packs, width, x.dtype),
        [view.every(width) for view in views],
        ("FwhtSettings", {"scale": columns**-0.5}),
        threads=warps * WARP,
        items_per_block=tile // width,
    )


FWHT = LocalOp("fwht", {"x": FLOATS}, _rule, _on_cpu, _on_gpu)


def fwht(x: Any, *, out: Any = None) -> Any:
    """Return the orthonormal Walsh-Hadamard transform of each row, in float32."""
    return apply(FWHT, (x,), out)
