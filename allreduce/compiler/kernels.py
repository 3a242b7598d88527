"""The subgraphs that one kernel can compute. Whether it may is for `fusion.py` to say.

Each kernel rounds where the separate ops would. All but the norm after a sum also add in their
order, and so give their bits.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from allreduce.compiler.nodes import Node, Step
from allreduce.ops.collectives import ALLREDUCE
from allreduce.ops.copies import CAST
from allreduce.ops.elementwise import ADD, ElementwiseOp
from allreduce.ops.indexing import SET_ROWS
from allreduce.ops.mapping import Formula, plan_map
from allreduce.ops.matvec import MAX_MATRICES, MAX_ROWS, Part, plan_matvec
from allreduce.ops.norms import RMS_NORM, plan_rms_norm, row_width
from allreduce.ops.plan import Plan, template
from allreduce.ops.products import LINEAR, LINEAR_INDEXED, as_matrix, plan_indexed
from allreduce.ops.rotary import MAX_TURNED, ROPE, Turned, plan_rope
from allreduce.ops.view import NUMBER, View, merged

# Beyond these, a kernel runs out of registers, and takes long to compile.
_MAX_INPUTS = 16
_MAX_TERMS = 48
_MAX_FACTORS = 2

Planner = Callable[[Plan], None]


def is_elementwise(node: Node) -> bool:
    return isinstance(node.op, ElementwiseOp) or node.op is CAST


def ancestry(root: Node, nodes: Sequence[Node]) -> list[Node]:
    """Return a node, and those of `nodes` that it is computed from, in their order."""
    found = {root}
    for node in reversed(nodes):
        if node in found:
            found.update(source for source in node.sources if source)
    return [node for node in nodes if node in found]


def step_for(nodes: tuple[Node, ...]) -> Step | None:
    """Return the step that computes these nodes, which are in order, if a kernel can."""
    if not all(node.out.count and len(node.operands) <= _MAX_INPUTS for node in nodes):
        return None
    used = {source for node in nodes for source in node.sources}
    roots = tuple(node for node in nodes if node not in used)
    if any(node.op in (ROPE, SET_ROWS) for node in nodes):
        return (turning := _ropes(nodes, roots)) and Step(nodes, roots, turning)
    if len({node.out.shape[:-1] for node in nodes}) > 1:
        return None
    if any(node.pipe for node in nodes):
        return Step(nodes, nodes[1:], None) if _is_sum_and_norm(nodes) else None
    heads = [node for node in nodes if not is_elementwise(node)]
    kinds = {head.op for head in heads}
    if any(source in nodes for head in heads for source in head.sources):
        return None
    formulas = list(filter(None, (_formula(ancestry(root, nodes)) for root in roots)))
    if len(formulas) < len(roots):
        return None
    plan = None
    if kinds in ({LINEAR}, {LINEAR_INDEXED}):
        plan = _products(nodes, roots, formulas)
    elif len(roots) == 1 and not heads:
        plan = functools.partial(
            plan_map, out=roots[0].out, inputs=formulas[0].inputs, formula=formulas[0].spell
        )
    elif len(roots) == len(heads) == 1 and kinds == {RMS_NORM}:
        plan = _norm(heads[0], roots[0].out, formulas[0])
    return plan and Step(nodes, roots, plan)


def _formula(nodes: Sequence[Node]) -> Formula | None:
    """The last node is the root. Those that are not elementwise are the kernel's given terms."""
    given = [node for node in nodes if not is_elementwise(node)]
    links = [link for node in nodes if node not in given for link in node.links()]
    inputs = list(dict.fromkeys(view for view, source in links if source not in nodes))
    sizes: dict[Node | None, int] = {}
    for node in nodes:
        sizes[node] = 1 + sum(sizes.get(source, 0) for source in node.sources)
    # A value that is broadcast would be computed again for each copy.
    has_one_shape = len({node.out.shape for node in nodes}) == 1
    if not has_one_shape or len(inputs) > _MAX_INPUTS or sizes[nodes[-1]] > _MAX_TERMS:
        return None

    def spell(*input_terms: str) -> str:
        stored: dict[Node | None, str] = {}
        for node in nodes:
            if node in given:
                term = template("Given", given.index(node))
            else:
                terms = [
                    stored.get(source) or input_terms[inputs.index(view)]
                    for view, source in node.links()
                ]
                term = node.op.formula(*terms) if isinstance(node.op, ElementwiseOp) else terms[0]
            is_exact = node.out.dtype == "float32"
            stored[node] = term if is_exact else template("Rounded", node.out.dtype, term)
        return term  # The kernel rounds it as it stores it.

    return Formula([view.broadcast_to(nodes[-1].out.shape) for view in inputs], spell)


def _norm(norm: Node, out: View, then: Formula) -> Planner | None:
    x, weight = norm.operands
    assert x
    width = row_width([norm.out, *filter(None, norm.operands)])
    arrays = (view for view in (out, *then.inputs) if view.dtype != NUMBER)
    if width > 1 and not all(view.is_packed(width) for view in arrays):
        return None
    return lambda plan: plan_rms_norm(plan, out, x, weight, norm.settings["eps"], then, width)


def _products(
    nodes: Sequence[Node], roots: Sequence[Node], formulas: Sequence[Formula]
) -> Planner | None:
    """One result of up to two products, as a gate has; or several results of one each."""
    products = [node for node in nodes if not is_elementwise(node)]
    operands = {node: [view for view, _ in node.links()] for node in products}
    x, _, *experts = operands[products[0]]
    kinds = {
        (rows, *choices, w.dtype, w.shape[:-2], w.strides, w.row_alignment)
        for rows, w, *choices in operands.values()
    }
    parts = [
        Part(
            root.out,
            [operands[node][1] for node in ancestry(root, nodes) if node in operands],
            formula,
        )
        for root, formula in zip(roots, formulas, strict=True)
    ]
    if len(parts) == 1:
        fits = len(products) <= _MAX_FACTORS
    else:
        has_one_each = all(len(part.matrices) == 1 for part in parts)
        fits = has_one_each and len(parts) == len(products) <= MAX_MATRICES and not experts
    if not fits or len(kinds) > 1 or not x.count:
        return None
    if experts:
        return lambda plan: plan_indexed(plan, x, parts[0], experts[0])
    rows, flat = as_matrix(x), list(filter(None, map(_in_rows, parts)))
    if rows is None or rows.shape[0] > MAX_ROWS or len(flat) < len(parts):
        return None
    return lambda plan: plan_matvec(plan, rows, flat)


def _in_rows(part: Part) -> Part | None:
    """Join the leading axes of a part's result and inputs, if all of them allow it."""
    views = [part.out, *part.formula.inputs]
    leading = merged([view.without_last() for view in views])
    if leading[0].ndim > 1:
        return None
    out, *inputs = (
        view._replace(
            shape=(*rows.shape, view.shape[-1]), strides=(*rows.strides, view.strides[-1])
        )
        for view, rows in zip(views, leading, strict=True)
    )
    return Part(out, part.matrices, part.formula._replace(inputs=inputs))


def _ropes(nodes: Sequence[Node], roots: Sequence[Node]) -> Planner | None:
    """Each root is a rope, or sets rows of a table, which may be the result of one."""
    ropes, stores = ([node for node in nodes if node.op is op] for op in (ROPE, SET_ROWS))
    if not ropes or len(ropes) + len(stores) < len(nodes) or len(roots) > MAX_TURNED:
        return None
    inner = [source for node in nodes for source in node.sources if source in nodes]
    if inner != [node.sources[2] for node in stores if node.sources[2] in ropes]:
        return None
    parts = []
    for root in roots:
        rope = next((each for each in (root, root.sources[2]) if each in ropes), None)
        x = rope.operands[0] if rope else root.operands[2]
        assert x
        parts.append(Turned(root.out, x, rope is not None, root in stores))
    angles: set[tuple[Any, ...]] = {(*node.operands[1:], *node.settings.values()) for node in ropes}
    indices = {node.operands[1] for node in stores} or {None}
    kinds = {(part.out.dtype, part.x.dtype, part.x.shape[:-2], part.x.shape[-1:]) for part in parts}
    if len(angles) > 1 or len(indices) > 1 or len(kinds) > 1:
        return None
    (positions, frequencies, base, pairing, dims), x = angles.pop(), parts[0].x
    has_rows_of_heads = all(node.out.ndim == 3 for node in stores)
    if not has_rows_of_heads or parts[0].out.dtype != x.dtype or dims not in (None, x.shape[-1]):
        return None
    (chosen,) = indices
    return lambda plan: plan_rope(plan, parts, positions, frequencies, base, pairing, chosen)


def _is_sum_and_norm(nodes: Sequence[Node]) -> bool:
    """Whether these are what `Pipeline.allreduce_rmsnorm` computes."""
    if [node.op for node in nodes] != [ALLREDUCE, ADD, RMS_NORM]:
        return False
    total, add, norm = nodes
    if add.sources.count(total) != 1 or norm.sources[0] is not add or norm.sources[1] in nodes:
        return False
    residual, weight = add.operands[1 - add.sources.index(total)], norm.operands[1]
    assert residual
    return (
        total.settings["op"] == "sum"
        and (total.out.dtype, total.out.shape) == (residual.dtype, residual.shape)
        and (weight is None or weight.shape == residual.shape[-1:])
        and norm.out != residual  # The sum is made there, before the residual is read.
    )
