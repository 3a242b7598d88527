"""A pipeline's collectives as ops, which return new arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from allreduce.comm.communicator import Communicator
from allreduce.dtypes import OPS as REDUCTIONS
from allreduce.ops.copies import copy
from allreduce.ops.dispatch import bind, named
from allreduce.ops.op import DENSE, FLOATS, Op, Result, require
from allreduce.ops.settings import integer, one_of
from allreduce.ops.view import View
from allreduce.pipeline import Pipeline
from allreduce.tracing_state import thread


@dataclass(frozen=True, eq=False)
class CollectiveOp(Op):
    # Takes the pipeline, the result and the operand as the caller's arrays, then the settings.
    exchange: Callable[..., object]


def _apply(op: CollectiveOp, x: Any, pipe: Pipeline, out: Any, *settings: Any) -> Any:
    if not isinstance(pipe, Pipeline):
        raise named(TypeError(f"pipe must be a Pipeline, not {type(pipe).__name__}"), op, (x,))
    if tracer := thread.tracer:
        return tracer.record(op, (x,), out, (pipe.size, *settings), pipe)
    try:
        out = bind(op, (x,), out, (pipe.size, *settings)).out
    except Exception as error:
        # The other ranks must learn of it, or they would sum this step with our next.
        comm = Communicator.of(pipe)
        comm.call(comm.refuse, error)
    op.exchange(pipe, out, x, *settings)
    return out


def _require_reducible(x: View, op: str) -> None:
    if op == "avg" and x.dtype not in (*FLOATS, "float64"):
        raise TypeError("op 'avg' needs a floating-point array")


def _allreduce_rule(x: View, ranks: int, op: str) -> Result:
    _require_reducible(x, op)
    return Result(x.dtype, x.shape)


def _allgather_rule(x: View, ranks: int) -> Result:
    first, *rest = x.shape or (1,)
    return Result(x.dtype, (ranks * first, *rest))


def _reduce_scatter_rule(x: View, ranks: int, op: str) -> Result:
    _require_reducible(x, op)
    require(x.ndim and x.shape[0] % ranks == 0, f"axis 0 must split evenly among {ranks} ranks")
    return Result(x.dtype, (x.shape[0] // ranks, *x.shape[1:]))


_REDUCING = {"ranks": integer, "op": one_of(*REDUCTIONS)}

ALLREDUCE = CollectiveOp(
    "allreduce",
    {"x": DENSE},
    _allreduce_rule,
    lambda pipe, out, x, op: pipe.allreduce(x if out is x else copy(x, out=out), op),
    settings=_REDUCING,
    in_place=("x",),
)
ALLGATHER = CollectiveOp(
    "allgather",
    {"x": DENSE},
    _allgather_rule,
    lambda pipe, out, x: pipe.allgather(x, out),
    settings={"ranks": integer},
)
REDUCE_SCATTER = CollectiveOp(
    "reduce_scatter",
    {"x": DENSE},
    _reduce_scatter_rule,
    lambda pipe, out, x, op: pipe.reduce_scatter(x, out, op),
    settings=_REDUCING,
)


def allreduce(x: Any, pipe: Pipeline, op: str = "sum", *, out: Any = None) -> Any:
    """Return the "sum", "avg", "min" or "max" of every rank's `x`."""
    return _apply(ALLREDUCE, x, pipe, out, op)


def allgather(x: Any, pipe: Pipeline, *, out: Any = None) -> Any:
    """Return every rank's `x`, joined along axis 0 in rank order."""
    return _apply(ALLGATHER, x, pipe, out)


def reduce_scatter(x: Any, pipe: Pipeline, op: str = "sum", *, out: Any = None) -> Any:
    """Return this rank's part, along axis 0, of the reduction of every rank's `x`."""
    return _apply(REDUCE_SCATTER, x, pipe, out, op)
