"""A step that is ready to run. It finds its arrays in a *table* of the buffers' addresses."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, cast

from allreduce.core.endpoint import Endpoint
from allreduce.core.planner import Prepared
from allreduce.core.replays import capture
from allreduce.core.submit import Submit, norm_submitter, tallied
from allreduce.graph.exchanges import Exchange
from allreduce.graph.nodes import Graph
from allreduce.ops.dispatch import form_of
from allreduce.paths.kernels import KernelPlan
from allreduce.pipeline import endpoint_of, planner_of

Table = Sequence[int]
Run = Callable[[Table, int], None]  # It takes a stream too.


class Collective(NamedTuple):
    """What a graph must know of an action that is a pipeline's call."""

    end: Endpoint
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


def load_exchange(exchange: Exchange, graph: Graph, starts_early: bool) -> list[Action]:
    end, arrays = endpoint_of(exchange.pipe), exchange.arrays
    forms = tuple(form_of(view, graph.library, graph.device)[:-1] for view in arrays)
    try:
        prepared = planner_of(exchange.pipe).prepare(
            exchange.order._replace(starts_early=starts_early), forms
        )
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error}\nat {exchange.step.nodes[0].line.quoted()}") from None

    def addresses(table: Table) -> list[int]:
        return [table[view.slot] + view.offset for view in arrays]

    def making(submit: Submit) -> Run:
        return lambda table, stream: end.call(end.submit, submit, addresses(table), stream)

    def capturing(submit: Submit) -> Run:
        return lambda table, stream: capture(end, submit, addresses(table), stream)

    def arguments_of(plan: Any, count: int, table: Table) -> int:
        plan.aim(addresses(table)[:count])
        return cast("int", plan.launch.arguments())

    arguments = None
    if prepared.plans and isinstance((first := prepared.plans[0])[0], KernelPlan):
        arguments = functools.partial(arguments_of, first[0], len(first[1]))
    run = making(tallied(end.parts, prepared.exchange, prepared.untallied))
    collective = Collective(end, prepared, capturing(prepared.exchange))
    used = {arrays[index].slot for _, indices in prepared.plans for index in indices}
    actions = [Action(run, used, arguments, collective)]
    if norm := prepared.norm:
        submit, nothing = (
            norm_submitter(end.parts, norm),
            dataclasses.replace(prepared, plans=[], paths=set(), untallied=[]),
        )
        arguments = functools.partial(arguments_of, norm, len(arrays))
        collective = Collective(end, nothing, capturing(submit))
        actions.append(Action(making(submit), exchange.buffers, arguments, collective))
    return actions
