"""Plans the kernel of `ops/map.h`, which computes a formula for each element.

Elementwise ops, copies and gathers all use it. A formula is a C++ type, made of the nested *terms*
of `ops/formula.h`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from allreduce.devices import layout
from allreduce.ops.plan import THREADS, OpPlan, template
from allreduce.ops.view import NUMBER, PACK_BYTES, TensorView, merged, pack_width

_BYTES_IN_FLIGHT = 32  # For each thread, in the widest operand.
_MAX_IN_FLIGHT = 8
_WORTH_A_SECOND_LAUNCH = 1 << 20  # Elements, so that all but a ragged end can move in packs.


class Lookup(NamedTuple):
    """An indexed access: it moves one operand along an axis, by the index in the last operand."""

    name: str = "Direct"
    extent: int = 0
    stride: int = 0

    @property
    def axis(self) -> layout.Struct:
        return layout.ops.LookupAxis(extent=self.extent, stride=self.stride)

    @property
    def fields(self) -> dict[str, Any]:
        return {"lookup": self.axis}


DIRECT = Lookup()


class Formula(NamedTuple):
    """An epilogue: what fused ops compute from a kernel's own results, its `Given` terms."""

    inputs: Sequence[TensorView] = ()
    spell: Callable[..., str] = lambda: template("Given", 0)  # Takes a term for each input.

    def at(self, first_position: int) -> str:
        """Return the term of `ops/formula.h` for a kernel that has the inputs from there on."""
        return self.spell(*map(input_term, self.inputs, itertools.count(first_position)))


AS_GIVEN = Formula()


def look_up(
    table: TensorView, axis: int, position: int, indices: TensorView
) -> tuple[Lookup, TensorView]:
    """Return the lookup for the operand at a position, and that operand without the axis."""
    stride = table.strides[axis]
    rest = table.select(each for each in range(table.ndim) if each != axis % table.ndim)
    lookup = Lookup(template("Indexed", indices.dtype, position), table.shape[axis], stride)
    return lookup, rest._replace(alignment=math.gcd(rest.alignment, stride))


def input_term(view: TensorView, position: int) -> str:
    """Return the formula that reads a kernel's operand."""
    if view.dtype == NUMBER:
        return template("Number", position)
    return template("Input", view.dtype, position)


def plan_map(
    plan: OpPlan,
    out: TensorView,
    inputs: Sequence[TensorView],
    formula: Callable[..., str],
    lookup: Lookup = DIRECT,
    indices: TensorView | None = None,
) -> None:
    """Plan `out = formula(*inputs)`. `formula` takes a term for each input, and returns one."""
    views = [out, *inputs, *([indices] if indices else [])]
    if lookup is DIRECT:  # Go through the result in the order of its memory.
        order = sorted(range(out.ndim), key=lambda axis: -abs(out.strides[axis]))
        views = [view.broadcast_to(out.shape).select(order) for view in views]
    views = merged(views)
    columns = views[0].shape[-1]
    whole = columns - columns % PACK_BYTES
    is_ragged = views[0].ndim == 1 and _WORTH_A_SECOND_LAUNCH <= whole < columns
    for start, stop in [(0, whole), (whole, columns)] if is_ragged else [(0, columns)]:
        parts = [view.slice(-1, start, stop) for view in views]
        _launch(plan, parts, len(inputs), formula, lookup)


def plan_copy(
    plan: OpPlan,
    out: TensorView,
    x: TensorView,
    lookup: Lookup = DIRECT,
    indices: TensorView | None = None,
) -> None:
    """Plan a copy, bit for bit or from one float type to another."""
    if out.dtype == x.dtype:
        raw = {1: "uint8", 2: "uint16", 4: "int32", 8: "int64"}[x.itemsize]
        out, x = out._replace(dtype=raw), x._replace(dtype=raw)
    plan_map(plan, out, [x], lambda term: term, lookup, indices)


def _launch(
    plan: OpPlan,
    views: Sequence[TensorView],
    inputs: int,
    formula: Callable[..., str],
    lookup: Lookup,
) -> None:
    out, *others = views
    moving = [out, *(view for view in others[:inputs] if view.strides[-1])]
    has_own_indices = any(view.strides[-1] for view in others[inputs:])
    width = 1 if has_own_indices else pack_width(*moving)
    terms = []
    for position, view in enumerate(others[:inputs], 1):
        term = input_term(view, position)
        is_splat = width > 1 and view.dtype != NUMBER and not view.strides[-1]
        terms.append(template("Splat", term) if is_splat else term)
    in_flight = _BYTES_IN_FLIGHT // (width * max(view.itemsize for view in moving))
    in_flight = min(in_flight, _MAX_IN_FLIGHT)
    plan.launch(
        "map",
        template("Map", width, in_flight, lookup.name, out.dtype, formula(*terms)),
        [view.every(width) for view in views],
        ("MapSettings", lookup.fields),
        items_per_block=THREADS * in_flight,
    )
