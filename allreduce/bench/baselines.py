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
from allreduce.backends.nccl_link import nccl_dtype, nccl_module, nccl_op, nccl_version
from allreduce.bench.collectives import NORM_EPS, ROOT
from allreduce.bench.context import BenchContext
from allreduce.bench.floor import Floor
from allreduce.bench.rivals import limits
from allreduce.bench.rivals.base import Rival, verified_timers
from allreduce.bench.rivals.nccl import NcclSymmetric
from allreduce.bench.samples import Timer
from allreduce.bench.timers import BoundCall, GpuClock, in_turn
from allreduce.bench.trial import Trial, TrialCase
from allreduce.bootstrap.topology import Topology
from allreduce.comm.communicator import Communicator
from allreduce.devices import links
from allreduce.errors import SetupError

if TYPE_CHECKING:
    import cupy

    from allreduce.devices.cuda import Gpu

MPI_TYPES = {
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "int32": "INT",
    "int64": "LONG",
    "uint8": "UNSIGNED_CHAR",
}

# For measuring a PCIe link.
_COPY_BYTES = 128 << 20
_COPIES = 4
_TRIES = 6


class Baseline(NamedTuple):
    """What our calls are raced against. The quickest of its contenders counts."""

    description: str
    # Sets up the timers of a trial, by name. If it cannot, it raises SetupError on every rank.
    contenders: Callable[[Trial], dict[str, Timer]]
    names_contenders: bool = True
    notes: Sequence[str] = ()  # What it has left out so far, and why.
    close: Callable[[], None] = lambda: None

    @classmethod
    def single(cls, description: str, timer: Callable[[Trial], Timer]) -> "Baseline":
        """Return a baseline of one contender, which needs no name."""
        return cls(description, lambda trial: {"": timer(trial)}, names_contenders=False)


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
    nccl = nccl_module()

    def timer(trial: Trial) -> Timer:
        exchange = trial.row.exchange
        how = trial.count, nccl_dtype(trial.dtype), *exchange.arguments(nccl_op(trial.op))
        calls = [
            functools.partial(
                getattr(rank.nccl_link.comm, exchange.nccl),
                source.data.ptr,
                target.data.ptr,
                *how,
                stream.ptr,
            )
            for rank, (arrays, stream) in zip(context.ranks, _with_streams(trial), strict=True)
            for source, target in trial.row.transfers(arrays)
        ]
        grouped = [nccl.groupStart, *calls, nccl.groupEnd] if len(calls) > 1 else calls
        return trial.timer(in_turn([*grouped, *_norm_calls(trial)]), apart=True)

    return Baseline.single(f"NCCL {nccl_version()}", timer)


def _mpi(context: BenchContext, room: int) -> Baseline:
    from mpi4py import MPI

    def on_cpu(trial: Trial, source: Array, target: Array) -> list[BoundCall]:
        # mpi4py is quicker when it need not work the type out.
        exchange, kind = trial.row.exchange, getattr(MPI, MPI_TYPES[trial.dtype])
        buffers: list[object] = [(source, kind), (target, kind)]
        if exchange.is_in_place:
            buffers[:1] = [MPI.IN_PLACE] if exchange.reduces else []
        # MPI has no average; it is spared the division.
        arguments = exchange.arguments({"min": MPI.MIN, "max": MPI.MAX}.get(trial.op, MPI.SUM))
        return [functools.partial(getattr(MPI.COMM_WORLD, exchange.mpi), *buffers, *arguments)]

    def on_gpu(trial: Trial, source: Array, target: Array) -> list[BoundCall]:
        sent = _pinned_like(source)
        received = sent if target is source else _pinned_like(target)
        fetch = functools.partial(source.get, out=sent)
        store = functools.partial(target.set, received)
        (call,) = on_cpu(trial, sent, received)
        if trial.row.exchange.has_root:
            return [fetch, call] if context.first.bootstrap.rank == ROOT else [call, store]
        return [fetch, call, store]

    def timer(trial: Trial) -> Timer:
        bind = on_gpu if context.on_gpu else on_cpu
        transfers = trial.row.transfers(trial.arrays.lists[0])
        calls = [call for source, target in transfers for call in bind(trial, source, target)]
        return trial.timer(in_turn([*calls, *_norm_calls(trial)]))

    vendor, version = MPI.get_vendor()
    through = ", through pinned memory" if context.on_gpu else ""
    return Baseline.single(f"{vendor} {'.'.join(map(str, version))} under mpi4py{through}", timer)


def _pinned_like(array: Array) -> HostArray:
    import cupy

    pinned = cupy.cuda.alloc_pinned_memory(max(1, array.nbytes))
    return np.frombuffer(pinned, array.dtype, array.size).reshape(array.shape)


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
    def written(trial: Trial, arrays: Sequence[Array]) -> list[Array]:
        return [target for _, target in trial.row.transfers(arrays)]

    def on_gpu(trial: Trial) -> Timer:
        import cupy

        calls: list[BoundCall] = []
        for arrays, stream in _with_streams(trial):
            for x in written(trial, arrays):
                with x.device:
                    copier = cupy.empty_like(x).data.copy_from_device_async
                calls.append(functools.partial(copier, x.data, x.nbytes, stream))
        return trial.timer(in_turn(calls), apart=True)

    def on_cpu(trial: Trial) -> Timer:
        timers = {}
        for rank, arrays in zip(context.ranks, trial.arrays.lists, strict=True):
            calls = [
                functools.partial(np.copyto, np.empty_like(x), x) for x in written(trial, arrays)
            ]
            timers[rank] = trial.timer(in_turn(calls))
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


def _with_streams(trial: Trial) -> list[tuple[Sequence[Array], "cupy.cuda.Stream"]]:
    assert isinstance(trial.clock, GpuClock)
    return list(zip(trial.arrays.lists, trial.clock.rank_streams, strict=True))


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
