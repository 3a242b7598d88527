"""Joins ops into steps. `kernels.py` says what can be joined, and one rule here whether it may."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from allreduce.compiler.kernels import ancestry, is_elementwise, step_for
from allreduce.compiler.nodes import Graph, Node, Step
from allreduce.ops.indexing import SET_ROWS
from allreduce.ops.norms import RMS_NORM
from allreduce.ops.products import LINEAR
from allreduce.ops.rotary import ROPE

_PEERS = -1  # Every collective writes this, as if it were a buffer, so that they keep their order.
_MAX_SIBLINGS = 8  # The latest steps of products that a new one tries to join.


def fuse(graph: Graph) -> list[Step]:
    """Return the steps, in an order in which they do what the ops did in theirs."""
    schedule = _Schedule(graph)
    for node in graph.nodes:
        if node.op is RMS_NORM and (add := node.sources[0]):
            _join_sum_and_norm(schedule, add, node)
    for node in reversed(graph.nodes):
        if is_elementwise(node) and node in schedule.step_of[node].outputs:
            _join_sources(schedule, node)
    _join_siblings(schedule, [node for node in graph.nodes if node.op is LINEAR])
    _join_ropes(schedule, [node for node in graph.nodes if node.op in (ROPE, SET_ROWS)])
    return list(filter(None, schedule.steps))


def _join_sum_and_norm(schedule: "_Schedule", add: Node, norm: Node) -> None:
    for total in add.sources:
        if total and total.pipe and schedule.join(total, add, norm):
            return


def _join_sources(schedule: "_Schedule", root: Node) -> None:
    """Grow an elementwise op's step upwards, by other such ops first."""
    while True:
        sources = {each for node in schedule.step_of[root].nodes for each in node.sources if each}
        in_turn = sorted(sources, key=lambda each: (not is_elementwise(each), -each.number))
        if not any(schedule.join(source, root) for source in in_turn):
            return


def _join_siblings(schedule: "_Schedule", products: Iterable[Node]) -> None:
    """Those with the same x, as Q, K and V have."""
    firsts: defaultdict[object, list[Node]] = defaultdict(list)
    for node in products:
        earlier = firsts[node.operands[0], node.sources[0]]
        if not any(schedule.join(other, node) for other in earlier[-_MAX_SIBLINGS:]):
            earlier.append(node)


def _join_ropes(schedule: "_Schedule", nodes: Sequence[Node]) -> None:
    """Keys join their rope first. A layer's other ropes and rows lie next to them."""
    for node in nodes:
        if node.op is SET_ROWS and (rows := node.sources[2]) and rows.op is ROPE:
            schedule.join(rows, node)
    for neighbours in itertools.pairwise(nodes):
        schedule.join(*neighbours)


class _Schedule:
    """The steps in order. Each keeps its *place*, and one that has joined another leaves None."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.step_of = {node: Step.of(node) for node in graph.nodes}
        self.steps: list[Step | None] = list(self.step_of.values())
        self._place_of = {step: node.number for node, step in self.step_of.items()}
        self._users = defaultdict(list)
        self._writes: dict[Node, set[int]] = {}
        self._touches: dict[Node, set[int]] = {}
        # For each buffer, the sorted places of the nodes that write it, and of those that touch it.
        self._written_at: defaultdict[int, list[int]] = defaultdict(list)
        self._touched_at: defaultdict[int, list[int]] = defaultdict(list)
        for node in graph.nodes:
            peers = {_PEERS} if node.pipe else set()
            self._writes[node] = graph.aliases(node.out.slot) | peers
            self._touches[node] = {node.out.slot, *(view.slot for view, _ in node.links()), *peers}
            for buffer in self._touches[node]:
                self._users[buffer].append(node)
            for places in self._listings(node):
                places.append(node.number)

    def join(self, *nodes: Node) -> bool:
        """Make one step of these nodes' steps, if that is possible and legal."""
        steps = {self.step_of[node] for node in nodes}
        if len(steps) < len(nodes):
            return False
        members = sorted(
            (node for step in steps for node in step.nodes), key=lambda node: node.number
        )
        joined = step_for(tuple(members))
        if joined is None or not self._is_legal(joined):
            return False
        places = sorted(self._place_of[step] for step in steps)
        meeting = next((each for each in reversed(places) if self._can_meet(places, each)), None)
        if meeting is None:
            return False
        for step in steps:
            self._move(step, meeting)
        self.steps[meeting], self._place_of[joined] = joined, meeting
        self.step_of |= dict.fromkeys(members, joined)
        return True

    def _move(self, step: Step, meeting: int) -> None:
        place = self._place_of.pop(step)
        self.steps[place] = None
        for node in step.nodes if place != meeting else ():
            for places in self._listings(node):
                del places[bisect.bisect_left(places, place)]
                bisect.insort(places, meeting)

    def _listings(self, node: Node) -> list[list[int]]:
        """Return the lists of places that a node is in."""
        written = [self._written_at[buffer] for buffer in self._writes[node]]
        return written + [self._touched_at[buffer] for buffer in self._touches[node]]

    def _is_legal(self, step: Step) -> bool:
        """The rule: values pass whole from node to node, nothing else can see one that is dropped,
        and no thread writes what another has yet to read."""
        links = [link for node in step.nodes for link in node.links()]
        return (
            all(view == source.out for view, source in links if source and source in step.nodes)
            and all(self._may_drop(node, step) for node in step.nodes if node not in step.outputs)
            and all(self._may_write(node, step) for node in step.outputs)
        )

    def _may_drop(self, node: Node, step: Step) -> bool:
        # The step overwrites it. Any reader in between is left to `_can_meet`.
        if any(each.out == node.out and each.number > node.number for each in step.outputs):
            return True
        users = reversed(self._users[node.out.slot])
        later = itertools.takewhile(lambda each: each.number > node.number, users)
        return self._graph.is_temporary(node.out.slot) and all(each in step.nodes for each in later)

    def _may_write(self, output: Node, step: Step) -> bool:
        aliases, own = self._graph.aliases(output.out.slot), ancestry(output, step.nodes)
        if any(each.out.slot in aliases for each in step.outputs if each is not output):
            return False
        return all(
            view == output.out
            and reader in own
            and (reader is output or output.op is not SET_ROWS)  # That one moves its rows.
            and reader.op.operand_name(position) in reader.op.in_place
            for reader, position, view in step.inputs()
            if view.slot in aliases
        )

    def _can_meet(self, places: Sequence[int], meeting: int) -> bool:
        """Whether the steps at these places can all move to one of them, past those in between."""
        for place in places:
            step, (low, high) = self.steps[place], sorted((place, meeting))
            assert step
            for node in step.nodes if low < high else ():
                conflicts = [self._touched_at[buffer] for buffer in self._writes[node]]
                conflicts += [self._written_at[buffer] for buffer in self._touches[node]]
                if any(_lies_between(others, low, high, places) for others in conflicts):
                    return False
        return True


def _lies_between(places: Sequence[int], low: int, high: int, but: Sequence[int]) -> bool:
    between = range(bisect.bisect_right(places, low), bisect.bisect_left(places, high))
    return any(places[index] not in but for index in between)
