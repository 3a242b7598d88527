"""Verifies and times a collective on arrays of one dtype and size."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from allreduce.arrays import Array
from allreduce.backends.call import Choice, CollectiveCall
from allreduce.bench.collectives import TIMED_COLLECTIVES, TimedCollective
from allreduce.bench.context import BenchContext
from allreduce.bench.patterns import ArrayLayout, PatternArrays
from allreduce.bench.samples import Timer, Timing
from allreduce.bench.timers import BoundCall, Clock, GpuClock, Loop, in_turn
from allreduce.bench.writes import bind_writes
from allreduce.devices.parameter import MAX_LISTED_ARRAYS
from allreduce.dtypes import ITEMSIZES, float_limits, numpy_dtype

USUAL_LIST = 8


class TrialCase(NamedTuple):
    """One row of a sweep."""

    dtype: str
    op: str  # A collective that reduces nothing ignores it.
    size: int  # Of the largest array, in bytes.
    collective: str = "allreduce"

    @property
    def row(self) -> TimedCollective:
        return TIMED_COLLECTIVES[self.collective]

    def layouts(self, ranks: int, many: int) -> list[ArrayLayout]:
        """Return a rank's arrays. A list has `many`."""
        layouts = self.row.layouts(self.size // ITEMSIZES[self.dtype], ranks)
        return layouts * many if self.row.is_list else layouts

    def counts(self, ranks: int) -> list[int]:
        """Return the elements of the exchange's source and target."""
        return [layout.count for layout in self.row.transfers(self.layouts(ranks, 1))[0]]

    def fitted(self, ranks: int) -> "TrialCase":
        """Return the case with its size rounded down to whole elements, parts or rows."""
        return self._replace(size=max(self.counts(ranks)) * ITEMSIZES[self.dtype])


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
    """The arrays of one case, our call on them, and its check. Every method is collective."""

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
        self.arrays = PatternArrays(context, memory, layouts, self.dtype)
        self.count = min(case.counts(context.size))  # Of one rank's part, as NCCL counts.
        exchanges = len(self.row.transfers(layouts))
        self.nbytes = self.size * exchanges
        self.iterations = method.iterations or _suitable_iterations(self.nbytes)
        # A list's path is that of one array as large as its first launch.
        launched = self.count * ITEMSIZES[self.dtype] * min(exchanges, MAX_LISTED_ARRAYS)
        self._example = memory[0][:launched].view(numpy_dtype(self.dtype))

    def exact_copy(self, memory: Sequence[Array]) -> "Trial":
        """Return the same trial in other memory, and with no lossy wire."""
        return Trial(self.context, self.clock, replace(self.method, wire=None), memory, self.case)

    def explain(self, path: str | None = None) -> Choice:
        call = CollectiveCall(self.row.exchange.name, self.op, path, self.method.wire)
        return self.context.first.planner.explain(call, self._example)

    def loop(self, wire: str | None, path: str | None = None) -> Loop:
        """Return a loop of our call."""
        lists = self._given_lists()
        operands = [lists] if self.row.is_list else list(zip(*lists, strict=True))
        call = self._bind(self.row.name, operands, wire, path)
        return self.context.awaiting(call) if self.row.is_async else in_turn([call])

    def loop_of_single_calls(self) -> Loop:
        """Return a loop of an allreduce for each array of the lists."""
        each = zip(*self._given_lists(), strict=True)
        return in_turn([self._bind("allreduce", [x], self.method.wire, None) for x in each])

    def count_wrong(self, checks: int, path: str | None = None) -> int:
        """Make some verified calls, and return the wrong elements of all ranks."""
        loop = self.loop(self.method.wire, path)
        return self.count_wrong_after(loop, checks, self.explain(path).path)

    def count_wrong_after(self, loop: Loop, checks: int, path: str = "auto") -> int:
        """Do the same for any loop of the collective. A lossy wire's error depends on its path."""
        wire, wrong = self.method.wire, 0
        call: BoundCall = functools.partial(self._with_writes(loop, self.method.stream_per_rank), 1)
        if checks and self.method.graph_launches and isinstance(self.clock, GpuClock):
            self.clock.synchronize()
            call()  # Whatever a first call sets up is then no part of the capture.
            self.clock.synchronize()
            call = self.clock.captured(call, 1, self.method.stream_per_rank)
        for seed in range(checks):
            self._fill(seed)
            call()
            self.clock.synchronize()
            wrong += self.arrays.count_wrong(seed, self.row.expected, self.op, wire, path)
        return sum(self.context.gather(wrong))

    def timer(self, loop: Loop, apart: bool = False, iterations: int | None = None) -> Timer:
        """Warm a loop up, and return its timer. A loop that is `apart` uses `rank_streams`."""
        apart = apart or self.method.stream_per_rank
        self.clock.synchronize()
        loop = self._with_writes(loop, apart)
        loop(self.method.warmups)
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
        return self.context.timings(
            timers, samples, lambda seed: next(turns)._fill(None if on_zeros else seed)
        )

    def _with_writes(self, loop: Loop, apart: bool) -> Loop:
        if not self.method.after_write:
            return loop
        inputs = [[x for x, _ in self.row.transfers(arrays)] for arrays in self.arrays.lists]
        return in_turn([*bind_writes(self.clock, inputs, apart), functools.partial(loop, 1)])

    def _given_lists(self) -> list[list[Array]]:
        return [list(map(self.context.as_given, arrays)) for arrays in self.arrays.lists]

    def _bind(
        self, name: str, operands: Sequence[Sequence[Array]], wire: str | None, path: str | None
    ) -> BoundCall:
        streams = None
        if self.method.stream_per_rank:
            assert isinstance(self.clock, GpuClock)
            streams = list(self.clock.rank_streams)
        arguments = () if self.row.has_norm else self.row.exchange.arguments(self.op)
        return self.context.bind(name, operands, *arguments, wire=wire, path=path, stream=streams)

    def _would_time_inf(self) -> bool:
        """Whether repeated sums would reach inf, which q8_0 alone encodes more slowly."""
        calls = self.iterations * (self.method.graph_launches + 1) + 1
        bits = 8 + calls * math.log2(self.context.size)
        is_growing = self.method.wire == "q8_0" and self.op == "sum"
        return is_growing and bits >= float_limits(numpy_dtype(self.dtype)).maxexp

    def _fill(self, seed: int | None) -> None:
        self.clock.synchronize()
        self.arrays.fill(seed, self.op)
        self.clock.synchronize()  # A graph is launched on one GPU's stream, and follows no other.


def _suitable_iterations(nbytes: int) -> int:
    return min(200, max(3, (256 << 20) // max(1, nbytes)))
