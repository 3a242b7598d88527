"""What a sweep is compared with. Each baseline is called bare, its arguments built beforehand."""

import contextlib
import functools
import importlib.util
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from allreduce.arrays import Array, HostArray
from allreduce.backends.nccl_link import nccl_version
from allreduce.bench.collectives import NORM_EPS, SCALAR, TimedCollective
from allreduce.bench.context import BenchContext
from allreduce.bench.floor import Floor
from allreduce.bench.mpi_calls import bind_mpi
from allreduce.bench.nccl_calls import nccl_ways
from allreduce.bench.patterns import PatternArrays, RankBytes
from allreduce.bench.rivals import limits
from allreduce.bench.rivals.base import Rival, verified_timers
from allreduce.bench.rivals.nccl import NcclSymmetric
from allreduce.bench.timers import BoundCall, GpuClock, in_cycle, in_turn
from allreduce.bench.trial import Trial, TrialCase
from allreduce.bootstrap.topology import Topology
from allreduce.comm.communicator import Communicator
from allreduce.comm.samples import Timer
from allreduce.devices import links
from allreduce.errors import SetupError

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu

# For measuring a PCIe link.
_COPY_BYTES = 128 << 20
_COPIES = 4
_TRIES = 6


class Baseline(NamedTuple):
    """What our calls are raced against. The quickest of its contenders counts."""

    description: str
    # Sets up the timers of a trial, by name. If it cannot, it raises SetupError on every rank.
    contenders: Callable[[Trial], dict[str, Timer]]
    has_several: Callable[[TimedCollective], bool] = lambda row: True  # Contenders, for that row.
    notes: Sequence[str] = ()  # What it has left out so far, and why.
    close: Callable[[], None] = lambda: None

    @classmethod
    def single(cls, description: str, timer: Callable[[Trial], Timer]) -> "Baseline":
        """Return a baseline of one contender, which needs no name."""
        return cls(description, lambda trial: {"": timer(trial)}, has_several=lambda row: False)


def open_baseline(name: str, context: BenchContext, room: int) -> Baseline:
    """Set up the baseline of this name, or raise SetupError if it cannot run. Collective.

    `room` is the bytes that the arrays of any case fit in.
    """
    with _blaming(f"--vs {name} cannot run"):
        if name in GPU_BASELINES and context.topology.ranks_without_gpu:
            raise SetupError("there is no GPU")
        baseline = BASELINES[name](context, room)

    def contenders(trial: Trial) -> dict[str, Timer]:
        with _blaming(f"--vs {name} cannot take {trial.size} bytes of {trial.dtype}"):
            return baseline.contenders(trial)

    return baseline._replace(contenders=contenders)


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{what}: {error}", error.ranks) from error


def _best(context: BenchContext, room: int) -> Baseline:
    members: dict[str, Baseline] = {}
    notes: list[str] = []

    @contextlib.contextmanager
    def or_left_out(name: str, of_what: str) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            context.first.monitor.check()
            note = f"{name} is left out{of_what}: {' '.join(str(error).split())}"
            if note not in notes:
                notes.append(note)

    def contenders(trial: Trial) -> dict[str, Timer]:
        timers: dict[str, Timer] = {}
        for name, member in members.items():
            with or_left_out(name, " of some cases"):
                timers |= {way or name: timer for way, timer in member.contenders(trial).items()}
        if not timers:
            raise SetupError("; ".join(notes))
        return timers

    def close() -> None:
        for member in members.values():
            member.close()

    for name in BEST_OF:
        with or_left_out(name, ""):
            members[name] = BASELINES[name](context, room)
    if not members:
        raise SetupError("; ".join(notes))
    description = f"the quickest of {', '.join(each.description for each in members.values())}"
    return Baseline(description, contenders, notes=notes, close=close)


def _nccl_symmetric(context: BenchContext, room: int) -> Baseline:
    _require_placement(context)
    _connect_nccl(context)
    return _of_rival(NcclSymmetric(context, room), limits.nccl_case_problem)


def _torch_symmetric(context: BenchContext, room: int) -> Baseline:
    _require_placement(context)
    if not all(context.gather(importlib.util.find_spec("torch") is not None)):
        raise SetupError("it needs PyTorch: pip install 'allreduce[torch]'")
    from allreduce.bench.rivals.pytorch import TorchSymmetric

    return _of_rival(TorchSymmetric(context, room), limits.torch_case_problem)


def _require_placement(context: BenchContext) -> None:
    placement = context.size, context.is_local, context.topology.node_count
    if problem := limits.placement_problem(*placement):
        raise SetupError(problem)


def _of_rival(rival: Rival, case_problem: Callable[[TrialCase, int], str | None]) -> Baseline:
    def contenders(trial: Trial) -> dict[str, Timer]:
        if problem := case_problem(trial.case, trial.context.size):
            raise SetupError(problem)
        return verified_timers(rival, trial)

    return Baseline(rival.description, contenders, close=rival.close)


def _connect_nccl(context: BenchContext) -> None:
    # It spares NCCL's graphs their events. A sweep never makes an eager call during a replay.
    os.environ.setdefault("NCCL_GRAPH_MIXING_SUPPORT", "0")
    if problem := context.connect_nccl():
        raise SetupError(problem)


def _nccl(context: BenchContext, room: int) -> Baseline:
    _connect_nccl(context)

    def contenders(trial: Trial) -> dict[str, Timer]:
        norm = _norm_calls(trial)
        return {
            name: trial.timer(in_cycle([[*calls, *norm] for calls in steps]), apart=True)
            for name, steps in nccl_ways(trial).items()
        }

    return Baseline(f"NCCL {nccl_version()}", contenders, lambda row: row.movement.is_exchange)


def _mpi(context: BenchContext, room: int) -> Baseline:
    from mpi4py import MPI

    if (joined := MPI.COMM_WORLD.size) != context.size:  # As under torchrun.
        raise SetupError(
            f"MPI has joined {joined} of the {context.size} ranks; start them with -n or mpirun"
        )
    pinned = [_pinned_bytes(room)] if context.on_gpu else []

    def timer(trial: Trial) -> Timer:
        if trial.row.is_scalar:
            return trial.timer(in_turn([functools.partial(MPI.COMM_WORLD.allreduce, SCALAR)]))
        on_host = trial.exact_copy(pinned) if pinned else trial
        steps = [
            [*bind_mpi(trial, step.bytes[0], host.bytes[0]), *_norm_calls(trial)]
            for step, host in zip(trial.steps, on_host.steps, strict=True)
        ]
        return trial.timer(in_cycle(steps))

    vendor, version = MPI.get_vendor()
    through = ", through pinned memory" if context.on_gpu else ""
    return Baseline.single(f"{vendor} {'.'.join(map(str, version))} under mpi4py{through}", timer)


def _pinned_bytes(nbytes: int) -> HostArray:
    import cupy

    return np.frombuffer(cupy.cuda.alloc_pinned_memory(max(1, nbytes)), np.uint8, nbytes)


def _norm_calls(trial: Trial) -> list[BoundCall]:
    """Return the calls that make an `allreduce_rmsnorm` of a library's allreduce, if it is one."""
    if not trial.row.has_norm:
        return []
    calls: list[BoundCall] = []
    # Backwards, so that each GPU's current stream ends as it began: that of its first rank.
    for index, (x, residual, weight) in reversed(list(enumerate(trial.arrays.lists))):
        if trial.context.is_local and isinstance(trial.clock, GpuClock):
            calls.append(trial.clock.rank_streams[index].use)
        calls += bind_add_and_norm(x, residual, weight, NORM_EPS)
    return calls


def bind_add_and_norm(x: Array, residual: Array, weight: Array, eps: float) -> list[BoundCall]:
    """Return the two ops that `allreduce_rmsnorm` fuses into its allreduce."""
    from allreduce import ops  # Only now: it is slow to load.

    return [
        functools.partial(ops.add, residual, x, out=residual),
        functools.partial(ops.rms_norm, residual, weight, eps, out=x),
    ]


def _copy(context: BenchContext, room: int) -> Baseline:
    spare = context.allocate(room)

    def copies(trial: Trial) -> list[list[list[tuple[Array, Array]]]]:
        """Return, by step and rank, each array that receives data, behind the place of its copy."""

        def written(own: RankBytes) -> list[Array]:
            targets = [target for _, target in trial.row.transfers(own.arrays)]
            return targets if trial.row.movement.receives(own.rank) else []

        def pairs(twin: PatternArrays, step: PatternArrays) -> list[list[tuple[Array, Array]]]:
            ranks = zip(twin.bytes, step.bytes, strict=True)
            return [list(zip(written(to), written(own), strict=True)) for to, own in ranks]

        return list(map(pairs, trial.exact_copy(spare).steps, trial.steps))

    def on_gpu(trial: Trial) -> Timer:
        assert isinstance(trial.clock, GpuClock)
        steps = [
            [
                functools.partial(to.data.copy_from_device_async, x.data, x.nbytes, stream)
                for pairs, stream in zip(step, trial.clock.rank_streams, strict=True)
                for to, x in pairs
            ]
            for step in copies(trial)
        ]
        return trial.timer(in_cycle(steps), apart=True)

    def on_cpu(trial: Trial) -> Timer:
        timers = {}
        for rank, *own in zip(context.ranks, *copies(trial), strict=True):
            steps = [[functools.partial(np.copyto, *pair) for pair in pairs] for pairs in own]
            timers[rank] = trial.timer(in_cycle(steps))
        return lambda: max(context.on_each(lambda rank: timers[rank]()))

    return Baseline.single(
        "a copy of each rank's array (the memory floor)", on_gpu if context.on_gpu else on_cpu
    )


def _pcie(context: BenchContext, room: int) -> Baseline:
    rate = _measure_pcie_rate(context)

    def timer(trial: Trial) -> Timer:
        return lambda: pcie_floor_seconds(trial.nbytes, context.topology, rate) * 1e6

    return Baseline.single(
        f"the PCIe floor at a measured {rate / 1e9:.1f} GB/s each way at once", timer
    )


def _floor(context: BenchContext, room: int) -> Baseline:
    description = "the floor (a launch, one store to each peer, and the polls that see theirs)"
    return Baseline.single(description, Floor(context).timer)


def _exact(context: BenchContext, room: int) -> Baseline:
    return Baseline.single(
        "the same call with no lossy wire", lambda trial: trial.timer(trial.loop(None))
    )


def _calls(context: BenchContext, room: int) -> Baseline:
    def timer(trial: Trial) -> Timer:
        return trial.timer(trial.loop_of_single_calls())

    return Baseline.single("an allreduce call for each array", timer)


def pcie_floor_seconds(nbytes: int, topology: Topology, rate: float) -> float:
    """Return the time that an allreduce's bytes need on the link between GPU and host.

    Each of R ranks sends, and receives, 2(R-1)/R of its bytes; those on one GPU share a link.
    """
    ranks = topology.size
    return topology.ranks_per_gpu * 2 * (ranks - 1) / ranks * nbytes / rate


def _measure_pcie_rate(context: BenchContext) -> float:
    """Return the slowest link's bytes a second, each way at once. Collective."""
    gpus = [member.gpu for member in context.topology.members]

    def measure(rank: Communicator) -> float:
        rates: list[float] = []
        # One rank at a time while the others idle, so that each link shows its best.
        for measurer in sorted(map(gpus.index, set(gpus))):
            gpu = rank.gpu if rank.bootstrap.rank == measurer else None
            rate = rank.bootstrap.all_or_none(
                functools.partial(_pcie_rate_of, gpu) if gpu else lambda: 0.0
            )
            rates.append(rank.bootstrap.gather(rate)[measurer])
        return min(rates)

    return context.on_each(measure)[0]


def _pcie_rate_of(gpu: "Gpu") -> float:
    from cupy import cuda

    with cuda.Device(gpu.index):
        with links.running_on_numa_node(links.numa_node_of(gpu.bus_id)):
            hosts = [cuda.PinnedMemory(_COPY_BYTES) for _ in range(2)]
        devices = [gpu.allocate(_COPY_BYTES) for _ in range(2)]
        inward, outward = (cuda.Stream(non_blocking=True) for _ in range(2))
        runtime = cuda.runtime
        copies = (
            (devices[0].address, hosts[0].ptr, _COPY_BYTES, runtime.memcpyHostToDevice, inward.ptr),
            (
                hosts[1].ptr,
                devices[1].address,
                _COPY_BYTES,
                runtime.memcpyDeviceToHost,
                outward.ptr,
            ),
        )
        times = []
        for _ in range(_TRIES):
            start = time.perf_counter()
            for arguments in copies * _COPIES:
                runtime.memcpyAsync(*arguments)
            inward.synchronize()
            outward.synchronize()
            times.append(time.perf_counter() - start)
    return _COPIES * _COPY_BYTES / min(times)


BASELINES = {
    "nccl": _nccl,
    "nccl-symmetric": _nccl_symmetric,
    "torch-symmetric": _torch_symmetric,
    "best": _best,
    "mpi": _mpi,
    "copy": _copy,
    "floor": _floor,
    "pcie": _pcie,
    "exact": _exact,
    "calls": _calls,
}
BEST_OF = ("nccl", "nccl-symmetric", "torch-symmetric")
GPU_BASELINES = (*BEST_OF, "best", "floor", "pcie")
TORCH_BASELINES = ("torch-symmetric", "best")
