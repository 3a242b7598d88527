"""The backend in which the GPU's copy engines move the bytes of the pinned transport.

Chunks take turns on a few streams: stage, copy out, wait for the peers, copy in, add. So while one
stream copies out, another copies in and a third adds, and no multiprocessor waits for PCIe.
"""

import functools
from collections.abc import Iterator

from allreduce._native import (
    Copy,
    Event,
    Fork,
    Join,
    LaunchKernel,
    SideStreams,
    Step,
    TransferBarrier,
)
from allreduce.backends.base import Backend
from allreduce.backends.call import CollectiveCall
from allreduce.backends.plan import Plan
from allreduce.backends.staged import StagedCollective, StagingKernels
from allreduce.bootstrap.topology import Topology
from allreduce.devices import layout
from allreduce.devices.base import Grid, KernelSpec
from allreduce.devices.parameter import Parameter
from allreduce.dtypes import DTYPES
from allreduce.interrupts import made_once
from allreduce.transport.workspace import Workspace

# Where they are wanted, they take over from this size on. Untuned, a kernel is always quicker.
COPY_ENGINE_BYTES = 4 << 20
STREAMS = 3

_SLOTS_A_STREAM = 2
# More chunks fill and drain the streams sooner, but each copy costs some microseconds.
_CHUNKS = 16
_MIN_SLICE_BYTES = 1 << 20


class CopyEngines:
    """What all of a rank's calls share: the streams, and their buffers on the GPU."""

    def __init__(self, workspace: Workspace, context: int) -> None:
        self.workspace = workspace
        self.streams = SideStreams(context, STREAMS)
        self.last_barrier = Event(context)
        self.slot_bytes = workspace.geometry.staging_bytes // (STREAMS * _SLOTS_A_STREAM)
        self.buffers = workspace.device.allocate(2 * STREAMS * self.slot_bytes)


class CopyEngineBackend(Backend):
    """Runs our paths as copies to and from pinned memory, with small kernels between them."""

    @staticmethod
    def supports(call: CollectiveCall, topology: Topology) -> bool:
        choice = call.choice
        has_ring = call.row.is_allreduce and DTYPES[call.dtype].widening <= 2
        has_route = (has_ring or choice.path != "ring") and not call.row.is_exchange
        return choice.copy_engines and choice.transport == "pinned" and has_route

    def plan(self, call: CollectiveCall) -> Plan:
        engines, header = self.engines, call.header()
        workspace = engines.workspace
        device, ranks = workspace.device, workspace.geometry.ranks
        parameter = Parameter(workspace.new_call())
        parameter.call.header = layout.Header.from_bytes(header)
        parameter.call.bytes = call.nbytes
        spec = KernelSpec("barrier", ranks=ranks, pinned=True)
        launch = device.prepare(spec, Grid(1, 1), parameter.call)

        def barrier(phase: str, stream: int = 0) -> LaunchKernel:
            waits = phase != "closing"
            return LaunchKernel(
                launch, stream=stream, is_collective=waits, phase=layout.Phase[phase]
            )

        kernels = StagingKernels(call, device, parameter.call, workspace.geometry.blocks)
        collective = StagedCollective(call, kernels, call.choice.path)
        even_share = kernels.units * kernels.coding.nbytes // (_CHUNKS * collective.slices)
        slice_bytes = min(max(_MIN_SLICE_BYTES, even_share), engines.slot_bytes // ranks)
        carriers = [_CopyCarrier(engines, barrier("transfer", 1 + n)) for n in range(STREAMS)]
        steps = [
            # The headers also show that every peer has ended its last call, so all slots are free.
            barrier("opening"),
            Fork(engines.streams, engines.last_barrier),
            *collective.steps(carriers, slice_bytes, slots=_SLOTS_A_STREAM),
            Join(engines.streams),
            barrier("closing"),
        ]
        return Plan(steps, kernels.parameter, header=header, compares_headers=True)

    @made_once
    def engines(self) -> CopyEngines:
        gpu, workspace = self._resources.gpu, self._resources.transports.workspaces["pinned"]
        assert gpu is not None
        return CopyEngines(workspace, gpu.context.handle)


class _CopyCarrier:
    """One stream, which moves bytes through two pinned slots of each rank's in turn.

    Two suffice: a rank writes for barrier n+2 only after barrier n+1, to which each peer came after
    it had read what was written for barrier n.
    """

    def __init__(self, engines: CopyEngines, barrier: LaunchKernel) -> None:
        geometry, number = engines.workspace.geometry, barrier.stream - 1
        self.stream = barrier.stream
        self.outgoing = engines.buffers.address + 2 * number * engines.slot_bytes
        self.incoming = self.outgoing + engines.slot_bytes
        start = geometry.channels_bytes + _SLOTS_A_STREAM * number * engines.slot_bytes
        self._first_slots = [address + start for address in engines.workspace.region.addresses]
        self._slot_bytes = engines.slot_bytes
        self._barriers = 0
        self._barrier = TransferBarrier(barrier, engines.last_barrier)
        self._copy = functools.partial(Copy, stream=self.stream)
        self._rank: int = barrier.launch.call.rank
        self._peers = [(self._rank + step) % geometry.ranks for step in range(1, geometry.ranks)]

    def all_to_all(self, slice_bytes: int) -> Iterator[Step]:
        slots = self._next_slots()
        own, after_own = self._rank * slice_bytes, (self._rank + 1) * slice_bytes
        rest = len(slots) * slice_bytes - after_own
        yield self._copy(slots[self._rank], self.outgoing, own)
        yield self._copy(slots[self._rank] + after_own, self.outgoing + after_own, rest)
        yield self._barrier
        for peer in self._peers:
            yield self._copy(self.incoming + peer * slice_bytes, slots[peer] + own, slice_bytes)

    def allgather(self, slice_bytes: int) -> Iterator[Step]:
        slots = self._next_slots()
        yield self._copy(slots[self._rank], self.outgoing + self._rank * slice_bytes, slice_bytes)
        yield self._barrier
        for peer in self._peers:
            yield self._copy(self.outgoing + peer * slice_bytes, slots[peer], slice_bytes)

    def gather(self, slice_bytes: int, root: int) -> Iterator[Step]:
        slots = self._next_slots()
        if self._rank != root:
            yield self._copy(
                slots[self._rank], self.outgoing + self._rank * slice_bytes, slice_bytes
            )
        yield self._barrier
        for peer in self._peers if self._rank == root else ():
            yield self._copy(self.outgoing + peer * slice_bytes, slots[peer], slice_bytes)

    def broadcast(self, nbytes: int, root: int) -> Iterator[Step]:
        slots = self._next_slots()
        if self._rank == root:
            yield self._copy(slots[root], self.outgoing, nbytes)
        yield self._barrier
        if self._rank != root:
            yield self._copy(self.outgoing, slots[root], nbytes)

    def shift(self, nbytes: int) -> Iterator[Step]:
        slots = self._next_slots()
        yield self._copy(slots[self._rank], self.incoming, nbytes)
        yield self._barrier
        yield self._copy(self.incoming, slots[self._rank - 1], nbytes)

    def _next_slots(self) -> list[int]:
        """Return every rank's slot for the next barrier."""
        self._barriers += 1
        offset = self._barriers % _SLOTS_A_STREAM * self._slot_bytes
        return [first + offset for first in self._first_slots]
