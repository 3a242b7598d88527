"""The backend of the hierarchical path: our kernels within each group, and a library between them.

A chunk passes through a few *stages*, which are the kernels of `csrc/collectives/hierarchy.h` and
the trades between groups. In each *tick* every stage works on another chunk, so the links between
groups are busy while the kernels run.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from allreduce._native import Launch, LaunchKernel, Step
from allreduce.arrays import ceil_div
from allreduce.backends.base import Backend, Resources
from allreduce.backends.call import CollectiveCall
from allreduce.backends.plan import Plan, Repeat, Steps
from allreduce.backends.rails import HostRail, Kernels, NcclRail, Rail, Transfer
from allreduce.backends.route import Route
from allreduce.bootstrap.topology import Topology
from allreduce.devices import layout
from allreduce.devices.base import GROUP_BARRIER_KERNELS, Grid, KernelSpec
from allreduce.interrupts import uninterrupted
from allreduce.transport.group import GroupWorkspace

_MAX_BLOCKS = 128
_MAX_FUSED_BYTES = 32 << 10  # See `before_trade` in hierarchy.h.
_ON_BUFFERS = ("combine_members", "combine_groups", "hand_on")


class HierarchicalBackend(Backend):
    """Runs a collective in two levels. Its signature travels with its data."""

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
            compares_headers=resources.notices_stalls,
            connection=rail.connection,
            blocks_host=rail.blocks_host,
        )

    def _rail(self, workspace: GroupWorkspace, kind: type[HostRail | NcclRail]) -> Rail:
        if (workspace, kind) not in self._rails:
            self._rails[workspace, kind] = kind(self._resources, workspace)
        return self._rails[workspace, kind]


class _Stage(NamedTuple):
    """A kernel, or else the transfer of a trade."""

    kernel: str = ""
    trade: int = 0


class _Schedule:
    """Writes one rank's steps for one call."""

    def __init__(
        self, call: CollectiveCall, workspace: GroupWorkspace, rail: Rail, rank: int
    ) -> None:
        self._call, self._workspace, self._rail = call, workspace, rail
        groups, device = workspace.groups, workspace.device
        coding = call.coding(device.pack_bytes)
        self._route = route = Route(call, groups, coding, workspace.capacity)
        self._busiest_units = route.chunk_units * (len(groups.places) if call.row.has_whole else 1)
        self._pulls = call.choice.pulls and call.collective != "reduce_scatter"
        self._launches: dict[str, Launch] = {}
        self.header = call.header(
            arithmetic="ordered" if route.is_ordered else "native", pulls=self._pulls
        )
        template = workspace.new_hierarchical_call()
        template.header, template.bytes = layout.Header.from_bytes(self.header), call.nbytes
        self._describe(template.hierarchy, is_root=rank == call.root)
        self.parameter = call.parameter(template, coding)

        after_terms = "hand_on" if call.collective == "allgather" else "combine_groups"
        replying = [_Stage(trade=1), _Stage("hand_on")] if route.trades == 2 else []
        self._stages = [
            *(_Stage("deal"), _Stage("combine_members"), _Stage(trade=0), _Stage(after_terms)),
            *(*replying, _Stage("collect")),
        ]

    def steps(self) -> Steps:
        """Return the steps of all ticks. While every stage is busy, two ticks serve for all."""
        call, route, filling = self._call, self._route, len(self._stages) - 1
        is_small = self._busiest_units * layout.GPU_PACK_BYTES <= _MAX_FUSED_BYTES
        if call.on_gpu and call.is_exact and is_small and route.trades == route.chunks == 1:
            before, after = (
                self._launch("before_trade", "opening"),
                self._launch("after_trade", "closing"),
            )
            return [before, *self._transfer(self._rail.transfers(route, trade=0, chunk=0)), after]

        def ticks(start: int, end: int) -> list[Step]:
            return [step for tick in range(start, end) for step in self._tick(tick)]

        for kernel in filter(None, (stage.kernel for stage in self._stages)):
            self._load(kernel)  # So that a call with another root has none to compile.
        times = max(0, route.chunks - filling) // 2
        return [
            *(self._agreement() if call.has_feedback else ()),
            *ticks(0, filling),
            *([Repeat(ticks(filling, filling + 2), times, 2 * route.chunk_units)] if times else []),
            *ticks(filling + 2 * times, filling + route.chunks),
        ]

    def _describe(self, hierarchy: layout.Struct, is_root: bool) -> None:
        call, groups = self._call, self._workspace.groups
        hierarchy.messages, hierarchy.pieces = self._rail.address, self._route.pieces
        hierarchy.deals = int(is_root or call.collective != "broadcast")
        hierarchy.collects = int(any(call.row.written[is_root]))
        hierarchy.adding_members = layout.Range(count=groups.sizes[hierarchy.group])
        hierarchy.adding_groups = layout.Range(count=len(groups))
        if call.collective == "broadcast":
            group, member = groups.places[call.root]
            hierarchy.adding_members = layout.Range(
                first=member, count=int(group == hierarchy.group)
            )
            hierarchy.adding_groups = layout.Range(first=group, count=1)

    def _agreement(self) -> Iterator[Step]:
        """Trade bare envelopes first, since feedback changes as soon as any data leaves."""
        yield self._launch("group_barrier", "opening")
        if transfers := self._rail.transfers(self._route, trade=0, chunk=0):
            yield LaunchKernel(self._load("combine_members"))
            yield from self._transfer([transfer.without_data() for transfer in transfers])
            yield LaunchKernel(self._load("combine_groups"))
        yield self._launch("group_barrier", "transfer")

    def _tick(self, tick: int) -> Iterator[Step]:
        """Later stages go first, since each frees the place that an earlier one fills next."""
        chunks, hierarchy = range(self._route.chunks), self.parameter.call.hierarchy
        takes_part = {"deal": hierarchy.deals, "collect": hierarchy.collects}
        is_gateway = bool(self._rail.peers)
        busy = [
            (stage, tick - nth)
            for nth, stage in reversed(list(enumerate(self._stages)))
            if tick - nth in chunks and takes_part.get(stage.kernel, is_gateway)
        ]
        transfers = [
            transfer
            for stage, chunk in busy
            if not stage.kernel
            for transfer in self._rail.transfers(self._route, stage.trade, chunk)
        ]
        yield from self._transfer(
            transfers,
            lambda stream: [
                self._launch(each.kernel, chunk=chunk, stream=stream)
                for each, chunk in busy
                if each.kernel
            ],
        )
        # The barrier follows the transfer, so that all that waits has one order on every rank.
        handed_on = tick - (len(self._stages) - 2)
        if handed_on == chunks[-1]:
            yield self._launch("group_barrier", "closing")
        elif tick in chunks or handed_on in chunks:
            is_first = tick == 0 and not self._call.has_feedback
            yield self._launch("group_barrier", "opening" if is_first else "transfer")

    def _transfer(
        self, transfers: Sequence[Transfer], beside: Kernels = lambda _: []
    ) -> list[Step]:
        return self._rail.steps(transfers, beside) if transfers else beside(0)

    def _launch(
        self, kernel: str, phase: str = "transfer", chunk: int = 0, stream: int = 0
    ) -> Step:
        return LaunchKernel(
            self._load(kernel),
            stream=stream,
            is_collective=kernel in GROUP_BARRIER_KERNELS,
            offset=chunk * self._route.chunk_units,
            units=self._route.piece_units,
            turn=chunk % 2,
            phase=layout.Phase[phase],
        )

    def _load(self, kernel: str) -> Launch:
        if kernel not in self._launches:
            call, route, workspace = self._call, self._route, self._workspace
            takes_arrays = kernel not in _ON_BUFFERS or call.has_feedback
            spec = call.kernel_spec(kernel, self.parameter.view if takes_arrays else "dense")
            spec, blocks = spec._replace(pulls=self._pulls), 1
            if kernel == "group_barrier":
                spec = KernelSpec(kernel, view="dense")
            if kernel in GROUP_BARRIER_KERNELS:
                spec = spec._replace(
                    ranks=len(workspace.members), pinned=workspace.geometry.is_pinned
                )
            else:
                lanes = workspace.device.thread_group_size(spec)
                blocks = min(_MAX_BLOCKS, ceil_div(self._busiest_units or 1, lanes))
            uses_pdl = call.uses_pdl and route.chunks == 1
            self._launches[kernel] = workspace.device.prepare(
                spec, Grid(blocks, 1), self.parameter.call, uses_pdl
            )
        return self._launches[kernel]
