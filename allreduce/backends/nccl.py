"""The backend of the nccl path. `csrc/host/nccl.cpp` makes the calls that it plans.

Every rank must make the same NCCL calls, whatever its own array's strides. And NCCL's kernel cannot
be called off, so it must not write to an array before the ranks are known to agree. So results go
through a scratch buffer, unless the hosts have seen that all ranks' calls and arrays are alike.
"""

from collections.abc import Iterator

from allreduce._native import Address, LaunchKernel, NcclCall, NcclCalls, NcclMethod, Step
from allreduce.backends.base import Backend
from allreduce.backends.call import CollectiveCall
from allreduce.backends.nccl_link import (
    NCCL_OPS,
    SCRATCH_BYTES,
    NcclLink,
    nccl_dtype,
    nccl_module,
    nccl_op,
)
from allreduce.backends.plan import Plan, Steps
from allreduce.backends.staged import Chunk, StagedCollective, StagingKernels, staged_exchange
from allreduce.bootstrap.topology import Topology
from allreduce.devices import layout
from allreduce.devices.base import Grid, KernelSpec
from allreduce.devices.parameter import Parameter
from allreduce.dtypes import DTYPES
from allreduce.errors import SetupError
from allreduce.transport.workspace import Workspace

_MAX_PDL_BYTES = 256 << 10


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
        # On one node our own channels are there too, and a kernel can compare the headers.
        workspace = self._resources.transports.gpu_workspace
        template = (
            workspace.new_call() if workspace else layout.Call(rank=link.rank, ranks=link.ranks)
        )
        template.bytes = call.nbytes
        uses_pdl = call.uses_pdl and call.nbytes <= _MAX_PDL_BYTES
        kernels = StagingKernels(call, link.gpu, template, uses_pdl=uses_pdl)
        marks = link.marks.steps(header, call.nbytes)
        voting = [marks["vote"], _sum_votes(link), marks["count_votes"]] if link.spans_nodes else []
        leave = [*voting, marks["leave"]]
        if call.row.is_exchange:  # NCCL would hang on counts that differ, so the hosts compare.
            slice_bytes = SCRATCH_BYTES // 2 // link.ranks
            steps = [
                marks["enter"],
                *staged_exchange(call, kernels, _NcclCarrier(link), slice_bytes),
            ]
            return Plan(
                [*steps, *leave], kernels.parameter, call.source_and_target, header, connection=link
            )
        # NCCL's own average scales each term, where ours divides the sum.
        has_result = call.row.writes(0, link.rank == call.root)
        divides = arithmetic == "native" and call.op == "avg" and has_result
        division = kernels.over_all_units("divide") if divides else []

        staged: Steps
        if not call.row.reduces or arithmetic == "ordered":
            collective = StagedCollective(call, kernels, "twoshot")
            slice_bytes = SCRATCH_BYTES // 2 // link.ranks
            staged = [*collective.steps([_NcclCarrier(link)], slice_bytes), *leave]
        else:
            reduction = _ReductionInScratch(call, arithmetic, kernels, link)
            if workspace and reduction.is_one_plain_chunk and has_result and not divides:
                staged = reduction.steps(last_mark=layout.Mark.leave)  # That saves a launch.
            else:
                staged = [*reduction.steps(), *division, *leave]
        direct = _direct_call(call) if arithmetic == "native" and is_contiguous else None
        # `auto` takes NCCL for large arrays because of its bandwidth, which chunks would halve.
        is_large = max(array.nbytes for array in call.sent) > SCRATCH_BYTES
        prefers_direct = direct is not None and is_large and call.path == "auto"
        return Plan(
            [_barrier(workspace, header, uses_pdl) if workspace else marks["enter"], *staged],
            kernels.parameter,
            header=header,
            compares_headers=workspace is not None and not prefers_direct,
            steps_if_alike=(
                [marks["enter"], NcclCalls(link, [direct]), *division, *leave] if direct else None
            ),
            connection=link,
        )


def nccl_arithmetic(call: CollectiveCall) -> str:
    """Say how the nccl path must add to keep the call's promises. See `Arithmetic` in layout.h."""
    dtype = DTYPES[call.dtype]
    if not call.row.reduces:
        return "native"
    if dtype.nccl_name is None or call.op not in NCCL_OPS or call.row.is_exchange:
        return "ordered"
    if not dtype.is_float:
        return "native"
    # NCCL's min and max drop NaN.
    if call.reproducible or call.op in ("min", "max") or not call.is_exact:
        return "ordered"
    if not dtype.is_widened or (call.path == "nccl" and call.op == "sum"):
        return "native"
    return "ordered" if call.row.has_whole else "widened"


def _barrier(workspace: Workspace, header: bytes, uses_pdl: bool) -> Step:
    """Return the step that compares the ranks' headers on the GPU, and marks the call's start."""
    geometry, parameter = workspace.geometry, Parameter(workspace.new_call())
    parameter.call.header = layout.Header.from_bytes(header)
    spec = KernelSpec("barrier", ranks=geometry.ranks, pinned=geometry.is_pinned)
    launch = workspace.device.prepare(spec, Grid(1, 1), parameter.call, uses_pdl)
    return LaunchKernel(launch, is_collective=True, phase=layout.Phase.nccl)


def _direct_call(call: CollectiveCall) -> NcclCall | None:
    """Return the one NCCL call that does a collective on the caller's arrays, if there is one."""
    first, second = Address(operand=0), Address(operand=1)
    route = {
        "allreduce": (NcclMethod.allreduce, second if call.is_out_of_place else first, first),
        "reduce": (NcclMethod.reduce, first, first),
        "allreduce_rmsnorm": (NcclMethod.allreduce, first, first),
        "broadcast": (NcclMethod.broadcast, first, first),
        "allgather": (NcclMethod.allgather, first, second),
        "reduce_scatter": (NcclMethod.reduce_scatter, second, first),
    }.get(call.collective)
    dtype = call.dtype if call.row.reduces else "uint8"
    count = call.part_count * DTYPES[call.dtype].itemsize // DTYPES[dtype].itemsize
    return route and NcclCall(*route, count, nccl_dtype(dtype), op=_op_of(call), peer=call.root)


class _ReductionInScratch:
    """NCCL adds each chunk into the scratch buffer: as it is, or widened to its accumulator."""

    def __init__(
        self, call: CollectiveCall, arithmetic: str, kernels: StagingKernels, link: NcclLink
    ) -> None:
        self._call, self._kernels, self._link = call, kernels, link
        dtype, is_wide = DTYPES[call.dtype], arithmetic == "widened"
        self._added_as = DTYPES[dtype.accumulator] if is_wide else dtype
        self._suffix = "_wide" if is_wide else ""
        slices = link.ranks if call.row.has_whole else 1
        self._chunk_bytes = SCRATCH_BYTES * dtype.itemsize // self._added_as.itemsize // slices
        nbytes = kernels.units * kernels.coding.nbytes
        self.is_one_plain_chunk = not is_wide and 0 < nbytes <= self._chunk_bytes
        # NCCL adds whole units, so it can read only an array that consists of such.
        first, *others = call.sent
        self._is_read_in_place = (
            not (is_wide or others) and first.contiguous and call.nbytes == nbytes
        )

    def steps(self, last_mark: int = 0) -> Steps:
        """`last_mark` is a `Mark` that the kernel after each chunk also makes."""
        return self._kernels.in_chunks(
            lambda chunks: (step for each in chunks for step in self._steps_for(each, last_mark)),
            self._chunk_bytes,
        )

    def _steps_for(self, chunk: Chunk, mark: int) -> Iterator[Step]:
        kernels, unit_bytes = self._kernels, self._kernels.coding.nbytes
        result = scratch = self._link.scratch.address
        row, root = self._call.row, self._call.root
        method = NcclMethod.reduce if row.has_root else NcclMethod.allreduce
        source = Address(scratch)
        if row.has_whole:
            method = NcclMethod.reduce_scatter
            result += self._link.rank * chunk.units * unit_bytes
            yield kernels.launch("stage", chunk, buffer=scratch, segmented_array=1)
        elif self._is_read_in_place:
            source = Address(chunk.offset * unit_bytes, operand=0, unit_bytes=unit_bytes)
        else:
            yield kernels.launch(f"stage{self._suffix}", chunk, buffer=scratch)
        count, dtype = chunk.units * kernels.coding.elements, nccl_dtype(self._added_as.name)
        call = NcclCall(
            method, source, Address(result), count, dtype, op=_op_of(self._call), peer=root
        )
        yield NcclCalls(self._link, [call])
        unstage = kernels.launch(f"unstage{self._suffix}", chunk, buffer=result, mark=mark)
        if row.writes(0, self._link.rank == root):
            yield unstage


def _sum_votes(link: NcclLink) -> Step:
    """Return the step that sums the votes of `csrc/collectives/mark.h`."""
    ballot, dtype = Address(link.marks.ballot), nccl_module().NCCL_UINT64
    call = NcclCall(NcclMethod.allreduce, ballot, ballot, 1, dtype, op=nccl_op("sum"))
    return NcclCalls(link, [call])


def _op_of(call: CollectiveCall) -> int:
    return nccl_op("sum" if call.op == "avg" else call.op)


class _NcclCarrier:
    """NCCL as a carrier of bytes, between the two halves of the scratch buffer."""

    stream = 0
    takes_arrays = True

    def __init__(self, link: NcclLink) -> None:
        self.outgoing = link.scratch.address
        self.incoming = self.outgoing + SCRATCH_BYTES // 2
        self._link = link
        self._peers = [peer for peer in range(link.ranks) if peer != link.rank]

    def all_to_all(self, slice_bytes: int) -> Iterator[Step]:
        starts = {peer: peer * slice_bytes for peer in self._peers}
        calls = [
            _move(method, self.outgoing + start, self.incoming + start, slice_bytes, peer)
            for peer, start in starts.items()
            for method in (NcclMethod.send, NcclMethod.receive)
        ]
        yield NcclCalls(self._link, calls)

    def allgather(self, slice_bytes: int) -> Iterator[Step]:
        own = self.outgoing + self._link.rank * slice_bytes
        yield NcclCalls(self._link, [_move(NcclMethod.allgather, own, self.outgoing, slice_bytes)])

    def gather(self, slice_bytes: int, root: int) -> Iterator[Step]:
        def move(method: NcclMethod, owner: int, peer: int) -> NcclCall:
            address = self.outgoing + owner * slice_bytes
            return _move(method, address, address, slice_bytes, peer)

        if self._link.rank == root:
            calls = [move(NcclMethod.receive, peer, peer) for peer in self._peers]
        else:
            calls = [move(NcclMethod.send, self._link.rank, root)]
        yield NcclCalls(self._link, calls)

    def exchange(self, slice_bytes: int, from_array: bool, to_array: bool) -> Iterator[Step]:
        arrays = [Address(operand=index, unit_bytes=layout.GPU_PACK_BYTES) for index in (0, 1)]

        def move(method: NcclMethod, peer: int) -> NcclCall:
            source = arrays[0] if from_array else Address(self.outgoing + peer * slice_bytes)
            target = arrays[1] if to_array else Address(self.incoming + peer * slice_bytes)
            return NcclCall(method, source, target, slice_bytes, nccl_dtype("uint8"), peer=peer)

        methods = NcclMethod.send_segment, NcclMethod.receive_segment
        yield NcclCalls(self._link, [move(each, peer) for peer in self._peers for each in methods])

    def broadcast(self, nbytes: int, root: int) -> Iterator[Step]:
        call = _move(NcclMethod.broadcast, self.outgoing, self.outgoing, nbytes, root)
        yield NcclCalls(self._link, [call])


def _move(method: NcclMethod, source: int, target: int, nbytes: int, peer: int = 0) -> NcclCall:
    return NcclCall(
        method, Address(source), Address(target), nbytes, nccl_dtype("uint8"), peer=peer
    )
