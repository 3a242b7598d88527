"""A script, fused and with its memory planned. That is the same work for every device."""

from collections.abc import Sequence
from dataclasses import dataclass

from allreduce.compiler.collective_nodes import Exchange, in_place
from allreduce.compiler.fusion import fuse
from allreduce.compiler.memory import MemoryPlan
from allreduce.compiler.nodes import Graph, Step
from allreduce.compiler.trace import Script, Sharing
from allreduce.tracing_state import Line


@dataclass(frozen=True)
class Switches:
    fuse: bool = True
    graphs: bool = True
    dependent_launch: bool = True
    reuse_results: bool = False
    retrace: bool = True


class Program:
    def __init__(
        self, script: Script, sharing: Sharing, lines: Sequence[Line], fuses: bool
    ) -> None:
        self.graph = graph = Graph(script, sharing, lines)
        steps = fuse(graph) if fuses else map(Step.of, graph.nodes)
        self.memory = MemoryPlan(graph, [each for step in steps for each in in_place(step)])
        self.steps = self.memory.steps

    def describe(self, name: str) -> str:
        rows = [_row(step.step if isinstance(step, Exchange) else step) for step in self.steps]
        widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
        counts = f"{_count(len(self.graph.nodes), 'op')} in {_count(len(rows), 'step')}"
        heading = f"{name}: {counts}, with {self.memory.arena_bytes:,} bytes of temporaries"
        table = (
            f"  {ops:{widths[0]}}  {results:{widths[1]}}  {line}" for ops, results, line in rows
        )
        return "\n".join((heading, *table))


def _row(step: Step) -> tuple[str, str, str]:
    results = ", ".join(f"{node.out.dtype}{list(node.out.shape)}" for node in step.outputs)
    return " + ".join(node.op.name for node in step.nodes), results, str(step.nodes[-1].line)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
