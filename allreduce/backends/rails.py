"""What moves a hierarchical call's messages between groups: NCCL, or else MPI or Gloo."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from allreduce import _native
from allreduce._native import (
    Address,
    Fork,
    HostStep,
    Join,
    NcclCall,
    NcclCalls,
    NcclMethod,
    SideStreams,
    Step,
)
from allreduce.arrays import Buffer
from allreduce.backends.base import Resources
from allreduce.backends.nccl_link import nccl_dtype
from allreduce.backends.plan import Connection
from allreduce.bootstrap.base import NetworkBootstrap
from allreduce.transport.group import GroupWorkspace

# Two chunks take turns. Each has a place for every group's message in and out, and for its reply.
_TURNS, _PLACES_A_GROUP = 2, 3

# The kernels that run beside a transfer, given the index of their stream.
Kernels = Callable[[int], list[Step]]


class Message(NamedTuple):
    """What goes to a peer, or comes from it."""

    peer: int
    address: int
    nbytes: int


class Rail(ABC):
    """A gateway's buffer for messages, and the library that sends them along its rail."""

    address: int
    connection: Connection
    blocks_host: bool

    def __init__(self, workspace: GroupWorkspace) -> None:
        groups, self.message_bytes = workspace.groups, workspace.room.message_bytes
        self._group_count = len(groups)
        self._nbytes = _TURNS * _PLACES_A_GROUP * len(groups) * self.message_bytes

    def messages(self, trade: int, turn: int) -> int:
        """Return the address of a trade's `Messages`, as `csrc/collectives/groups.h` has them."""
        places = (turn % _TURNS * _PLACES_A_GROUP + 2 * trade) * self._group_count
        return self.address + places * self.message_bytes

    @abstractmethod
    def transfer(
        self, sent: Sequence[Message], received: Sequence[Message], beside: Kernels
    ) -> list[Step]:
        """Return the steps that move some messages, and run kernels meanwhile."""


class NcclRail(Rail):
    """Grouped sends and receives on the call's stream, with the kernels on a second."""

    blocks_host = False

    def __init__(self, resources: Resources, workspace: GroupWorkspace) -> None:
        super().__init__(workspace)
        self.connection = self._link = link = resources.nccl_link
        self._memory = link.gpu.allocate(self._nbytes)
        self.address = self._memory.address
        self._streams = SideStreams(link.gpu.context.handle, 1)

    def transfer(
        self, sent: Sequence[Message], received: Sequence[Message], beside: Kernels
    ) -> list[Step]:
        byte = nccl_dtype("uint8")
        calls = [
            NcclCall(method, Address(address), Address(address), nbytes, byte, peer=peer)
            for method, messages in ((NcclMethod.send, sent), (NcclMethod.receive, received))
            for peer, address, nbytes in messages
        ]
        group = NcclCalls(self._link, calls)
        if kernels := beside(1):
            return [Fork(self._streams), group, *kernels, Join(self._streams)]
        return [group]


class HostRail(Rail):
    """Sends and receives of the bootstrap, through host memory. The host waits for them."""

    blocks_host = True

    def __init__(self, resources: Resources, workspace: GroupWorkspace) -> None:
        super().__init__(workspace)
        bootstrap, gpu = resources.bootstrap, resources.gpu
        assert isinstance(bootstrap, NetworkBootstrap), "the ranks of one process are one group"
        self.connection = _HostConnection(bootstrap)
        self._bootstrap = bootstrap
        self._memory = memory = resources.cpu.allocate(self._nbytes)
        memory.stop_exporting()
        self._bytes = np.asarray(Buffer(memory.address, self._nbytes, None, memory)).data
        self.address = memory.address
        self._finish_kernels: list[Step] = []
        if gpu and workspace.device is gpu:
            self._pinned = gpu.pin(memory, self._nbytes)
            self.address = self._pinned.address
            self._finish_kernels = [HostStep(lambda _, stream: resources.finish_stream(stream))]
        self._check = resources.monitor.check

    def transfer(
        self, sent: Sequence[Message], received: Sequence[Message], beside: Kernels
    ) -> list[Step]:
        bootstrap, check = self._bootstrap, self._check
        sends = [(each.peer, self._view(each.address, each.nbytes)) for each in sent]
        # A rank that disagrees may send more than we expect, and its envelope must still arrive.
        receives = [(each.peer, self._view(each.address, self.message_bytes)) for each in received]
        running: list[Callable[[], bool]] = []

        def start(*_: object) -> None:
            check()
            running[:] = [bootstrap.start_transfers(sends, receives)]

        def finish(*_: object) -> None:
            bootstrap.wait(running.pop(), None)

        return [*self._finish_kernels, HostStep(start), *beside(0), HostStep(finish)]

    def _view(self, address: int, nbytes: int) -> memoryview:
        return self._bytes[address - self.address :][:nbytes]


class _HostConnection(_native.Connection):
    def __init__(self, bootstrap: NetworkBootstrap) -> None:
        super().__init__()
        self._bootstrap = bootstrap

    def connect(self) -> None:
        if not self.is_connected:
            self._bootstrap.uninterrupted(self._bootstrap.connect_for_transfers)
            self.is_connected = True

    def raise_earlier_failure(self) -> None:
        """Do nothing: there is no other way to fall back on, so a failure is the pipeline's."""
