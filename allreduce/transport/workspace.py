"""The channels through which our kernels talk, proved by real writes before they are used."""

import ctypes
import secrets
from collections.abc import Sequence
from typing import Any

from allreduce.devices import layout
from allreduce.devices.base import Allocator, Device, Grid, KernelSpec
from allreduce.devices.parameter import Parameter
from allreduce.errors import SetupError, name_ranks
from allreduce.group.base import Group
from allreduce.group.control import STATUSES_OFFSET
from allreduce.transport.geometry import Geometry
from allreduce.transport.region import Region

PROBE = KernelSpec("probe")


class ProofError(SetupError):
    """Memory could be mapped, but what passes through it is lost."""


def read_tally(device: Device, state: int) -> Any:
    """`state` is the address of a `ChannelState`."""
    raw = device.read(state, ctypes.sizeof(layout.ChannelState))
    return layout.ChannelState.from_buffer_copy(raw).tally


class Workspace:
    def __init__(
        self,
        group: Group,
        device: Device,
        allocator: Allocator,
        geometry: Geometry,
        control: int,
        ring_order: Sequence[int] = (),
    ) -> None:
        """Collective. `control` is the control block's address, as the device sees it.

        `ring_order` lists the ranks round the ring, if that is not in rank order.
        """
        self.device = device
        self.geometry = geometry
        self._group = group
        self._control = control
        self._ring_order = sum((rank ^ at) << 4 * at for at, rank in enumerate(ring_order))
        self.region = Region(group, allocator, geometry.workspace_bytes)
        self.states = self.region.own
        if geometry.is_pinned:
            self.states = group.together(lambda: device.allocate(geometry.states_bytes))
            self.states.stop_exporting()
        group.together(self._clear)
        self._prove()

    def new_call(self) -> Any:
        """Return a `Call` with all that does not depend on the array."""
        geometry = self.geometry
        call = layout.Call(
            rank=self._group.rank,
            ranks=self._group.size,
            stamped_slot_packs=geometry.stamped_slice_bytes // self.device.pack_bytes,
            flagged_slot_packs=geometry.flagged_slot_bytes // self.device.pack_bytes,
            channel_bytes=geometry.channel_bytes,
            channels=geometry.channels,
            is_pinned=geometry.is_pinned,
            states=self.states.address,
            abort=self._control,
            statuses=self._control + STATUSES_OFFSET,
            ring_order=self._ring_order,
            timeout_ns=int(min(self._group.timeout * 1e9, 2**62)),
        )
        call.workspaces[: self._group.size] = self.region.addresses
        return call

    def _clear(self) -> None:
        self.device.clear(self.states.address, self.geometry.states_bytes)
        self.device.clear(self.region.own.address, self.geometry.channels_bytes)

    def _prove(self) -> None:
        """Some boards advertise peer access, and then drop the writes."""
        group = self._group
        tokens = group.gather(secrets.randbits(63) + 1)
        group.together(lambda: self._write_probes(tokens[group.rank]))
        try:
            group.together(lambda: self._read_probes(tokens))
        except SetupError as error:
            raise ProofError(str(error), error.ranks) from None

    def _write_probes(self, token: int) -> None:
        call = Parameter(self.new_call()).call
        call.token = token
        self.device.run(self.device.prepare(PROBE, Grid(1, 1), call))

    def _read_probes(self, tokens: list[int]) -> None:
        raw = self.device.read(self.region.own.address, ctypes.sizeof(layout.ChannelHead))
        head, ranks = layout.ChannelHead.from_buffer_copy(raw), range(len(tokens))
        if silent := [rank for rank in ranks if head.probes[rank] != tokens[rank]]:
            raise SetupError(f"writes from {name_ranks(silent)} did not arrive")
        if unread := [rank for rank in ranks if head.echoes[rank] != tokens[self._group.rank]]:
            raise SetupError(f"what was written to {name_ranks(unread)} could not be read back")
