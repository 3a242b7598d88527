"""The tuner: times every algorithm that `auto` could take, and saves where each is the quickest."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

from allreduce.backends.select import Algorithm, Band, Tuning
from allreduce.bench.context import BenchContext, describe_hardware
from allreduce.bench.ranks import NO_MPI_NOTE, Ranks
from allreduce.bench.report import SPREAD_NOTE, Column, Show, TextTable
from allreduce.bench.samples import SAMPLES, Timer, Timing
from allreduce.bench.trial import Trial, TrialCase, TrialMethod
from allreduce.comm import tuning
from allreduce.comm.tuning import ALGORITHMS, TUNED_DTYPES, TuningFileError, name_of
from allreduce.diagnostics.rankings import Race, Times, Verdict, find_bands, is_hopeless, judge
from allreduce.errors import SetupError

_TIMING_US = 2000
_MIN_ITERATIONS = 2
_MAX_ITERATIONS = 20
_GRAPH_LAUNCHES = 2
_NOT_IN_ONE_PROCESS = "`auto` does not take it for a LocalPipeline"


def run_tuner(ranks: Ranks, device: str, transport: str, sizes: Sequence[int]) -> None:
    """Tune a device's transport; with "auto", the GPU's and then the CPU's. Collective."""
    if ranks.lacks_mpi:
        print(f"# {NO_MPI_NOTE}")
    open_context = functools.partial(ranks.open_context, path="auto", reproducible=False)
    with open_context(device, transport=transport) as context:
        _tune(context, sizes)
    if context.on_gpu and device != "gpu":
        with open_context("cpu", transport="auto") as context:
            _tune(context, sizes)


def tuning_file_problem() -> str | None:
    """Return why the tuning file cannot be written, if it cannot."""
    try:
        tuning.require_writable(tuning.tuning_path())
    except TuningFileError as error:
        return str(error)
    return None


def _tune(context: BenchContext, sizes: Sequence[int]) -> None:
    def show(text: str) -> None:
        if context.leads:
            print(text, flush=True)

    _raise_on_all(context, tuning_file_problem() if context.leads else None)
    if 0 < len(context.topology.ranks_without_gpu) < context.size:
        raise SetupError("only some ranks have a GPU; --device cpu tunes CPU arrays alone")
    tuner = Tuner(context)
    columns = (Column(name_of(algorithm), 16) for algorithm in tuner.algorithms)
    text = TextTable(Column("size (B)", 12), Column("type", 11), *columns)
    calls = "graph replay" if context.on_gpu else "eager calls"
    heading = text.heading(
        f"allreduce tune: {context.size} ranks on {describe_hardware(context)}",
        f"transport {tuner.transport}, {calls}, microseconds a call",
        tuner.nccl_problem and f"nccl is skipped: {tuner.nccl_problem}",
        SPREAD_NOTE,
    )
    show(heading)
    measured: dict[str, dict[int, Race]] = {dtype: {} for dtype in TUNED_DTYPES}
    for case, race in tuner.measure(sizes):
        measured[case.dtype][case.size] = race
        cells = (_cell(race.times.get(algorithm)) for algorithm in tuner.algorithms)
        show(text.line((case.size, case.dtype, *cells)))
    table = {}
    for dtype, races in measured.items():
        verdicts = judge(races)
        table[dtype] = find_bands({size: each.ranking for size, each in verdicts.items()})
        for line in _describe_ties(verdicts):
            show(f"# {dtype} {line}")
        show(f"# {dtype}: {_describe_winners(table[dtype])}")
    _raise_on_all(context, _save(context, tuner.transport, table, show) if context.leads else None)


def _save(context: BenchContext, transport: str, table: tuning.Table, show: Show) -> str | None:
    """Save the table, or return why that failed."""
    path, key = tuning.tuning_path(), tuning.key_for(context.first, transport)
    try:
        if backup := tuning.save_entry(path, key, table):
            show(f"# the damaged file is now {backup}")
    except TuningFileError as error:
        return str(error)
    show(f"# saved in {path}")
    return None


def _raise_on_all(context: BenchContext, problem_of_rank_0: str | None) -> None:
    if problem := context.gather(problem_of_rank_0)[0]:
        raise SetupError(problem)


def _cell(timing: Timing | None) -> str:
    return f"{timing.median:.2f}±{timing.spread:.1%}" if timing else "-"


def _describe_ties(verdicts: Mapping[int, Verdict]) -> Iterator[str]:
    def describe(size: int) -> str | None:
        ranking, tied = verdicts[size]
        if not tied:
            return None
        names = ", ".join(map(name_of, tied))
        if not ranking:
            return f"{names} are within the noise, so the built-in rule stays"
        return f"{names} are within the noise, but beat the built-in choice"

    for text, run in itertools.groupby(verdicts, describe):
        if text:
            yield f"at {', '.join(map(str, run))} B: {text}"


def _describe_winners(bands: Sequence[Band]) -> str:
    return ", ".join(
        f"{name_of(best[0]) if best else 'the built-in rule'} from {next(run).from_bytes} B"
        for best, run in itertools.groupby(bands, lambda band: band.ranking[:1])
    )


class Tuner:
    """Times the algorithms of a pipeline's transport.

    Its methods are collective, and leave the pipeline fit only to be closed.
    """

    def __init__(self, context: BenchContext) -> None:
        choice = context.default_choice()
        if choice.transport is None:
            raise SetupError(f"there is nothing to tune: {choice.reason}")
        self._context = context
        self.transport = choice.transport
        self.algorithms = list(ALGORITHMS[self.transport])
        self.nccl_problem = None
        if context.on_gpu:
            self.nccl_problem = _NOT_IN_ONE_PROCESS if context.is_local else context.connect_nccl()
        if self.nccl_problem:
            self.algorithms.remove(Algorithm("nccl"))
        # A named transport rules out nccl and mpi, but the table also serves those who name none.
        for rank in context.ranks:
            rank.planner.options = dataclasses.replace(
                rank.options, transport="auto", cpu_transport="auto", pull=None
            )

    def measure(self, sizes: Sequence[int]) -> Iterator[tuple[TrialCase, Race]]:
        """Yield the times for each dtype and size. Raises SetupError for a wrong result."""
        launches = _GRAPH_LAUNCHES if self._context.on_gpu else 0
        with self._context.clock() as clock:
            memory = self._context.allocate(max(sizes))
            for dtype in TUNED_DTYPES:
                algorithms, earlier, iterations = self.algorithms, None, _MAX_ITERATIONS
                for size in sizes:
                    case = TrialCase(dtype, "sum", size)
                    method = TrialMethod(iterations, warmups=1, graph_launches=launches)
                    trial = Trial(self._context, clock, method, memory, case)
                    built_in = self._retune(trial, {})
                    times = self._race(trial, algorithms)
                    yield case, Race(times, built_in)
                    algorithms = [
                        algorithm
                        for algorithm in algorithms
                        if not (earlier and is_hopeless(algorithm, size, times, earlier))
                    ]
                    earlier = times
                    iterations = int(_TIMING_US / min(times.values()).median)
                    iterations = min(_MAX_ITERATIONS, max(_MIN_ITERATIONS, iterations))

    def _race(self, trial: Trial, algorithms: Sequence[Algorithm]) -> Times:
        timers = []
        for algorithm in algorithms:
            self._force(trial, algorithm)
            if wrong := trial.count_wrong(1):
                raise SetupError(
                    f"{name_of(algorithm)} got {wrong} elements of {trial.size} bytes "
                    f"of {trial.dtype} wrong, so its table is not saved; run `allreduce doctor`"
                )
            timers.append(
                functools.partial(self._time, trial, algorithm, trial.timer(trial.loop(None)))
            )
        return dict(zip(algorithms, trial.race(timers, SAMPLES), strict=True))

    def _time(self, trial: Trial, algorithm: Algorithm, timer: Timer) -> float:
        self._force(trial, algorithm)
        return timer()

    def _force(self, trial: Trial, algorithm: Algorithm) -> None:
        """Make `auto` take an algorithm, through the tuning table.

        By name, nccl would not widen 16-bit floats as it does under `auto`.
        """
        band = Band(0, (algorithm, *self.algorithms))
        taken = self._retune(trial, {(self.transport, trial.dtype): [band]})
        assert taken == algorithm, taken

    def _retune(self, trial: Trial, table: Tuning) -> Algorithm:
        """Have `auto` choose by a table, and return what it then takes."""
        for rank in self._context.ranks:
            rank.planner.retune(table)
        choice = trial.explain()
        taken = Algorithm(choice.path, choice.copy_engines, choice.pulls)
        return taken if taken in ALGORITHMS[self.transport] else taken._replace(pulls=False)
