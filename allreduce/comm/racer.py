"""Verifies and times the algorithms that `auto` could take, for calibration and for the tuner."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from allreduce import arrays
from allreduce.arrays import Array, Buffer, HostArray
from allreduce.backends.call import CollectiveCall
from allreduce.backends.select import Algorithm, Tuning, choose_for_small_call, tuned_transport
from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.threads import ThreadBootstrap
from allreduce.comm import rankings
from allreduce.comm.communicator import Communicator
from allreduce.comm.executor import PreparedCall
from allreduce.comm.lifecycle import PipelineBase
from allreduce.comm.rankings import Race, Races
from allreduce.comm.samples import race
from allreduce.comm.tuning import (
    TUNED_DTYPES,
    algorithm_of,
    allowed_algorithms,
    name_of,
    ranking_first,
)
from allreduce.dtypes import ITEMSIZES, numpy_dtype
from allreduce.errors import SetupError
from allreduce.interrupts import deliver_interrupt

_ALLREDUCE = CollectiveCall("allreduce")
_MAX_CALLS = 500  # In a sample.
_CAUTION = 1.5  # A race is begun only if it may take this much longer than expected.
# A large result is verified in evenly spread windows: reading it all would outlast its timing.
_WINDOWS, _WINDOW_ELEMENTS = 16, 16 << 10
# A value depends on its index modulo the first, and its rank modulo the second. BF16 holds it.
_INDEX_PERIOD, _RANK_PERIOD = 241, 13


class Effort(NamedTuple):
    """How long a racer may take."""

    samples: int  # Of each algorithm at each size.
    round_us: float  # For one sample of all the algorithms, unless single calls take longer.
    seconds: float = math.inf  # For all the races, but for compiling.


class _Case(NamedTuple):
    """A dtype and a size, and an array of them for each rank of this process."""

    dtype: str
    size: int
    arrays: Sequence[Array]


class _OutOfTimeError(Exception):
    """All ranks raise it at the same point."""


def among_processes(comm: Communicator) -> Bootstrap:
    """Return a bootstrap with a rank for each process. That of a `LocalPipeline` has only one."""
    bootstrap = comm.bootstrap
    return (
        ThreadBootstrap.create(1, bootstrap.timeout)[0]
        if comm.topology.in_one_process
        else bootstrap
    )


class Racer:
    """Times a pipeline's allreduce by each algorithm, as people call it: eagerly, on plain arrays.

    Its methods are collective, and leave the pipeline fit only to be closed. They raise SetupError
    for a wrong result or a want of memory.
    """

    def __init__(self, pipe: PipelineBase, max_size: int, effort: Effort) -> None:
        """Raises NcclSetupError if NCCL is among the algorithms, and cannot connect."""
        self._pipe, self._ranks, self._effort = pipe, Communicator.all_of(pipe), effort
        first = self._ranks[0]
        self._processes = among_processes(first)
        self._on_gpu = not first.topology.ranks_without_gpu
        if (transport := tuned_transport(self._on_gpu, first.topology)) is None:
            reason = choose_for_small_call(self._on_gpu, "auto", "auto", first.topology).reason
            raise SetupError(f"there is nothing to tune: {reason}")
        self.transport = transport
        self.algorithms = allowed_algorithms(transport, first.topology)
        for rank in self._ranks:  # The table also serves those who ask for none of this.
            rank.planner.options = dataclasses.replace(
                rank.options,
                transport="auto",
                cpu_transport="auto",
                reproducible=False,
                copy_engines=False,
                pull=None,
            )
        self._own_tuning = first.planner.tuning
        self.has_table = bool(self._own_tuning.get((self.transport, "float32")))
        self._memory = self._processes.all_or_none(
            lambda: [self._allocate(rank, max_size) for rank in self._ranks]
        )
        self._races: dict[str, dict[int, Race]] = {dtype: {} for dtype in TUNED_DTYPES}
        self._seeds = itertools.count()
        self._connect()
        self._start = time.monotonic()
        self._spent = 0.0  # The seconds so far, as all ranks last agreed.

    def races(self, dtype: str) -> Races:
        """Return what has been measured. Not collective."""
        return dict(sorted(self._races[dtype].items()))

    def chosen(self, dtype: str, size: int) -> Algorithm:
        """Return what `auto` takes by the table that the pipeline came with."""
        return self._retune(self._case(dtype, size), self._own_tuning)

    def measure(self, sizes: Iterable[int]) -> Iterator[tuple[str, int, Race]]:
        """Race each dtype at some rising sizes, as far as there is time."""
        for size, dtype in itertools.product(sizes, TUNED_DTYPES):
            if result := self._race_in_time(dtype, size):
                yield dtype, size, result

    def refine(self, closeness: float = 1.02) -> Iterator[tuple[str, int, Race]]:
        """Race near the crossovers while there is time, and first where most is at stake."""
        tried = set[tuple[str, int]]()
        while doubts := {
            (dtype, size): stake
            for dtype in TUNED_DTYPES
            for size, stake in rankings.doubtful_sizes(self.races(dtype), closeness).items()
            if (dtype, size) not in tried
        }:
            tried.add(case := max(doubts, key=doubts.__getitem__))
            if result := self._race_in_time(*case):
                yield *case, result

    # Set-up.

    def _allocate(self, rank: Communicator, nbytes: int) -> Buffer:
        if not self._on_gpu or rank.gpu is None:
            zeros = np.zeros(nbytes, np.uint8)
            return Buffer(zeros.ctypes.data, nbytes, None, zeros)
        memory = rank.gpu.allocate(nbytes)  # CuPy's pool would keep it.
        rank.gpu.clear(memory.address, nbytes)
        return Buffer(memory.address, nbytes, rank.gpu.index, memory)

    def _case(self, dtype: str, size: int) -> _Case:
        library, shape = arrays.CUPY if self._on_gpu else arrays.NUMPY, (size // ITEMSIZES[dtype],)
        wrapped = []
        for rank, buffer in zip(self._ranks, self._memory, strict=True):
            with rank.device_for(self._on_gpu).context:
                wrapped.append(library.wrap(buffer, shape, dtype))
        return _Case(dtype, size, wrapped)

    def _connect(self) -> None:
        case = self._case("float32", ITEMSIZES["float32"])
        for algorithm in self.algorithms:
            prepared = self._processes.all_or_none(functools.partial(self._plan, case, algorithm))
            for connection in prepared.connections:
                connection.connect()
        self._gather(0.0)  # Gloo connects at its first use.

    # One race.

    def _race_in_time(self, dtype: str, size: int) -> Race | None:
        smaller = {each: race for each, race in self.races(dtype).items() if each < size}
        expected = self._expected_seconds(smaller, size) if smaller else 0.0
        if size in self._races[dtype] or self._spent + _CAUTION * expected > self._effort.seconds:
            return None
        case = self._case(dtype, size)
        algorithms = rankings.contenders(smaller) if smaller else self.algorithms
        # What `auto` takes is timed even if it is far behind, so that the tuner can say how far.
        algorithms = list(dict.fromkeys([*algorithms, self.chosen(dtype, size)]))
        self._compile(case, algorithms)
        try:
            times = self._race(case, algorithms)
        except _OutOfTimeError:
            return None
        self._races[dtype][size] = result = Race(times, self._retune(case, {}))
        return result

    def _expected_seconds(self, smaller: Races, size: int) -> float:
        """Go by the medians at the size before, which one stall of the machine does not move."""
        last, effort = max(smaller), self._effort
        calls_us = sum(timing.median for timing in smaller[last].times.values()) * size / last
        rounds = effort.samples + 2  # One verifies, and one finds how many calls fill a sample.
        return rounds * max(effort.round_us, calls_us) / 1e6

    def _compile(self, case: _Case, algorithms: Sequence[Algorithm]) -> None:
        """Load the kernels with the clock stopped. Each rank begins with another, to share that."""
        turn, start = self._processes.rank % len(algorithms), time.monotonic()
        in_turn = *algorithms[turn:], *algorithms[:turn]
        self._processes.all_or_none(lambda: [self._plan(case, each) for each in in_turn])
        self._start += time.monotonic() - start

    def _race(self, case: _Case, algorithms: Sequence[Algorithm]) -> rankings.Times:
        timers = []
        for algorithm in algorithms:
            self._verify(case, algorithm)
            calls = self._calls_a_sample(case, algorithm, self._effort.round_us / len(algorithms))
            timers.append(functools.partial(self._time, case, algorithm, calls))
        timings = race(timers, self._effort.samples, gather=self._gather)
        return dict(zip(algorithms, timings, strict=True))

    def _calls_a_sample(self, case: _Case, algorithm: Algorithm, sample_us: float) -> int:
        calls = 1
        while True:
            call_us = max(self._gather(self._time(case, algorithm, calls)))
            wanted = min(_MAX_CALLS, math.ceil(sample_us / call_us))
            if wanted < 2 * calls:
                return wanted
            calls = wanted

    def _time(self, case: _Case, algorithm: Algorithm, calls: int) -> float:
        """Return the microseconds that a call takes on this rank."""
        self._plan(case, algorithm)
        call = self._bind(case)
        if calls > 1:  # It makes the next ones warm, which a long call has no need of.
            call()
            self._pipe.synchronize()
        self._line_up()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        self._pipe.synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    def _verify(self, case: _Case, algorithm: Algorithm) -> None:
        itemsize, dtype, seed = ITEMSIZES[case.dtype], numpy_dtype(case.dtype), next(self._seeds)
        count, ranks = case.size // itemsize, self._ranks[0].size
        length = min(count, _WINDOW_ELEMENTS)
        starts = np.linspace(0, count - length, min(_WINDOWS, math.ceil(count / length)), dtype=int)
        # Fresh values each time, so that stale ones in a workspace cannot pass.
        common = ((starts[:, None] + seed + np.arange(length)) % _INDEX_PERIOD).astype(np.float32)
        places = [
            (
                rank.rank,
                rank.device_for(self._on_gpu),
                (buffer.address + starts * itemsize).tolist(),
            )
            for rank, buffer in zip(self._ranks, self._memory, strict=True)
        ]
        for rank, device, addresses in places:
            values = (common + (1 + rank % _RANK_PERIOD)).astype(dtype)
            for address, window in zip(addresses, values, strict=True):
                device.write(address, window.tobytes())
        self._plan(case, algorithm)
        self._line_up()
        self._bind(case)()
        self._pipe.synchronize()
        sums = ranks * common + sum(1 + rank % _RANK_PERIOD for rank in range(ranks))
        is_right = all(
            device.read(address, window.nbytes) == window.tobytes()
            for _, device, addresses in places
            for address, window in zip(addresses, sums.astype(dtype), strict=True)
        )
        if not all(self._gather(is_right)):
            raise SetupError(
                f"{name_of(algorithm)} got a sum of {case.size} bytes of {case.dtype} wrong; "
                "run `allreduce doctor`"
            )

    def _bind(self, case: _Case) -> "functools.partial[Any]":
        """Return the call. It runs on the GPUs' own streams, which leaves the program's alone."""
        streams = [rank.gpu.stream if self._on_gpu and rank.gpu else None for rank in self._ranks]
        is_local = self._ranks[0].topology.in_one_process
        x, stream = (case.arrays, streams) if is_local else (case.arrays[0], streams[0])
        return functools.partial(
            self._pipe.allreduce, x, **{"stream": stream} if self._on_gpu else {}
        )

    # Choosing the algorithm.

    def _plan(self, case: _Case, algorithm: Algorithm) -> PreparedCall:
        """Plan an algorithm for the next calls. Not collective."""
        if (taken := self._retune(case, ranking_first(algorithm, self.transport))) != algorithm:
            raise SetupError(f"`auto` takes {name_of(taken)} in place of {name_of(algorithm)}")
        each = zip(self._ranks, case.arrays, strict=True)
        bindings = [rank.planner.bind(_ALLREDUCE, [x]) for rank, x in each]
        return bindings[0].prepared

    def _retune(self, case: _Case, tuning: Tuning) -> Algorithm:
        """Have `auto` choose by a table, and return what it then takes."""
        for rank in self._ranks:
            rank.planner.retune(tuning)
        choice = self._ranks[0].planner.explain(_ALLREDUCE, case.arrays[0])
        return algorithm_of(choice, self.transport)

    # Agreeing.

    def _line_up(self) -> None:
        """Wait for all ranks, and give up if the time of any has run out."""
        deliver_interrupt(math.inf)
        self._spent = max(self._gather(time.monotonic() - self._start))
        if self._spent > self._effort.seconds:
            raise _OutOfTimeError

    def _gather(self, numbers: Any) -> list[Any]:
        """Return each process's number, or array of them. A store's `gather` would be too slow."""
        rows: HostArray = np.array([numbers] * self._processes.size, np.float64)
        self._processes.allgather_slices(rows.reshape(-1).view(np.uint8).data)
        return list(rows.tolist())
