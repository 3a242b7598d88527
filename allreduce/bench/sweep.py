"""The benchmark of the collectives over a range of sizes. Every process runs this."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rich.console import Console
from rich.progress import Progress

from allreduce.backends.select import Algorithm
from allreduce.bench.baselines import Baseline, open_baseline
from allreduce.bench.context import BenchContext, describe_hardware
from allreduce.bench.patterns import room_for
from allreduce.bench.report import (
    SPREAD_NOTE,
    BenchReport,
    Column,
    TextTable,
    baseline_cells,
    baseline_columns,
    describe_ratios,
    spread_cells,
    spread_columns,
)
from allreduce.bench.skew import STEPS
from allreduce.bench.trial import ScalarTrial, Trial, TrialCase, TrialMethod
from allreduce.comm.samples import MIN_TIME, SAMPLES
from allreduce.comm.tuning import has_calibrated, name_of
from allreduce.errors import SetupError

_COLUMNS = (
    Column("size", 12, "B"),
    Column("count", 12, "elements"),
    Column("type", 13),
    Column("redop", 6),
    Column("time", 10, "us"),
    Column("algbw", 8, "GB/s"),
    Column("busbw", 8, "GB/s"),
    Column("#wrong", 7),
    Column("path", 10),
)
_QUICKEST = Column("quickest", 40)
# NCCL reads its variables once, and a baseline changes some of them in its favour.
_CALIBRATED = "calibration started NCCL without a baseline's settings; run again to be fair"
_NO_OP = "none"  # As nccl-tests calls the op of a collective that reduces nothing.


@dataclass(frozen=True)
class Sweep:
    """What a sweep is to measure."""

    cases: list[TrialCase]  # Those of one collective stand together.
    method: TrialMethod
    checks: int  # Verified calls of each case.
    symmetric: bool  # Whether the arrays come from `pipe.empty`.
    baseline: str | None
    through_torch: bool  # Whether the calls are those of `torch.distributed`.
    tensors: bool  # Whether the pipeline's own methods are given PyTorch tensors.

    def describe(self, context: BenchContext) -> str:
        method, rows = self.method, {case.collective: case.row for case in self.cases}.values()
        has_library = self.baseline in ("nccl", "mpi", "best")
        library = "nccl" if self.baseline == "best" else self.baseline
        waited = "a future" if self.through_torch else "a handle"
        phrases = [
            self.through_torch and "torch.distributed.all_reduce",
            context.describe_path(),
            method.wire and f"wire {method.wire}",
            *(f"{row.name} of {method.many} arrays" for row in rows if row.is_list),
            *(f"{row.name} with a wait for {waited}" for row in rows if row.is_async),
            *(f"{row.name} with {STEPS} sets of counts in turn" for row in rows if row.is_skewed),
            *(
                f"{row.name} against {library}'s allreduce with our add and rms_norm"
                for row in rows
                if row.has_norm and has_library
            ),
            "graph replay" if method.graph_launches else "eager calls",
            method.after_write and "each after a write of its input, whose time is subtracted",
            method.stream_per_rank and "a stream for each rank",
            "pipe.empty arrays" if self.symmetric else "ordinary arrays",
            self.tensors and "as PyTorch tensors",
            f"median of {SAMPLES} on the slowest rank",
        ]
        return ", ".join(phrase for phrase in phrases if isinstance(phrase, str))


@dataclass(frozen=True)
class SweepRow:
    """The result of one case."""

    collective: str
    size: int  # In bytes, of a rank's largest array.
    count: int  # The elements of one rank's part, as NCCL counts.
    dtype: str
    op: str
    path: str
    time_us: float
    algbw: float  # In GB/s, as nccl-tests defines these two.
    busbw: float
    wrong: int | None  # Over all ranks; None if results were not checked.
    baseline_time_us: float | None = field(metadata={"key": "peer_time_us"})
    # A file may leave these out.
    copy_engines: bool | None = None
    spread: float | None = None  # As in `Timing`.
    baseline_spread: float | None = field(default=None, metadata={"key": "peer_spread"})
    # The quickest contender of a baseline that has several.
    baseline_call: str | None = field(default=None, metadata={"key": "peer_call"})

    def cells(self) -> Sequence[object]:
        case = self.size, self.count, self.dtype, self.op
        figures = self.time_us, self.algbw, self.busbw, "N/A" if self.wrong is None else self.wrong
        algorithm = name_of(Algorithm(self.path, bool(self.copy_engines)))
        baseline = baseline_cells(self.baseline_time_us, self.time_us)
        spreads = spread_cells(self.spread, self.baseline_spread)
        quickest = [self.baseline_call] if self.baseline_call else []
        return *case, *figures, algorithm, *baseline, *spreads, *quickest


def run_sweep(
    context: BenchContext, sweep: Sweep, prints: bool, on_terminal: bool, note: str | None
) -> BenchReport[SweepRow]:
    """Verify and time each case. Collective.

    If this process `prints`, it shows the table, with `note` in its heading.
    """
    if context.default_choice().uses_host and sweep.method.graph_launches:
        raise SetupError("-G cannot run: MPI carries the calls here, and no graph can capture it")
    cases = list(dict.fromkeys(case.fitted(context.size) for case in sweep.cases))
    room = max(
        room_for(case.layouts(context.size, sweep.method.many), case.dtype) for case in cases
    )
    console = Console(quiet=not prints, force_terminal=on_terminal, soft_wrap=True)
    show = functools.partial(console.out, highlight=False)
    # No refresh thread: it would disturb the timing.
    bar = Progress(
        console=console, auto_refresh=False, transient=True, disable=not (prints and on_terminal)
    )
    with _open_baseline(context, sweep, room) as baseline:
        report = BenchReport[SweepRow](
            "bench",
            context.size,
            describe_hardware(context),
            sweep.describe(context),
            baseline.description if baseline else None,
        )
        table = _table(sweep, baseline)
        notes = baseline.notes if baseline else ()
        caveat = _CALIBRATED if baseline and context.on_gpu and has_calibrated() else None
        comments = report.title(), report.method, note, caveat, report.ratio_note(), *notes
        show(table.heading(*comments, SPREAD_NOTE))
        told = len(notes)
        with bar:
            task = bar.add_task("measuring", total=len(cases))
            for row in _measure_cases(context, sweep, cases, room, baseline):
                if not report.rows or report.rows[-1].collective != row.collective:
                    show(f"# {row.collective}")
                for new_note in notes[told:]:
                    show(f"# {new_note}")
                told = len(notes)
                report.rows.append(row)
                show(table.line(row.cells()))
                bar.update(task, advance=1, refresh=True)
    if notes:
        report.details["peer_notes"] = "\n".join(notes)
    show(_summary(report))
    return report


@contextlib.contextmanager
def _open_baseline(context: BenchContext, sweep: Sweep, room: int) -> Iterator[Baseline | None]:
    if sweep.baseline is None:
        yield None
        return
    if sweep.through_torch:
        from allreduce.bench.torch.context import open_sweep_baseline

        baseline = open_sweep_baseline(sweep.baseline, context)
    else:
        baseline = open_baseline(sweep.baseline, context, room)
    # Not after other errors: its kernels may then still run, and NCCL may have been aborted.
    try:
        yield baseline
    except SetupError:
        if not context.first.monitor.fault():
            baseline.close()
        raise
    baseline.close()


def _table(sweep: Sweep, baseline: Baseline | None) -> TextTable:
    has_several = baseline and any(baseline.has_several(case.row) for case in sweep.cases)
    return TextTable(
        *_COLUMNS,
        *baseline_columns(sweep.baseline, "us"),
        *spread_columns("time", sweep.baseline),
        *([_QUICKEST] if has_several else []),
    )


def _measure_cases(
    context: BenchContext,
    sweep: Sweep,
    cases: Sequence[TrialCase],
    room: int,
    baseline: Baseline | None,
) -> Iterator[SweepRow]:
    with context.clock() as clock:
        memory = context.allocate(room, sweep.symmetric)
        for case in cases:
            kind = ScalarTrial if case.row.is_scalar else Trial
            yield _measure(kind(context, clock, sweep.method, memory, case), sweep.checks, baseline)


def _measure(trial: Trial, checks: int, baseline: Baseline | None) -> SweepRow:
    wrong = trial.count_wrong(checks)
    timer = trial.timer(trial.loop(trial.method.wire))
    contenders = baseline.contenders(trial) if baseline else {}
    ours, *others = trial.race([timer, *contenders.values()], SAMPLES)
    theirs, their_call = min(zip(others, contenders, strict=True), default=(None, None))
    algbw, movement, choice = trial.nbytes / ours.median / 1e3, trial.row.movement, trial.explain()
    return SweepRow(
        collective=trial.row.name,
        size=trial.size,
        count=trial.count,
        dtype=trial.dtype,
        op=trial.op if movement.reduces else _NO_OP,
        path=choice.path,
        time_us=ours.median,
        algbw=algbw,
        busbw=algbw * movement.bus_factor(trial.context.size),
        wrong=wrong if checks else None,
        baseline_time_us=theirs.median if theirs else None,
        copy_engines=choice.copy_engines,
        spread=ours.spread,
        baseline_spread=theirs.spread if theirs else None,
        baseline_call=their_call or None,
    )


def _summary(report: BenchReport[SweepRow]) -> str:
    lines = []
    for collective, rows in itertools.groupby(report.rows, lambda row: row.collective):
        ratios = []
        for row in rows:
            if MIN_TIME in (row.time_us, row.baseline_time_us):
                lines.append(
                    f"# {collective} of {row.size} B is lost in the noise; no mean counts it"
                )
            elif row.baseline_time_us:
                ratios.append(row.baseline_time_us / row.time_us)
        if ratios:
            lines.append(describe_ratios(f"ratio of {collective}", ratios))
    if all(row.wrong is not None for row in report.rows):
        lines.append(report.verdict("elements"))
    return "\n".join(lines) or "# results were not checked"
