"""The benchmark of allreduce over a range of sizes. Every process runs this."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rich.console import Console
from rich.progress import Progress

from allreduce.backends.select import Algorithm
from allreduce.bench.baselines import Baseline, open_baseline
from allreduce.bench.context import BenchContext, describe_hardware
from allreduce.bench.patterns import room_for
from allreduce.bench.report import (
    BenchReport,
    Column,
    TextTable,
    baseline_cells,
    baseline_columns,
    describe_ratios,
)
from allreduce.bench.timers import SAMPLES
from allreduce.bench.trial import Trial, TrialCase, TrialMethod
from allreduce.comm.tuning import name_of
from allreduce.dtypes import ITEMSIZES
from allreduce.errors import SetupError

_COLUMNS = (
    Column("size", 12, "B"),
    Column("count", 12, "elements"),
    Column("type", 9),
    Column("redop", 6),
    Column("time", 10, "us"),
    Column("algbw", 8, "GB/s"),
    Column("busbw", 8, "GB/s"),
    Column("#wrong", 7),
    Column("path", 10),
)


@dataclass(frozen=True)
class Sweep:
    """What a sweep is to measure."""

    cases: list[TrialCase]
    method: TrialMethod
    checks: int  # Verified calls of each case.
    symmetric: bool  # Whether the arrays come from `pipe.empty`.
    baseline: str | None
    through_torch: bool

    def describe(self, context: BenchContext) -> str:
        method = self.method
        phrases = [
            self.through_torch and "torch.distributed.all_reduce",
            context.describe_path(),
            method.wire and f"wire {method.wire}",
            method.many and f"allreduce_many of {method.many} arrays",
            "graph replay" if method.graph_launches else "eager calls",
            "pipe.empty arrays" if self.symmetric else "ordinary arrays",
            f"median of {SAMPLES} on the slowest rank",
        ]
        return ", ".join(phrase for phrase in phrases if isinstance(phrase, str))


@dataclass(frozen=True)
class SweepRow:
    """The result of one case."""

    size: int  # In bytes, on each rank.
    count: int
    dtype: str
    op: str
    path: str
    time_us: float
    algbw: float  # In GB/s, as nccl-tests defines these two.
    busbw: float
    wrong: int | None  # Over all ranks; None if results were not checked.
    baseline_time_us: float | None = field(metadata={"key": "peer_time_us"})
    copy_engines: bool | None = None  # A file may leave it out.

    def cells(self) -> Sequence[object]:
        case = self.size, self.count, self.dtype, self.op
        figures = self.time_us, self.algbw, self.busbw, "N/A" if self.wrong is None else self.wrong
        algorithm = name_of(Algorithm(self.path, bool(self.copy_engines)))
        return *case, *figures, algorithm, *baseline_cells(self.baseline_time_us, self.time_us)


def run_sweep(
    context: BenchContext, sweep: Sweep, prints: bool, on_terminal: bool, note: str | None
) -> BenchReport[SweepRow]:
    """Verify and time each case. Collective.

    If this process `prints`, it shows the table, with `note` in its heading.
    """
    if context.default_choice().path == "mpi" and sweep.method.graph_launches:
        raise SetupError("-G cannot run: only the mpi path works here, and no graph can capture it")
    baseline = _open_baseline(context, sweep)
    report = BenchReport[SweepRow](
        "bench",
        context.size,
        describe_hardware(context),
        sweep.describe(context),
        baseline.description if baseline else None,
    )
    table = TextTable(*_COLUMNS, *baseline_columns(sweep.baseline, "us"))
    console = Console(quiet=not prints, force_terminal=on_terminal, soft_wrap=True)
    show = functools.partial(console.out, highlight=False)
    show(table.heading(report.title(), report.method, note, report.ratio_note()))
    # No refresh thread: it would disturb the timing.
    bar = Progress(
        console=console, auto_refresh=False, transient=True, disable=not (prints and on_terminal)
    )
    with bar:
        task = bar.add_task("measuring", total=len(sweep.cases))
        for row in _measure_cases(context, sweep, baseline):
            report.rows.append(row)
            show(table.line(row.cells()))
            bar.update(task, advance=1, refresh=True)
    show(_summary(report))
    return report


def _open_baseline(context: BenchContext, sweep: Sweep) -> Baseline | None:
    if sweep.baseline is None:
        return None
    if sweep.through_torch:
        from allreduce.bench.torch.context import open_sweep_baseline

        return open_sweep_baseline(sweep.baseline, context)
    return open_baseline(sweep.baseline, context)


def _measure_cases(
    context: BenchContext, sweep: Sweep, baseline: Baseline | None
) -> Iterator[SweepRow]:
    largest = max(case.size for case in sweep.cases)
    with context.clock() as clock:
        memory = context.allocate(room_for(largest, sweep.method.many or 1), sweep.symmetric)
        for case in sweep.cases:
            yield _measure(
                Trial(context, clock, sweep.method, memory, case), sweep.checks, baseline
            )


def _measure(trial: Trial, checks: int, baseline: Baseline | None) -> SweepRow:
    wrong = trial.count_wrong(checks)
    timers = [trial.timer(trial.call(trial.method.wire))]
    if baseline:
        timers.append(baseline.timer(trial))
    times = trial.race(timers, SAMPLES)
    algbw, ranks, choice = trial.nbytes / times[0] / 1e3, trial.context.size, trial.explain()
    return SweepRow(
        size=trial.size,
        count=trial.size // ITEMSIZES[trial.dtype],
        dtype=trial.dtype,
        op=trial.op,
        path=choice.path,
        time_us=times[0],
        algbw=algbw,
        busbw=algbw * 2 * (ranks - 1) / ranks,
        wrong=wrong if checks else None,
        baseline_time_us=times[1] if baseline else None,
        copy_engines=choice.copy_engines,
    )


def _summary(report: BenchReport[SweepRow]) -> str:
    rows, lines = report.rows, []
    if ratios := [row.baseline_time_us / row.time_us for row in rows if row.baseline_time_us]:
        lines.append(describe_ratios("ratio", ratios))
    if all(row.wrong is not None for row in rows):
        lines.append(report.verdict("elements"))
    return "\n".join(lines) or "# results were not checked"
