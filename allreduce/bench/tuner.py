"""Times every way that `auto` could take on a pipeline's transport. Every process runs this."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from allreduce.backends.tuning import Algorithm, Band
from allreduce.bench.context import BenchContext
from allreduce.bench.crossovers import Times, is_hopeless
from allreduce.bench.timers import Timer
from allreduce.bench.trial import Method, Trial
from allreduce.comm.tuning_file import ALGORITHMS, TUNED_DTYPES, name_of
from allreduce.errors import SetupError

_SAMPLES = 5
_TIMING_US = 2000
_MIN_ITERATIONS = 2
_MAX_ITERATIONS = 20
_GRAPH_LAUNCHES = 2
_NOT_IN_ONE_PROCESS = "`auto` does not take it for a LocalPipeline"


class Tuner:
    """It is collective, and leaves the pipeline fit only to be closed."""

    def __init__(self, context: BenchContext) -> None:
        choice = context.default_choice()
        if choice.transport is None:
            raise SetupError(f"there is nothing to tune: {choice.reason}")
        self._context = context
        self.transport = choice.transport
        self.ways = list(ALGORITHMS[self.transport])
        self.nccl_problem = None
        if context.on_gpu:
            self.nccl_problem = _NOT_IN_ONE_PROCESS if context.is_local else context.connect_nccl()
        if self.nccl_problem:
            self.ways.remove(Algorithm("nccl"))
        # A named transport rules out nccl and mpi, but the table also serves those who name none.
        for rank in context.ranks:
            rank.options = dataclasses.replace(rank.options, transport="auto", cpu_transport="auto")

    def measure(self, sizes: Sequence[int]) -> Iterator[tuple[str, int, Times]]:
        """Yield the times for each dtype and size. Raises SetupError for a wrong result."""
        launches = _GRAPH_LAUNCHES if self._context.on_gpu else 0
        with self._context.clock() as clock:
            memory = self._context.allocate(max(sizes))
            for dtype in TUNED_DTYPES:
                ways, earlier, iterations = self.ways, None, _MAX_ITERATIONS
                for size in sizes:
                    method = Method(iterations, 1, launches)
                    trial = Trial(self._context, clock, method, memory, (dtype, "sum", size))
                    times = self._race(trial, ways)
                    yield dtype, size, times
                    ways = [
                        way
                        for way in ways
                        if not (earlier and is_hopeless(way, size, times, earlier))
                    ]
                    earlier = times
                    iterations = int(_TIMING_US / min(times.values()))
                    iterations = min(_MAX_ITERATIONS, max(_MIN_ITERATIONS, iterations))

    def _race(self, trial: Trial, ways: Sequence[Algorithm]) -> Times:
        timers = []
        for way in ways:
            self._force(trial, way)
            if wrong := trial.count_wrong(1):
                raise SetupError(
                    f"{name_of(way)} got {wrong} elements of {trial.size} bytes of {trial.dtype} "
                    "wrong, so its table is not saved; run `allreduce doctor`"
                )
            timers.append(functools.partial(self._time, trial, way, trial.timer(trial.call(None))))
        return dict(zip(ways, trial.race(timers, _SAMPLES), strict=True))

    def _time(self, trial: Trial, way: Algorithm, timer: Timer) -> float:
        self._force(trial, way)
        return timer()

    def _force(self, trial: Trial, way: Algorithm) -> None:
        """Through the table, since by name nccl would not widen 16-bit floats as `auto` does."""
        for planner in self._context.planners:
            planner.retune({(self.transport, trial.dtype): [Band(0, (way,))]})
        choice = trial.explain()
        assert Algorithm(choice.path, choice.copy_engines) == way, choice
