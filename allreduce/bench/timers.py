"""The clocks that time a loop of calls on the CPU or a GPU."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from allreduce.comm.samples import Timer

if TYPE_CHECKING:
    import cupy

BoundCall = Callable[[], Any]  # A call with its arguments built in.
# Does what is timed, so many times. It is one Python frame for them all: a frame for each would
# be a tenth of the quickest calls.
Loop = Callable[[int], None]


def in_turn(calls: Sequence[BoundCall]) -> Loop:
    """Return a loop that makes all these calls each time."""

    def loop(repeats: int) -> None:
        for call in itertools.islice(itertools.cycle(calls), repeats * len(calls)):
            call()

    return loop


def in_cycle(steps: Sequence[Sequence[BoundCall]]) -> Loop:
    """Return a loop that makes the calls of the next step each time. It goes on where it ended."""
    if len(steps) == 1:
        return in_turn(steps[0])
    upcoming = itertools.cycle(steps)

    def loop(repeats: int) -> None:
        for call in itertools.chain.from_iterable(itertools.islice(upcoming, repeats)):
            call()

    return loop


class CpuClock:
    """Times calls on NumPy arrays. Its methods are those of `GpuClock`."""

    gpu: int | None = None
    array_module: Any = np

    def synchronize(self) -> None:
        """Do nothing: calls on the CPU have ended when they return."""

    def replayed(self, call: BoundCall) -> BoundCall:
        """Return the call itself: the CPU has no graphs."""
        return call

    def free_cached_memory(self) -> None:
        """Do nothing: NumPy keeps no freed memory."""

    def timer(
        self, loop: Loop, iterations: int, graph_launches: int = 0, apart: bool = False
    ) -> Timer:
        def measure() -> float:
            loop(1)
            start = time.perf_counter()
            loop(iterations)
            return (time.perf_counter() - start) * 1e6 / iterations

        return measure


class GpuClock:
    """Times calls with CUDA events on the first rank's stream, which the others fork and join."""

    def __init__(self, gpus: Sequence[int], check: BoundCall, stack: contextlib.ExitStack) -> None:
        """Make a stream on each rank's GPU. They are current until `stack` closes.

        `check` raises the pipeline's fault.
        """
        import cupy

        self.gpu = gpus[0]
        self.array_module: Any = cupy
        self._cuda = cuda = cupy.cuda
        self._check = check
        self._streams: list[cupy.cuda.Stream] = []
        self._events: list[cupy.cuda.Event] = []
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
    def rank_streams(self) -> Sequence["cupy.cuda.Stream"]:
        """A stream for each rank, for the calls that are timed `apart`."""
        return self._streams

    def synchronize(self) -> None:
        for stream in self._streams:
            stream.synchronize()
        self._check()

    def captured(self, call: BoundCall, repeats: int, apart: bool = False) -> BoundCall:
        """Return a call that launches a graph of these calls."""
        self._main.begin_capture()
        try:
            self._repeat(in_turn([call]), repeats, self._others(apart))
        finally:
            launch: BoundCall = self._main.end_capture().launch
        return launch

    def replayed(self, call: BoundCall) -> BoundCall:
        """Return a call that launches a graph of this one call."""
        return self.captured(call, 1)

    def free_cached_memory(self) -> None:
        self.synchronize()
        self.array_module.get_default_memory_pool().free_all_blocks()

    def timer(
        self, loop: Loop, iterations: int, graph_launches: int = 0, apart: bool = False
    ) -> Timer:
        """Return a timer of eager calls, or of launches of a graph of `iterations` calls.

        An untimed run comes first in each sample, which lines the ranks up.
        """
        start, stop = self._cuda.Event(), self._cuda.Event()
        timed, repeats, calls = loop, iterations, iterations
        others = self._others(apart)
        if graph_launches:
            launch = self.captured(functools.partial(loop, iterations), 1, apart)
            timed, repeats, others = in_turn([launch]), graph_launches, ()
            calls *= graph_launches

        def measure() -> float:
            self._repeat(timed, 1, others)
            start.record(self._main)
            self._repeat(timed, repeats, others)
            stop.record(self._main)
            self.synchronize()
            return float(self._cuda.get_elapsed_time(start, stop)) * 1e3 / calls

        return measure

    def _others(self, apart: bool) -> Sequence[int]:
        """Return the indices of the streams that a call uses beside the first."""
        return range(1, len(self._streams)) if apart else self._current[1:]

    def _repeat(self, loop: Loop, repeats: int, others: Sequence[int]) -> None:
        for index in others:
            self._wait_for(index, 0)
        try:
            loop(repeats)
        finally:  # Or a capture could not end, and its error would hide the call's.
            for index in others:
                self._wait_for(0, index)

    def _wait_for(self, waiting: int, awaited: int) -> None:
        self._events[awaited].record(self._streams[awaited])
        self._streams[waiting].wait_event(self._events[awaited])


Clock = CpuClock | GpuClock


@contextlib.contextmanager
def open_clock(gpus: Sequence[int], check: BoundCall = lambda: None) -> Iterator[Clock]:
    """Yield the clock of these GPUs, or with none the CPU's.

    Inside, each GPU's current stream is one that can be captured.
    """
    with contextlib.ExitStack() as stack:
        yield GpuClock(gpus, check, stack) if gpus else CpuClock()
