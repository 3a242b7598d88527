"""Times every way that `auto` could take on a pipeline's transport. Every process runs this."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from allreduce.bench.crossovers import Times, is_hopeless
from allreduce.bench.team import Team
from allreduce.bench.timers import Timer
from allreduce.bench.trial import Method, Trial
from allreduce.core.tuning_file import TUNED_DTYPES, WAYS, name_of
from allreduce.errors import SetupError
from allreduce.paths.tuning import Band, Way

_SAMPLES = 5
_TIMING_US = 2000
_FEWEST_ITERATIONS = 2
_MOST_ITERATIONS = 20
_GRAPH_LAUNCHES = 2
_NOT_IN_ONE_PROCESS = "`auto` does not take it for a LocalPipeline"


class Tuner:
    """It is collective, and leaves the pipeline fit only to be closed."""

    def __init__(self, team: Team) -> None:
        choice = team.default_choice()
        if choice.transport is None:
            raise SetupError(f"there is nothing to tune: {choice.reason}")
        self._team = team
        self.transport = choice.transport
        self.ways = list(WAYS[self.transport])
        self.nccl_problem = None
        if team.on_gpu:
            self.nccl_problem = _NOT_IN_ONE_PROCESS if team.is_local else team.connect_nccl()
        if self.nccl_problem:
            self.ways.remove(Way("nccl"))
        # A named transport rules out nccl and mpi, but the table also serves those who name none.
        for rank in team.ranks:
            rank.options = dataclasses.replace(rank.options, transport="auto", cpu_transport="auto")

    def measure(self, sizes: Sequence[int]) -> Iterator[tuple[str, int, Times]]:
        """Yield the times for each dtype and size. Raises SetupError for a wrong result."""
        launches = _GRAPH_LAUNCHES if self._team.on_gpu else 0
        with self._team.clock() as clock:
            memory = self._team.allocate(max(sizes))
            for dtype in TUNED_DTYPES:
                ways, earlier, iterations = self.ways, None, _MOST_ITERATIONS
                for size in sizes:
                    method = Method(iterations, 1, launches)
                    trial = Trial(self._team, clock, method, memory, (dtype, "sum", size))
                    times = self._race(trial, ways)
                    yield dtype, size, times
                    ways = [
                        way
                        for way in ways
                        if not (earlier and is_hopeless(way, size, times, earlier))
                    ]
                    earlier = times
                    iterations = int(_TIMING_US / min(times.values()))
                    iterations = min(_MOST_ITERATIONS, max(_FEWEST_ITERATIONS, iterations))

    def _race(self, trial: Trial, ways: Sequence[Way]) -> Times:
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

    def _time(self, trial: Trial, way: Way, timer: Timer) -> float:
        self._force(trial, way)
        return timer()

    def _force(self, trial: Trial, way: Way) -> None:
        """Through the table, since by name nccl would not widen 16-bit floats as `auto` does."""
        for planner in self._team.planners:
            planner.retune({(self.transport, trial.dtype): [Band(0, (way,))]})
        choice = trial.explain()
        assert Way(choice.path, choice.copy_engines) == way, choice
