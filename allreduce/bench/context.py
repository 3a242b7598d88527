"""The ranks of this process: one of a `Pipeline`, or all of a `LocalPipeline`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from allreduce.backends.select import Choice, Request, choose_path
from allreduce.bench.timers import Call, Clock, GpuClock, HostClock, Timer
from allreduce.comm.communicator import Communicator
from allreduce.errors import SetupError
from allreduce.local import LocalPipeline
from allreduce.pipeline import Pipeline

Result = TypeVar("Result")

_SHORTEST_TIME = 1e-3  # Ratios divide by times.


class BenchContext:
    """Its lists hold one item for each of this process's ranks."""

    def __init__(self, pipe: Pipeline | LocalPipeline) -> None:
        self.pipe = pipe
        self.size = pipe.size
        self.is_local = isinstance(pipe, LocalPipeline)
        self.ranks = Communicator.all_of(pipe)
        self.planners = [rank.planner for rank in self.ranks]
        self.first = self.ranks[0]
        self.leads = self.first.bootstrap.rank == 0
        self.topology = self.first.topology
        self.on_gpu = self.first.gpu is not None

    def default_choice(self) -> Choice:
        """Return the way of a small call on the pipeline's device."""
        options = self.first.options
        path = options.path if self.on_gpu else options.cpu_path
        transport = options.transport if self.on_gpu else options.cpu_transport
        request = Request(0, "float32", self.on_gpu, path=path, transport=transport)
        return choose_path(request, self.topology)

    def describe_way(self) -> str:
        options, choice = self.first.options, self.default_choice()
        path = options.path if self.on_gpu else options.cpu_path
        return f"path {path}, transport {choice.transport or f'of {choice.path}'}"

    def gather(self, value: Any) -> list[Any]:
        """Collective. Return each process's value, whichever arrays the pipeline takes."""
        return [value] if self.is_local else self.first.bootstrap.gather(value)

    def on_each(self, function: Callable[[Communicator], Result]) -> list[Result]:
        """Call a function for all the ranks at once, so that it may be collective."""
        if len(self.ranks) == 1:
            return [function(self.first)]
        with ThreadPoolExecutor(len(self.ranks)) as threads:
            return list(threads.map(function, self.ranks))

    def race(
        self, timers: Sequence[Timer], samples: int, prepare: Callable[[int], None] | None = None
    ) -> list[float]:
        """Collective. Return each timer's median, on the slowest rank.

        `prepare` gets the number of the sample, before each timing.
        """
        times = np.empty((samples, len(timers)))
        # The contenders take turns, so that a drift of the machine touches all alike.
        for sample, contender in np.ndindex(times.shape):
            if prepare:
                prepare(sample)
            self.pipe.barrier()
            times[sample, contender] = timers[contender]()
        slowest = np.max(self.gather(times.tolist()), axis=0)
        return list(map(float, np.median(slowest, axis=0).clip(min=_SHORTEST_TIME)))

    def connect_nccl(self) -> str | None:
        """Collective. Return why NCCL cannot be used, if it cannot."""
        if self.topology.nccl_problem:
            return self.topology.nccl_problem
        self.first.nccl_link.fill_shared_gpus()
        try:
            self.on_each(lambda rank: rank.nccl_link.connect())
        except SetupError as error:
            self.first.monitor.check()
            return " ".join(str(error).split())
        return None

    def bind(self, method: str, arguments: Sequence[Any], op: str, **keywords: Any) -> Call:
        """Return a call of the pipeline, with each rank's array or list built in."""
        given = arguments if self.is_local else arguments[0]
        return functools.partial(getattr(self.pipe, method), given, op, **keywords)

    def allocate(self, nbytes: int, symmetric: bool = False) -> list[Any]:
        """Collective. Return arrays of bytes, each on its rank's device."""
        if symmetric:
            memory = self.pipe.empty(nbytes, "uint8")
            return memory if self.is_local else [memory]
        return self.on_each(lambda rank: rank.bootstrap.all_or_none(lambda: _empty(rank, nbytes)))

    @contextlib.contextmanager
    def clock(self) -> Iterator[Clock]:
        """Inside, each GPU's current stream is one that can be captured."""
        if not self.on_gpu:
            yield HostClock()
            return
        gpus = [rank.gpu.index for rank in self.ranks if rank.gpu]
        with contextlib.ExitStack() as stack:
            yield GpuClock(gpus, self.pipe.synchronize, stack)


def _empty(rank: Communicator, nbytes: int) -> Any:
    if rank.gpu is None:
        return np.empty(nbytes, "uint8")
    import cupy

    with cupy.cuda.Device(rank.gpu.index):
        return cupy.empty(nbytes, "uint8")
