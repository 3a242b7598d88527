"""Runs a soak: batch after batch of random calls, each batch verified before the next."""

import contextlib
import math
import random
import secrets
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allreduce.arrays import StreamLike
from allreduce.bench.context import BenchContext, describe_hardware
from allreduce.bench.patterns import PERIOD
from allreduce.bench.timers import Clock, GpuClock
from allreduce.diagnostics.soak.arena import (
    Arena,
    Mistake,
    PlacedCall,
    SoakPatterns,
    lay_out,
    make_calls,
    room_for,
)
from allreduce.diagnostics.soak.calls import (
    CallKind,
    SoakCall,
    draw_batches,
    draw_kinds,
    find_paths,
)
from allreduce.diagnostics.soak.kernels import load_kernels
from allreduce.diagnostics.soak.report import LeakDetector, SoakReport

# On a GPU each kind of call needs about two kernels compiled, so a seed takes only some kinds.
_GPU_KINDS = 100
_CPU_KINDS = 1000
_PROGRESS_SECONDS = 10

# The fractions of all batches that run in each special manner.
_IN_SYMMETRIC_MEMORY = 0.25
_ON_TWO_STREAMS = 0.25
_ALSO_REPLAYED = 0.05  # As a CUDA graph.
_REPLAYS = 3

_DELAY_CHANCE = 1 / 64  # For each call.
_MIN_DELAY_SECONDS, _MAX_DELAY_SECONDS = 1e-6, 1e-3
_MIN_SLEEP_SECONDS = 1e-4  # A shorter one would overshoot.
_SCRATCH_BYTES = 64 << 20  # Clearing them keeps a GPU's stream busy for tens of microseconds.
_MAX_CLEARINGS = 4


@dataclass(frozen=True)
class Soak:
    """The settings of a soak, which ends after `seconds`, `calls` or the first wrong batch."""

    reductions: Sequence[tuple[str, str]]  # Dtype and op.
    sizes: tuple[int, int]  # The smallest and the largest, in bytes.
    seconds: float = math.inf
    calls: float = math.inf
    seed: int | None = None
    only_auto: bool = False  # Else a pipeline whose path is auto takes every path.


class BatchOutcome(NamedTuple):
    """How a batch was run, and what was wrong afterwards."""

    calls: list[SoakCall]
    launch: str  # "eager", "two streams" or "graph".
    symmetric: bool
    mistakes: list[Mistake]  # Of this process's ranks.


class RandomDelays:
    """Random delays of one process, which make the ranks arrive at different times."""

    def __init__(self, context: BenchContext, seed: int) -> None:
        """Allocate what a delay on the GPU clears. Collective."""
        self._generator = random.Random(f"delays {seed} {context.first.bootstrap.rank}")
        self._scratch = context.allocate(_SCRATCH_BYTES)[0] if context.on_gpu else None

    def sometimes(self) -> None:
        if self._generator.random() < _DELAY_CHANCE:
            self.now()

    def now(self) -> None:
        """Delay the host, or the current stream."""
        generator = self._generator
        if self._scratch is not None and generator.random() < 0.5:
            for _ in range(generator.randint(1, _MAX_CLEARINGS)):
                self._scratch.data.memset_async(0, _SCRATCH_BYTES)
            return
        ratio = _MAX_DELAY_SECONDS / _MIN_DELAY_SECONDS
        seconds = _MIN_DELAY_SECONDS * ratio ** generator.random()
        end = time.perf_counter() + seconds
        if seconds >= _MIN_SLEEP_SECONDS:
            time.sleep(seconds)
        while time.perf_counter() < end:
            pass


class BatchRunner:
    """Runs batches eagerly, on two streams or as graphs, and verifies them, on all ranks alike."""

    def __init__(
        self, context: BenchContext, clock: Clock, patterns: SoakPatterns, capacity: int, seed: int
    ) -> None:
        self._context, self._clock, self._capacity = context, clock, capacity
        self._generator = random.Random(f"player {seed}")  # The text decides what a seed gives.
        self._ordinary = Arena(context, patterns, capacity)
        self._symmetric = Arena(context, patterns, capacity, symmetric=True)
        self._delays = RandomDelays(context, seed)
        self._side_stream = _side_stream(context) if context.on_gpu else None
        falls_back_to_mpi = context.default_choice().uses_host
        self._never_captured = ("mpi", "auto", "hierarchical") if falls_back_to_mpi else ("mpi",)

    def run(self, batches: Iterable[Sequence[SoakCall]]) -> Generator[BatchOutcome, None, None]:
        """Yield the outcome of each batch, and of each replay of one."""
        draw = self._generator.random
        for calls in batches:
            arena = self._symmetric if draw() < _IN_SYMMETRIC_MEMORY else self._ordinary
            yield self._run_eagerly(arena, lay_out(calls, self._capacity))
            if isinstance(self._clock, GpuClock) and draw() < _ALSO_REPLAYED:
                capturable = (call for call in calls if call.kind.path not in self._never_captured)
                if batch := lay_out(capturable, self._capacity):
                    yield from self._replay(arena, batch, self._clock)

    def _run_eagerly(self, arena: Arena, batch: Sequence[PlacedCall]) -> BatchOutcome:
        launch, streams = "eager", [None]
        if self._side_stream is not None and self._generator.random() < _ON_TWO_STREAMS:
            launch, streams = "two streams", [None, self._side_stream]
        chosen = self._generator.choices(streams, k=len(batch))
        self._fill(arena, batch)
        make_calls(arena, batch, chosen, self._delays.sometimes)
        return self._verify(arena, batch, launch)

    def _replay(
        self, arena: Arena, batch: Sequence[PlacedCall], clock: GpuClock
    ) -> Iterator[BatchOutcome]:
        replay = clock.captured(lambda: make_calls(arena, batch), 1)
        for _ in range(_REPLAYS):
            self._fill(arena, batch)
            self._delays.now()
            replay()
            yield self._verify(arena, batch, "graph")

    def _fill(self, arena: Arena, batch: Sequence[PlacedCall]) -> None:
        arena.fill(batch, self._generator.choices(range(PERIOD), k=len(batch)))

    def _verify(self, arena: Arena, batch: Sequence[PlacedCall], launch: str) -> BatchOutcome:
        self._context.pipe.synchronize()
        calls = [placed.call for placed in batch]
        return BatchOutcome(calls, launch, arena.symmetric, arena.find_mistakes(batch))


def _side_stream(context: BenchContext) -> StreamLike:
    """Return a `stream` argument that names a new stream on each rank's GPU."""
    from cupy import cuda

    gpus = [rank.gpu.index for rank in context.ranks if rank.gpu]
    streams = {}
    for gpu in set(gpus):
        with cuda.Device(gpu):
            streams[gpu] = cuda.Stream(non_blocking=True)
    return [streams[gpu] for gpu in gpus] if context.is_local else streams[gpus[0]]


def run_soak(context: BenchContext, soak: Soak, show: Callable[[str], None]) -> SoakReport:
    """Run a soak, and give `show` its heading and its lines of progress. Collective."""
    seed = context.gather(secrets.randbits(32) if soak.seed is None else soak.seed)[0]
    generator = random.Random(seed)
    paths, nccl_problem = (["auto"], None) if soak.only_auto else find_paths(context)
    kinds = draw_kinds(
        generator, paths, soak.reductions, _GPU_KINDS if context.on_gpu else _CPU_KINDS
    )
    report = SoakReport(
        seed, context.size, describe_hardware(context), _describe(context, soak, kinds)
    )
    show(report.heading())
    if nccl_problem:
        show(f"# nccl is left out: {nccl_problem}")
    if context.on_gpu:
        show("# loading kernels, and compiling those that are new to this machine")
        load_kernels(context, kinds, soak.sizes)
    patterns = SoakPatterns(seed, context.size, kinds)
    with context.clock() as clock:
        runner = BatchRunner(context, clock, patterns, room_for(soak.sizes[1]), seed)
        outcomes = runner.run(draw_batches(generator, kinds, soak.sizes, context.size))
        with contextlib.closing(outcomes):  # Its graph must not outlive the pipeline.
            _run_to_end(context, soak, outcomes, report, show)
    return report


def _run_to_end(
    context: BenchContext,
    soak: Soak,
    outcomes: Iterator[BatchOutcome],
    report: SoakReport,
    show: Callable[[str], None],
) -> None:
    """Record outcomes and show progress, until the soak is over."""
    leaks, start, shown = LeakDetector(context), time.monotonic(), 0.0
    while not report.wrong and report.seconds < soak.seconds and report.calls < soak.calls:
        _record(context, report, next(outcomes), start)
        leaks.note_batch()
        if report.seconds >= shown + _PROGRESS_SECONDS:
            show(report.progress())
            shown += _PROGRESS_SECONDS
    report.resources = leaks.worst_trends()


def _record(context: BenchContext, report: SoakReport, outcome: BatchOutcome, start: float) -> None:
    """Add a batch to the report. Collective.

    All ranks go by rank 0's clock, and hear of any mistake, so they end together.
    """
    news = context.gather((time.monotonic() - start, outcome.mistakes))
    report.seconds = news[0][0]
    if mistakes := [Mistake(*fields) for _, each in news for fields in each]:
        first = min(mistakes)
        memory = "pipe.empty" if outcome.symmetric else "ordinary"
        report.wrong = len({mistake.position for mistake in mistakes})
        report.first_wrong = (
            f"call {report.calls + first.position + 1} ({outcome.launch}, {memory} memory), "
            f"{outcome.calls[first.position]}: on rank {first.rank}, {first.text}"
        )
    report.count(outcome.calls, outcome.launch)


def _describe(context: BenchContext, soak: Soak, kinds: Sequence[CallKind]) -> str:
    def listed(field: str) -> str:
        return ",".join(sorted({getattr(kind, field) for kind in kinds} - {None}))

    choice, (low, high) = context.default_choice(), soak.sizes
    transport = choice.transport or f"of {choice.path}"
    return (
        f"{low} to {high} bytes; types {listed('dtype')}; ops {listed('op')}; "
        f"paths {listed('path')}; transport {transport}"
    )
