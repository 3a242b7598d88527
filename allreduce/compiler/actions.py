"""A compiled function's loaded work. It finds its arrays in a *table* of the buffers' addresses."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from allreduce._native import CollectiveArguments, GpuLaunch, KernelArguments
from allreduce.arrays import Stream
from allreduce.comm.communicator import Communicator
from allreduce.comm.executor import Executor, PreparedCall, RankCall
from allreduce.compiler.nodes import CollectiveNode, Graph
from allreduce.ops.dispatch import meta_of
from allreduce.ops.view import TensorView

Table = Sequence[int]
Run = Callable[[Table, Stream], None]


class PipelineCall(NamedTuple):
    """What a graph must know of an action that is a pipeline's call."""

    comm: Communicator
    executor: Executor  # The communicator lets go of it on closing, perhaps in another thread.
    prepared: PreparedCall
    capture: Run


class Action(NamedTuple):
    """A kernel, or a pipeline's call, that is ready to run while its GPU's context is current."""

    run: Run
    buffers: Collection[int] = ()
    # If it is one kernel, or ends with the only one that has addresses: that one's arguments.
    arguments: KernelArguments | None = None
    collective: PipelineCall | None = None

    @property
    def is_provisional(self) -> bool:
        """Whether it is a call by NCCL that is planned again if NCCL cannot connect."""
        return self.collective is not None and self.collective.prepared.is_provisional


def load_collective(node: CollectiveNode, graph: Graph, uses_pdl: bool) -> list[Action]:
    """Return an action for each plan of a pipeline's call."""
    comm, arrays = Communicator.of(node.pipe), node.arrays
    metas = tuple(meta_of(view, graph.library, graph.device).tensor for view in arrays)
    line = node.group.nodes[0].line
    try:
        comm.require_open()
        prepared = comm.planner.prepare(node.call._replace(uses_pdl=uses_pdl), metas)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error}\nat {line.quoted()}") from None
    return [_action_of(comm, part, arrays) for part in prepared.each_plan(line)]


def runner_of(
    comm: Communicator, executor: Executor, prepared: PreparedCall, instead: Run | None = None
) -> Run:
    """Return a function that makes a pipeline's call, given its addresses and its stream.

    If an elastic pipeline has lost a peer, it runs `instead`.
    """
    is_provisional = prepared.is_provisional

    def make(call: RankCall) -> bool:
        executor.run(call)
        return True

    def run(addresses: Sequence[int], stream: Stream) -> None:
        if not is_provisional and comm.warm.run_prepared(prepared, addresses, stream):
            return
        if not comm.attempt(make, RankCall(executor, prepared, addresses, stream)) and instead:
            instead(addresses, stream)

    return run


def _action_of(comm: Communicator, prepared: PreparedCall, arrays: Sequence[TensorView]) -> Action:
    executor, plan = comm.executor, prepared.plans[0]
    run_call = runner_of(comm, executor, prepared)

    def addresses(table: Table) -> list[int]:
        return [table[view.slot] + view.offset for view in arrays]

    def run(table: Table, stream: Stream) -> None:
        run_call(addresses(table), stream)

    def capture(table: Table, stream: Stream) -> None:
        comm.call(executor.capture, RankCall(executor, prepared, addresses(table), stream))

    taken = [arrays[index] for index in plan.select(range(len(arrays)))] if plan.steps else []
    kernel, arguments = plan.only_kernel, None
    if kernel and isinstance(kernel.launch, GpuLaunch):
        assert plan.parameter is not None
        locations = [(view.slot, view.offset) for view in taken]
        arguments = CollectiveArguments(locations, plan.parameter, kernel.launch)
    buffers = {view.slot for view in taken}
    return Action(run, buffers, arguments, PipelineCall(comm, executor, prepared, capture))
