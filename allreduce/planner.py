"""Turns a call's arguments into a function that makes the call. Later calls only look it up."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

from allreduce import arrays
from allreduce.arrays import ArrayInfo, Form
from allreduce.options import require_choice
from allreduce.paths.kernels import KernelPlan
from allreduce.paths.mpi import MpiPlan
from allreduce.paths.nccl import NcclPlan
from allreduce.paths.select import OPS, PATHS, Choice, Request, choose_path, nccl_arithmetic
from allreduce.rank import Rank

if TYPE_CHECKING:
    from allreduce.devices.cuda import GpuLaunch

# Reduces the array at an address, on a stream.
Submit = Callable[[int, int], None]

_MOST_PLANS = 1024


class Prepared(NamedTuple):
    gpu: int | None
    submit: Submit


class Planner:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._cache: dict[tuple[Form, str, str | None], Prepared] = {}

    def prepare(self, form: Form, op: str, path: str | None) -> Prepared:
        try:
            return self._cache[form, op, path]
        except (KeyError, TypeError):  # Also for an op or path that cannot be hashed.
            pass
        array = arrays.describe(form)
        prepared = Prepared(array.gpu, self._plan(array, self._request(array, op, path)))
        if len(self._cache) >= _MOST_PLANS:
            del self._cache[next(iter(self._cache))]
        self._cache[form, op, path] = prepared
        return prepared

    def explain(self, form: Form, op: str, path: str | None) -> Choice:
        return choose_path(self._request(arrays.describe(form), op, path), self._rank.topology)

    def require_device(self, gpu: int | None) -> None:
        """Check that this pipeline takes arrays on a GPU, or with None on the CPU."""
        own = self._rank.gpu
        if gpu is not None and (own is None or own.index != gpu):
            place = f"GPU {own.index}" if own else "the CPU"
            raise ValueError(
                f"the array is on GPU {gpu}, but the pipeline is on {place}; "
                "create arrays on `pipe.device`"
            )

    def _request(self, array: ArrayInfo, op: str, path: str | None) -> Request:
        options = self._rank.options
        path = options.path if path is None else path
        require_choice("op", op, OPS)
        require_choice("path", path, PATHS)
        if op == "avg" and array.dtype not in arrays.FLOATS:
            raise TypeError(f"op 'avg' needs a floating-point array, not {array.dtype}")
        self.require_device(array.gpu)
        on_gpu = array.gpu is not None
        return Request(
            array.count, array.dtype, on_gpu, op, path, options.transport, options.reproducible
        )

    def _plan(self, array: ArrayInfo, request: Request) -> Submit:
        rank, op = self._rank, request.op
        choice = choose_path(request, rank.topology)
        if rank.group.size == 1:
            return lambda address, stream: None  # Every reduction of one array is that array.
        if choice.transport:
            workspace, heap = rank.workspaces[choice.transport], rank.heaps[choice.transport]
            kernel = KernelPlan(array, op, choice.path, workspace, heap)
            return (_gpu_kernel if request.on_gpu else _cpu_kernel)(rank, kernel)
        if choice.path == "nccl":
            assert rank.nccl is not None
            return _nccl(rank, NcclPlan(array, op, nccl_arithmetic(request), rank.nccl))
        gpu = rank.gpu if request.on_gpu else None
        plan = MpiPlan(array, op, rank.group, rank.cpu, gpu, rank.mpi_buffers, rank.finish_stream)
        return (_gpu_mpi if request.on_gpu else _cpu_mpi)(rank, plan)


def _cpu_kernel(rank: Rank, plan: KernelPlan) -> Submit:
    post, monitor = rank.ledger.post, rank.monitor

    def submit(address: int, stream: int) -> None:
        plan.aim(address)
        post(plan.header)
        plan.launch(stream)
        if monitor.control.abort_word.value:
            monitor.check()

    return submit


def _gpu_kernel(rank: Rank, plan: KernelPlan) -> Submit:
    aim, queue_kernel, launch = plan.aim, rank.streams.queue_kernel, cast("GpuLaunch", plan.launch)

    def submit(address: int, stream: int) -> None:
        aim(address)
        queue_kernel(launch, stream)

    return submit


def _nccl(rank: Rank, plan: NcclPlan) -> Submit:
    def submit(address: int, stream: int) -> None:
        with rank.streams.queue_call(stream):
            plan.run(address, stream, _announce(rank, plan.header))

    return submit


def _cpu_mpi(rank: Rank, plan: MpiPlan) -> Submit:
    def submit(address: int, stream: int) -> None:
        _announce(rank, plan.header)
        plan.run(address, stream)

    return submit


def _gpu_mpi(rank: Rank, plan: MpiPlan) -> Submit:
    def submit(address: int, stream: int) -> None:
        with rank.streams.queue_call(stream) as is_capturing:
            if is_capturing:
                raise rank.refuse(ValueError("the mpi path cannot be captured in a CUDA graph"))
            _announce(rank, plan.header)
            plan.run(address, stream)

    return submit


def _announce(rank: Rank, header: bytes) -> bool:
    """Log a call that has no header check of its own. Return whether all headers are equal."""
    if rank.check:
        return rank.ledger.meet(header)
    if rank.ledger.audits:
        rank.ledger.post(header)
    return False
