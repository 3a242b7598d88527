"""A compiled function's loaded work. It finds its arrays in a *table* of the buffers' addresses."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, cast

from allreduce._native import GpuLaunch, LaunchKernel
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
    """A kernel, or a pipeline's call, that is ready to run."""

    run: Run
    buffers: Collection[int] = ()
    # If it is one kernel, or ends with the only one that has addresses: that one's arguments.
    arguments: Callable[[Table], int] | None = None
    collective: PipelineCall | None = None

    @property
    def is_provisional(self) -> bool:
        """Whether it is a call by NCCL that is planned again if NCCL cannot connect."""
        return self.collective is not None and self.collective.prepared.is_provisional


def load_collective(node: CollectiveNode, graph: Graph, uses_pdl: bool) -> list[Action]:
    """Return an action for each plan of a pipeline's call."""
    comm, arrays = Communicator.of(node.pipe), node.arrays
    metas = tuple(meta_of(view, graph.library, graph.device).tensor for view in arrays)
    try:
        comm.require_open()
        prepared = comm.planner.prepare(node.call._replace(uses_pdl=uses_pdl), metas)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error}\nat {node.group.nodes[0].line.quoted()}") from None
    return [_action_of(comm, part, arrays) for part in prepared.each_plan()]


def _action_of(comm: Communicator, prepared: PreparedCall, arrays: Sequence[TensorView]) -> Action:
    executor, plan = comm.executor, prepared.plans[0]

    def addresses(table: Table) -> list[int]:
        return [table[view.slot] + view.offset for view in arrays]

    def run(table: Table, stream: Stream) -> None:
        comm.call(executor.run, RankCall(executor, prepared, addresses(table), stream))

    def capture(table: Table, stream: Stream) -> None:
        comm.call(executor.capture, RankCall(executor, prepared, addresses(table), stream))

    def arguments(kernel: LaunchKernel, table: Table) -> int:
        assert plan.parameter is not None
        plan.parameter.set_pointers(plan.select(addresses(table)))
        return cast(GpuLaunch, kernel.launch).arguments()

    buffers = set(plan.select([view.slot for view in arrays])) if plan.steps else set()
    patch = functools.partial(arguments, plan.only_kernel) if plan.only_kernel else None
    return Action(run, buffers, patch, PipelineCall(comm, executor, prepared, capture))
