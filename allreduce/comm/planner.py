"""Turns a call's arguments into a function that makes the call. Later calls only look it up."""

import contextlib
import logging
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from allreduce import arrays
from allreduce.arrays import ArrayInfo, Library, TensorMeta
from allreduce.backends.copy_engine import CopyEnginePlan
from allreduce.backends.kernels import KernelPlan
from allreduce.backends.mpi import MpiPlan
from allreduce.backends.nccl import NcclPlan
from allreduce.backends.nccl_link import NcclSetupError
from allreduce.backends.rmsnorm import Norm, NormPlan
from allreduce.backends.select import Choice, Request, choose_path, nccl_arithmetic
from allreduce.backends.solo import CopyPlan
from allreduce.backends.steps import Plan
from allreduce.backends.task import Task
from allreduce.backends.tiling import Gating
from allreduce.backends.tuning import Tuning
from allreduce.comm import operands
from allreduce.comm.operands import CollectiveCall
from allreduce.comm.options import for_cpu
from allreduce.comm.rank import Rank
from allreduce.comm.submit import Submit, counted, norm_submitter, submitter
from allreduce.devices.layout import GPU_PACK_BYTES
from allreduce.errors import SetupError
from allreduce.fault.signatures import in_words

if TYPE_CHECKING:
    from allreduce.devices.cuda import GpuLaunch

logger = logging.getLogger("allreduce")

_MAX_PLANS = 1024
_MAX_PLANNED_ARRAYS = 1 << 15  # In all the plans. Each takes about 1.6 kB.


@dataclass
class Prepared:
    gpu: int | None
    arrays: Sequence[ArrayInfo]
    plans: list[tuple[Plan, Sequence[int]]]  # Each with the indices of its arrays.
    paths: set[str]
    label: str  # For a profiler.
    submit: Submit
    # The parts of `submit`: the plans, the sizes that the host counts, and a norm that follows.
    exchange: Submit
    host_counted: Sequence[int]
    norm: NormPlan | None
    checked_addresses: Sequence[int] = ()
    # `auto` chose NCCL, which has yet to connect. If that fails, the call is planned again.
    is_provisional: bool = False


class Planner:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._cache: dict[tuple[Any, ...], Prepared] = {}

    def bind(
        self, order: CollectiveCall, given: Sequence[Any]
    ) -> tuple[Prepared, Sequence[int], Library]:
        """Check a call on some arrays. Return it, their addresses, and their library."""
        rank = self._rank.bootstrap.rank
        libraries = list(map(arrays.library_of, given))
        if order.collective == "allreduce_many":
            found = [library.inspect(x) for library, x in zip(libraries, given, strict=True)]
        else:
            found = [
                library.inspect(given[index], order.writes(index, rank))
                for index, library in enumerate(libraries)
            ]
        addresses, metas = zip(*found, strict=True)
        if len(metas) > 1:
            metas = _without_needless_alignment(order, metas)
        prepared = self.prepare(order, metas)
        if addresses != prepared.checked_addresses:
            if prepared.gpu is not None and len(set(libraries)) > 1:
                raise TypeError("CuPy and PyTorch arrays have different streams; pass one kind")
            operands.require_apart(order, prepared.arrays, addresses, rank)
            prepared.checked_addresses = addresses
        return prepared, addresses, libraries[0]

    def prepare(
        self, order: tuple[Any, ...], metas: tuple[TensorMeta | ArrayInfo, ...]
    ) -> Prepared:
        """`order` has the fields of an `CollectiveCall`."""
        try:
            return self._cache[order, metas]
        except (KeyError, TypeError):  # Also for an op or path that cannot be hashed.
            pass
        prepared = self._prepare(CollectiveCall(*order), metas)
        if prepared.is_provisional:
            return prepared
        planned = len(metas) + sum(len(each.arrays) for each in list(self._cache.values()))
        while self._cache and (len(self._cache) >= _MAX_PLANS or planned > _MAX_PLANNED_ARRAYS):
            planned -= len(self._cache.pop(next(iter(self._cache))).arrays)
        self._cache[order, metas] = prepared
        return prepared

    def explain(self, order: CollectiveCall, x: Any) -> Choice:
        array = arrays.describe(arrays.library_of(x).inspect(x)[1])
        ((task, _),) = operands.make_tasks(order, [array], self._rank.bootstrap.size)
        return self._choose(self._request(task, order))

    def retune(self, tuning: Tuning) -> None:
        """Choose by another table from now on. All ranks must, between the same two calls."""
        self._rank.tuning = tuning
        self._cache.clear()

    def require_device(self, gpu: int | None) -> None:
        """Check that this pipeline takes arrays on a GPU, or with None on the CPU."""
        own = self._rank.gpu
        if gpu is not None and (own is None or own.index != gpu):
            place = f"GPU {own.index}" if own else "the CPU"
            raise ValueError(
                f"the array is on GPU {gpu}, but the pipeline is on {place}; "
                "create arrays on `pipe.device`"
            )

    def _prepare(self, order: CollectiveCall, metas: Sequence[TensorMeta | ArrayInfo]) -> Prepared:
        bootstrap, given_order, plain_order = self._rank.bootstrap, order, order._replace(eps=None)
        described = [
            meta
            if isinstance(meta, ArrayInfo)
            else arrays.describe(meta, order.writes(index, bootstrap.rank))
            for index, meta in enumerate(metas)
        ]
        norm = None
        if order.eps is not None:
            shapes = [cast("TensorMeta", meta)[3] for meta in metas]
            norm = operands.make_norm(order.eps, described, shapes)
            order = order._replace(root=0 if order.is_compiled else norm.columns % (1 << 32))
        tasks = operands.make_tasks(order, described[:1] if norm else described, bootstrap.size)
        requests = [self._request(task, order) for task, _ in tasks]
        choices = list(map(self._choose, requests))
        digest = _digest(described, requests, choices)
        plans, paths, host_counted = [], set(), []
        # NCCL's tasks come first, so that no array has been touched if it cannot connect.
        ways = zip(tasks, requests, choices, strict=True)
        for (task, indices), request, choice in sorted(ways, key=lambda way: way[2].path != "nccl"):
            logger.debug("rank %d: %s: %s", bootstrap.rank, request, choice)
            marked = replace(task, detail=digest) if task.is_list else task
            with self._own_shortage():
                plan = self._plan(marked, request, choice, norm)
            is_fused = isinstance(plan, KernelPlan) and plan.has_norm
            norm = None if is_fused else norm
            if plan:
                plans.append((plan, range(len(metas)) if is_fused else indices))
                paths.add(choice.path)
            if bootstrap.size == 1 or choice.path == "mpi":
                host_counted.append(task.nbytes)
        gpu = described[0].gpu
        with self._own_shortage():
            norm_plan = self._plan_norm(norm, choices[0]) if norm and described[0].count else None
        if gpu is not None and not order.uses_pdl:
            for each in (norm_plan, *(plan for plan, _ in plans)):
                if isinstance(each, KernelPlan | NormPlan):
                    cast("GpuLaunch", each.launch).disable_pdl()
        submits = [(submitter(self._rank, plan, gpu is not None), taken) for plan, taken in plans]
        label = in_words(tasks[0][0].header(choices[0].path))
        exchange = _in_turn(submits, len(metas))
        if norm_plan:
            submits = [*submits, (norm_submitter(self._rank, norm_plan), range(len(metas)))]
        submit = counted(self._rank, _in_turn(submits, len(metas)), host_counted)
        submit = self._rank.nvtx.traced(label, submit)
        prepared = Prepared(
            gpu, described, plans, paths, label, submit, exchange, host_counted, norm_plan
        )
        is_chosen = "nccl" in paths and requests[0].path == "auto" and bootstrap.size > 1
        if is_chosen and not self._rank.nccl_link.is_connected:
            prepared.is_provisional = True
            prepared.submit = self._with_fallback(submit, given_order, metas)
            plain_metas = metas if order.eps is None else metas[:1]
            prepared.exchange = self._with_fallback(exchange, plain_order, plain_metas)
        return prepared

    def _with_fallback(
        self, submit: Submit, order: CollectiveCall, metas: Sequence[TensorMeta | ArrayInfo]
    ) -> Submit:
        def submit_or_fall_back(addresses: Sequence[int], stream: int) -> None:
            if not self._rank.topology.nccl_problem:
                try:
                    return submit(addresses, stream)
                except NcclSetupError as error:
                    self._rank.give_up_nccl(error)
            return self.prepare(order, tuple(metas)).submit(addresses[: len(metas)], stream)

        return submit_or_fall_back

    @contextlib.contextmanager
    def _own_shortage(self) -> Iterator[None]:
        """A want of memory, or of a compiler, is this rank's alone."""
        try:
            yield
        except SetupError as error:
            raise SetupError(str(error), [self._rank.bootstrap.rank]) from None

    def _plan_norm(self, norm: Norm, choice: Choice) -> NormPlan:
        rank = self._rank
        if norm.arrays[0].gpu is None or rank.gpu is None:
            return NormPlan(norm, rank.cpu, 0)
        workspace = rank.transports.workspaces.get(choice.transport or "")
        return NormPlan(norm, rank.gpu, workspace.states.address if workspace else 0)

    def _request(self, task: Task, order: CollectiveCall) -> Request:
        options = self._rank.options
        path = order.path or (options.path if task.on_gpu else options.cpu_path)
        transport = options.transport if task.on_gpu else options.cpu_transport
        if order.is_bookkeeping:
            path, transport = for_cpu(path), for_cpu(transport)
        self.require_device(task.arrays[0].gpu)
        return Request(
            count=sum(task.counts),
            dtype=task.dtype,
            on_gpu=task.on_gpu,
            op=task.op,
            path=path,
            transport=transport,
            reproducible=options.reproducible,
            collective=task.collective,
            wire=task.wire,
            wants_copy_engines=options.copy_engines,
        )

    def _choose(self, request: Request) -> Choice:
        return choose_path(request, self._rank.topology, self._rank.tuning)

    def _gating(self, task: Task) -> Gating:
        if not (task.on_gpu and self._rank.options.has_entry_barriers):
            return "never"
        return "on a shared GPU" if self._rank.topology.ranks_per_gpu > 1 else "on own GPUs"

    def _plan(self, task: Task, request: Request, choice: Choice, norm: Norm | None) -> Plan | None:
        rank = self._rank
        device = rank.gpu if task.on_gpu and rank.gpu else rank.cpu
        if rank.bootstrap.size == 1:
            has_output = task.collective in ("allgather", "reduce_scatter")
            return CopyPlan(task, device) if has_output else None
        if choice.copy_engines:
            return CopyEnginePlan(task, choice.path, rank.copy_engines)
        if choice.transport:
            workspace = rank.transports.workspaces[choice.transport]
            heap = rank.transports.heaps.get(choice.transport)
            return KernelPlan(task, choice.path, workspace, heap, self._gating(task), norm)
        if choice.path == "nccl":
            return NcclPlan(task, nccl_arithmetic(request), rank.nccl_link)
        return MpiPlan(task, rank.bootstrap, device, rank.mpi_buffers, rank.finish_stream)


def _without_needless_alignment(
    order: CollectiveCall, metas: Sequence[TensorMeta]
) -> tuple[TensorMeta, ...]:
    """Or each mix of addresses would have a plan of its own.

    Kernels on several arrays look at the addresses as they run, and only a norm has another kernel
    for aligned ones. All other arrays are planned as if they lay one element past alignment.
    """
    has_norm, plain = order.eps is not None, []
    for library, device, dtype, shape, strides, misalignment in metas:
        if has_norm and not misalignment % GPU_PACK_BYTES:
            misalignment = 0
        elif size := dtype.itemsize:  # Elements that are themselves misaligned must still show.
            misalignment = misalignment % size or size
        plain.append(TensorMeta(library, device, dtype, shape, strides, misalignment))
    return tuple(plain)


def _digest(
    described: Sequence[ArrayInfo], requests: Sequence[Request], choices: Sequence[Choice]
) -> int:
    """Every launch of a list carries this, so that the first catches a difference in any."""
    ways = [
        (
            request.wire,
            choice.path,
            choice.copy_engines,
            choice.path == "nccl" and nccl_arithmetic(request),
        )
        for request, choice in zip(requests, choices, strict=True)
    ]
    return zlib.crc32(repr(([(array.dtype, array.count) for array in described], ways)).encode())


def _in_turn(submits: Sequence[tuple[Submit, Sequence[int]]], arrays: int) -> Submit:
    if len(submits) == 1 and len(submits[0][1]) == arrays:
        return submits[0][0]

    def submit_all(addresses: Sequence[int], stream: int) -> None:
        for submit, indices in submits:
            submit([addresses[index] for index in indices], stream)

    return submit_all
