"""The channels through which our kernels talk, proved by real writes before they are used."""

import ctypes
import secrets
from typing import Any

from allreduce.devices import layout
from allreduce.devices.base import Device, Grid, KernelSpec
from allreduce.errors import SetupError, name_ranks
from allreduce.group.control import STATUSES_OFFSET
from allreduce.group.mpi import Group
from allreduce.transport.geometry import Geometry
from allreduce.transport.region import Region

PROBE = KernelSpec("probe")


class Workspace:
    def __init__(self, group: Group, device: Device, geometry: Geometry, control: int) -> None:
        """Collective. `control` is the control block's address, as the device sees it."""
        self.device = device
        self.geometry = geometry
        self.region = Region(group, device, geometry.workspace_bytes)
        self._group = group
        self._control = control
        group.together(lambda: device.clear(self.region.own.address, geometry.workspace_bytes))
        # Some boards advertise peer access, and then drop the writes.
        tokens = group.gather(secrets.randbits(63) + 1)
        group.together(lambda: self._write_probes(tokens[group.rank]))
        group.together(lambda: self._read_probes(tokens))

    def new_call(self) -> Any:
        """Return a kernel parameter with all that does not depend on the array."""
        geometry = self.geometry
        call = layout.Call(
            rank=self._group.rank,
            ranks=self._group.size,
            stamped_slot_packs=geometry.stamped_slice_bytes // self.device.pack_bytes,
            flagged_slot_packs=geometry.flagged_slot_bytes // self.device.pack_bytes,
            channel_bytes=geometry.channel_bytes,
            abort=self._control,
            statuses=self._control + STATUSES_OFFSET,
            timeout_ns=int(min(self._group.timeout * 1e9, 2**62)),
        )
        call.workspaces[: self._group.size] = self.region.addresses
        return call

    def _write_probes(self, token: int) -> None:
        call = self.new_call()
        call.token = token
        self.device.run(self.device.prepare(PROBE, Grid(1, 1), call))

    def _read_probes(self, tokens: list[int]) -> None:
        raw = self.device.read(self.region.own.address, ctypes.sizeof(layout.ChannelHead))
        probes = layout.ChannelHead.from_buffer_copy(raw).probes
        if silent := [rank for rank, token in enumerate(tokens) if probes[rank] != token]:
            raise SetupError(f"writes from {name_ranks(silent)} did not arrive")
