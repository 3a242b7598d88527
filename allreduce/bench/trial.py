"""One size, type and op: its arrays, our call on them, and how calls are checked and timed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from allreduce.backends.select import Choice
from allreduce.bench.context import BenchContext
from allreduce.bench.data import Data
from allreduce.bench.timers import Call, Clock, GpuClock, Timer, suitable_iterations
from allreduce.devices.parameter import MAX_LISTED_ARRAYS
from allreduce.dtypes import float_limits, numpy_dtype


@dataclass(frozen=True)
class Method:
    iterations: int | None = None  # None suits them to the size.
    warmups: int = 5
    graph_launches: int = 0
    wire: str | None = None
    many: int | None = None  # The arrays of an `allreduce_many`.


class Trial:
    """Its methods are collective."""

    def __init__(
        self,
        context: BenchContext,
        clock: Clock,
        method: Method,
        memory: Sequence[Any],
        case: tuple[str, str, int],
    ) -> None:
        """`case` is the dtype, the op, and the size of an array in bytes."""
        self.context, self.clock, self.method = context, clock, method
        self.dtype, self.op, self.size = case
        self.data = Data(context, memory, self.size, self.dtype, method.many or 1)
        self.nbytes = self.size * (method.many or 1)
        self.iterations = method.iterations or suitable_iterations(self.nbytes)
        # A list's way is that of one array as large as its first launch.
        launched = self.size * min(method.many or 1, MAX_LISTED_ARRAYS)
        self._model = memory[0][:launched].view(numpy_dtype(self.dtype))

    def explain(self, path: str | None = None) -> Choice:
        return self.context.pipe.explain(self._model, self.op, wire=self.method.wire, path=path)

    def call(self, wire: str | None, path: str | None = None) -> Call:
        if self.method.many:
            return self.context.bind(
                "allreduce_many", self.data.lists, self.op, wire=wire, path=path
            )
        return self.single_calls(wire, path)[0]

    def single_calls(self, wire: str | None, path: str | None = None) -> list[Call]:
        return [
            self.context.bind("allreduce", arrays, self.op, wire=wire, path=path)
            for arrays in zip(*self.data.lists, strict=True)
        ]

    def count_wrong(self, checks: int, path: str | None = None) -> int:
        """Make some verified calls, and return the wrong elements of all ranks."""
        wire, wrong = self.method.wire, 0
        call, taken = self.call(wire, path), self.explain(path).path
        if checks and self.method.graph_launches and isinstance(self.clock, GpuClock):
            call()  # Whatever a first call sets up is then no part of the capture.
            call = self.clock.captured(call, 1)
        for seed in range(checks):
            self._fill(seed)
            call()
            self.clock.synchronize()
            wrong += self.data.count_wrong(seed, self.op, wire, taken)
        return sum(self.context.gather(wrong))

    def timer(self, call: Call, apart: bool = False) -> Timer:
        """`apart`: the call uses the clock's `rank_streams`."""
        self.clock.synchronize()
        for _ in range(self.method.warmups):
            call()
        self.clock.synchronize()
        if isinstance(self.clock, GpuClock):
            return self.clock.timer(call, self.iterations, self.method.graph_launches, apart)
        return self.clock.timer(call, self.iterations)

    def race(self, timers: Sequence[Timer], samples: int) -> list[float]:
        """Return each timer's median, on the slowest rank."""
        on_zeros = self._would_time_inf()
        return self.context.race(
            timers, samples, lambda seed: self._fill(None if on_zeros else seed)
        )

    def _would_time_inf(self) -> bool:
        """Repeated sums reach inf, which q8_0 alone treats apart, and more slowly."""
        calls = self.iterations * (self.method.graph_launches + 1) + 1
        bits = 8 + calls * math.log2(self.context.size)
        is_growing = self.method.wire == "q8_0" and self.op == "sum"
        return is_growing and bits >= float_limits(numpy_dtype(self.dtype)).maxexp

    def _fill(self, seed: int | None) -> None:
        self.clock.synchronize()
        self.data.fill(seed)
        self.clock.synchronize()  # A graph is launched on one GPU's stream, and follows no other.
