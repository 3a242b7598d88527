"""Rotary position embedding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from allreduce.arrays import Array, HostArray
from allreduce.devices import layout
from allreduce.ops.dispatch import apply
from allreduce.ops.map_kernel import DIRECT, look_up, plan_copy
from allreduce.ops.op import (
    INDICES,
    OP_FLOATS,
    LocalOp,
    ResultSpec,
    require,
    require_axes,
    require_fit,
)
from allreduce.ops.plan import THREADS, OpPlan, template
from allreduce.ops.quantized import values_of
from allreduce.ops.settings import at_least, finite, one_of, or_none
from allreduce.ops.view import TensorView, counter

MAX_ROPE_PARTS: int = layout.ops.MAX_ROPE_PARTS

_WIDTH = 4
_SOME_ELEMENTS = 1 << 14  # With fewer, it is quickest to give each pair a thread.
_HEADS_A_THREAD = 8  # They share its sines, once there is work enough for all threads.
_MANY_ELEMENTS = 1 << 20


class RopePart(NamedTuple):
    """One result of the rope kernel, such as a layer's queries, keys or values."""

    out: TensorView
    x: TensorView  # [..., heads, dim]
    turns: bool = True  # Else it is only copied.
    is_table: bool = False  # Then the indices choose the rows of `out`, as in `set_rows`.


def _rule(
    x: TensorView,
    positions: TensorView,
    frequencies: TensorView | None,
    base: float,
    pairing: str,
    dims: int | None,
) -> ResultSpec:
    require_axes(x, "x", "heads", "dim")
    require_fit(positions, "positions", x.shape[:-2])
    require(base > 0, f"base must be positive, not {base}")
    dims = dims or x.shape[-1]
    require(dims % 2 == 0, f"an even number of dims must rotate, not {dims}")
    require(dims <= x.shape[-1], f"dims is {dims}, but a head has only {x.shape[-1]}")
    fits = frequencies is None or frequencies.shape == (dims // 2,)
    require(fits, f"frequencies must have the shape [{dims // 2}]")
    return ResultSpec(x.dtype, x.shape)


def _on_cpu(
    out: HostArray,
    x: HostArray,
    positions: HostArray,
    frequencies: HostArray | None,
    base: float,
    pairing: str,
    dims: int | None,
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
    plan: OpPlan,
    out: TensorView,
    x: TensorView,
    positions: TensorView,
    frequencies: TensorView | None,
    base: float,
    pairing: str,
    dims: int | None,
) -> None:
    dim = x.shape[-1]
    dims = dims or dim
    plan_copy(plan, out.slice(-1, dims, dim), x.slice(-1, dims, dim))
    part = RopePart(out.slice(-1, 0, dims), x.slice(-1, 0, dims))
    plan_rope(plan, [part], positions, frequencies, base, pairing)


def plan_rope(
    plan: OpPlan,
    parts: Sequence[RopePart],
    positions: TensorView,
    frequencies: TensorView | None,
    base: float,
    pairing: str,
    indices: TensorView | None = None,
) -> None:
    """Plan one kernel for parts that differ only in their heads, and in where their results go."""
    lookups, results = [], []
    for position, part in enumerate(parts):
        lookup, out = (
            look_up(part.out, 0, position, indices)
            if indices and part.is_table
            else (DIRECT, part.out)
        )
        lookups.append(lookup)
        results.append(out)
    arrays = [*results, *(part.x for part in parts)]
    heads, x = [part.x.shape[-2] for part in parts], parts[0].x
    pairs, is_adjacent = x.shape[-1] // 2, pairing == "adjacent"
    is_packed = all(view.slice(-1, 0, pairs).is_packed(_WIDTH) for view in arrays)
    width = _WIDTH if is_packed and x.count >= _SOME_ELEMENTS else 1
    thread_heads = _HEADS_A_THREAD // len(parts) if x.count >= _MANY_ELEMENTS else 1

    def first_packs(view: TensorView) -> TensorView:
        head = view.select([*range(view.ndim - 2), None, -1])
        return head.every(2 * width) if is_adjacent else head.slice(-1, 0, pairs).every(width)

    distance = width if is_adjacent else pairs
    fields = {
        "log2_ratio": -math.log2(base) / pairs,
        "frequency_step": frequencies.strides[0] if frequencies else 0,
        "head_steps": tuple(view.strides[-2] for view in arrays),
        "partner_steps": tuple(distance * view.strides[-1] for view in arrays),
        "heads": tuple(heads),
        "lookups": tuple(each.axis for each in lookups),
    }
    kinds = (
        template("RopePart", part.turns, each.name)
        for part, each in zip(parts, lookups, strict=True)
    )
    types = x.dtype, positions.dtype, frequencies is not None
    plan.launch(
        "rope",
        template("Rope", is_adjacent, width, thread_heads, *types, *kinds),
        [
            *map(first_packs, arrays),
            positions.without_last(0, then=2),
            frequencies and frequencies.every(width),
            counter(range(0, max(heads), thread_heads), then=1),
            counter(range(0, pairs, width)),
            indices and indices.without_last(0, then=2),
        ],
        ("RopeSettings", fields),
        items_per_block=THREADS,
    )


ROPE = LocalOp(
    "rope",
    {"x": OP_FLOATS, "positions": INDICES, "frequencies": ("float32",)},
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
    x: Array,
    positions: Array,
    *,
    base: float = 10000.0,
    pairing: str = "halves",
    dims: int | None = None,
    frequencies: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Return `x`, of [..., tokens, heads, dim], with pairs of each head rotated by its position.

    Args:
        positions: Integers that broadcast to [..., tokens].
        base: Pair `i` turns by `position * base ** (-2 * i / dims)`.
        pairing: "halves" pairs `i` with `i + dims / 2`, and "adjacent" `2 * i` with `2 * i + 1`.
        dims: How many elements of a head rotate, from the first. By default all.
        frequencies: A float32 factor of the position for each pair, in place of those of `base`.
    """
    return apply(ROPE, (x, positions, frequencies), out, base, pairing, dims)
