"""The ranks that a benchmark or a check drives from this process."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from allreduce.arrays import Array
from allreduce.backends.call import Choice
from allreduce.backends.nccl_link import NcclSetupError
from allreduce.backends.select import choose_for_small_call
from allreduce.bench.timers import BoundCall, Clock, Loop, open_clock
from allreduce.comm.communicator import Communicator
from allreduce.comm.samples import Timer, Timing, race
from allreduce.comm.tuning import processor_name
from allreduce.local import LocalPipeline
from allreduce.pipeline import Pipeline

Result = TypeVar("Result")


class BenchContext:
    """This process's ranks: the one of a `Pipeline`, or all of a `LocalPipeline`.

    It lets a benchmark treat the two alike. Its lists hold one item for each of these ranks.
    """

    def __init__(self, pipe: Pipeline | LocalPipeline) -> None:
        self.pipe = pipe
        self.size = pipe.size
        self.is_local = isinstance(pipe, LocalPipeline)
        self.ranks = Communicator.all_of(pipe)
        self.first = self.ranks[0]
        self.leads = self.first.bootstrap.rank == 0
        self.topology = self.first.topology
        self.on_gpu = self.first.gpu is not None

    def default_choice(self) -> Choice:
        """Return the path and transport of a small call on the pipeline's device."""
        options = self.first.options
        path = options.path if self.on_gpu else options.cpu_path
        transport = options.transport if self.on_gpu else options.cpu_transport
        return choose_for_small_call(self.on_gpu, path, transport, self.topology)

    def describe_path(self) -> str:
        options, choice = self.first.options, self.default_choice()
        path = options.path if self.on_gpu else options.cpu_path
        pulled = ", large calls pull" if self.on_gpu and choice.pulls else ""
        return f"path {path}, transport {choice.transport or f'of {choice.path}'}{pulled}"

    def gather(self, value: Any) -> list[Any]:
        """Return each process's value, whichever arrays the pipeline takes. Collective."""
        return [value] if self.is_local else self.first.bootstrap.gather(value)

    def on_each(self, function: Callable[[Communicator], Result]) -> list[Result]:
        """Call a function for all the ranks at once, so that it may be collective."""
        if len(self.ranks) == 1:
            return [function(self.first)]
        with ThreadPoolExecutor(len(self.ranks)) as threads:
            return list(threads.map(function, self.ranks))

    def timings(
        self,
        timers: Sequence[Timer],
        samples: int,
        prepare: Callable[[int], None] = lambda sample: None,
    ) -> list[Timing]:
        """Return each timer's timing on the slowest rank. Collective.

        Before each timing, `prepare` gets the sample's number, and the ranks pass a barrier.
        """

        def line_up(sample: int) -> None:
            prepare(sample)
            self.pipe.barrier()

        return race(timers, samples, line_up, self.gather)

    def race(self, timers: Sequence[Timer], samples: int) -> list[float]:
        """Return the medians of `timings`. Collective."""
        return [timing.median for timing in self.timings(timers, samples)]

    def connect_nccl(self) -> str | None:
        """Connect NCCL, or return why it cannot be used. Collective."""
        if self.topology.nccl_problem:
            return self.topology.nccl_problem
        self.first.nccl_link.fill_shared_gpus()
        try:
            self.on_each(lambda rank: rank.nccl_link.connect())
        except NcclSetupError as error:
            self.first.monitor.check()
            return " ".join(str(error).split())
        return None

    def as_given(self, array: Array) -> Array:
        """Return what a call is given for a NumPy or CuPy array."""
        return array

    def operand(self, each: Sequence[Any]) -> Any:
        """Return what the pipeline takes for an argument of which each rank has its own."""
        return list(each) if self.is_local else each[0]

    def bind(
        self, method: str, operands: Sequence[Sequence[Array]], *arguments: Any, **keywords: Any
    ) -> BoundCall:
        """Return a call of the pipeline. Each operand has an array, or a list, for each rank.

        Keywords of None are left out, as a user would leave them: they slow the call.
        """
        given = map(self.operand, operands)
        named = {name: value for name, value in keywords.items() if value is not None}
        return functools.partial(getattr(self.pipe, method), *given, *arguments, **named)

    def awaiting(self, start: BoundCall) -> Loop:
        """Return a loop that starts an asynchronous call, and waits for it."""

        def loop(repeats: int) -> None:
            for call in itertools.repeat(start, repeats):
                call().wait()

        return loop

    def allocate(self, nbytes: int, symmetric: bool = False) -> list[Array]:
        """Return arrays of bytes, each on its rank's device. Collective."""
        if symmetric:
            memory = self.pipe.empty(nbytes, "uint8")
            return memory if self.is_local else [memory]
        return self.on_each(lambda rank: rank.bootstrap.all_or_none(lambda: _empty(rank, nbytes)))

    def clock(self) -> contextlib.AbstractContextManager[Clock]:
        """Open the ranks' clock. Inside, each GPU's current stream can be captured."""
        gpus = [rank.gpu.index for rank in self.ranks if rank.gpu]
        return open_clock(gpus, self.pipe.synchronize)


def describe_hardware(context: BenchContext) -> str:
    topology, gpu = context.topology, context.first.gpu
    is_simulated = len({member.machine for member in topology.members}) < topology.node_count
    nodes = "simulated nodes" if is_simulated else "nodes"
    spread = f" on {topology.node_count} {nodes}" if topology.node_count > 1 else ""
    if context.is_local:
        spread = ", in one process"
    if gpu is None:
        return f"CPU: {processor_name()}{spread}"
    text = f"{len({member.gpu for member in topology.members})} x {gpu.name}{spread}"
    if topology.ranks_per_gpu > 1:
        text += f"; {topology.ranks_per_gpu} ranks share a GPU"
        if not context.is_local:
            text += " under MPS" if gpu.under_mps else " without MPS, so they take turns: very slow"
    if workspace := context.first.transports.workspaces.get(
        context.default_choice().transport or "peer"
    ):
        text += f"; at most {workspace.geometry.blocks} blocks a rank"
    return text


def _empty(rank: Communicator, nbytes: int) -> Array:
    if rank.gpu is None:
        return np.empty(nbytes, "uint8")
    import cupy

    with cupy.cuda.Device(rank.gpu.index):
        return cupy.empty(nbytes, "uint8")
