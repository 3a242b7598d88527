"""Rotary position embedding."""

import math
from typing import Any

import numpy as np

from allreduce.ops.dispatch import apply
from allreduce.ops.mapping import plan_copy
from allreduce.ops.op import FLOATS, INDICES, LocalOp, Result, require, require_axes, require_fit
from allreduce.ops.plan import THREADS, Plan, template
from allreduce.ops.quantized import values_of
from allreduce.ops.settings import at_least, finite, one_of, or_none
from allreduce.ops.view import View, counter

_WIDTH = 4
_HEADS_A_THREAD = 8  # They share its sines, once there is work enough for all threads.
_MANY_ELEMENTS = 1 << 20


def _rule(
    x: View, positions: View, frequencies: View | None, base: float, pairing: str, dims: int | None
) -> Result:
    require_axes(x, "x", "heads", "dim")
    require_fit(positions, "positions", x.shape[:-2])
    require(base > 0, f"base must be positive, not {base}")
    dims = dims or x.shape[-1]
    require(dims % 2 == 0, f"an even number of dims must rotate, not {dims}")
    require(dims <= x.shape[-1], f"dims is {dims}, but a head has only {x.shape[-1]}")
    fits = frequencies is None or frequencies.shape == (dims // 2,)
    require(fits, f"frequencies must have the shape [{dims // 2}]")
    return Result(x.dtype, x.shape)


def _on_cpu(
    out: Any, x: Any, positions: Any, frequencies: Any, base: float, pairing: str, dims: int | None
) -> None:
    dims = dims or x.shape[-1]
    if frequencies is None:
        frequencies = (base ** (-np.arange(0, dims, 2) / dims)).astype(np.float32)
    angles = positions.astype(np.float32)[..., None, None] * frequencies
    cosines, sines = np.cos(angles), np.sin(angles)
    step, distance = (1, dims // 2) if pairing == "halves" else (2, 1)
    firsts, seconds = np.s_[..., : dims - distance : step], np.s_[..., distance:dims:step]
    first, second = values_of(x, firsts), values_of(x, seconds)
    out[firsts], out[seconds] = first * cosines - second * sines, second * cosines + first * sines
    out[..., dims:] = x[..., dims:]


def _on_gpu(
    plan: Plan,
    out: View,
    x: View,
    positions: View,
    frequencies: View | None,
    base: float,
    pairing: str,
    dims: int | None,
) -> None:
    heads, dim = x.shape[-2:]
    dims = dims or dim
    plan_copy(plan, out.slice(-1, dims, dim), x.slice(-1, dims, dim))
    pairs, is_adjacent = dims // 2, pairing == "adjacent"
    is_packed = all(view.slice(-1, 0, pairs).is_packed(_WIDTH) for view in (out, x))
    width = _WIDTH if is_packed else 1
    together = _HEADS_A_THREAD if x.count >= _MANY_ELEMENTS else 1

    def first_packs(view: View) -> View:
        if is_adjacent:
            return view.slice(-1, 0, dims).every(2 * width).every(together, -2)
        return view.slice(-1, 0, pairs).every(width).every(together, -2)

    is_given = frequencies is not None
    distance = width if is_adjacent else pairs
    fields = {
        "log2_ratio": -2 * math.log2(base) / dims,
        "frequency_step": frequencies.strides[0] if frequencies else 0,
        "head_steps": (out.strides[-2], x.strides[-2]),
        "partner_steps": (distance * out.strides[-1], distance * x.strides[-1]),
        "heads": heads,
    }
    plan.launch(
        "rope",
        template("Rope", is_adjacent, width, together, x.dtype, positions.dtype, is_given),
        [
            first_packs(out),
            first_packs(x),
            positions.without_last(0, then=2),
            frequencies and frequencies.every(width),
            counter(range(0, heads, together), then=1),
            counter(range(0, pairs, width)),
        ],
        ("RopeSettings", fields),
        items_per_block=THREADS,
    )


ROPE = LocalOp(
    "rope",
    {"x": FLOATS, "positions": INDICES, "frequencies": ("float32",)},
    _rule,
    _on_cpu,
    _on_gpu,
    settings={
        "base": finite,
        "pairing": one_of("halves", "adjacent"),
        "dims": or_none(at_least(2)),
    },
    optional=("frequencies",),
    in_place=("x",),
)


def rope(
    x: Any,
    positions: Any,
    *,
    base: float = 10000.0,
    pairing: str = "halves",
    dims: int | None = None,
    frequencies: Any = None,
    out: Any = None,
) -> Any:
    """Return `x`, of [..., tokens, heads, dim], with pairs of each head rotated by its position.

    Args:
        positions: Integers that broadcast to [..., tokens].
        base: Pair `i` turns by `position * base ** (-2 * i / dims)`.
        pairing: "halves" pairs `i` with `i + dims / 2`, and "adjacent" `2 * i` with `2 * i + 1`.
        dims: How many elements of a head rotate, from the first. By default all.
        frequencies: A float32 factor of the position for each pair, in place of those of `base`.
    """
    return apply(ROPE, (x, positions, frequencies), out, base, pairing, dims)
