"""The channels through which our kernels talk, proved by real writes before they are used."""

import secrets
from collections.abc import Sequence

import numpy as np

from allreduce.arrays import HostArray
from allreduce.bootstrap.base import Bootstrap
from allreduce.devices import layout
from allreduce.devices.base import Allocator, Device, Grid, KernelSpec
from allreduce.devices.parameter import Parameter
from allreduce.errors import SetupError, name_ranks
from allreduce.fault.control_block import STATUSES_OFFSET
from allreduce.transport.geometry import Geometry
from allreduce.transport.region import Region

PROBE = KernelSpec("probe")


class ProofError(SetupError):
    """Memory could be mapped, but what passes through it is lost."""


def read_counters(device: Device, state: int) -> layout.Struct:
    """Return the `Counters` in the `ChannelState` at an address."""
    raw = device.read(state, layout.ChannelState.SIZE)
    return layout.ChannelState.from_bytes(raw).counters


class Workspace:
    """A rank's channels, mapped by all its peers."""

    def __init__(
        self,
        bootstrap: Bootstrap,
        device: Device,
        allocator: Allocator,
        geometry: Geometry,
        control: int,
        ring_order: Sequence[int] = (),
        members: Sequence[int] = (),
    ) -> None:
        """Collective. `control` is the control block's address, as the device sees it.

        `ring_order` lists the ranks round the ring, if that is not in rank order. `members` are
        those that share it, if not all do.
        """
        self.device = device
        self.geometry = geometry
        self.members = members or range(bootstrap.size)
        self._bootstrap = bootstrap
        self._control = control
        self._ring_order = sum((rank ^ at) << 4 * at for at, rank in enumerate(ring_order))
        self.region = Region(bootstrap, allocator, geometry.workspace_bytes, members)
        self.states = self.region.own
        if geometry.is_pinned:
            self.states = bootstrap.all_or_none(lambda: device.allocate(geometry.states_bytes))
            self.states.stop_exporting()
        bootstrap.all_or_none(self._clear)
        self._prove()

    def new_call(self) -> layout.Struct:
        """Return a `Call` with all that does not depend on the array."""
        geometry = self.geometry
        call = layout.Call(
            rank=self.members.index(self._bootstrap.rank),
            ranks=len(self.members),
            ll_slot_packs=geometry.ll_slice_bytes // self.device.pack_bytes,
            simple_slot_packs=geometry.simple_slot_bytes // self.device.pack_bytes,
            channel_bytes=geometry.channel_bytes,
            channels=geometry.channels,
            is_pinned=geometry.is_pinned,
            states=self.states.address,
            abort=self._control,
            statuses=self._control + STATUSES_OFFSET,
            ring_order=self._ring_order,
        )
        call.workspaces = self.region.addresses
        return call

    def waited_seconds(self) -> HostArray:
        """Return how long the kernels have waited for each rank of the job."""
        nanoseconds = read_counters(self.device, self.states.address).waited_ns
        waits = np.zeros(self._bootstrap.size)
        waits[self.members] = np.array(nanoseconds[: len(self.members)]) / 1e9
        return waits

    def _clear(self) -> None:
        self.device.clear(self.states.address, self.geometry.states_bytes)
        self.device.clear(self.region.own.address, self.geometry.channels_bytes)

    def _prove(self) -> None:
        """Write and read between all ranks: some boards advertise peer access, and drop writes."""
        bootstrap = self._bootstrap
        tokens = bootstrap.gather(secrets.randbits(63) + 1)
        bootstrap.all_or_none(lambda: self._write_probes(tokens[bootstrap.rank]))
        try:
            bootstrap.all_or_none(lambda: self._read_probes(tokens))
        except SetupError as error:
            raise ProofError(str(error), error.ranks) from None

    def _write_probes(self, token: int) -> None:
        call = Parameter(self.new_call()).call
        call.probe_token = token
        self.device.run(self.device.prepare(PROBE, Grid(1, 1), call))

    def _read_probes(self, tokens: list[int]) -> None:
        raw = self.device.read(self.region.own.address, layout.ChannelHead.SIZE)
        head, own = layout.ChannelHead.from_bytes(raw), tokens[self._bootstrap.rank]
        members = list(enumerate(self.members))
        if silent := [rank for index, rank in members if head.probes[index] != tokens[rank]]:
            raise SetupError(f"writes from {name_ranks(silent)} did not arrive")
        if unread := [rank for index, rank in members if head.echoes[index] != own]:
            raise SetupError(f"what was written to {name_ranks(unread)} could not be read back")
