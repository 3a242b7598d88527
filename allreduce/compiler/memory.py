"""The memory plan: where each buffer lies. Temporaries share an *arena*, by their lifetimes."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence

from allreduce.arrays import round_up
from allreduce.compiler.nodes import CollectiveNode, Graph, ProgramStep
from allreduce.ops.copies import COPY
from allreduce.ops.view import TensorView, ceil_power_of_two

_ALIGNMENT = 256
_MAX_GAPS = 64  # That are tried for a buffer, before it goes above all that live with it.


class MemoryPlan:
    """Where each buffer that a program makes lies: in the arena, or in an array that is returned.

    `steps` are the given ones, less the copies that the plan makes needless.
    """

    def __init__(self, graph: Graph, steps: Sequence[ProgramStep]) -> None:
        self._graph = graph
        self._lives: dict[int, tuple[int, int]] = {}  # The first and last step of each buffer.
        for position, step in enumerate(steps):
            for buffer in step.buffers & graph.made.keys():
                self._lives[buffer] = self._lives.get(buffer, (position,))[0], position
        self._heirs: dict[int, int] = {}  # The buffer that goes on in the same memory.
        self.steps = [
            step for position, step in enumerate(steps) if not self._hands_over(step, position)
        ]

        homes = {buffer: buffer for buffer in self._lives}
        for buffer, heir in reversed(self._heirs.items()):
            homes[buffer] = homes[heir]
        offsets = self._pack(
            [each for each in homes if homes[each] == each and graph.is_temporary(each)]
        )
        self.arena_bytes = max((offsets[each] + self._size(each) for each in offsets), default=0)
        self.offsets = {buffer: offsets[home] for buffer, home in homes.items() if home in offsets}
        # The other buffers lie in an array that is returned, and this says in which.
        self.results = {
            buffer: graph.returned[home] for buffer, home in homes.items() if home not in offsets
        }

    def _hands_over(self, step: ProgramStep, position: int) -> bool:
        """Drop a copy of a whole temporary that ends there: the new buffer takes its memory."""
        if isinstance(step, CollectiveNode) or (node := step.nodes[0]).op is not COPY:
            return False
        ((x, _),), out, made = node.links(), node.out, self._graph.made
        if not (
            self._graph.is_temporary(x.slot) and (x, out) == (made[x.slot], made.get(out.slot))
        ):
            return False
        (born, end), (start, last) = self._lives[x.slot], self._lives[out.slot]
        if not end == position == start:
            return False
        self._heirs[x.slot], self._lives[out.slot] = out.slot, (born, last)
        return True

    def _pack(self, buffers: Sequence[int]) -> dict[int, int]:
        """Return offsets: for the largest first, the lowest that is free for all its life."""
        taken = _Occupancy(steps=1 + max((last for _, last in self._lives.values()), default=0))
        return {
            buffer: taken.allocate(self._size(buffer), *self._lives[buffer])
            for buffer in sorted(buffers, key=self._size, reverse=True)
        }

    def _size(self, buffer: int) -> int:
        view = stored(self._graph.made[buffer])
        return round_up(view.count * view.itemsize, _ALIGNMENT)


class _Occupancy:
    """The bytes of an arena that are taken at each step, as a segment tree over the steps.

    Node 1 is all steps, and node n has the halves 2n and 2n + 1. A set of bytes is the sorted list
    of where its runs start and end.
    """

    def __init__(self, steps: int) -> None:
        self._leaves = ceil_power_of_two(steps)
        self._throughout: defaultdict[int, list[int]] = defaultdict(list)
        self._at_times: defaultdict[int, list[int]] = defaultdict(list)

    def allocate(self, size: int, first: int, last: int) -> int:
        """Take bytes from the first step to the last, and return their offset."""
        if not size:
            return 0
        inside, around = self._nodes(first, last)
        taken = [self._at_times[node] for node in inside]
        taken += [self._throughout[node] for node in around]
        offset = _lowest_gap(list(filter(None, taken)), size)
        for node in inside:
            _add_run(self._throughout[node], offset, offset + size)
        for node in (*inside, *around):
            _add_run(self._at_times[node], offset, offset + size)
        return offset

    def _nodes(self, first: int, last: int) -> tuple[list[int], set[int]]:
        """Return the fewest nodes that make up these steps, and all nodes above those."""
        inside, low, high = [], self._leaves + first, self._leaves + last + 1
        while low < high:
            inside += [low] * (low % 2) + [high - 1] * (high % 2)
            low, high = (low + 1) // 2, high // 2
        around = set()
        for node in inside:
            while (node := node // 2) and node not in around:
                around.add(node)
        return inside, around


def _lowest_gap(taken: Sequence[list[int]], size: int) -> int:
    offset = 0
    for _ in range(_MAX_GAPS):
        tried = offset
        for edges in taken:
            position = bisect_right(edges, offset) | 1  # The end of the first run that ends above.
            if position < len(edges) and edges[position - 1] < offset + size:
                offset = edges[position]
        if offset == tried:
            return offset
    return max(edges[-1] for edges in taken)


def _add_run(edges: list[int], start: int, end: int) -> None:
    low, high = bisect_left(edges, start), bisect_right(edges, end)
    edges[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)


def stored(view: TensorView) -> TensorView:
    """Return a view as the array that holds it, which for a quantised one is its bytes."""
    return view.as_bytes() if view.is_quantized else view
