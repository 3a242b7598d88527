"""Takes a call through PyTorch's dispatcher, if a profiler, a mode or autograd looks for it there.

Only a group in C++ calls an operator, such as `c10d::allreduce_`. So each group of ours has a plain
twin, which makes the call while this thread alone has a kernel that leads back to us.
"""

import contextlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from allreduce.torch.compat import dispatcher, groups
from allreduce.torch.compat.dispatcher import is_profiling
from allreduce.torch.tensors import tensors_in
from allreduce.torch.work import COMPLETED, BaseWork, Callback

# It takes the operands, and what it must call when they are written, if anything.
MakeCall = Callable[[Sequence[Any], Callback], dist.Work | None]

_TENSOR, _LIST, _LISTS = range(3)


class Operator(NamedTuple):
    """One of the dispatcher's operators."""

    method: str  # That of a process group which calls it.
    title: str  # In a profile.
    operands: tuple[int, ...]  # How deeply the tensors of each lie in lists. The input is last.


ALLREDUCE = Operator("allreduce", "all_reduce", (_LIST,))
ALLREDUCE_MANY = Operator("allreduce_coalesced", "all_reduce", (_LIST,))
REDUCE = Operator("reduce", "reduce", (_LIST,))
BROADCAST = Operator("broadcast", "broadcast", (_LIST,))
ALLGATHER = Operator(groups.ALLGATHER_BASE, "all_gather", (_TENSOR, _TENSOR))
ALLGATHER_MANY = Operator("allgather_into_tensor_coalesced", "all_gather", (_LIST, _LIST))
ALLGATHER_LIST = Operator("allgather", "all_gather", (_LISTS, _LIST))
ALLGATHER_LISTS = Operator("allgather_coalesced", "all_gather", (_LISTS, _LIST))
REDUCE_SCATTER = Operator(groups.REDUCE_SCATTER_BASE, "reduce_scatter", (_TENSOR, _TENSOR))
REDUCE_SCATTER_MANY = Operator("reduce_scatter_tensor_coalesced", "reduce_scatter", (_LIST, _LIST))
REDUCE_SCATTER_LIST = Operator("reduce_scatter", "reduce_scatter", (_LIST, _LISTS))
GATHER = Operator("gather_single", "gather", (_TENSOR, _TENSOR))
GATHER_LIST = Operator("gather", "gather", (_LISTS, _LIST))
SCATTER_LIST = Operator("scatter", "scatter", (_LIST, _LISTS))
ALLTOALL = Operator("alltoall_base", "all_to_all", (_TENSOR, _TENSOR))
ALLTOALL_LISTS = Operator("alltoall", "all_to_all", (_LIST, _LIST))
BARRIER = Operator("barrier", "barrier", ())
SEND = Operator("send", "send", (_LIST,))
RECV = Operator("recv", "recv", (_LIST,))
RECV_FROM_ANY = Operator("recv_anysource", "recvAnySource", (_LIST,))


@dataclass
class _Call:
    """A call on its way through the dispatcher."""

    group: dist.ProcessGroup
    twin: dist.ProcessGroup
    operator: Operator
    make: MakeCall
    is_intercepted: bool
    is_made: bool = False  # That on fake or meta tensors never is.
    work: dist.Work | None = None


_current = ContextVar[_Call | None]("current", default=None)


def install() -> None:
    dispatcher.override_operators(_kernel)


def dispatch(
    group: dist.ProcessGroup,
    twin: dist.ProcessGroup,
    operator: Operator,
    make: MakeCall,
    operands: Sequence[Any],
    options: Sequence[Any],
) -> dist.Work | None:
    """Make a call, through the dispatcher if anything looks for it there."""
    tensors = list(tensors_in(operands))
    is_intercepted = dispatcher.is_intercepted(tensors)
    # Autograd warns of a backward pass through an output. It would also attach one to the graph.
    warns = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(operands[:1]))
    if not (is_intercepted or warns or is_profiling() or any(x.is_meta for x in tensors)):
        return make(operands, None)
    call = _Call(group, twin, operator, make, is_intercepted)
    with contextlib.ExitStack() as stack:
        stack.callback(_current.reset, _current.set(call))
        if is_intercepted:
            stack.enter_context(dispatcher.naming_group(group))
        if not warns and any(x.requires_grad for x in tensors):  # As when nothing looks.
            stack.enter_context(torch.no_grad())
        stack.enter_context(dispatcher.overridden_operators())
        work = getattr(twin, operator.method)(*map(_nested, operands, operator.operands), *options)
    return call.work if call.is_made else work


def _kernel(group: dist.ProcessGroup, operands: Sequence[Any]) -> dist.Work | None:
    """Make the current call on the tensors that have come out, unless this is another group's."""
    call = _current.get()
    if call is None or (group is not call.group and group is not call.twin):
        return None
    operands = operands[: len(call.operator.operands)]  # PyTorch gives a barrier a tensor.
    call.work = _profiled(call, operands) if is_profiling() else call.make(operands, None)
    call.is_made = True
    if call.is_intercepted and isinstance(call.work, BaseWork):
        # A mode may keep the work, but only its C++ half, whose `wait` alone would never return.
        return dispatcher.work_from_future(call.work.get_future())
    return call.work or COMPLETED


def _profiled(call: _Call, operands: Sequence[Any]) -> dist.Work | None:
    """Make a call under an event with its sizes, which on a GPU spans the launch of its kernels."""
    inputs = list(tensors_in(operands[-1:])) or list(tensors_in(operands))
    end = dispatcher.begin_event(f"{call.group.name()}:{call.operator.title}", inputs)
    if all(each.is_cpu for each in inputs):
        with dispatcher.hidden_from_profiler():  # Gloo's own events would count its calls twice.
            return call.make(operands, end)
    try:
        return call.make(operands, None)
    finally:
        end()


def _nested(operand: Any, depth: int) -> Any:
    """Return an operand in as many lists as an operator wants. A program may give fewer."""
    inner = operand
    while isinstance(inner, list | tuple):
        if not inner:
            return operand
        inner, depth = inner[0], depth - 1
    for _ in range(depth):
        operand = [operand]
    return operand
