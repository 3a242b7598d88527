"""Times two ways to make one call: a compiled function, or a fused norm, and its plain form."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from allreduce import ops
from allreduce.arrays import Array
from allreduce.backends.nccl_link import nccl_dtype, nccl_op, nccl_version
from allreduce.bench.baselines import bind_add_and_norm
from allreduce.bench.context import BenchContext
from allreduce.bench.ops.cases import COMPARISONS, shrunk
from allreduce.bench.ops.workloads import EPS, OperandMaker, OperandSpec, is_close, on_host
from allreduce.bench.report import Column, TextTable, check_cell, spread_cells, spread_columns
from allreduce.bench.timers import BoundCall, Clock, GpuClock, in_turn
from allreduce.comm.samples import SAMPLES, Timing, race
from allreduce.dtypes import numpy_dtype
from allreduce.pipeline import Pipeline
from allreduce.quant import FORMATS

COMPARISON_TABLE = TextTable(
    Column("case", 17),
    Column("type", 8),
    Column("shape", 9),
    Column("ranks", 5),
    Column("way", 13),
    Column("time", 9, "us"),
    Column("baseline", 9, "us"),
    Column("ratio", 6),
    Column("check", 5),
    *spread_columns("time", "baseline"),
    Column("against", 0),
)


@dataclass(frozen=True)
class ComparisonRow:
    """The times of two ways to make the same call."""

    case: str
    dtype: str
    shape: tuple[int, ...]  # Of the first input.
    ranks: int
    way: str
    time_us: float
    baseline: str
    baseline_time_us: float
    wrong: bool
    spread: float  # As in `Timing`.
    baseline_spread: float

    def cells(self) -> Sequence[object]:
        case = self.case, self.dtype, "x".join(map(str, self.shape)), self.ranks, self.way
        figures = self.time_us, self.baseline_time_us, self.baseline_time_us / self.time_us
        spreads = spread_cells(self.spread, self.baseline_spread)
        return *case, *figures, check_cell(self.wrong), *spreads, self.baseline


def _row(
    case: tuple[str, str, tuple[int, ...], int],
    ways: tuple[str, str],
    timings: tuple[Timing, Timing],
    wrong: bool,
) -> ComparisonRow:
    """Return a row of its first fields, and of the way and its baseline."""
    (way, baseline), (ours, theirs) = ways, timings
    return ComparisonRow(
        *case, way, ours.median, baseline, theirs.median, wrong, ours.spread, theirs.spread
    )


# Compiled functions

# Of a 7B Llama.
_BLOCKS, _WIDTH, _HIDDEN = 32, 4096, 11008
_ADDS = 8
_COMPILED_CALLS = 20

_WAYS: dict[str, Mapping[str, bool] | None] = {
    "compiled": {},
    "eager": None,
    "fuse=False": {"fuse": False},
    "graphs=False": {"graphs": False},
    "dependent_launch=False": {"dependent_launch": False},
    "retrace=False": {"retrace": False},
}


def compare_compiled(clock: Clock, size: int, iterations: int | None) -> Iterator[ComparisonRow]:
    """Time compiled functions against the same with one switch off, or not compiled at all.

    These are whole calls from Python, so the time of tracing counts wherever the GPU waits for it.
    """
    maker = OperandMaker(clock.array_module)
    compare = functools.partial(_compare_ways, clock, iterations or _COMPILED_CALLS)
    pairs = [("compiled", "eager"), ("fuse=False", "eager"), ("compiled", "fuse=False")]
    if clock.gpu is not None:
        pairs += [("compiled", "graphs=False"), ("compiled", "dependent_launch=False")]
    yield from compare(
        "feed_forward", *_feed_forward(maker, size), [*pairs, ("retrace=False", "compiled")]
    )
    yield from compare("add_chain", *_add_chain(maker, size), [("compiled", "fuse=False")])


def _feed_forward(maker: OperandMaker, size: int) -> tuple[Callable[[Array], Array], Array]:
    block = FORMATS["q4_0"]
    hidden = shrunk(_HIDDEN // block.values, size) * block.values

    def matrix(outputs: int, columns: int) -> ops.Quantized:
        shape = outputs, columns // block.values * block.nbytes
        return ops.Quantized(maker.input(OperandSpec("uint8", shape, "q4_0")), "q4_0")

    layers = [
        (
            maker.input(OperandSpec("float32", (_WIDTH,))),
            matrix(hidden, _WIDTH),
            matrix(hidden, _WIDTH),
            matrix(_WIDTH, hidden),
        )
        for _ in range(shrunk(_BLOCKS, size))
    ]

    def feed_forward(x: Array) -> Array:
        for weight, gate, up, down in layers:
            normed = ops.rms_norm(x, weight, EPS)
            gated = ops.swiglu(ops.linear(normed, gate), ops.linear(normed, up))
            x = ops.add(x, ops.linear(gated, down))
        return x

    return feed_forward, maker.input(OperandSpec("float32", (1, _WIDTH)))


def _add_chain(maker: OperandMaker, size: int) -> tuple[Callable[[Array], Array], Array]:
    """Return a chain of adds and its input. Each array is its own, of a quarter of the size."""
    first, *others = (maker.input(OperandSpec("float32", (size // 16,))) for _ in range(_ADDS + 1))
    return lambda x: functools.reduce(ops.add, others, x), first


def _compare_ways(
    clock: Clock,
    calls: int,
    case: str,
    function: Callable[[Array], Array],
    x: Array,
    pairs: Sequence[tuple[str, str]],
) -> Iterator[ComparisonRow]:
    ways = {
        way: function if (switches := _WAYS[way]) is None else ops.compile(function, **switches)
        for pair in pairs
        for way in pair
    }
    timers = [clock.timer(in_turn([functools.partial(each, x)]), calls) for each in ways.values()]
    times = dict(zip(ways, race(timers, SAMPLES), strict=True))
    expected = on_host(function(x))
    # NaN equals nothing, so two spoilt results do not pass.
    is_right = {way: np.array_equal(on_host(each(x)), expected) for way, each in ways.items()}
    for way, baseline in pairs:
        wrong = not (is_right[way] and is_right[baseline])
        yield _row(
            (case, "float32", x.shape, 1), (way, baseline), (times[way], times[baseline]), wrong
        )


# The fused norm

_NORM_DTYPE = COMPARISONS["allreduce_rmsnorm"]
_NORM_ROWS, _NORM_COLUMNS = (1, 2, 4, 8, 16), 4096
_NORM_CALLS = 200

_Reduce = Callable[[Array], BoundCall]  # Binds an allreduce to an array.


def compare_rmsnorm(context: BenchContext, iterations: int | None) -> Iterator[ComparisonRow]:
    """Time `allreduce_rmsnorm` against an allreduce, an add and a norm. Collective.

    NCCL's allreduce is among the baselines if it is connected.
    """
    pipe = context.pipe
    assert isinstance(pipe, Pipeline)
    with context.clock() as clock:
        reductions: dict[str, _Reduce] = {
            "allreduce": lambda x: functools.partial(pipe.allreduce, x)
        }
        if isinstance(clock, GpuClock) and context.first.nccl_link.is_connected:
            reductions[f"NCCL {nccl_version()}"] = functools.partial(_by_nccl, context, clock)
        for rows in _NORM_ROWS:
            yield from _compare_norms(
                context, pipe, clock, reductions, rows, iterations or _NORM_CALLS
            )


def _by_nccl(context: BenchContext, clock: GpuClock, x: Array) -> BoundCall:
    """Return NCCL's allreduce, bare, without our checks."""
    how = nccl_dtype(_NORM_DTYPE), nccl_op("sum"), clock.rank_streams[0].ptr
    return functools.partial(
        context.first.nccl_link.comm.allReduce, x.data.ptr, x.data.ptr, x.size, *how
    )


def _compare_norms(
    context: BenchContext,
    pipe: Pipeline,
    clock: Clock,
    reductions: dict[str, _Reduce],
    rows: int,
    calls: int,
) -> Iterator[ComparisonRow]:
    def fused(x: Array, residual: Array, weight: Array) -> list[BoundCall]:
        return [functools.partial(pipe.allreduce_rmsnorm, x, residual, weight, EPS)]

    def in_steps(reduce: _Reduce, x: Array, residual: Array, weight: Array) -> list[BoundCall]:
        return [reduce(x), *bind_add_and_norm(x, residual, weight, EPS)]

    ways: list[Callable[..., list[BoundCall]]] = [fused]
    ways += [functools.partial(in_steps, each) for each in reductions.values()]
    timers, results = [], []
    for way in ways:
        arrays = _draw_norm_operands(context, rows)
        loop = in_turn(way(*arrays))
        loop(1)
        clock.synchronize()
        results.append([on_host(each).copy() for each in arrays[:2]])
        timers.append(clock.timer(loop, calls, int(context.on_gpu)))
    timing, *baselines = context.timings(timers, SAMPLES)
    (x, residual), (_, exact_residual), *_ = results
    for name, baseline, (their_x, _) in zip(reductions, baselines, results[1:], strict=True):
        is_right = np.array_equal(residual, exact_residual) and is_close(x, their_x)
        wrong = not all(context.gather(bool(is_right)))
        case = "allreduce_rmsnorm", _NORM_DTYPE, x.shape, context.size
        yield _row(case, ("fused", f"{name}, add, rms_norm"), (timing, baseline), wrong)


def _draw_norm_operands(context: BenchContext, rows: int) -> list[Array]:
    """Return x, the residual and the weight, with the same values each time."""
    random, shape = np.random.default_rng(context.first.bootstrap.rank), (rows, _NORM_COLUMNS)
    arrays = [
        random.standard_normal(each).astype(numpy_dtype(_NORM_DTYPE))
        for each in (shape, shape, shape[1:])
    ]
    if not context.on_gpu:
        return arrays
    import cupy

    return [cupy.asarray(each.view(np.uint16)).view(each.dtype) for each in arrays]
