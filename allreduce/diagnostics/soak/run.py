"""Runs a soak. Every process runs this."""

import contextlib
import math
import random
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from allreduce.bench.context import BenchContext
from allreduce.bench.sweep import describe_hardware
from allreduce.diagnostics.soak.batch import room_for
from allreduce.diagnostics.soak.calls import Kind, draw_kinds
from allreduce.diagnostics.soak.image import Mistake
from allreduce.diagnostics.soak.kernels import load_kernels
from allreduce.diagnostics.soak.player import Outcome, Player
from allreduce.diagnostics.soak.report import Report
from allreduce.diagnostics.soak.resources import Watch
from allreduce.diagnostics.soak.schedule import draw_batches
from allreduce.diagnostics.soak.tapes import Tapes
from allreduce.diagnostics.soak.ways import find_ways

# On a GPU each kind of call needs about two kernels compiled, so a seed takes only some kinds.
_GPU_KINDS = 100
_CPU_KINDS = 1000
_PROGRESS_SECONDS = 10


@dataclass(frozen=True)
class Soak:
    """It ends after `seconds`, or after `calls`, or at the first batch with a mistake."""

    reductions: Sequence[tuple[str, str]]  # Dtype and op.
    sizes: tuple[int, int]  # The smallest and the largest, in bytes.
    seconds: float = math.inf
    calls: float = math.inf
    seed: int | None = None
    only_auto: bool = False  # Else a pipeline whose path is auto takes every path.


def run_soak(context: BenchContext, soak: Soak, show: Callable[[str], None]) -> Report:
    """Collective. `show` is given the heading, and the lines of progress."""
    seed = context.gather(secrets.randbits(32) if soak.seed is None else soak.seed)[0]
    generator = random.Random(seed)
    ways, nccl_problem = find_ways(context, soak.only_auto)
    kinds = draw_kinds(
        generator, ways, soak.reductions, _GPU_KINDS if context.on_gpu else _CPU_KINDS
    )
    report = Report(seed, context.size, describe_hardware(context), _describe(context, soak, kinds))
    show(report.heading())
    if nccl_problem:
        show(f"# nccl is left out: {nccl_problem}")
    if context.on_gpu:
        show("# loading kernels, and compiling those that are new to this machine")
        load_kernels(context, kinds, soak.sizes)
    tapes = Tapes(seed, context.size, kinds)
    with context.clock() as clock:
        player = Player(context, clock, tapes, room_for(soak.sizes[1]), seed)
        outcomes = player.play(draw_batches(generator, kinds, soak.sizes, context.size))
        with contextlib.closing(outcomes):  # Its graph must not outlive the pipeline.
            _follow(context, soak, outcomes, report, show)
    return report


def _follow(
    context: BenchContext,
    soak: Soak,
    outcomes: Iterator[Outcome],
    report: Report,
    show: Callable[[str], None],
) -> None:
    watch, start, shown = Watch(context), time.monotonic(), 0.0
    while not report.wrong and report.seconds < soak.seconds and report.calls < soak.calls:
        _record(context, report, next(outcomes), start)
        watch.note_batch()
        if report.seconds >= shown + _PROGRESS_SECONDS:
            show(report.progress())
            shown += _PROGRESS_SECONDS
    report.resources = watch.worst_trends()


def _record(context: BenchContext, report: Report, outcome: Outcome, start: float) -> None:
    """Collective. All ranks go by rank 0's clock, and hear of any mistake, so they end together."""
    news = context.gather((time.monotonic() - start, outcome.mistakes))
    report.seconds = news[0][0]
    if mistakes := [Mistake(*fields) for _, each in news for fields in each]:
        place, rank, text = min(mistakes)
        memory = "pipe.empty" if outcome.symmetric else "ordinary"
        report.wrong = len({mistake.place for mistake in mistakes})
        report.first_wrong = (
            f"call {report.calls + place + 1} ({outcome.launch}, {memory} memory), "
            f"{outcome.calls[place]}: on rank {rank}, {text}"
        )
    report.count(outcome.calls, outcome.launch)


def _describe(context: BenchContext, soak: Soak, kinds: Sequence[Kind]) -> str:
    def listed(field: str) -> str:
        return ",".join(sorted({getattr(kind, field) for kind in kinds} - {None}))

    choice, (low, high) = context.default_choice(), soak.sizes
    transport = choice.transport or f"of {choice.path}"
    return (
        f"{low} to {high} bytes; types {listed('dtype')}; ops {listed('op')}; "
        f"paths {listed('path')}; transport {transport}"
    )
