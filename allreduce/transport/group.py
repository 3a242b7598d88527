"""The workspace of one group of the hierarchical path: a channel for barriers, and boxes."""

import numpy as np

from allreduce.arrays import HostArray, round_up
from allreduce.bootstrap.groups import Groups
from allreduce.devices import layout
from allreduce.transport.base import Setting, Transport
from allreduce.transport.geometry import chunk_capacity, group_geometry
from allreduce.transport.workspace import Workspace

_BOXES = 4
_ALIGNMENT = 512


class GroupWorkspace(Workspace):
    """What a rank shares with its group. Creating it is collective, for all groups at once.

    A *box* holds a chunk on its way: two in turn take what members deal to a gateway, and two the
    results. `csrc/collectives/hierarchy.h` says how.
    """

    def __init__(self, setting: Setting, transport: Transport) -> None:
        bootstrap, on_gpu = setting.bootstrap, transport.on_gpu
        device = setting.gpu if on_gpu and setting.gpu else setting.cpu
        allocator = transport.allocator(setting)
        self.groups = groups = setting.topology.groups(on_gpu)
        self.place = groups.places[bootstrap.rank]
        self.capacity = chunk_capacity(groups, on_gpu)
        head_bytes = round_up(layout.GroupHead.SIZE + 8 * bootstrap.size, _ALIGNMENT)
        members = groups.members[self.place.group]
        geometry = group_geometry(
            len(members), head_bytes + _BOXES * self.capacity.box_bytes, transport.is_pinned
        )
        super().__init__(bootstrap, device, allocator, geometry, setting.control, members=members)

        self._head = self.region.own.address + geometry.channels_bytes
        self._boxes = self._head + head_bytes
        on_node = setting.topology.neighbours_of(bootstrap.rank)
        self._local_ranks = [index ^ on_node.index(rank) for index, rank in enumerate(members)]
        bootstrap.all_or_none(lambda: self._fill(groups, head_bytes))

    def new_hierarchical_call(self) -> layout.Struct:
        call = self.new_call()
        call.local_ranks = self._local_ranks
        call.hierarchy = layout.Hierarchy(
            places=self._places.address,
            head=self._head,
            boxes=self._boxes,
            box_bytes=self.capacity.box_bytes,
            message_bytes=self.capacity.message_bytes,
            ranks=len(self.groups.places),
            groups=len(self.groups),
            group=self.place.group,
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
