"""The workspace of one group of the hierarchical path: a channel for barriers, and boxes."""

import numpy as np

from allreduce.arrays import HostArray, round_up
from allreduce.bootstrap.groups import Groups
from allreduce.devices import layout
from allreduce.transport.base import Setting, Transport
from allreduce.transport.geometry import group_geometry
from allreduce.transport.workspace import Workspace

_GPU_BOX_BYTES = 16 << 20
_CPU_BOX_BYTES = 2 << 20
_BOXES = 4
# From each member a box takes at least a warp's packs for each rank, or its blocks for each group.
_MIN_BYTES_A_RANK = layout.WARP_SIZE * layout.GPU_PACK_BYTES
_MIN_BYTES_A_GROUP = 16 << 10


class GroupWorkspace(Workspace):
    """What a rank shares with its group. Creating it is collective, for all groups at once.

    A *box* holds a chunk on its way: two in turn take what members deal to a carrier, and two the
    results. `csrc/collectives/hierarchy.h` says how.
    """

    def __init__(self, setting: Setting, transport: Transport) -> None:
        bootstrap, on_gpu = setting.bootstrap, transport.on_gpu
        device = setting.gpu if on_gpu and setting.gpu else setting.cpu
        allocator = transport.allocator(setting)
        self.groups = groups = setting.topology.groups(on_gpu)
        self.place = groups.places[bootstrap.rank]
        least = max(bootstrap.size * _MIN_BYTES_A_RANK, len(groups) * _MIN_BYTES_A_GROUP)
        self.box_bytes = max(
            _GPU_BOX_BYTES if on_gpu else _CPU_BOX_BYTES, max(groups.sizes) * least
        )
        head_bytes = round_up(layout.GroupHead.SIZE + 8 * bootstrap.size, _MIN_BYTES_A_RANK)
        members = groups.members[self.place.group]
        geometry = group_geometry(
            len(members), head_bytes + _BOXES * self.box_bytes, transport.is_pinned
        )
        super().__init__(bootstrap, device, allocator, geometry, setting.control, members=members)

        self._head = self.region.own.address + geometry.channels_bytes
        boxes = [self._head + head_bytes + index * self.box_bytes for index in range(_BOXES)]
        self.dealt_boxes, self.result_boxes = boxes[:2], boxes[2:]
        node = setting.processes[bootstrap.rank].node
        on_node = [rank for rank, process in enumerate(setting.processes) if process.node == node]
        self._local_ranks = [index ^ on_node.index(rank) for index, rank in enumerate(members)]
        bootstrap.all_or_none(lambda: self._fill(groups, head_bytes))

    def new_hierarchical_call(self) -> layout.Struct:
        call = self.new_call()
        call.local_ranks = self._local_ranks
        call.hierarchy = layout.Hierarchy(
            places=self._places.address,
            head=self._head,
            groups=len(self.groups),
            group=self.place.group,
            members=len(self.members),
            rails=self.groups.rails,
        )
        return call

    def waited_seconds(self) -> HostArray:
        raw = self.device.read(self._head + layout.GroupHead.SIZE, 8 * len(self.groups.places))
        return super().waited_seconds() + np.frombuffer(raw, np.uint64) / 1e6

    def _fill(self, groups: Groups, head_bytes: int) -> None:
        self.device.clear(self._head, head_bytes)
        table = b"".join(
            bytes(layout.Place(group=group, member=member, members=groups.sizes[group]))
            for group, member in groups.places
        )
        self._places = self.device.allocate(len(table))
        self._places.stop_exporting()
        self.device.write(self._places.address, table)
