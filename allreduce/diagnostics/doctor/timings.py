"""Times every algorithm, and `auto` against bare NCCL or MPI, for the doctor's report."""

import math
from typing import Any

from allreduce.bench.baselines import Baseline, open_baseline
from allreduce.bench.context import BenchContext
from allreduce.bench.mpi_calls import MPI_TYPES
from allreduce.bench.trial import Trial, TrialCase, TrialMethod
from allreduce.comm.racer import Effort
from allreduce.comm.samples import SAMPLES, Timing
from allreduce.comm.tuning import name_of
from allreduce.diagnostics.doctor.findings import Findings
from allreduce.diagnostics.tune import open_racer
from allreduce.errors import SetupError, in_one_line

SIZES = [1 << shift for shift in range(10, 27, 2)]
EXTRA_SECONDS = 300  # That the timings may take, mostly to compile their kernels.
_EFFORT = Effort(SAMPLES, round_us=10_000, seconds=30)  # A slow link leaves large sizes out.
_SAMPLE_US, _MAX_CALLS = 2000, 200


def add_timings(findings: Findings, context: BenchContext) -> None:
    """Collective. Add a row to the report for each dtype and size."""
    baseline, report = _open_baseline(findings, context), findings.report
    racer, _ = open_racer(context, max(SIZES), _EFFORT)
    with context.clock() as clock:
        memory = context.allocate(max(SIZES))
        for dtype, size, race in racer.measure(SIZES):
            chosen = racer.chosen(dtype, size)  # The pipeline then has its own table again.
            timings = {name_of(algorithm): timing for algorithm, timing in race.times.items()}
            if baseline and (context.on_gpu or dtype in MPI_TYPES):
                calls = min(_MAX_CALLS, math.ceil(_SAMPLE_US / race.times[chosen].median))
                case = TrialCase(dtype, "sum", size)
                trial = Trial(context, clock, TrialMethod(calls, warmups=1), memory, case)
                timers = [trial.timer(trial.loop(None)), *baseline.contenders(trial).values()]
                ours, *theirs = trial.race(timers, SAMPLES)
                timings |= {"auto": ours, "baseline": min(theirs)}
            row = {"dtype": dtype, "size": size, "built_in": name_of(race.built_in)}
            report.timings.append(row | {"auto": name_of(chosen), "times": _in_json(timings)})
    if baseline:
        report.baseline = baseline.description
        baseline.close()
    against = f", and `auto` against {baseline.description}" if baseline else ""
    findings.ok(f"timed {', '.join(map(name_of, racer.algorithms))}{against}")


def _open_baseline(findings: Findings, context: BenchContext) -> Baseline | None:
    if context.is_local and not context.on_gpu:
        return None
    try:
        return open_baseline("nccl" if context.on_gpu else "mpi", context, max(SIZES))
    except SetupError as error:
        context.first.monitor.check()
        findings.note(f"the timings have no baseline: {in_one_line(error)}")
        return None


def _in_json(timings: dict[str, Timing]) -> dict[str, Any]:
    return {
        name: {"us": round(timing.median, 2), "spread": round(timing.spread, 3)}
        for name, timing in timings.items()
    }
