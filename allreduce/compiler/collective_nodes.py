"""A pipeline's calls work in place, so a step with a collective becomes copies and such a call."""

from dataclasses import dataclass

from allreduce.comm.operands import CollectiveCall
from allreduce.compiler.nodes import Node, Step
from allreduce.ops.collectives import ALLGATHER, ALLREDUCE
from allreduce.ops.copies import COPY
from allreduce.ops.view import View
from allreduce.pipeline import Pipeline


@dataclass(frozen=True, eq=False)
class Exchange:
    step: Step  # What it stands for.
    pipe: Pipeline
    order: CollectiveCall
    arrays: tuple[View, ...]

    @property
    def buffers(self) -> set[int]:
        return {view.slot for view in self.arrays}


def in_place(step: Step) -> list[Step | Exchange]:
    first = step.nodes[0]
    if first.pipe is None:
        return [step]
    (x,), out, pipe = filter(None, first.operands), first.out, first.pipe
    order = CollectiveCall(first.op.name, first.settings.get("op", "sum"), is_compiled=True)
    if first.op is not ALLREDUCE:
        return [Exchange(step, pipe, order, (x, out) if first.op is ALLGATHER else (out, x))]
    if len(step.nodes) == 1:
        return [*_copy(first, x, out), Exchange(step, pipe, order, (out,))]
    _, add, norm = step.nodes
    (residual,) = (view for view, source in add.links() if source is not first)
    arrays = (norm.out, add.out, *filter(None, norm.operands[1:]))
    exchange = Exchange(step, pipe, order._replace(eps=norm.settings["eps"]), arrays)
    return [*_copy(first, x, norm.out), *_copy(add, residual, add.out), exchange]


def _copy(cause: Node, x: View, out: View) -> list[Step]:
    node = Node(cause.number, COPY, out, (x,), (None,), {}, cause.line)
    return [] if x == out else [Step.of(node)]
