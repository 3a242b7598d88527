"""Makes a batch's calls one after another, with no synchronising, and then verifies them."""

import itertools
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from allreduce.bench.context import BenchContext
from allreduce.bench.patterns import PERIOD
from allreduce.bench.timers import Clock, GpuClock
from allreduce.diagnostics.soak.arena import Arena
from allreduce.diagnostics.soak.batch import Placed, lay_out
from allreduce.diagnostics.soak.calls import Call
from allreduce.diagnostics.soak.delays import Delays
from allreduce.diagnostics.soak.image import Mistake
from allreduce.diagnostics.soak.tapes import Tapes

# The shares of all batches.
_IN_EMPTY_MEMORY = 0.25
_ON_TWO_STREAMS = 0.25
_ALSO_REPLAYED = 0.05
_REPLAYS = 3


class Outcome(NamedTuple):
    calls: list[Call]
    launch: str
    symmetric: bool
    mistakes: list[Mistake]  # Of this process's ranks.


class Player:
    def __init__(
        self, context: BenchContext, clock: Clock, tapes: Tapes, room: int, seed: int
    ) -> None:
        """Collective."""
        self._context, self._clock, self._room = context, clock, room
        self._generator = random.Random(f"player {seed}")
        self._ordinary = Arena(context, tapes, room)
        self._symmetric = Arena(context, tapes, room, symmetric=True)
        self._delays = Delays(context, seed)
        self._side_stream = _side_stream(context) if context.on_gpu else None
        falls_back_to_mpi = context.default_choice().path == "mpi"
        self._never_captured = ("mpi", "auto") if falls_back_to_mpi else ("mpi",)

    def play(self, batches: Iterable[Sequence[Call]]) -> Generator[Outcome, None, None]:
        """Collective. Yield the outcome of each batch, and of each replay of one."""
        draw = self._generator.random
        for calls in batches:
            arena = self._symmetric if draw() < _IN_EMPTY_MEMORY else self._ordinary
            yield self._play_eagerly(arena, lay_out(calls, self._room))
            if isinstance(self._clock, GpuClock) and draw() < _ALSO_REPLAYED:
                capturable = (call for call in calls if call.kind.path not in self._never_captured)
                if batch := lay_out(capturable, self._room):
                    yield from self._replay(arena, batch, self._clock)

    def _play_eagerly(self, arena: Arena, batch: Sequence[Placed]) -> Outcome:
        launch, streams = "eager", [None]
        if self._side_stream is not None and self._generator.random() < _ON_TWO_STREAMS:
            launch, streams = "two streams", [None, self._side_stream]
        chosen = self._generator.choices(streams, k=len(batch))
        self._fill(arena, batch)
        make_calls(arena, batch, chosen, self._delays.sometimes)
        return self._verify(arena, batch, launch)

    def _replay(self, arena: Arena, batch: Sequence[Placed], clock: GpuClock) -> Iterator[Outcome]:
        replay = clock.captured(lambda: make_calls(arena, batch), 1)
        for _ in range(_REPLAYS):
            self._fill(arena, batch)
            self._delays.now()
            replay()
            yield self._verify(arena, batch, "graph")

    def _fill(self, arena: Arena, batch: Sequence[Placed]) -> None:
        arena.fill(batch, self._generator.choices(range(PERIOD), k=len(batch)))

    def _verify(self, arena: Arena, batch: Sequence[Placed], launch: str) -> Outcome:
        self._context.pipe.synchronize()
        calls = [placed.call for placed in batch]
        return Outcome(calls, launch, arena.symmetric, arena.find_mistakes(batch))


def make_calls(
    arena: Arena,
    batch: Sequence[Placed],
    streams: Sequence[Any] = (),
    before_each: Callable[[], None] = lambda: None,
) -> None:
    """`streams` has one for each call; by default they all take the current one."""
    methods = list(map(arena.bind, batch))  # First, so that the calls follow each other closely.
    handles = []
    for placed, method, stream in itertools.zip_longest(batch, methods, streams):
        before_each()
        result = method(stream=stream)
        if placed.call.kind.collective == "allreduce_async":
            handles.append(result)
    for handle in handles:
        handle.wait()


def _side_stream(context: BenchContext) -> Any:
    """Return a `stream` argument that names a new stream on each rank's GPU."""
    from cupy import cuda

    gpus = [rank.gpu.index for rank in context.ranks if rank.gpu]
    streams = {}
    for gpu in set(gpus):
        with cuda.Device(gpu):
            streams[gpu] = cuda.Stream(non_blocking=True)
    return [streams[gpu] for gpu in gpus] if context.is_local else streams[gpus[0]]
