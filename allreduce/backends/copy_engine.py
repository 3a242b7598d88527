"""Our paths over the pinned transport, with the copy engines moving the bytes.

Chunks take turns on a few lanes, each a stream: stage, copy out, meet the peers, copy in, add. So
while one lane copies out, another copies in and a third adds, and no multiprocessor waits for PCIe.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from allreduce.backends.staged import ROUTES, Relay, Staging, route_of
from allreduce.backends.steps import Steps, WaitingKernel
from allreduce.backends.task import Task
from allreduce.devices import layout
from allreduce.devices.base import Grid, KernelSpec, Launch
from allreduce.devices.parameter import Parameter
from allreduce.fault.flight_recorder import Turn
from allreduce.transport.workspace import Workspace

if TYPE_CHECKING:
    from allreduce.devices.streams import SideStreams

# More chunks fill and drain the lanes sooner, but each copy costs some microseconds.
_CHUNKS = 16
_SMALLEST_SLICE_BYTES = 1 << 20


class CopyEngines:
    """What all of a rank's calls share: the lanes' streams, and their buffers on the GPU."""

    def __init__(self, workspace: Workspace, streams: "SideStreams") -> None:
        self.workspace = workspace
        self.streams = streams
        self.last_meeting = streams.new_event()
        geometry = workspace.geometry
        self.buffers = workspace.device.allocate(2 * geometry.copy_lanes * geometry.copy_slot_bytes)


class Meeting(WaitingKernel):
    """Once a lane has passed it, every rank's lane has come to it."""

    def __init__(self, engines: CopyEngines, launch: Launch, stream: int) -> None:
        super().__init__(launch, stream, engines.workspace.device.context)
        self._event = engines.last_meeting

    def take_alone(self) -> None:
        # Meetings keep one order on all ranks, however a graph or a queue serialises the lanes.
        self._event.wait_event(self.stream)
        super().take_alone()
        self._event.record(self.stream)

    @classmethod
    def take_together(cls, steps: Sequence[Self]) -> None:
        """In one process events can join the ranks, and they need no kernels to run at once."""
        for step in steps:
            with step.context:
                step._event.record(step.stream)
        for step in steps:
            with step.context:
                for other in steps:
                    other._event.wait_event(step.stream)


class CopyLane:
    """A lane has two pinned slots, which suffice: a rank writes for meeting n+2 only after meeting
    n+1, to which each peer came after it had read what was written for meeting n."""

    def __init__(self, engines: CopyEngines, number: int, meeting: Meeting, rank: int) -> None:
        geometry = engines.workspace.geometry
        self._slot_bytes = geometry.copy_slot_bytes
        self.stream = meeting.stream
        self.outgoing = engines.buffers.address + 2 * number * self._slot_bytes
        self.incoming = self.outgoing + self._slot_bytes
        start = geometry.channels_bytes + 2 * number * self._slot_bytes
        self._slots = [address + start for address in engines.workspace.region.addresses]
        self._meetings = 0
        self._meeting = meeting
        self._copy = functools.partial(engines.streams.copy, stream=self.stream)
        self._rank = rank
        self._peers = [(rank + step) % geometry.ranks for step in range(1, geometry.ranks)]

    def all_to_all(self, slice_bytes: int) -> Steps:
        slots = self._next_slots()
        own, after_own = self._rank * slice_bytes, (self._rank + 1) * slice_bytes
        end = len(slots) * slice_bytes
        self._copy(slots[self._rank], self.outgoing, own)
        self._copy(slots[self._rank] + after_own, self.outgoing + after_own, end - after_own)
        yield self._meeting
        for peer in self._peers:
            self._copy(self.incoming + peer * slice_bytes, slots[peer] + own, slice_bytes)

    def gather(self, slice_bytes: int) -> Steps:
        slots = self._next_slots()
        self._copy(slots[self._rank], self.outgoing + self._rank * slice_bytes, slice_bytes)
        yield self._meeting
        for peer in self._peers:
            self._copy(self.outgoing + peer * slice_bytes, slots[peer], slice_bytes)

    def broadcast(self, nbytes: int, root: int) -> Steps:
        slots = self._next_slots()
        if self._rank == root:
            self._copy(slots[root], self.outgoing, nbytes)
        yield self._meeting
        if self._rank != root:
            self._copy(self.outgoing, slots[root], nbytes)

    def shift(self, nbytes: int) -> Steps:
        slots = self._next_slots()
        self._copy(slots[self._rank], self.incoming, nbytes)
        yield self._meeting
        self._copy(self.incoming, slots[self._rank - 1], nbytes)

    def _next_slots(self) -> list[int]:
        """Return every rank's slot for the next meeting."""
        self._meetings += 1
        return [first + self._meetings % 2 * self._slot_bytes for first in self._slots]


class CopyEnginePlan:
    def __init__(self, task: Task, path: str, engines: CopyEngines) -> None:
        workspace = engines.workspace
        device, geometry = workspace.device, workspace.geometry
        self.header = task.header(path, by_copy_engines=True)
        self._engines = engines
        self._call = call = Parameter(workspace.new_call()).call
        call.header = layout.Header.from_buffer_copy(self.header)
        call.bytes = task.nbytes
        spec = KernelSpec("barrier", ranks=geometry.ranks, pinned=True)
        self._launch_meet = device.prepare(spec, Grid(1, 1), call)

        route = route_of(task, path)
        self._staging = Staging(task, device, call, ROUTES[route].kernels, geometry.blocks)
        self._relay = Relay(task, route, self._staging, call.rank, call.ranks)
        nbytes = self._staging.units * self._staging.coding.nbytes
        slices = _CHUNKS * (call.ranks if ROUTES[route].is_sliced else 1)
        slice_bytes = max(_SMALLEST_SLICE_BYTES, nbytes // slices)
        self._slice_bytes = min(slice_bytes, geometry.copy_slot_bytes // call.ranks)

    def steps(self, addresses: Sequence[int], stream: int, turn: Turn) -> Steps:
        engines, self._call.number = self._engines, turn.number
        self._staging.set_pointers(addresses)
        # The headers also show that every peer has ended its last call, so all slots are free.
        opening = functools.partial(self._meet, "opening")
        yield WaitingKernel(opening, stream, engines.workspace.device.context)

        sides = engines.streams.fork(stream)
        engines.last_meeting.record(stream)
        transfer = functools.partial(self._meet, "transfer")
        lanes = [
            CopyLane(engines, number, Meeting(engines, transfer, side), self._call.rank)
            for number, side in enumerate(sides)
        ]
        yield from self._relay.steps(lanes, self._slice_bytes)
        engines.streams.join(stream, sides)
        self._meet("closing", stream)

    def _meet(self, phase: str, stream: int) -> None:
        self._call.token = layout.Phase[phase]
        self._launch_meet(stream)
