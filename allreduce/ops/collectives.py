"""A pipeline's collectives as ops, which return new arrays."""

from collections.abc import Callable
from dataclasses import dataclass

from allreduce.arrays import Array
from allreduce.comm.communicator import Communicator
from allreduce.dtypes import DTYPES
from allreduce.dtypes import OPS as REDUCTIONS
from allreduce.ops.copies import copy
from allreduce.ops.dispatch import checked_result, named
from allreduce.ops.op import DENSE, Op, ResultSpec, require
from allreduce.ops.settings import integer, one_of
from allreduce.ops.view import TensorView
from allreduce.pipeline import Pipeline
from allreduce.tracing_state import thread


@dataclass(frozen=True, eq=False)
class PipelineOp(Op):
    """An op that is a collective of a pipeline."""

    # Takes the pipeline, the result and the operand as the caller's arrays, then the settings.
    run: Callable[..., object]


def _apply(op: PipelineOp, x: Array, pipe: Pipeline, out: Array | None, *settings: str) -> Array:
    if not isinstance(pipe, Pipeline):
        raise named(TypeError(f"pipe must be a Pipeline, not {type(pipe).__name__}"), op, (x,))
    if tracer := thread.tracer:
        return tracer.record(op, (x,), out, (pipe.size, *settings), pipe)
    try:
        out = checked_result(op, (x,), out, (pipe.size, *settings))
    except Exception as error:
        # The other ranks must learn of it, or they would sum this step with our next.
        comm = Communicator.of(pipe)
        comm.attempt(comm.reject, error)
        raise
    op.run(pipe, out, x, *settings)
    return out


def _require_reducible(x: TensorView, op: str) -> None:
    if op not in DTYPES[x.dtype].ops:
        raise TypeError(f"op '{op}' needs {REDUCTIONS[op].needs} array")


def _allreduce_rule(x: TensorView, ranks: int, op: str) -> ResultSpec:
    _require_reducible(x, op)
    return ResultSpec(x.dtype, x.shape)


def _allgather_rule(x: TensorView, ranks: int) -> ResultSpec:
    first, *rest = x.shape or (1,)
    return ResultSpec(x.dtype, (ranks * first, *rest))


def _reduce_scatter_rule(x: TensorView, ranks: int, op: str) -> ResultSpec:
    _require_reducible(x, op)
    require(x.ndim and x.shape[0] % ranks == 0, f"axis 0 must split evenly among {ranks} ranks")
    return ResultSpec(x.dtype, (x.shape[0] // ranks, *x.shape[1:]))


_REDUCING = {"ranks": integer, "op": one_of(*REDUCTIONS)}

ALLREDUCE = PipelineOp(
    "allreduce",
    {"x": DENSE},
    _allreduce_rule,
    lambda pipe, out, x, op: pipe.allreduce(x if out is x else copy(x, out=out), op),
    settings=_REDUCING,
    in_place=("x",),
)
ALLGATHER = PipelineOp(
    "allgather",
    {"x": DENSE},
    _allgather_rule,
    lambda pipe, out, x: pipe.allgather(x, out),
    settings={"ranks": integer},
)
REDUCE_SCATTER = PipelineOp(
    "reduce_scatter",
    {"x": DENSE},
    _reduce_scatter_rule,
    lambda pipe, out, x, op: pipe.reduce_scatter(x, out, op),
    settings=_REDUCING,
)


def allreduce(x: Array, pipe: Pipeline, op: str = "sum", *, out: Array | None = None) -> Array:
    """Return the sum, or another reduction, of every rank's `x`."""
    return _apply(ALLREDUCE, x, pipe, out, op)


def allgather(x: Array, pipe: Pipeline, *, out: Array | None = None) -> Array:
    """Return every rank's `x`, joined along axis 0 in rank order."""
    return _apply(ALLGATHER, x, pipe, out)


def reduce_scatter(x: Array, pipe: Pipeline, op: str = "sum", *, out: Array | None = None) -> Array:
    """Return this rank's part, along axis 0, of the reduction of every rank's `x`."""
    return _apply(REDUCE_SCATTER, x, pipe, out, op)
