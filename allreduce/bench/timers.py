"""Times a call, in microseconds. An untimed run comes first, which lines the ranks up."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

Call = Callable[[], object]
Timer = Callable[[], float]


class HostClock:
    def synchronize(self) -> None:
        """Calls on the CPU have ended when they return."""

    def timer(self, call: Call, iterations: int, graph_launches: int = 0) -> Timer:
        def measure() -> float:
            call()
            start = time.perf_counter()
            for _ in range(iterations):
                call()
            return (time.perf_counter() - start) * 1e6 / iterations

        return measure


class GpuClock:
    """Times from the first GPU's stream, which other streams fork from and join."""

    def __init__(self, gpus: Sequence[int], check: Call, stack: contextlib.ExitStack) -> None:
        """`gpus` has each rank's. Their streams are current until `stack` closes.

        `check` raises the pipeline's fault.
        """
        from cupy import cuda

        self._cuda = cuda
        self._check = check
        self._streams: list[Any] = []
        self._events: list[Any] = []
        for gpu in gpus:
            with cuda.Device(gpu):
                self._streams.append(cuda.Stream(non_blocking=True))
                self._events.append(cuda.Event(disable_timing=True))
        # Ranks that share a GPU share the stream of the first of them, as in a user's program.
        self._current = sorted(map(gpus.index, set(gpus)))
        for index in reversed(self._current):
            stack.enter_context(cuda.Device(gpus[index]))
            stack.enter_context(self._streams[index])
        self._main = self._streams[0]

    @property
    def rank_streams(self) -> Sequence[Any]:
        """A stream for each rank, for the calls that are timed `apart`."""
        return self._streams

    def synchronize(self) -> None:
        for stream in self._streams:
            stream.synchronize()
        self._check()

    def captured(self, call: Call, repeats: int, apart: bool = False) -> Call:
        """Return a call that launches a graph of these calls."""
        self._main.begin_capture()
        try:
            self._repeat(call, repeats, self._others(apart))
        finally:
            launch: Call = self._main.end_capture().launch
        return launch

    def timer(
        self, call: Call, iterations: int, graph_launches: int = 0, apart: bool = False
    ) -> Timer:
        """Time eager calls, or launches of a graph of `iterations` calls."""
        start, stop = self._cuda.Event(), self._cuda.Event()
        step, steps, calls = call, iterations, iterations
        others = self._others(apart)
        if graph_launches:
            step, steps, others = self.captured(call, iterations, apart), graph_launches, ()
            calls *= graph_launches

        def measure() -> float:
            self._repeat(step, 1, others)
            start.record(self._main)
            self._repeat(step, steps, others)
            stop.record(self._main)
            self.synchronize()
            return float(self._cuda.get_elapsed_time(start, stop)) * 1e3 / calls

        return measure

    def _others(self, apart: bool) -> Sequence[int]:
        """Return the indices of the streams that a call uses beside the first."""
        return range(1, len(self._streams)) if apart else self._current[1:]

    def _repeat(self, call: Call, repeats: int, others: Sequence[int]) -> None:
        for index in others:
            self._hold_up(index, 0)
        try:
            for _ in range(repeats):
                call()
        finally:  # Or a capture could not end, and its error would hide the call's.
            for index in others:
                self._hold_up(0, index)

    def _hold_up(self, waiting: int, awaited: int) -> None:
        self._events[awaited].record(self._streams[awaited])
        self._streams[waiting].wait_event(self._events[awaited])


Clock = HostClock | GpuClock


def race(timers: Sequence[Timer], turns: int) -> list[float]:
    """The contenders take turns, so that a drift of the machine touches all alike."""
    samples = [[timer() for timer in timers] for _ in range(turns)]
    return [statistics.median(times) for times in zip(*samples, strict=True)]


def suitable_iterations(nbytes: int) -> int:
    return min(200, max(3, (256 << 20) // max(1, nbytes)))
