"""Turns a trace into a program, which is the same work for every device."""

from collections.abc import Sequence
from dataclasses import dataclass

from allreduce.compiler.fusion import fuse
from allreduce.compiler.memory import MemoryPlan
from allreduce.compiler.nodes import CollectiveNode, FusionGroup, Graph, lower
from allreduce.compiler.trace import Sharing, SymbolicTrace
from allreduce.tracing_state import Line


@dataclass(frozen=True)
class CompileOptions:
    """The keywords of `ops.compile`."""

    fuse: bool = True
    graphs: bool = True
    dependent_launch: bool = True
    reuse_results: bool = False
    retrace: bool = True


class Program:
    """A trace as steps in order, which are fusion groups and collectives, and a memory plan."""

    def __init__(
        self, symbolic: SymbolicTrace, sharing: Sharing, lines: Sequence[Line], fuses: bool
    ) -> None:
        self.graph = graph = Graph(symbolic, sharing, lines)
        groups = fuse(graph) if fuses else map(FusionGroup.of, graph.nodes)
        self.memory = MemoryPlan(graph, [step for group in groups for step in lower(group)])
        self.steps = self.memory.steps

    def describe(self, name: str) -> str:
        """Return the table that `explain` prints."""
        rows = [
            _row(step.group if isinstance(step, CollectiveNode) else step) for step in self.steps
        ]
        widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
        counts = f"{_count(len(self.graph.nodes), 'op')} in {_count(len(rows), 'step')}"
        heading = f"{name}: {counts}, with {self.memory.arena_bytes:,} bytes of temporaries"
        table = (
            f"  {ops:{widths[0]}}  {results:{widths[1]}}  {line}" for ops, results, line in rows
        )
        return "\n".join((heading, *table))


def _row(group: FusionGroup) -> tuple[str, str, str]:
    results = ", ".join(f"{node.out.dtype}{list(node.out.shape)}" for node in group.outputs)
    return " + ".join(node.op.name for node in group.nodes), results, str(group.nodes[-1].line)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
