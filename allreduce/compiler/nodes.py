"""A trace as a graph. A *node* is one op, and a *fusion group* the nodes that one kernel computes.

Memory is counted in *buffers*, which are the slots of views: first the caller's arrays and numbers,
then the result of each op that was given no `out`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from allreduce.backends.call import CollectiveCall
from allreduce.compiler.trace import Sharing, SymbolicTrace
from allreduce.ops.collectives import ALLGATHER, ALLREDUCE
from allreduce.ops.copies import COPY
from allreduce.ops.op import Op
from allreduce.ops.plan import OpPlan
from allreduce.ops.view import TensorView
from allreduce.pipeline import Pipeline
from allreduce.tracing_state import Line


@dataclass(frozen=True, eq=False)
class Node:
    """One call of an op, on views of buffers."""

    number: int  # In the order of the function's calls.
    op: Op
    out: TensorView
    operands: tuple[TensorView | None, ...]
    # For each operand, the last node that wrote to its buffer, or to one that may share its memory.
    sources: tuple["Node | None", ...]
    settings: Mapping[str, Any]
    line: Line
    pipe: Pipeline | None = None

    def links(self) -> Iterator[tuple[TensorView, "Node | None"]]:
        """Return each operand that is present, with its source."""
        return (
            (view, source) for view, source in zip(self.operands, self.sources, strict=True) if view
        )


@dataclass(frozen=True, eq=False)
class FusionGroup:
    """The nodes that one kernel computes, in their order."""

    nodes: tuple[Node, ...]
    outputs: tuple[Node, ...]  # The others' results never reach memory.
    plan: Callable[[OpPlan], None] | None  # Its launches on a GPU, unless it has a collective.

    @classmethod
    def of(cls, node: Node) -> "FusionGroup":
        """Return the group of one op that is not fused."""
        on_gpu = getattr(node.op, "on_gpu", None)
        plan = on_gpu and (lambda plan: on_gpu(plan, node.out, *node.operands, **node.settings))
        return cls((node,), (node,), plan)

    def inputs(self) -> Iterator[tuple[Node, int, TensorView]]:
        """Yield what is read from memory, with the node that reads it, and as which operand."""
        for node in self.nodes:
            for position, view in enumerate(node.operands):
                if view and node.sources[position] not in self.nodes:
                    yield node, position, view

    @property
    def buffers(self) -> set[int]:
        return {view.slot for *_, view in self.inputs()} | {node.out.slot for node in self.outputs}


class Graph:
    """The nodes of a trace, each linked to those that wrote its operands, and their buffers."""

    def __init__(self, symbolic: SymbolicTrace, sharing: Sharing, lines: Sequence[Line]) -> None:
        first = symbolic.first
        assert first
        self.library, self.device, self.gpu = first.library, first.device, first.gpu
        self.given = symbolic.given  # How many buffers are the caller's.
        # Each buffer that the caller gets, and its index among the results.
        self.returned = {self._buffer(each): index for index, each in enumerate(symbolic.returned)}
        self.made: dict[int, TensorView] = {}  # Each buffer that is not given, whole.
        self.nodes: list[Node] = []
        self._aliases: dict[int, set[int]] = {}
        for pair in sharing:
            for buffer in pair:
                self._aliases.setdefault(buffer, set()).update(pair)

        writers: dict[int, Node] = {}
        for (checked, refs, pipe), line in zip(symbolic.calls, lines, strict=True):
            if (checked.library, checked.gpu) != (self.library, self.gpu):
                raise ValueError(
                    f"{line.quoted()}\nthe arrays of a compiled function must be of one library "
                    f"and on one device, but this op's are unlike those at {lines[0]}\n"
                    "Compile a function for each."
                )
            out, *operands = (
                self._locate(view, *ref) if view and ref else None
                for view, ref in zip((checked.result_view, *checked.views[1:]), refs, strict=True)
            )
            assert out
            sources = tuple(writers.get(view.slot) if view else None for view in operands)
            node = Node(
                len(self.nodes),
                checked.op,
                out,
                tuple(operands),
                sources,
                checked.settings,
                line,
                pipe,
            )
            self.nodes.append(node)
            writers |= dict.fromkeys(self.aliases(out.slot), node)
            if out.slot >= self.given:
                self.made.setdefault(out.slot, out)

    def aliases(self, buffer: int) -> set[int]:
        """Return the buffers that may share memory with this one, which is among them."""
        return self._aliases.get(buffer) or {buffer}

    def is_temporary(self, buffer: int) -> bool:
        return buffer >= self.given and buffer not in self.returned

    def _locate(self, view: TensorView, buffer: int, offset: int) -> TensorView:
        return view._replace(slot=self._buffer(buffer), offset=offset)

    def _buffer(self, number: int) -> int:
        """Renumber a buffer of the trace, where results count down from -1."""
        return number if number >= 0 else self.given - number - 1


@dataclass(frozen=True, eq=False)
class CollectiveNode:
    """The step of a program that is a call of a pipeline."""

    group: FusionGroup  # What it stands for.
    pipe: Pipeline
    call: CollectiveCall
    arrays: tuple[TensorView, ...]

    @property
    def buffers(self) -> set[int]:
        return {view.slot for view in self.arrays}


ProgramStep = FusionGroup | CollectiveNode


def lower(group: FusionGroup) -> list[ProgramStep]:
    """Return the steps that compute a group. One without a collective is its own only step."""
    first = group.nodes[0]
    if first.pipe is None:
        return [group]
    (x,), out, pipe = filter(None, first.operands), first.out, first.pipe
    call = CollectiveCall(first.op.name, first.settings.get("op", "sum"), is_compiled=True)
    if first.op is not ALLREDUCE:
        return [CollectiveNode(group, pipe, call, (x, out) if first.op is ALLGATHER else (out, x))]
    if len(group.nodes) == 1:
        return [*_copy(first, x, out), CollectiveNode(group, pipe, call, (out,))]
    _, add, norm = group.nodes
    (residual,) = (view for view, source in add.links() if source is not first)
    arrays = (norm.out, add.out, *filter(None, norm.operands[1:]))
    fused = CollectiveNode(
        group, pipe, call._replace(collective="allreduce_rmsnorm", eps=norm.settings["eps"]), arrays
    )
    return [*_copy(first, x, norm.out), *_copy(add, residual, add.out), fused]


def _copy(cause: Node, x: TensorView, out: TensorView) -> list[FusionGroup]:
    node = Node(cause.number, COPY, out, (x,), (None,), {}, cause.line)
    return [] if x == out else [FusionGroup.of(node)]
