"""Turns a call's arguments into a plan, once: later calls of the same form only look it up."""

from typing import NamedTuple

from allreduce import arrays
from allreduce.arrays import ArrayInfo, Form
from allreduce.options import require_choice
from allreduce.paths.kernels import KernelPlan
from allreduce.paths.mpi import MpiPlan
from allreduce.paths.nccl import NcclPlan
from allreduce.paths.plan import AlonePlan, Plan
from allreduce.paths.select import OPS, PATHS, Choice, Request, choose_path, nccl_arithmetic
from allreduce.rank import Rank

_MOST_PLANS = 1024


class Prepared(NamedTuple):
    array: ArrayInfo
    plan: Plan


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
        prepared = Prepared(array, self._plan(array, self._request(array, op, path)))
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

    def _plan(self, array: ArrayInfo, request: Request) -> Plan:
        rank, op = self._rank, request.op
        choice = choose_path(request, rank.topology)
        if rank.group.size == 1:
            return AlonePlan()
        if choice.transport:
            workspace, heap = rank.workspaces[choice.transport], rank.heaps[choice.transport]
            return KernelPlan(array, op, choice.path, workspace, heap)
        if choice.path == "nccl":
            assert rank.nccl is not None
            return NcclPlan(array, op, nccl_arithmetic(request), rank.nccl)
        gpu = rank.gpu if request.on_gpu else None
        return MpiPlan(array, op, rank.group, rank.cpu, gpu, rank.mpi_buffers, rank.finish_stream)
