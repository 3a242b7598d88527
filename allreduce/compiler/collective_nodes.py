"""Lowers a fusion group with a collective to copies and a pipeline's call, which works in place."""

from dataclasses import dataclass

from allreduce.comm.operands import CollectiveCall
from allreduce.compiler.nodes import FusionGroup, Node
from allreduce.ops.collectives import ALLGATHER, ALLREDUCE
from allreduce.ops.copies import COPY
from allreduce.ops.view import TensorView
from allreduce.pipeline import Pipeline


@dataclass(frozen=True, eq=False)
class Exchange:
    """A collective node: the step of a program that is a call of a pipeline."""

    step: FusionGroup  # What it stands for.
    pipe: Pipeline
    order: CollectiveCall
    arrays: tuple[TensorView, ...]

    @property
    def buffers(self) -> set[int]:
        return {view.slot for view in self.arrays}


ProgramStep = FusionGroup | Exchange


def lower(group: FusionGroup) -> list[ProgramStep]:
    """Return the steps that compute a group. One without a collective is its own only step."""
    first = group.nodes[0]
    if first.pipe is None:
        return [group]
    (x,), out, pipe = filter(None, first.operands), first.out, first.pipe
    call = CollectiveCall(first.op.name, first.settings.get("op", "sum"), is_compiled=True)
    if first.op is not ALLREDUCE:
        return [Exchange(group, pipe, call, (x, out) if first.op is ALLGATHER else (out, x))]
    if len(group.nodes) == 1:
        return [*_copy(first, x, out), Exchange(group, pipe, call, (out,))]
    _, add, norm = group.nodes
    (residual,) = (view for view, source in add.links() if source is not first)
    arrays = (norm.out, add.out, *filter(None, norm.operands[1:]))
    fused = Exchange(group, pipe, call._replace(eps=norm.settings["eps"]), arrays)
    return [*_copy(first, x, norm.out), *_copy(add, residual, add.out), fused]


def _copy(cause: Node, x: TensorView, out: TensorView) -> list[FusionGroup]:
    node = Node(cause.number, COPY, out, (x,), (None,), {}, cause.line)
    return [] if x == out else [FusionGroup.of(node)]
