"""The memory plan: where each buffer lies. Temporaries share an *arena*, by their lifetimes."""

from collections.abc import Sequence

from allreduce.graph.exchanges import Exchange
from allreduce.graph.nodes import Graph, Step
from allreduce.ops.copies import COPY
from allreduce.ops.view import View, ceil_div

_ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT


class MemoryPlan:
    def __init__(self, graph: Graph, steps: Sequence[Step | Exchange]) -> None:
        self._graph = graph
        self._lives: dict[int, tuple[int, int]] = {}  # The first and last step of each buffer.
        for place, step in enumerate(steps):
            for buffer in step.buffers & graph.made.keys():
                self._lives[buffer] = self._lives.get(buffer, (place,))[0], place
        self._heirs: dict[int, int] = {}  # The buffer that goes on in the same memory.
        self.steps = [step for place, step in enumerate(steps) if not self._hands_over(step, place)]

        homes = {buffer: self._last_heir(buffer) for buffer in self._lives}
        offsets = self._pack(
            [each for each in homes if homes[each] == each and graph.is_temporary(each)]
        )
        self.arena_bytes = max((offsets[each] + self._size(each) for each in offsets), default=0)
        self.offsets = {buffer: offsets[home] for buffer, home in homes.items() if home in offsets}
        # The other buffers lie in an array that is returned, and this says in which.
        self.results = {
            buffer: graph.returned.index(home)
            for buffer, home in homes.items()
            if home not in offsets
        }

    def _hands_over(self, step: Step | Exchange, place: int) -> bool:
        """A copy of a whole temporary that ends there, into a new buffer, only renames it."""
        if isinstance(step, Exchange) or (node := step.nodes[0]).op is not COPY:
            return False
        ((x, _),), out, made = node.links(), node.out, self._graph.made
        if not (
            self._graph.is_temporary(x.slot) and (x, out) == (made[x.slot], made.get(out.slot))
        ):
            return False
        (born, end), (start, last) = self._lives[x.slot], self._lives[out.slot]
        if not end == place == start:
            return False
        self._heirs[x.slot], self._lives[out.slot] = out.slot, (born, last)
        return True

    def _last_heir(self, buffer: int) -> int:
        while buffer in self._heirs:
            buffer = self._heirs[buffer]
        return buffer

    def _pack(self, buffers: Sequence[int]) -> dict[int, int]:
        """The largest first, each at the lowest offset that is free for all its life."""
        placed: list[tuple[int, int, int, int]] = []
        offsets = {}
        for buffer in sorted(buffers, key=self._size, reverse=True):
            (first, last), size, offset = self._lives[buffer], self._size(buffer), 0
            for start, end, *_ in sorted(
                each for each in placed if each[2] <= last and first <= each[3]
            ):
                if start - offset >= size:
                    break
                offset = max(offset, end)
            placed.append((offset, offset + size, first, last))
            offsets[buffer] = offset
        return offsets

    def _size(self, buffer: int) -> int:
        return aligned(
            stored(self._graph.made[buffer]).count * stored(self._graph.made[buffer]).itemsize
        )


def stored(view: View) -> View:
    return view.as_bytes() if view.is_quantized else view
