"""The backend of the hierarchical path: our kernels within each group, and a library between them.

A chunk passes through a few *stages*, which are the kernels of `csrc/collectives/hierarchy.h` and
the trades between groups. In each *tick* every stage works on another chunk, so the links between
groups are busy while the kernels run.
"""

from collections.abc import Iterator
from typing import NamedTuple

from allreduce._native import Launch, LaunchKernel, Step
from allreduce.arrays import ceil_div
from allreduce.backends.base import Backend, Resources
from allreduce.backends.call import CollectiveCall
from allreduce.backends.plan import Plan, Repeat, Steps
from allreduce.backends.rails import HostRail, Message, NcclRail, Rail
from allreduce.backends.route import Room, Route
from allreduce.bootstrap.topology import Topology
from allreduce.devices import layout
from allreduce.devices.base import Grid, KernelSpec
from allreduce.devices.parameter import Parameter
from allreduce.interrupts import uninterrupted
from allreduce.transport.group import GroupWorkspace

_MAX_BLOCKS = 128
_ON_ARRAYS = ("deal", "collect")


class HierarchicalBackend(Backend):
    """Runs a collective in two levels. No host compares it: its signature travels with its data."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._rails: dict[tuple[GroupWorkspace, type[Rail]], Rail] = {}

    @staticmethod
    def supports(call: CollectiveCall, topology: Topology) -> bool:
        return call.choice.path == "hierarchical" and len(topology.groups(call.on_gpu)) > 1

    def plan(self, call: CollectiveCall) -> Plan:
        resources = self._resources
        workspace = resources.transports.group_workspaces[call.choice.transport or ""]
        rail = uninterrupted(self._rail, workspace, HostRail if call.choice.uses_host else NcclRail)
        schedule = _Schedule(call, workspace, rail, resources.bootstrap.rank)
        return Plan(
            schedule.steps(),
            schedule.parameter,
            header=schedule.header,
            compares_headers=True,
            connection=rail.connection,
            blocks_host=rail.blocks_host,
        )

    def _rail(self, workspace: GroupWorkspace, kind: type[HostRail | NcclRail]) -> Rail:
        if (workspace, kind) not in self._rails:
            self._rails[workspace, kind] = kind(self._resources, workspace)
        return self._rails[workspace, kind]


class _Stage(NamedTuple):
    """A kernel, or with None the transfer of a trade."""

    kernel: str | None
    trade: int = 0  # The one whose messages it reads, writes or moves.


class _Schedule:
    """Writes one rank's steps for one call."""

    def __init__(
        self, call: CollectiveCall, workspace: GroupWorkspace, rail: Rail, rank: int
    ) -> None:
        self._call, self._workspace, self._rail = call, workspace, rail
        groups, device = workspace.groups, workspace.device
        coding = call.coding(device.pack_bytes)
        room = Room(workspace.box_bytes, rail.message_bytes, device.lockstep_lanes)
        self._route = route = Route(call, groups, coding, room)
        self._peers = groups.peers_on_rail(rank)
        self._pulls = call.choice.pulls and call.collective != "reduce_scatter"
        self._uses_pdl = call.uses_pdl and route.chunks == 1
        self.header = call.header(
            arithmetic="ordered" if route.is_ordered else "widened", pulls=self._pulls
        )
        template = workspace.new_hierarchical_call()
        template.header, template.bytes = layout.Header.from_bytes(self.header), call.nbytes
        spec = KernelSpec(
            "group_barrier", ranks=template.ranks, view="dense", pinned=workspace.geometry.is_pinned
        )
        self._barrier = device.prepare(spec, Grid(1, 1), Parameter(template).call, self._uses_pdl)
        template.ranks = len(groups.places)
        self._describe(template.hierarchy)
        self.parameter = call.parameter(template, coding)

        self._stages = [_Stage("deal"), _Stage("combine_members"), _Stage(None)]
        self._stages.append(
            _Stage("hand_on" if call.collective == "allgather" else "combine_groups")
        )
        if route.trades == 2:
            self._stages += [_Stage(None, 1), _Stage("hand_on", 1)]
        self._stages.append(_Stage("collect"))
        # Every rank loads all, so that a call with another root has none to compile.
        self._launches = {kernel: self._load(kernel) for kernel, _ in self._stages if kernel}
        is_root = rank == call.root
        self._takes_part = {
            "deal": is_root or call.collective != "broadcast",
            "collect": any(call.row.written[is_root]),
        }

    def steps(self) -> Steps:
        """Return the steps of all ticks. While every stage is busy, two ticks serve for all."""
        route, filling = self._route, len(self._stages) - 1
        times = max(0, route.chunks - filling) // 2

        def ticks(start: int, end: int) -> list[Step]:
            return [step for tick in range(start, end) for step in self._tick(tick)]

        return [
            *ticks(0, filling),
            *([Repeat(ticks(filling, filling + 2), times, 2 * route.chunk_units)] if times else []),
            *ticks(filling + 2 * times, filling + route.chunks),
        ]

    def _describe(self, hierarchy: layout.Struct) -> None:
        hierarchy.message_bytes, hierarchy.pieces = self._rail.message_bytes, self._route.pieces
        hierarchy.adding_members.count = hierarchy.members
        hierarchy.adding_groups.count = hierarchy.groups
        if self._call.collective == "broadcast":
            group, member = self._workspace.groups.places[self._call.root]
            hierarchy.adding_members = layout.Range(
                first=member, count=int(group == hierarchy.group)
            )
            hierarchy.adding_groups = layout.Range(first=group, count=1)

    def _tick(self, tick: int) -> Iterator[Step]:
        """Later stages go first, since each frees the place that an earlier one fills next."""
        chunks = range(self._route.chunks)
        busy = [
            (stage, tick - nth) for nth, stage in enumerate(self._stages) if tick - nth in chunks
        ]
        own = [
            each
            for each in reversed(busy)
            if self._takes_part.get(each[0].kernel or "", self._peers)
        ]

        def kernels(stream: int) -> list[Step]:
            return [self._launch(stage, chunk, stream) for stage, chunk in own if stage.kernel]

        trades = [self._trade(stage.trade, chunk) for stage, chunk in own if not stage.kernel]
        if trades:
            sent, received = zip(*(pair for each in trades for pair in each), strict=True)
            yield from self._rail.transfer(sent, received, kernels)
        else:
            yield from kernels(0)
        # The barrier follows the transfer, so that all that waits has one order on every rank.
        last_filling = tick - (len(self._stages) - 2)
        if tick in chunks or last_filling in chunks:
            phase = "closing" if last_filling == chunks[-1] else "transfer" if tick else "opening"
            yield LaunchKernel(self._barrier, is_collective=True, phase=layout.Phase[phase])

    def _trade(self, trade: int, chunk: int) -> Iterator[tuple[Message, Message]]:
        """Yield what is sent to each other group, and what is received from it."""
        route, rail, own = self._route, self._rail, self._workspace.place.group
        first, is_alike_for_all = rail.messages(trade, chunk), trade == 1 or route.pieces == 1
        for group, peer in self._peers.items():
            outgoing = own if is_alike_for_all else len(self._workspace.groups) + group
            yield (
                Message(
                    peer,
                    first + outgoing * rail.message_bytes,
                    route.message_bytes(trade, own, group),
                ),
                Message(
                    peer, first + group * rail.message_bytes, route.message_bytes(trade, group, own)
                ),
            )

    def _launch(self, stage: _Stage, chunk: int, stream: int) -> Step:
        route, workspace, kernel = self._route, self._workspace, stage.kernel or ""
        dealt, results = workspace.dealt_boxes[chunk % 2], workspace.result_boxes[chunk % 2]
        terms, replies = (self._rail.messages(trade, chunk) for trade in (0, 1))
        source, target = {
            "deal": (0, dealt),
            "combine_members": (dealt, terms),
            "combine_groups": (terms, replies if route.trades == 2 else results),
            "hand_on": (replies if stage.trade else terms, results),
            "collect": (results, 0),
        }[kernel]
        return LaunchKernel(
            self._launches[kernel],
            stream=stream,
            offset=chunk * route.chunk_units,
            units=route.piece_units,
            buffer=source,
            own=target,
            hop=stage.trade,
        )

    def _load(self, kernel: str) -> Launch:
        device, view = (
            self._workspace.device,
            self.parameter.view if kernel in _ON_ARRAYS else "dense",
        )
        spec = self._call.kernel_spec(kernel, view)._replace(pulls=self._pulls)
        parts = len(self._workspace.groups.places) if self._call.row.has_whole else 1
        blocks = ceil_div(self._route.chunk_units * parts, device.thread_group_size(spec))
        grid = Grid(max(1, min(_MAX_BLOCKS, blocks)), 1)
        return device.prepare(spec, grid, self.parameter.call, self._uses_pdl)
