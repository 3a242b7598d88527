"""Steps as launches on a GPU. Importing this needs cuda-bindings."""

from allreduce.compiler.actions import Action
from allreduce.compiler.nodes import Graph, Step
from allreduce.ops.gpu import OpGpu, load_step
from allreduce.ops.plan import Launch


class Loader:
    """Loads a program's steps, in their order."""

    def __init__(self, gpu: OpGpu, graph: Graph, uses_pdl: bool) -> None:
        self.scratch_bytes = 0  # The steps take turns in it.
        self._gpu = gpu
        self._uses_pdl = uses_pdl
        written = {buffer for node in graph.nodes for buffer in graph.aliases(node.out.slot)}
        self._constants = set(range(graph.given)) - written
        self._has_launched = False

    def load(self, step: Step) -> list[Action]:
        assert step.plan
        plan = self._gpu.new_plan()
        # The first kernel has waited for all that came before the call, by when another starts.
        plan.settled = self._constants if self._has_launched and self._uses_pdl else ()
        try:
            if step.outputs[0].out.count:
                step.plan(plan)
        except ValueError as error:
            raise ValueError(f"{error}\nat {step.nodes[-1].line.quoted()}") from None
        self.scratch_bytes = max(self.scratch_bytes, plan.scratch_bytes)
        self._has_launched |= any(isinstance(each, Launch) for each in plan.steps)
        return [Action(*load_step(self._gpu, each, self._uses_pdl)) for each in plan.steps]
