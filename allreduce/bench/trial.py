"""Verifies and times an allreduce of one dtype, op and size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allreduce.arrays import Array
from allreduce.backends.call import Choice
from allreduce.bench.context import BenchContext
from allreduce.bench.patterns import PatternArrays
from allreduce.bench.timers import BoundCall, Clock, GpuClock, Timer
from allreduce.devices.parameter import MAX_LISTED_ARRAYS
from allreduce.dtypes import float_limits, numpy_dtype


class TrialCase(NamedTuple):
    dtype: str
    op: str
    size: int  # Of an array, in bytes.


@dataclass(frozen=True)
class TrialMethod:
    """How a trial's calls are made and timed."""

    iterations: int | None = None  # None suits them to the size.
    warmups: int = 5
    graph_launches: int = 0
    wire: str | None = None
    many: int | None = None  # The arrays of an `allreduce_many`.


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
        self.context, self.clock, self.method = context, clock, method
        self.dtype, self.op, self.size = case.dtype, case.op, case.size
        self.arrays = PatternArrays(context, memory, self.size, self.dtype, method.many or 1)
        self.nbytes = self.size * (method.many or 1)
        self.iterations = method.iterations or _suitable_iterations(self.nbytes)
        # A list's path is that of one array as large as its first launch.
        launched = self.size * min(method.many or 1, MAX_LISTED_ARRAYS)
        self._example = memory[0][:launched].view(numpy_dtype(self.dtype))

    def explain(self, path: str | None = None) -> Choice:
        return self.context.pipe.explain(self._example, self.op, wire=self.method.wire, path=path)

    def call(self, wire: str | None, path: str | None = None) -> BoundCall:
        """Return our call: an allreduce, or an `allreduce_many` of the lists."""
        if self.method.many:
            return self.context.bind(
                "allreduce_many", self.arrays.lists, self.op, wire=wire, path=path
            )
        return self.single_calls(wire, path)[0]

    def single_calls(self, wire: str | None, path: str | None = None) -> list[BoundCall]:
        """Return an allreduce for each array of the lists."""
        return [
            self.context.bind("allreduce", arrays, self.op, wire=wire, path=path)
            for arrays in zip(*self.arrays.lists, strict=True)
        ]

    def count_wrong(self, checks: int, path: str | None = None) -> int:
        """Make some verified calls, and return the wrong elements of all ranks."""
        wire, wrong = self.method.wire, 0
        call, taken = self.call(wire, path), self.explain(path).path
        if checks and self.method.graph_launches and isinstance(self.clock, GpuClock):
            call()  # Whatever a first call sets up is then no part of the capture.
            call = self.clock.replayed(call)
        for seed in range(checks):
            self._fill(seed)
            call()
            self.clock.synchronize()
            wrong += self.arrays.count_wrong(seed, self.op, wire, taken)
        return sum(self.context.gather(wrong))

    def timer(self, call: BoundCall, apart: bool = False) -> Timer:
        """Warm a call up, and return its timer. A call that is `apart` uses `rank_streams`."""
        self.clock.synchronize()
        for _ in range(self.method.warmups):
            call()
        self.clock.synchronize()
        return self.clock.timer(call, self.iterations, self.method.graph_launches, apart)

    def race(self, timers: Sequence[Timer], samples: int) -> list[float]:
        """Return each timer's median on the slowest rank, with fresh values in each timing."""
        on_zeros = self._would_time_inf()
        return self.context.race(
            timers, samples, lambda seed: self._fill(None if on_zeros else seed)
        )

    def _would_time_inf(self) -> bool:
        """Whether repeated sums would reach inf, which q8_0 alone encodes more slowly."""
        calls = self.iterations * (self.method.graph_launches + 1) + 1
        bits = 8 + calls * math.log2(self.context.size)
        is_growing = self.method.wire == "q8_0" and self.op == "sum"
        return is_growing and bits >= float_limits(numpy_dtype(self.dtype)).maxexp

    def _fill(self, seed: int | None) -> None:
        self.clock.synchronize()
        self.arrays.fill(seed)
        self.clock.synchronize()  # A graph is launched on one GPU's stream, and follows no other.


def _suitable_iterations(nbytes: int) -> int:
    return min(200, max(3, (256 << 20) // max(1, nbytes)))
