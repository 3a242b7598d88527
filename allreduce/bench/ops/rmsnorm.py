"""Times `allreduce_rmsnorm` against an allreduce, an add and a norm, on the ranks of a job."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from allreduce import ops
from allreduce.backends.nccl_link import nccl_dtype, nccl_op, nccl_version
from allreduce.bench.context import BenchContext
from allreduce.bench.ops import data
from allreduce.bench.ops.cases import COMPARISONS
from allreduce.bench.ops.report import Comparison
from allreduce.bench.ops.works import EPS
from allreduce.bench.sweep import SAMPLES
from allreduce.bench.timers import Clock, GpuClock
from allreduce.dtypes import numpy_dtype
from allreduce.pipeline import Pipeline

_DTYPE = COMPARISONS["allreduce_rmsnorm"]
_ROWS, _COLUMNS = (1, 2, 4, 8, 16), 4096
_CALLS = 200

Reduce = Callable[[Any], object]


def compare_rmsnorm(context: BenchContext, iterations: int | None) -> Iterator[Comparison]:
    """Collective. NCCL is among the baselines if it is connected."""
    pipe = context.pipe
    assert isinstance(pipe, Pipeline)
    with context.clock() as clock:
        reductions: dict[str, Reduce] = {"allreduce": pipe.allreduce}
        if isinstance(clock, GpuClock) and context.first.nccl_link.is_connected:
            reductions[f"NCCL {nccl_version()}"] = functools.partial(_by_nccl, context, clock)
        for rows in _ROWS:
            yield from _compare(context, pipe, clock, reductions, rows, iterations or _CALLS)


def _by_nccl(context: BenchContext, clock: GpuClock, x: Any) -> None:
    """Called bare, without our checks."""
    how = nccl_dtype(_DTYPE), nccl_op("sum"), clock.rank_streams[0].ptr
    context.first.nccl_link.comm.allReduce(x.data.ptr, x.data.ptr, x.size, *how)


def _compare(
    context: BenchContext,
    pipe: Pipeline,
    clock: Clock,
    reductions: dict[str, Reduce],
    rows: int,
    calls: int,
) -> Iterator[Comparison]:
    def fused(x: Any, residual: Any, weight: Any) -> None:
        pipe.allreduce_rmsnorm(x, residual, weight, EPS)

    def in_steps(reduce: Reduce, x: Any, residual: Any, weight: Any) -> None:
        reduce(x)
        ops.add(residual, x, out=residual)
        ops.rms_norm(residual, weight, EPS, out=x)

    ways: list[Callable[..., None]] = [fused]
    ways += [functools.partial(in_steps, each) for each in reductions.values()]
    timers, results = [], []
    for way in ways:
        arrays = _draw(context, rows)
        way(*arrays)
        clock.synchronize()
        results.append([data.on_host(each).copy() for each in arrays[:2]])
        timers.append(clock.timer(functools.partial(way, *arrays), calls, int(context.on_gpu)))
    time, *baselines = context.race(timers, SAMPLES)
    (x, residual), (_, exact_residual), *_ = results
    for name, baseline, (their_x, _) in zip(reductions, baselines, results[1:], strict=True):
        is_right = np.array_equal(residual, exact_residual) and data.is_close(x, their_x)
        wrong = not all(context.gather(bool(is_right)))
        case = "allreduce_rmsnorm", _DTYPE, x.shape, context.size
        yield Comparison(*case, "fused", time, f"{name}, add, rms_norm", baseline, wrong)


def _draw(context: BenchContext, rows: int) -> list[Any]:
    """Return x, the residual and the weight, with the same values each time."""
    random, shape = np.random.default_rng(context.first.bootstrap.rank), (rows, _COLUMNS)
    arrays = [
        random.standard_normal(each).astype(numpy_dtype(_DTYPE))
        for each in (shape, shape, shape[1:])
    ]
    if not context.on_gpu:
        return arrays
    import cupy

    return [cupy.asarray(each.view(np.uint16)).view(each.dtype) for each in arrays]
