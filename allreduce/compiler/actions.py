"""A step that is ready to run. It finds its arrays in a *table* of the buffers' addresses."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, cast

from allreduce.backends.kernels import KernelPlan
from allreduce.comm.communicator import Communicator
from allreduce.comm.planner import Prepared
from allreduce.comm.replays import capture
from allreduce.comm.submit import Submit, counted, norm_submitter
from allreduce.compiler.collective_nodes import Exchange
from allreduce.compiler.nodes import Graph
from allreduce.ops.dispatch import meta_of

Table = Sequence[int]
Run = Callable[[Table, int], None]  # It takes a stream too.


class Collective(NamedTuple):
    """What a graph must know of an action that is a pipeline's call."""

    comm: Communicator
    prepared: Prepared
    capture: Run


class Action(NamedTuple):
    run: Run
    buffers: Collection[int] = ()
    # If it is one kernel, or ends with the only one that has addresses: that one's arguments.
    arguments: Callable[[Table], int] | None = None
    collective: Collective | None = None

    @property
    def is_provisional(self) -> bool:
        return self.collective is not None and self.collective.prepared.is_provisional


def load_exchange(exchange: Exchange, graph: Graph, uses_pdl: bool) -> list[Action]:
    comm, arrays = Communicator.of(exchange.pipe), exchange.arrays
    metas = tuple(meta_of(view, graph.library, graph.device)[:-1] for view in arrays)
    try:
        comm.require_open()
        prepared = comm.planner.prepare(exchange.order._replace(uses_pdl=uses_pdl), metas)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error}\nat {exchange.step.nodes[0].line.quoted()}") from None

    def addresses(table: Table) -> list[int]:
        return [table[view.slot] + view.offset for view in arrays]

    def making(submit: Submit) -> Run:
        return lambda table, stream: comm.call(comm.submit, submit, addresses(table), stream)

    def capturing(submit: Submit) -> Run:
        return lambda table, stream: capture(comm, submit, addresses(table), stream)

    def arguments_of(plan: Any, count: int, table: Table) -> int:
        plan.set_pointers(addresses(table)[:count])
        return cast("int", plan.launch.arguments())

    arguments = None
    if prepared.plans and isinstance((first := prepared.plans[0])[0], KernelPlan):
        arguments = functools.partial(arguments_of, first[0], len(first[1]))
    run = making(counted(comm, prepared.exchange, prepared.host_counted))
    collective = Collective(comm, prepared, capturing(prepared.exchange))
    used = {arrays[index].slot for _, indices in prepared.plans for index in indices}
    actions = [Action(run, used, arguments, collective)]
    if norm := prepared.norm:
        submit, nothing = (
            norm_submitter(comm, norm),
            dataclasses.replace(prepared, plans=[], paths=set(), host_counted=[]),
        )
        arguments = functools.partial(arguments_of, norm, len(arrays))
        collective = Collective(comm, nothing, capturing(submit))
        actions.append(Action(making(submit), exchange.buffers, arguments, collective))
    return actions
