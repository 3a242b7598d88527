"""Times the ops against a plain copy and against PyTorch, and checks their results."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from allreduce.arrays import Array, ceil_div
from allreduce.bench.context import BenchContext
from allreduce.bench.ops.cases import OpCase
from allreduce.bench.ops.comparisons import (
    COMPARISON_TABLE,
    ComparisonRow,
    compare_compiled,
    compare_rmsnorm,
)
from allreduce.bench.ops.workloads import (
    WORKLOADS,
    OperandMaker,
    OperandSpec,
    Workload,
    is_right,
    poison,
)
from allreduce.bench.report import (
    SPREAD_NOTE,
    BenchReport,
    Column,
    Show,
    TextTable,
    baseline_cells,
    check_cell,
    spread_cells,
    spread_columns,
)
from allreduce.bench.timers import BoundCall, Clock, GpuClock, in_turn, open_clock
from allreduce.bootstrap.world import launcher_and_size
from allreduce.comm.samples import SAMPLES, Timer, race
from allreduce.comm.tuning import processor_name
from allreduce.errors import SetupError
from allreduce.launcher.job import run_job
from allreduce.launcher.mpirun import find_library

if TYPE_CHECKING:
    from allreduce.bench.ops.baseline import TorchBaseline

# The copies of a workload's arrays, which successive calls take in turn.
Rotation = Sequence[Sequence[Array]]

_GPU_ROTATION_BYTES = 256 << 20  # Five times the L2 of an H100.
_MAX_CALLS = 128  # In a timing, unless more are asked for; so the most copies too.
_ROTATIONS_OF_TRAFFIC = 16  # 4 GiB on a GPU: over a millisecond, which hides a graph's launch.
_RMSNORM_RANKS = (2, 4)

_COLUMNS = (
    Column("op", 11),
    Column("type", 8),
    Column("format", 6),
    Column("shape", 19),
    Column("time", 9, "us"),
    Column("speed", 7, "GB/s", decimals=1),
    Column("copy", 6, "%", decimals=1),
    Column("check", 5),
    *spread_columns("time"),
)
_BASELINE_COLUMNS = (
    Column("torch", 9, "us"),
    Column("ratio", 6),
    *spread_columns("torch"),
    Column("call", 0),
)


@dataclass(frozen=True)
class OpsBench:
    """What the benchmark is to time."""

    cases: list[OpCase]
    comparisons: list[str]  # Keys of `cases.COMPARISONS`.
    on_gpu: bool
    size: int  # Of an array, in bytes; on the CPU also of the rotation and the plain copy.
    iterations: int | None
    eager: bool  # Whether a GPU's calls come from Python, and not from a graph.
    tensors: bool  # Whether ours are given PyTorch tensors too.


@dataclass(frozen=True)
class OpRow:
    """The result of one case."""

    op: str
    dtype: str
    format: str | None
    shape: tuple[int, ...]
    bytes: int  # Each input read once, and the result written once.
    time_us: float
    gbps: float
    percent_of_copy: float
    wrong: bool
    baseline_time_us: float | None = field(metadata={"key": "peer_time_us"})
    baseline_call: str | None = field(metadata={"key": "peer_call"})  # PyTorch's quickest.
    spread: float  # As in `Timing`.
    baseline_spread: float | None = field(metadata={"key": "peer_spread"})

    def cells(self) -> Sequence[object]:
        case = self.op, self.dtype, self.format or "-", "x".join(map(str, self.shape))
        figures = self.time_us, self.gbps, self.percent_of_copy
        ours = *case, *figures, check_cell(self.wrong), *spread_cells(self.spread)
        if self.baseline_time_us is None:
            return ours
        baseline = baseline_cells(self.baseline_time_us, self.time_us)
        return *ours, *baseline, *spread_cells(self.baseline_spread), self.baseline_call


def run_ops(bench: OpsBench, show: Show) -> BenchReport[OpRow]:
    """Time and verify each case and comparison, and show their tables."""
    comparisons: list[ComparisonRow] = []

    def add_comparisons(rows: Iterable[ComparisonRow]) -> None:
        for row in rows:
            comparisons.append(row)
            show(COMPARISON_TABLE.line(row.cells()))

    with _open_op_timer(bench) as timer:
        report = _time_cases(timer, bench, show)
        if bench.comparisons:
            show(COMPARISON_TABLE.heading(None if bench.cases else SPREAD_NOTE))
        if "compile" in bench.comparisons:
            add_comparisons(compare_compiled(timer.clock, bench.size, bench.iterations))
            timer.clock.free_cached_memory()
    if "allreduce_rmsnorm" in bench.comparisons:
        for ranks in _RMSNORM_RANKS:
            add_comparisons(_compare_rmsnorm_in_job(bench, ranks, show))
    report.more_tables["comparisons"] = comparisons
    show(report.verdict("cases"))
    return report


def _time_cases(timer: "OpTimer", bench: OpsBench, show: Show) -> BenchReport[OpRow]:
    calls = "graph replay" if bench.on_gpu and not bench.eager else "eager calls"
    if bench.tensors:
        calls += " on PyTorch tensors"
    report = BenchReport[OpRow](
        "ops",
        1,
        _describe_device(timer.clock),
        f"{calls}, inputs in rotation, median of {SAMPLES}",
        timer.baseline.description if timer.baseline else None,
        details={"copy_gbps": timer.copy_gbps, "copy_spread": timer.copy_spread},
    )
    table = TextTable(*_COLUMNS, *(_BASELINE_COLUMNS if timer.baseline else ()))
    show(f"# allreduce bench --ops on {report.hardware}")
    if bench.cases:
        ceiling = (
            f"copy ceiling: {timer.copy_gbps:.1f} GB/s ±{timer.copy_spread:.1%}, read and written"
        )
        baseline = report.ratio_note() or f"no baseline: {_why_no_baseline(bench.on_gpu)}"
        show(table.heading(report.method, ceiling, baseline, SPREAD_NOTE))
    for row in map(timer.measure, bench.cases):
        report.rows.append(row)
        show(table.line(row.cells()))
    return report


def _describe_device(clock: Clock) -> str:
    if clock.gpu is None:
        return f"CPU: {processor_name()}"
    return str(clock.array_module.cuda.runtime.getDeviceProperties(clock.gpu)["name"].decode())


@contextlib.contextmanager
def _open_op_timer(bench: OpsBench) -> Iterator["OpTimer"]:
    no_baseline = _why_no_baseline(bench.on_gpu)
    if bench.tensors and no_baseline:
        raise SetupError(f"--tensors cannot run: {no_baseline}")
    gpus = []
    if bench.on_gpu:
        import cupy

        gpus.append(cupy.cuda.Device().id)
    with open_clock(gpus) as clock, contextlib.ExitStack() as stack:
        baseline = None
        if not no_baseline:
            from allreduce.bench.ops.baseline import TorchBaseline

            baseline = TorchBaseline(clock.gpu, stack)
        yield OpTimer(clock, baseline, bench)


def _why_no_baseline(on_gpu: bool) -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    from allreduce.bench.torch.tensors import can_use_gpu

    return "PyTorch finds no GPU" if on_gpu and not can_use_gpu() else None


class OpTimer:
    """Times single ops, each on enough copies of its inputs that none stays in a cache."""

    def __init__(self, clock: Clock, baseline: "TorchBaseline | None", bench: OpsBench) -> None:
        self.clock, self.baseline, self._bench = clock, baseline, bench
        self._rotation_bytes = _GPU_ROTATION_BYTES if bench.on_gpu else bench.size
        self._maker = OperandMaker(clock.array_module)
        self.copy_gbps, self.copy_spread = self._measure_copy()

    def measure(self, case: OpCase) -> OpRow:
        row = self._measure(case, WORKLOADS[case.op](case))
        self.clock.free_cached_memory()
        if self.baseline:
            self.baseline.free_cached_memory()
        return row

    def _measure(self, case: OpCase, workload: Workload) -> OpRow:
        rotation, turns = self._rotation(workload)
        given = _as_tensors(rotation) if self._bench.tensors else rotation
        replay = None if self._bench.eager else self.clock.replayed
        ours = self._timer(workload.bind, given, turns, replay)
        baselines = self._baseline_timers(case, rotation, turns, self._bench.eager)
        timing, *others = race([ours, *baselines.values()], SAMPLES)
        theirs, their_call = min(zip(others, baselines, strict=True), default=(None, None))
        # What is checked is what was timed, and the baseline has written to the same result.
        poison(rotation[-1][-1])
        ours()
        gbps = workload.nbytes / timing.median / 1e3
        return OpRow(
            op=case.op,
            dtype=case.dtype,
            format=case.format,
            shape=case.shape,
            bytes=workload.nbytes,
            time_us=timing.median,
            gbps=gbps,
            percent_of_copy=100 * gbps / self.copy_gbps,
            wrong=not is_right(workload, rotation[-1]),
            baseline_time_us=theirs.median if theirs else None,
            baseline_call=their_call,
            spread=timing.spread,
            baseline_spread=theirs.spread if theirs else None,
        )

    def _measure_copy(self) -> tuple[float, float]:
        """Return the GB/s of the quickest plain copy, the ceiling of the ops, and its spread."""
        x = OperandSpec("float32", (max(1, self._rotation_bytes // 4),))
        workload, case = Workload(self._bind_copy, (x,), x), OpCase("copy", x.dtype, x.shape)
        rotation, turns = self._rotation(workload)
        timers = [
            self._timer(workload.bind, rotation, turns, self.clock.replayed),
            # The driver may carry out a graph's copy in another way than a stream's.
            self._timer(workload.bind, rotation, turns, None),
            *self._baseline_timers(case, rotation, turns, eager=False).values(),
        ]
        quickest = min(race(timers, SAMPLES))
        return workload.nbytes / quickest.median / 1e3, quickest.spread

    def _bind_copy(self, source: Array, target: Array) -> BoundCall:
        if isinstance(self.clock, GpuClock):
            copy, stream = target.data.copy_from_device_async, self.clock.rank_streams[0]
            return functools.partial(copy, source.data, source.nbytes, stream)
        return functools.partial(np.copyto, target, source)

    def _rotation(self, workload: Workload) -> tuple[Rotation, int]:
        """Return the arrays, and the turns of a timing: whole ones, or some would stay cached."""
        nbytes = self._rotation_bytes
        copies = min(_MAX_CALLS, ceil_div(nbytes, workload.input_bytes))
        usual = min(_MAX_CALLS, ceil_div(_ROTATIONS_OF_TRAFFIC * nbytes, workload.nbytes))
        turns = ceil_div(self._bench.iterations or usual, copies)
        return [self._maker.arrays(workload) for _ in range(copies)], turns

    def _baseline_timers(
        self, case: OpCase, rotation: Rotation, turns: int, eager: bool
    ) -> dict[str, Timer]:
        if self.baseline is None or not (variants := self.baseline.variants(case)):
            return {}
        tensors, replay = _as_tensors(rotation), None if eager else self.baseline.replayed
        return {
            name: self._timer(variant, tensors, turns, replay)
            for name, variant in variants.items()
            if _can_run(variant(*tensors[0]))
        }

    def _timer(
        self,
        bind: Callable[..., BoundCall],
        rotation: Rotation,
        turns: int,
        replay: Callable[[BoundCall], BoundCall] | None,
    ) -> Timer:
        """Return a timer of one call: in what `replay` makes of all the turns, or else eager."""
        calls = [bind(*arrays) for arrays in rotation]
        calls[0]()  # Whatever a first call sets up is then no part of the capture.
        self.clock.synchronize()
        all_turns = functools.partial(in_turn(calls), turns)
        timer = self.clock.timer(in_turn([replay(all_turns) if replay else all_turns]), 1)
        return lambda: timer() / (turns * len(calls))


def _as_tensors(rotation: Rotation) -> Rotation:
    from allreduce.bench.torch.tensors import tensor_over

    return [list(map(tensor_over, arrays)) for arrays in rotation]


def _can_run(call: BoundCall) -> bool:
    """Whether a call works: a backend of attention warns and raises for a shape it cannot take."""
    with warnings.catch_warnings(action="ignore"):
        try:
            call()
        except (RuntimeError, TypeError):
            return False
    return True


def _compare_rmsnorm_in_job(bench: OpsBench, ranks: int, show: Show) -> list[ComparisonRow]:
    """Start ranks that run `write_rmsnorm_rows`, and return what they wrote."""
    if find_library() is None or launcher_and_size():
        why = (
            "this command must start them itself" if launcher_and_size() else "no MPI is installed"
        )
        show(f"# allreduce_rmsnorm is not timed on {ranks} ranks: {why}")
        return []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.json")
        arguments = ["-m", "allreduce", "bench", "ops", "--as-rank=plain", f"--json={file}"]
        arguments += [f"--device={'gpu' if bench.on_gpu else 'cpu'}"]
        arguments += [f"--iters={bench.iterations}"] if bench.iterations else []
        if code := run_job(ranks, arguments, mps=bench.on_gpu):
            raise SetupError(
                f"the {ranks} ranks that time allreduce_rmsnorm ended with code {code}"
            )
        found = json.loads(file.read_bytes())
    if found["no_nccl"]:
        show(f"# NCCL is not timed on {ranks} ranks: {found['no_nccl']}")
    return [ComparisonRow(**row | {"shape": tuple(row["shape"])}) for row in found["rows"]]


def write_rmsnorm_rows(context: BenchContext, iterations: int | None, file: Path) -> None:
    """Time the fused norm, for the process that started these ranks to read. Collective."""
    no_nccl = context.connect_nccl() if context.on_gpu else None
    rows = [dataclasses.asdict(row) for row in compare_rmsnorm(context, iterations)]
    if context.leads:
        file.write_text(json.dumps({"no_nccl": no_nccl, "rows": rows}), encoding="utf-8")
