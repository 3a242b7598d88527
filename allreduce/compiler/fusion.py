"""Joins ops into fusion groups, each of which one kernel computes.

`fuse` proposes joins, `_group_for` says whether a kernel can compute one, and `_Schedule` whether
it is legal. Each kernel rounds where the separate ops would. All but the norm after a sum also add
in their order, and so give their bits.
"""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from allreduce.compiler.nodes import FusionGroup, Graph, Node
from allreduce.ops.collectives import ALLREDUCE
from allreduce.ops.copies import CAST
from allreduce.ops.elementwise import ADD, ElementwiseOp
from allreduce.ops.indexing import SET_ROWS
from allreduce.ops.map_kernel import Formula, plan_map
from allreduce.ops.matmul import (
    LINEAR,
    LINEAR_INDEXED,
    MAX_MATRICES,
    MAX_MATVEC_ROWS,
    MatVecPart,
    as_matrix,
    plan_indexed,
    plan_matvec,
)
from allreduce.ops.norms import RMS_NORM, plan_rms_norm, row_width
from allreduce.ops.plan import OpPlan, template
from allreduce.ops.rotary import MAX_ROPE_PARTS, ROPE, RopePart, plan_rope
from allreduce.ops.view import NUMBER, TensorView, merged

_PEERS = -1  # Every collective writes this, as if it were a buffer, so that they keep their order.
_MAX_SIBLINGS = 8  # The latest groups of products that a new one tries to join.

# Beyond these, a kernel runs out of registers, and takes long to compile.
_MAX_INPUTS = 16
_MAX_TERMS = 48
_MAX_FACTORS = 2

_GroupPlanner = Callable[[OpPlan], None]  # Adds the launch of a group's kernel to a plan.


def fuse(graph: Graph) -> list[FusionGroup]:
    """Return the groups, in an order in which they do what the ops did in theirs."""
    schedule = _Schedule(graph)
    for node in graph.nodes:
        if node.op is RMS_NORM and (add := node.sources[0]):
            _join_sum_and_norm(schedule, add, node)
    for node in reversed(graph.nodes):
        if _is_elementwise(node) and node in schedule.group_of[node].outputs:
            _join_sources(schedule, node)
    _join_siblings(schedule, [node for node in graph.nodes if node.op is LINEAR])
    _join_ropes(schedule, [node for node in graph.nodes if node.op in (ROPE, SET_ROWS)])
    return list(filter(None, schedule.groups))


def _join_sum_and_norm(schedule: "_Schedule", add: Node, norm: Node) -> None:
    for total in add.sources:
        if total and total.pipe and schedule.join(total, add, norm):
            return


def _join_sources(schedule: "_Schedule", root: Node) -> None:
    """Grow an elementwise op's group upwards, by other such ops first."""
    while True:
        sources = {each for node in schedule.group_of[root].nodes for each in node.sources if each}
        in_turn = sorted(sources, key=lambda each: (not _is_elementwise(each), -each.number))
        if not any(schedule.join(source, root) for source in in_turn):
            return


def _join_siblings(schedule: "_Schedule", products: Iterable[Node]) -> None:
    """Join products that have the same x, as Q, K and V have."""
    firsts: defaultdict[object, list[Node]] = defaultdict(list)
    for node in products:
        earlier = firsts[node.operands[0], node.sources[0]]
        if not any(schedule.join(other, node) for other in earlier[-_MAX_SIBLINGS:]):
            earlier.append(node)


def _join_ropes(schedule: "_Schedule", nodes: Sequence[Node]) -> None:
    """Join each `set_rows` to the rope that it stores, and then neighbours, as a layer has them."""
    for node in nodes:
        if node.op is SET_ROWS and (rows := node.sources[2]) and rows.op is ROPE:
            schedule.join(rows, node)
    for neighbours in itertools.pairwise(nodes):
        schedule.join(*neighbours)


class _Schedule:
    """The groups in order. Each keeps its position, and one that has joined another leaves None."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.group_of = {node: FusionGroup.of(node) for node in graph.nodes}
        self.groups: list[FusionGroup | None] = list(self.group_of.values())
        self._position_of = {group: node.number for node, group in self.group_of.items()}
        self._users = defaultdict(list)
        self._writes: dict[Node, set[int]] = {}
        self._touches: dict[Node, set[int]] = {}
        # For each buffer, the sorted positions of the nodes that write it, and that touch it.
        self._written_at: defaultdict[int, list[int]] = defaultdict(list)
        self._touched_at: defaultdict[int, list[int]] = defaultdict(list)
        for node in graph.nodes:
            peers = {_PEERS} if node.pipe else set()
            self._writes[node] = graph.aliases(node.out.slot) | peers
            self._touches[node] = {node.out.slot, *(view.slot for view, _ in node.links()), *peers}
            for buffer in self._touches[node]:
                self._users[buffer].append(node)
            for positions in self._listings(node):
                positions.append(node.number)

    def join(self, *nodes: Node) -> bool:
        """Make one group of these nodes' groups, if that is possible and legal."""
        groups = {self.group_of[node] for node in nodes}
        if len(groups) < len(nodes):
            return False
        members = sorted(
            (node for group in groups for node in group.nodes), key=lambda node: node.number
        )
        joined = _group_for(tuple(members))
        if joined is None or not self._is_legal(joined):
            return False
        positions = sorted(self._position_of[group] for group in groups)
        target = next(
            (each for each in reversed(positions) if self._can_move(positions, each)), None
        )
        if target is None:
            return False
        for group in groups:
            self._move(group, target)
        self.groups[target], self._position_of[joined] = joined, target
        self.group_of |= dict.fromkeys(members, joined)
        return True

    def _move(self, group: FusionGroup, target: int) -> None:
        position = self._position_of.pop(group)
        self.groups[position] = None
        for node in group.nodes if position != target else ():
            for positions in self._listings(node):
                del positions[bisect.bisect_left(positions, position)]
                bisect.insort(positions, target)

    def _listings(self, node: Node) -> list[list[int]]:
        """Return the lists of positions that a node is in."""
        written = [self._written_at[buffer] for buffer in self._writes[node]]
        return written + [self._touched_at[buffer] for buffer in self._touches[node]]

    def _is_legal(self, group: FusionGroup) -> bool:
        """Whether a group may be one kernel.

        Values must pass whole from node to node, nothing else may see one that is dropped, and no
        thread may write what another has yet to read.
        """
        links = [link for node in group.nodes for link in node.links()]
        return (
            all(view == source.out for view, source in links if source and source in group.nodes)
            and all(
                self._may_drop(node, group) for node in group.nodes if node not in group.outputs
            )
            and all(self._may_write(node, group) for node in group.outputs)
        )

    def _may_drop(self, node: Node, group: FusionGroup) -> bool:
        # The group overwrites it. Any reader in between is left to `_can_move`.
        if any(each.out == node.out and each.number > node.number for each in group.outputs):
            return True
        users = reversed(self._users[node.out.slot])
        later = itertools.takewhile(lambda each: each.number > node.number, users)
        return self._graph.is_temporary(node.out.slot) and all(
            each in group.nodes for each in later
        )

    def _may_write(self, output: Node, group: FusionGroup) -> bool:
        aliases, own = self._graph.aliases(output.out.slot), _ancestry(output, group.nodes)
        if any(each.out.slot in aliases for each in group.outputs if each is not output):
            return False
        return all(
            view == output.out
            and reader in own
            and (reader is output or output.op is not SET_ROWS)  # That one moves its rows.
            and reader.op.operand_name(operand) in reader.op.in_place
            for reader, operand, view in group.inputs()
            if view.slot in aliases
        )

    def _can_move(self, positions: Sequence[int], target: int) -> bool:
        """Whether the groups at these positions can all move to one of them, past the others."""
        for position in positions:
            group, (low, high) = self.groups[position], sorted((position, target))
            assert group
            for node in group.nodes if low < high else ():
                conflicts = [self._touched_at[buffer] for buffer in self._writes[node]]
                conflicts += [self._written_at[buffer] for buffer in self._touches[node]]
                if any(_lies_between(others, low, high, positions) for others in conflicts):
                    return False
        return True


def _lies_between(positions: Sequence[int], low: int, high: int, but: Sequence[int]) -> bool:
    between = range(bisect.bisect_right(positions, low), bisect.bisect_left(positions, high))
    return any(positions[index] not in but for index in between)


def _is_elementwise(node: Node) -> bool:
    return isinstance(node.op, ElementwiseOp) or node.op is CAST


def _ancestry(root: Node, nodes: Sequence[Node]) -> list[Node]:
    """Return a node, and those of `nodes` that it is computed from, in their order."""
    found = {root}
    for node in reversed(nodes):
        if node in found:
            found.update(source for source in node.sources if source)
    return [node for node in nodes if node in found]


def _group_for(nodes: tuple[Node, ...]) -> FusionGroup | None:
    """Return the group that computes these nodes, which are in order, if a kernel can."""
    if not all(node.out.count and len(node.operands) <= _MAX_INPUTS for node in nodes):
        return None
    used = {source for node in nodes for source in node.sources}
    roots = tuple(node for node in nodes if node not in used)
    if any(node.op in (ROPE, SET_ROWS) for node in nodes):
        return (plan_ropes := _ropes(nodes, roots)) and FusionGroup(nodes, roots, plan_ropes)
    if len({node.out.shape[:-1] for node in nodes}) > 1:
        return None
    if any(node.pipe for node in nodes):
        return FusionGroup(nodes, nodes[1:], None) if _is_sum_and_norm(nodes) else None
    heads = [node for node in nodes if not _is_elementwise(node)]
    kinds = {head.op for head in heads}
    if any(source in nodes for head in heads for source in head.sources):
        return None
    formulas = list(filter(None, (_formula(_ancestry(root, nodes)) for root in roots)))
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
    return plan and FusionGroup(nodes, roots, plan)


def _formula(nodes: Sequence[Node]) -> Formula | None:
    """Return the last node's formula. Nodes that are not elementwise are its `Given` terms."""
    given = [node for node in nodes if not _is_elementwise(node)]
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


def _norm(norm: Node, out: TensorView, then: Formula) -> _GroupPlanner | None:
    x, weight = norm.operands
    assert x
    width = row_width([norm.out, *filter(None, norm.operands)])
    arrays = (view for view in (out, *then.inputs) if view.dtype != NUMBER)
    if width > 1 and not all(view.is_packed(width) for view in arrays):
        return None
    return lambda plan: plan_rms_norm(plan, out, x, weight, norm.settings["eps"], then, width)


def _products(
    nodes: Sequence[Node], roots: Sequence[Node], formulas: Sequence[Formula]
) -> _GroupPlanner | None:
    """Match one result of up to two products, as a gate has; or several results of one each."""
    products = [node for node in nodes if not _is_elementwise(node)]
    operands = {node: [view for view, _ in node.links()] for node in products}
    x, _, *experts = operands[products[0]]
    kinds = {
        (rows, *choices, w.dtype, w.shape[:-2], w.strides, w.row_alignment)
        for rows, w, *choices in operands.values()
    }
    parts = [
        MatVecPart(
            root.out,
            [operands[node][1] for node in _ancestry(root, nodes) if node in operands],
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
    if rows is None or rows.shape[0] > MAX_MATVEC_ROWS or len(flat) < len(parts):
        return None
    return lambda plan: plan_matvec(plan, rows, flat)


def _in_rows(part: MatVecPart) -> MatVecPart | None:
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
    return MatVecPart(out, part.matrices, part.formula._replace(inputs=inputs))


def _ropes(nodes: Sequence[Node], roots: Sequence[Node]) -> _GroupPlanner | None:
    """Match roots that are ropes, or that store rows, such as a rope's result, in a table."""
    ropes, stores = ([node for node in nodes if node.op is op] for op in (ROPE, SET_ROWS))
    if not ropes or len(ropes) + len(stores) < len(nodes) or len(roots) > MAX_ROPE_PARTS:
        return None
    inner = [source for node in nodes for source in node.sources if source in nodes]
    if inner != [node.sources[2] for node in stores if node.sources[2] in ropes]:
        return None
    parts = []
    for root in roots:
        rope = next((each for each in (root, root.sources[2]) if each in ropes), None)
        x = rope.operands[0] if rope else root.operands[2]
        assert x
        parts.append(RopePart(root.out, x, rope is not None, root in stores))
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
