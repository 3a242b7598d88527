"""Verifies and times a collective on arrays of one dtype and size."""

import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from allreduce.arrays import Array, round_up
from allreduce.backends.call import Choice, CollectiveCall
from allreduce.bench.collectives import SCALAR, TIMED_COLLECTIVES, TimedCollective
from allreduce.bench.context import BenchContext
from allreduce.bench.patterns import ArrayLayout, PatternArrays
from allreduce.bench.timers import BoundCall, Clock, GpuClock, Loop, in_cycle, in_turn
from allreduce.bench.writes import bind_writes
from allreduce.comm.samples import Timer, Timing
from allreduce.devices.parameter import MAX_LISTED_ARRAYS
from allreduce.dtypes import ITEMSIZES, float_limits, numpy_dtype
from allreduce.wires import WIRES

USUAL_LIST = 8


class TrialCase(NamedTuple):
    """One row of a sweep."""

    dtype: str
    op: str  # A collective that reduces nothing ignores it.
    size: int  # Of the largest array, in bytes; with skewed counts, the most that a rank sends.
    collective: str = "allreduce"

    @property
    def row(self) -> TimedCollective:
        return TIMED_COLLECTIVES[self.collective]

    def layouts(self, ranks: int, many: int) -> list[ArrayLayout]:
        """Return a rank's arrays. A list has `many`."""
        layouts = self.row.layouts(self.size // ITEMSIZES[self.dtype], ranks)
        return layouts * many if self.row.is_list else layouts

    def count(self, ranks: int) -> int:
        """Return the elements of one rank's part, as NCCL counts."""
        source = self.layouts(ranks, 1)[0]
        return source.count // source.parts

    def fitted(self, ranks: int) -> "TrialCase":
        """Return the case with its size rounded down to whole elements, parts or rows."""
        source, target = self.row.transfers(self.layouts(ranks, 1))[0]
        count = source.count if self.row.is_skewed else max(source.count, target.count)
        return self._replace(size=count * ITEMSIZES[self.dtype])


@dataclass(frozen=True)
class TrialMethod:
    """How a trial's calls are made and timed."""

    iterations: int | None = None  # None suits them to the size.
    warmups: int = 5
    graph_launches: int = 0
    wire: str | None = None
    many: int = USUAL_LIST  # The arrays of an `allreduce_many`.
    stream_per_rank: bool = False  # Or else our calls go on the current streams.
    after_write: bool = False  # Whether each call follows a kernel that writes its input.


@dataclass(frozen=True)
class _TrialTimer:
    """A timer of calls on a trial's arrays."""

    measure: Timer
    trial: "Trial"
    apart: bool  # Whether several ranks each use their own stream.

    def __call__(self) -> float:
        return self.measure()


class Trial:
    """The arrays of one case, our call on them, and its check. Every method is collective.

    Its calls take the arrays of `steps` in turn. There is one step, unless the counts change.
    """

    def __init__(
        self,
        context: BenchContext,
        clock: Clock,
        method: TrialMethod,
        memory: Sequence[Array],
        case: TrialCase,
    ) -> None:
        self.context, self.clock, self.method, self.row = context, clock, method, case.row
        self.case = case
        self.dtype, self.op, self.size = case.dtype, case.op, case.size
        layouts = case.layouts(context.size, method.many)
        steps = self.row.steps(layouts, context.size)
        self.steps = [PatternArrays(context, memory, layouts, self.dtype, step) for step in steps]
        self.arrays = self.steps[0]
        self.count = case.count(context.size)
        transfers = len(self.row.transfers(layouts))
        self.nbytes = self.size * transfers
        if self.row.is_skewed:
            sent = statistics.fmean(x.count for step in steps for x, _ in step)
            self.nbytes = round(sent * ITEMSIZES[self.dtype])
        # Whole cycles, so that every timing has the same calls.
        iterations = method.iterations or _suitable_iterations(self.nbytes)
        self.iterations = round_up(iterations, len(steps))
        # A list's path is that of one array as large as its first launch.
        launched = self.count * ITEMSIZES[self.dtype] * min(transfers, MAX_LISTED_ARRAYS)
        self._example = memory[0][:launched].view(numpy_dtype(self.dtype))

    def exact_copy(self, memory: Sequence[Array]) -> "Trial":
        """Return the same trial in other memory, and with no lossy wire."""
        return Trial(self.context, self.clock, replace(self.method, wire=None), memory, self.case)

    def explain(self, path: str | None = None) -> Choice:
        call = CollectiveCall(self.row.movement.name, self.op, path, self.method.wire)
        return self.context.first.planner.explain(call, self._example)

    def loop(self, wire: str | None, path: str | None = None) -> Loop:
        """Return a loop of our call."""
        calls = [self._bind_step(step, wire, path) for step in self.steps]
        if self.row.is_async:
            return self.context.awaiting(*calls)
        return in_cycle([[call] for call in calls])

    def loop_of_single_calls(self) -> Loop:
        """Return a loop of an allreduce for each array of the lists."""
        each = zip(*self._given_lists(self.arrays), strict=True)
        return in_turn([self._bind("allreduce", [x], wire=self.method.wire) for x in each])

    def count_wrong(self, checks: int, path: str | None = None) -> int:
        """Make some verified calls, and return the wrong elements of all ranks."""
        loop = self.loop(self.method.wire, path)
        return self.count_wrong_after(loop, checks, self.explain(path).path)

    def count_wrong_after(self, loop: Loop, checks: int, path: str = "auto") -> int:
        """Do the same for any new loop of the call. A lossy wire's error depends on its path."""
        wire, apart, wrong = self.method.wire, self.method.stream_per_rank, 0
        loop = self._with_writes(loop, apart)
        calls: list[BoundCall] = [functools.partial(loop, 1)] * len(self.steps)
        if checks and self.method.graph_launches and isinstance(self.clock, GpuClock):
            self.clock.synchronize()
            loop(len(self.steps))  # Whatever a first call sets up is then no part of the capture.
            self.clock.synchronize()
            calls = [self.clock.captured(call, 1, apart) for call in calls]
        for seed in range(checks):
            for step, call in zip(self.steps, calls, strict=True):
                self._fill(step, seed)
                call()
                self.clock.synchronize()
                wrong += step.count_wrong(seed, self.row.expected, self.op, wire, path)
        return sum(self.context.gather(wrong))

    def timer(self, loop: Loop, apart: bool = False, iterations: int | None = None) -> Timer:
        """Warm a loop up, and return its timer. A loop that is `apart` uses `rank_streams`."""
        apart = apart or self.method.stream_per_rank
        self.clock.synchronize()
        loop = self._with_writes(loop, apart)
        loop(round_up(self.method.warmups, len(self.steps)))
        self.clock.synchronize()
        iterations = iterations or self.iterations
        measure = self.clock.timer(loop, iterations, self.method.graph_launches, apart)
        return _TrialTimer(measure, self, apart and self.context.is_local)

    def race(self, timers: Sequence[Timer], samples: int) -> list[Timing]:
        """Return each timer's timing on the slowest rank, with fresh values in each sample.

        With `after_write`, the writes alone are raced too, and taken off the times that have them.
        """
        if not self.method.after_write:
            return self._race(timers, samples)
        # Ranks that share a GPU write at once if they are apart, and else one after another.
        kinds = [timer.apart if isinstance(timer, _TrialTimer) else None for timer in timers]
        alone = {kind: self.timer(in_turn([]), kind) for kind in (False, True) if kind in kinds}
        timings = self._race([*timers, *alone.values()], samples)
        writes = dict(zip(alone, timings[len(timers) :], strict=True))
        return [
            timing if kind is None else timing.less(writes[kind].median)
            for timing, kind in zip(timings, kinds, strict=False)
        ]

    def _race(self, timers: Sequence[Timer], samples: int) -> list[Timing]:
        on_zeros = self._would_time_inf()
        turns = itertools.cycle(
            [timer.trial if isinstance(timer, _TrialTimer) else self for timer in timers]
        )

        def refill(seed: int) -> None:
            trial = next(turns)
            trial._fill(trial.arrays, None if on_zeros else seed)

        return self.context.timings(timers, samples, refill)

    def _with_writes(self, loop: Loop, apart: bool) -> Loop:
        if not self.method.after_write:
            return loop
        writes = (bind_writes(self.clock, self._inputs(step), apart) for step in self.steps)
        return in_cycle([[*each, functools.partial(loop, 1)] for each in writes])

    def _inputs(self, step: PatternArrays) -> list[list[Array]]:
        given = (self.row.given(own.arrays, own.rank) for own in step.bytes)
        return [[x for x, _ in self.row.transfers(arrays) if x is not None] for arrays in given]

    def _given_lists(self, step: PatternArrays) -> list[list[Array]]:
        return [
            self.row.given(list(map(self.context.as_given, arrays)), own.rank)
            for arrays, own in zip(step.lists, step.bytes, strict=True)
        ]

    def _bind_step(self, step: PatternArrays, wire: str | None, path: str | None) -> BoundCall:
        lists, row = self._given_lists(step), self.row
        operands: list[Sequence[Array]] = [lists] if row.is_list else [*zip(*lists, strict=True)]
        named: dict[str, Sequence[Any]] = {"out": operands.pop()} if row.names_out else {}
        if row.is_skewed:
            counts = [[list(layout.counts) for layout in own.layouts] for own in step.bytes]
            named["send_counts"], named["recv_counts"] = zip(*counts, strict=True)
        keywords = {name: self.context.operand(each) for name, each in named.items()}
        return self._bind(row.method or row.name, operands, wire=wire, path=path, **keywords)

    def _bind(self, name: str, operands: Sequence[Sequence[Array]], **keywords: Any) -> BoundCall:
        streams = None
        if self.method.stream_per_rank:
            assert isinstance(self.clock, GpuClock)
            streams = list(self.clock.rank_streams)
        row = self.row  # One that only sums is given no op.
        arguments = [self.op] if row.movement.reduces and len(row.ops) > 1 else []
        return self.context.bind(name, operands, *arguments, stream=streams, **keywords)

    def _would_time_inf(self) -> bool:
        """Whether repeated sums would reach inf, which the wires of blocks encode otherwise."""
        calls = self.iterations * (self.method.graph_launches + 1) + 1
        bits = 8 + calls * math.log2(self.context.size)
        is_growing = WIRES[self.method.wire or "exact"].block is not None and self.op == "sum"
        return is_growing and bits >= float_limits(numpy_dtype(self.dtype)).maxexp

    def _fill(self, step: PatternArrays, seed: int | None) -> None:
        self.clock.synchronize()
        step.fill(seed, self.op)
        self.clock.synchronize()  # A graph is launched on one GPU's stream, and follows no other.


class ScalarTrial(Trial):
    """The trial of a sum of Python floats. Its arrays, on the CPU, serve only the check."""

    def loop(self, wire: str | None, path: str | None = None) -> Loop:
        scalars = [SCALAR] * len(self.context.ranks)
        return in_turn([self._bind("allreduce", [scalars], path=path)])

    def count_wrong(self, checks: int, path: str | None = None) -> int:
        arrays = [x for (x,) in self.arrays.lists]

        def through_arrays() -> None:
            sums = self._bind("allreduce", [[x.item() for x in arrays]], path=path)()
            for x, total in zip(arrays, sums if self.context.is_local else [sums], strict=True):
                x[0] = total

        return self.count_wrong_after(in_turn([through_arrays]), checks)


def _suitable_iterations(nbytes: int) -> int:
    return min(200, max(3, (256 << 20) // max(1, nbytes)))
