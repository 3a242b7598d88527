"""What a sweep is compared with. Each baseline is called bare, its arguments built beforehand."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from allreduce.arrays import Array
from allreduce.backends.nccl_link import nccl_dtype, nccl_module, nccl_op, nccl_version
from allreduce.bench.context import BenchContext
from allreduce.bench.timers import BoundCall, GpuClock, Timer
from allreduce.bench.trial import Trial
from allreduce.bootstrap.topology import Topology
from allreduce.comm.communicator import Communicator
from allreduce.devices import links
from allreduce.errors import SetupError

if TYPE_CHECKING:
    import cupy

    from allreduce.devices.cuda import Gpu

# For measuring a PCIe link.
_COPY_BYTES = 128 << 20
_COPIES = 4
_TRIES = 6


class Baseline(NamedTuple):
    """A rival of our allreduce, which `timer` sets up on a trial's arrays."""

    description: str
    timer: Callable[[Trial], Timer]


def open_baseline(name: str, context: BenchContext) -> Baseline:
    """Set up the baseline of this name, or raise SetupError if it cannot run. Collective."""
    if name in GPU_BASELINES and context.topology.ranks_without_gpu:
        raise SetupError(f"--vs {name} cannot run: there is no GPU")
    return BASELINES[name](context)


def _nccl(context: BenchContext) -> Baseline:
    if problem := context.connect_nccl():
        raise SetupError(f"--vs nccl cannot run: {problem}")
    nccl = nccl_module()

    def timer(trial: Trial) -> Timer:
        dtype, op = nccl_dtype(trial.dtype), nccl_op(trial.op)
        calls = [
            functools.partial(
                rank.nccl_link.comm.allReduce, x.data.ptr, x.data.ptr, x.size, dtype, op, stream.ptr
            )
            for rank, (arrays, stream) in zip(context.ranks, _with_streams(trial), strict=True)
            for x in arrays
        ]
        grouped = [nccl.groupStart, *calls, nccl.groupEnd] if len(calls) > 1 else calls
        return trial.timer(_in_turn(grouped), apart=True)

    return Baseline(f"NCCL {nccl_version()}", timer)


def _mpi(context: BenchContext) -> Baseline:
    from mpi4py import MPI

    def one_call(array: Array, op: str) -> BoundCall:
        # MPI has no average; it is spared the division.
        operation = {"min": MPI.MIN, "max": MPI.MAX}.get(op, MPI.SUM)
        if not context.on_gpu:
            return functools.partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, array, operation)
        import cupy

        pinned = cupy.cuda.alloc_pinned_memory(max(1, array.nbytes))
        staged = np.frombuffer(pinned, array.dtype, array.size)

        def call() -> None:
            array.get(out=staged)
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, staged, operation)
            array.set(staged)

        return call

    def timer(trial: Trial) -> Timer:
        return trial.timer(_in_turn([one_call(x, trial.op) for x in trial.arrays.lists[0]]))

    vendor, version = MPI.get_vendor()
    through = ", through pinned memory" if context.on_gpu else ""
    return Baseline(f"MPI_Allreduce of {vendor} {'.'.join(map(str, version))}{through}", timer)


def _copy(context: BenchContext) -> Baseline:
    def on_gpu(trial: Trial) -> Timer:
        import cupy

        calls: list[BoundCall] = []
        for arrays, stream in _with_streams(trial):
            with arrays[0].device:
                copiers = [cupy.empty_like(x).data.copy_from_device_async for x in arrays]
            for copier, x in zip(copiers, arrays, strict=True):
                calls.append(functools.partial(copier, x.data, x.nbytes, stream))
        return trial.timer(_in_turn(calls), apart=True)

    def on_cpu(trial: Trial) -> Timer:
        timers = {
            rank: trial.timer(
                _in_turn([functools.partial(np.copyto, np.empty_like(x), x) for x in arrays])
            )
            for rank, arrays in zip(context.ranks, trial.arrays.lists, strict=True)
        }
        return lambda: max(context.on_each(lambda rank: timers[rank]()))

    return Baseline(
        "a copy of each rank's array (the memory floor)", on_gpu if context.on_gpu else on_cpu
    )


def _pcie(context: BenchContext) -> Baseline:
    rate = _measure_pcie_rate(context)

    def timer(trial: Trial) -> Timer:
        return lambda: pcie_floor_seconds(trial.nbytes, context.topology, rate) * 1e6

    return Baseline(f"the PCIe floor at a measured {rate / 1e9:.1f} GB/s each way at once", timer)


def _exact(context: BenchContext) -> Baseline:
    return Baseline("the same call with no lossy wire", lambda trial: trial.timer(trial.call(None)))


def _calls(context: BenchContext) -> Baseline:
    def timer(trial: Trial) -> Timer:
        return trial.timer(_in_turn(trial.single_calls(trial.method.wire)))

    return Baseline("an allreduce call for each array", timer)


def _with_streams(trial: Trial) -> list[tuple[Sequence[Array], "cupy.cuda.Stream"]]:
    assert isinstance(trial.clock, GpuClock)
    return list(zip(trial.arrays.lists, trial.clock.rank_streams, strict=True))


def _in_turn(calls: Sequence[BoundCall]) -> BoundCall:
    def call_all() -> None:
        for call in calls:
            call()

    return calls[0] if len(calls) == 1 else call_all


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
    "mpi": _mpi,
    "copy": _copy,
    "pcie": _pcie,
    "exact": _exact,
    "calls": _calls,
}
GPU_BASELINES = ("nccl", "pcie")
