"""What a sweep is compared with. Each peer is called bare, with its arguments built beforehand."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from allreduce.backends.nccl_link import nccl_dtype, nccl_module, nccl_op, nccl_version
from allreduce.bench import pcie
from allreduce.bench.context import BenchContext
from allreduce.bench.timers import Call, GpuClock, Timer
from allreduce.bench.trial import Trial
from allreduce.errors import SetupError


class Peer(NamedTuple):
    description: str
    timer: Callable[[Trial], Timer]


def open_peer(name: str, context: BenchContext) -> Peer:
    """Collective. Raises SetupError if the peer cannot run."""
    if name in GPU_PEERS and context.topology.ranks_without_gpu:
        raise SetupError(f"--vs {name} cannot run: there is no GPU")
    return PEERS[name](context)


def _nccl(context: BenchContext) -> Peer:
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

    return Peer(f"NCCL {nccl_version()}", timer)


def _mpi(context: BenchContext) -> Peer:
    from mpi4py import MPI

    def one_call(array: Any, op: str) -> Call:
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
        return trial.timer(_in_turn([one_call(x, trial.op) for x in trial.data.lists[0]]))

    vendor, version = MPI.get_vendor()
    through = ", through pinned memory" if context.on_gpu else ""
    return Peer(f"MPI_Allreduce of {vendor} {'.'.join(map(str, version))}{through}", timer)


def _copy(context: BenchContext) -> Peer:
    def on_gpu(trial: Trial) -> Timer:
        import cupy

        calls: list[Call] = []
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
            for rank, arrays in zip(context.ranks, trial.data.lists, strict=True)
        }
        return lambda: max(context.on_each(lambda rank: timers[rank]()))

    return Peer(
        "a copy of each rank's array (the memory floor)", on_gpu if context.on_gpu else on_cpu
    )


def _pcie(context: BenchContext) -> Peer:
    rate = pcie.measure_rate(context)

    def timer(trial: Trial) -> Timer:
        return lambda: pcie.floor_seconds(trial.nbytes, context.topology, rate) * 1e6

    return Peer(f"the PCIe floor at a measured {rate / 1e9:.1f} GB/s each way at once", timer)


def _exact(context: BenchContext) -> Peer:
    return Peer("the same call with no lossy wire", lambda trial: trial.timer(trial.call(None)))


def _calls(context: BenchContext) -> Peer:
    def timer(trial: Trial) -> Timer:
        return trial.timer(_in_turn(trial.single_calls(trial.method.wire)))

    return Peer("an allreduce call for each array", timer)


def _with_streams(trial: Trial) -> list[tuple[Sequence[Any], Any]]:
    assert isinstance(trial.clock, GpuClock)
    return list(zip(trial.data.lists, trial.clock.rank_streams, strict=True))


def _in_turn(calls: Sequence[Call]) -> Call:
    def call_all() -> None:
        for call in calls:
            call()

    return calls[0] if len(calls) == 1 else call_all


PEERS = {"nccl": _nccl, "mpi": _mpi, "copy": _copy, "pcie": _pcie, "exact": _exact, "calls": _calls}
GPU_PEERS = ("nccl", "pcie")
