"""The tuner: times every algorithm that `auto` could take, and saves where each is the quickest."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from allreduce.backends.select import Algorithm, Band
from allreduce.bench.context import BenchContext, describe_hardware
from allreduce.bench.ranks import NO_MPI_NOTE, Ranks
from allreduce.bench.report import Column, Show, TextTable
from allreduce.bench.timers import Timer
from allreduce.bench.trial import Trial, TrialCase, TrialMethod
from allreduce.comm import tuning
from allreduce.comm.tuning import ALGORITHMS, TUNED_DTYPES, TuningFileError, name_of
from allreduce.errors import SetupError

Times = Mapping[Algorithm, float]  # Microseconds a call, at one size.

_SAMPLES = 5
_TIMING_US = 2000
_MIN_ITERATIONS = 2
_MAX_ITERATIONS = 20
_GRAPH_LAUNCHES = 2
_NOT_IN_ONE_PROCESS = "`auto` does not take it for a LocalPipeline"

_CLEAR_LEAD = 1.05  # It counts if the next size bears it out.
_WIDE_LEAD = 1.3  # It counts by itself.
# Below the first, latency alone decides, and above the second, bandwidth: no ranking changes there.
_LATENCY_BYTES = 1 << 10
_BANDWIDTH_BYTES = 64 << 20

_HOPELESS_BYTES = 4 << 20
_HOPELESS_LAG = 2.5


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
    columns = (Column(name_of(algorithm), 11) for algorithm in tuner.algorithms)
    text = TextTable(Column("size (B)", 12), Column("type", 11), *columns)
    calls = "graph replay" if context.on_gpu else "eager calls"
    heading = text.heading(
        f"allreduce tune: {context.size} ranks on {describe_hardware(context)}",
        f"transport {tuner.transport}, {calls}, microseconds a call",
        tuner.nccl_problem and f"nccl is skipped: {tuner.nccl_problem}",
    )
    show(heading)
    measured: dict[str, dict[int, Times]] = {dtype: {} for dtype in TUNED_DTYPES}
    for case, times in tuner.measure(sizes):
        measured[case.dtype][case.size] = times
        cells = (times.get(algorithm, "-") for algorithm in tuner.algorithms)
        show(text.line((case.size, case.dtype, *cells)))
    table = {dtype: find_bands(times) for dtype, times in measured.items()}
    for dtype, bands in table.items():
        show(f"# {dtype}: {_describe_winners(bands)}")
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
            rank.options = dataclasses.replace(rank.options, transport="auto", cpu_transport="auto")

    def measure(self, sizes: Sequence[int]) -> Iterator[tuple[TrialCase, Times]]:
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
                    times = self._race(trial, algorithms)
                    yield case, times
                    algorithms = [
                        algorithm
                        for algorithm in algorithms
                        if not (earlier and is_hopeless(algorithm, size, times, earlier))
                    ]
                    earlier = times
                    iterations = int(_TIMING_US / min(times.values()))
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
                functools.partial(self._time, trial, algorithm, trial.timer(trial.call(None)))
            )
        return dict(zip(algorithms, trial.race(timers, _SAMPLES), strict=True))

    def _time(self, trial: Trial, algorithm: Algorithm, timer: Timer) -> float:
        self._force(trial, algorithm)
        return timer()

    def _force(self, trial: Trial, algorithm: Algorithm) -> None:
        """Make `auto` take an algorithm, through the tuning table.

        By name, nccl would not widen 16-bit floats as it does under `auto`.
        """
        for rank in self._context.ranks:
            rank.planner.retune({(self.transport, trial.dtype): [Band(0, (algorithm,))]})
        choice = trial.explain()
        assert Algorithm(choice.path, choice.copy_engines) == algorithm, choice


def find_bands(times: Mapping[int, Times]) -> list[Band]:
    """Turn the times at rising sizes into bands of one ranking each.

    A lead must be clear to start a band. An algorithm that is no longer timed stays behind.
    """
    sizes = list(times)
    ranking = tuple(sorted(times[sizes[0]], key=times[sizes[0]].__getitem__))
    first = sizes[0]
    bands = [Band(0, ranking)] if first <= _LATENCY_BYTES else [Band(0, ()), Band(first, ranking)]
    for before, size, after in zip(sizes, sizes[1:], [*sizes[2:], sizes[-1]], strict=False):
        ranking = _reranked(ranking, times[size], times[after])
        if ranking != bands[-1].ranking:
            bands.append(Band(max(before + 1, math.isqrt(before * size)), ranking))
    if sizes[-1] < _BANDWIDTH_BYTES:
        bands.append(Band(sizes[-1] + 1, ()))
    return bands


def is_hopeless(algorithm: Algorithm, size: int, times: Times, earlier: Times) -> bool:
    """Whether an algorithm is far behind at a large size, and has stopped catching up."""
    lag, earlier_lag = (each[algorithm] / min(each.values()) for each in (times, earlier))
    return size >= _HOPELESS_BYTES and lag > _HOPELESS_LAG and lag * _CLEAR_LEAD > earlier_lag


def _reranked(
    ranking: Sequence[Algorithm], times: Times, next_times: Times
) -> tuple[Algorithm, ...]:
    def overtakes(algorithm: Algorithm, other: Algorithm) -> bool:
        # NaN if neither is timed.
        lead = times.get(other, math.inf) / times.get(algorithm, math.inf)
        holds = next_times.get(algorithm, math.inf) < next_times.get(other, math.inf)
        return lead > _WIDE_LEAD or (lead > _CLEAR_LEAD and holds)

    remaining, result = list(ranking), []
    while remaining:
        # The quickest algorithm is never overtaken, so there is always one.
        best = next(
            algorithm
            for algorithm in remaining
            if not any(overtakes(rival, algorithm) for rival in remaining)
        )
        remaining.remove(best)
        result.append(best)
    return tuple(result)
