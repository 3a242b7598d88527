"""The backend of the nccl path. `NcclCalls` is where a collective calls NCCL.

Every rank must make the same NCCL calls, whatever its own array's strides. So arrays go through
a scratch buffer, unless all ranks' are known to be contiguous.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from allreduce.backends.base import Backend
from allreduce.backends.call import CollectiveCall
from allreduce.backends.nccl_link import SCRATCH_BYTES, NcclLink, nccl_dtype, nccl_module, nccl_op
from allreduce.backends.plan import Frame, Plan, Step, Steps
from allreduce.backends.staged import Chunk, StagedCollective, StagingKernels
from allreduce.bootstrap.topology import Topology
from allreduce.devices import layout
from allreduce.dtypes import DTYPES
from allreduce.errors import SetupError
from allreduce.interrupts import once


class AddressOf(NamedTuple):
    """Stands for the address of one of the plan's arrays."""

    operand: int


class NcclCall(NamedTuple):
    """A method of CuPy's `NcclCommunicator`, and its arguments but for the stream."""

    method: str
    arguments: tuple[int | AddressOf, ...]


@dataclass(frozen=True)
class NcclCalls(Step):
    """Makes calls of an NCCL communicator as one group."""

    link: NcclLink
    calls: Sequence[NcclCall]
    is_collective = True

    def run(self, frame: Frame) -> None:
        self.run_together([self], [frame])

    @classmethod
    def run_together(cls, steps: Sequence[Self], frames: Sequence[Frame]) -> None:
        nccl = nccl_module()
        with contextlib.ExitStack() as stack:
            comms = [stack.enter_context(step.link.use()) for step in steps]
            start, end = once(nccl.groupStart), once(nccl.groupEnd)
            try:
                start()
                for step, frame, comm in zip(steps, frames, comms, strict=True):
                    for method, arguments in step.calls:
                        getattr(comm, method)(*_filled_in(arguments, frame), frame.streams[0])
                end()
            except BaseException:  # In a group left open, none of this thread's calls would start.
                start()
                end()
                raise


class NcclBackend(Backend):
    """Runs a collective with NCCL's own arithmetic where that keeps the call's promises, and else
    with NCCL only moving the bytes."""

    @staticmethod
    def supports(call: CollectiveCall, topology: Topology) -> bool:
        return call.choice.path == "nccl" and call.on_gpu and topology.nccl_problem is None

    def plan(self, call: CollectiveCall) -> Plan:
        link, arithmetic = self._resources.nccl_link, nccl_arithmetic(call)
        is_contiguous = all(array.contiguous for array in call.sent)
        header = call.header(arithmetic=arithmetic, is_contiguous=is_contiguous)
        try:
            link.allocate()
        except SetupError:  # Connecting then raises it on all ranks together, which can fall back.
            return Plan((), header=header, connection=link)
        kernels = StagingKernels(call, link.gpu, layout.Call(rank=link.rank, ranks=link.ranks))
        marks = link.marks.steps(header, call.nbytes)
        # NCCL's own average scales each term, where ours divides the sum.
        divides = arithmetic == "native" and call.op == "avg"
        division = kernels.over_all_units("divide") if divides else []

        def marked(steps: Steps) -> Steps:
            voting = [marks["vote"], _sum_votes(link), marks["count_votes"]]
            return [marks["enter"], *steps, *(voting if link.spans_nodes else []), marks["leave"]]

        if call.row.is_allreduce and arithmetic != "ordered":
            staged = [*_allreduce_in_scratch(call, arithmetic, kernels, link), *division]
        else:
            collective = StagedCollective(call, kernels, "twoshot")
            staged = [*collective.steps([_NcclCarrier(link)], SCRATCH_BYTES // 2 // link.ranks)]
        direct = _direct_call(call) if arithmetic == "native" and is_contiguous else None
        return Plan(
            marked(staged),
            kernels.parameter,
            header=header,
            steps_if_alike=marked([NcclCalls(link, [direct]), *division]) if direct else None,
            connection=link,
        )


def nccl_arithmetic(call: CollectiveCall) -> str:
    """Say how the nccl path must add to keep the call's promises. See `Arithmetic` in layout.h."""
    dtype = DTYPES[call.dtype]
    if not call.row.reduces:
        return "native"
    if dtype.nccl_name is None:
        return "ordered"
    if not dtype.is_float:
        return "native"
    # NCCL's min and max drop NaN.
    if call.reproducible or call.op in ("min", "max") or not call.is_exact:
        return "ordered"
    if not dtype.is_widened or (call.path == "nccl" and call.op == "sum"):
        return "native"
    return "widened" if call.row.is_allreduce else "ordered"


def _direct_call(call: CollectiveCall) -> NcclCall | None:
    """Return the one NCCL call that does a collective on the caller's arrays, if there is one."""
    first, second, count = AddressOf(0), AddressOf(1), call.part_count
    dtype = nccl_dtype(call.dtype if call.row.reduces else DTYPES[call.dtype].moves_as)
    allreduce = NcclCall("allReduce", (first, first, count, dtype, _op_of(call)))
    return {
        "allreduce": allreduce,
        "allreduce_rmsnorm": allreduce,
        "broadcast": NcclCall("broadcast", (first, first, count, dtype, call.root)),
        "allgather": NcclCall("allGather", (first, second, count, dtype)),
        "reduce_scatter": NcclCall("reduceScatter", (second, first, count, dtype, _op_of(call))),
    }.get(call.collective)


def _allreduce_in_scratch(
    call: CollectiveCall, arithmetic: str, kernels: StagingKernels, link: NcclLink
) -> Steps:
    """NCCL adds each chunk in the scratch buffer: as it is, or widened to its accumulator."""
    dtype, scratch = DTYPES[call.dtype], link.scratch.address
    added_as = DTYPES[dtype.accumulator] if arithmetic == "widened" else dtype
    suffix = "_wide" if arithmetic == "widened" else ""

    def steps_for(chunks: Sequence[Chunk]) -> Iterator[Step]:
        for chunk in chunks:
            count = chunk.units * kernels.coding.elements
            arguments = (scratch, scratch, count, nccl_dtype(added_as.name), _op_of(call))
            yield kernels.launch(f"stage{suffix}", chunk, buffer=scratch)
            yield NcclCalls(link, [NcclCall("allReduce", arguments)])
            yield kernels.launch(f"unstage{suffix}", chunk, buffer=scratch)

    return kernels.in_chunks(steps_for, SCRATCH_BYTES * dtype.itemsize // added_as.itemsize)


def _sum_votes(link: NcclLink) -> Step:
    """Return the step that sums the votes of `csrc/collectives/mark.h`."""
    ballot = link.marks.ballot
    arguments = (ballot, ballot, 1, nccl_module().NCCL_UINT64, nccl_op("sum"))
    return NcclCalls(link, [NcclCall("allReduce", arguments)])


def _op_of(call: CollectiveCall) -> int:
    return nccl_op("sum" if call.op == "avg" else call.op)


def _filled_in(arguments: Sequence[int | AddressOf], frame: Frame) -> list[int]:
    return [each if isinstance(each, int) else frame.addresses[each.operand] for each in arguments]


class _NcclCarrier:
    """NCCL as a carrier of bytes, between the two halves of the scratch buffer."""

    stream = 0

    def __init__(self, link: NcclLink) -> None:
        self.outgoing = link.scratch.address
        self.incoming = self.outgoing + SCRATCH_BYTES // 2
        self._link = link
        self._byte = nccl_dtype("uint8")

    def all_to_all(self, slice_bytes: int) -> Iterator[Step]:
        calls = [
            NcclCall(method, (buffer + peer * slice_bytes, slice_bytes, self._byte, peer))
            for peer in range(self._link.ranks)
            if peer != self._link.rank
            for method, buffer in (("send", self.outgoing), ("recv", self.incoming))
        ]
        yield NcclCalls(self._link, calls)

    def allgather(self, slice_bytes: int) -> Iterator[Step]:
        arguments = (self.outgoing + self._link.rank * slice_bytes, self.outgoing)
        yield NcclCalls(self._link, [NcclCall("allGather", (*arguments, slice_bytes, self._byte))])

    def broadcast(self, nbytes: int, root: int) -> Iterator[Step]:
        arguments = (self.outgoing, self.outgoing, nbytes, self._byte, root)
        yield NcclCalls(self._link, [NcclCall("broadcast", arguments)])
