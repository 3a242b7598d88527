"""What moves a hierarchical call's messages between groups: NCCL, or else MPI or Gloo."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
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
from allreduce.arrays import Buffer, round_up
from allreduce.backends.base import Resources
from allreduce.backends.nccl_link import nccl_dtype
from allreduce.backends.plan import Connection
from allreduce.backends.route import Route
from allreduce.bootstrap.base import NetworkBootstrap
from allreduce.devices import layout
from allreduce.transport.group import GroupWorkspace

# Two chunks take turns, and each may have two trades.
_TURNS = _TRADES = 2
# NCCL has a proxy thread for each communicator. From here on a second repays its launch.
_MIN_HALVED_BYTES = 64 << 10

# The kernels that run beside a transfer, given the index of their stream.
Kernels = Callable[[int], list[Step]]


class Message(NamedTuple):
    address: int
    nbytes: int

    def halves(self) -> tuple["Message", "Message"]:
        """Return its two parts, of which the second is empty if it is small."""
        is_small = self.nbytes < _MIN_HALVED_BYTES
        first = self.nbytes if is_small else round_up(self.nbytes // 2, layout.ENVELOPE_BYTES)
        return Message(self.address, first), Message(self.address + first, self.nbytes - first)


class Transfer(NamedTuple):
    """What a gateway sends one peer in a trade, and what it receives from it."""

    peer: int
    sent: Message
    received: Message

    def without_data(self) -> "Transfer":
        sent, received = (
            Message(each.address, layout.ENVELOPE_BYTES) for each in (self.sent, self.received)
        )
        return self._replace(sent=sent, received=received)


class Rail(ABC):
    """A gateway's buffer for messages, and the library that sends them along its rail."""

    address: int
    connection: Connection
    blocks_host: bool

    def __init__(self, resources: Resources, workspace: GroupWorkspace) -> None:
        self._groups, self._group = workspace.groups, workspace.place.group
        self.peers = self._groups.peers_on_rail(resources.bootstrap.rank)
        self._message_bytes = workspace.capacity.message_bytes
        self._trade_bytes = 2 * len(self._groups) * self._message_bytes
        self._nbytes = _TURNS * _TRADES * self._trade_bytes

    def transfers(self, route: Route, trade: int, chunk: int) -> list[Transfer]:
        """Return one trade's messages, where `Messages` in `csrc/collectives/groups.h` has them."""
        first = self.address + (chunk % _TURNS * _TRADES + trade) * self._trade_bytes
        stride, own, outgoing = self._message_bytes, self._group, len(self._groups)
        is_alike_for_all = trade == 1 or route.pieces == 1
        return [
            Transfer(
                peer,
                Message(
                    first + (outgoing + (own if is_alike_for_all else group)) * stride,
                    route.message_bytes(trade, own, group),
                ),
                Message(first + group * stride, route.message_bytes(trade, group, own)),
            )
            for group, peer in self.peers.items()
        ]

    @abstractmethod
    def steps(self, transfers: Sequence[Transfer], beside: Kernels) -> list[Step]:
        """Return the steps that move some messages, and run kernels meanwhile."""


class NcclRail(Rail):
    """NCCL's calls on the call's stream, with the kernels on a second.

    If its two gateways have a communicator of their own, an eager call gives that half of each
    large message, on a third.
    """

    blocks_host = False

    def __init__(self, resources: Resources, workspace: GroupWorkspace) -> None:
        super().__init__(resources, workspace)
        self.connection = self._link = link = resources.nccl_link
        self._memory = link.gpu.allocate(self._nbytes)
        self.address = self._memory.address
        self._streams = SideStreams(link.gpu.context.handle, 2 if link.has_pairs else 1)

    def steps(self, transfers: Sequence[Transfer], beside: Kernels) -> list[Step]:
        link = self._link
        moves = [
            move
            for peer, sent, received in transfers
            for move in ((NcclMethod.send, sent, peer), (NcclMethod.receive, received, peer))
        ]
        whole, other_group = _calls_for(moves), 1 - self._group
        firsts = _calls_for((method, each.halves()[0], peer) for method, each, peer in moves)
        seconds = _calls_for((method, each.halves()[1], other_group) for method, each, _ in moves)
        steps: list[Step] = [NcclCalls(link, whole)]
        if link.has_pairs and seconds:
            # The two kernels must start in one order on both ranks. So the pair's goes first, as no
            # stream outranks its own, and a graph, whose branches have no order, gets only one.
            steps = [
                NcclCalls(link, seconds, of_pair=True, if_captured=[]),
                NcclCalls(link, firsts, if_captured=whole),
            ]
        steps += beside(1)
        return [Fork(self._streams), *steps, Join(self._streams)] if len(steps) > 1 else steps


def _calls_for(moves: Iterable[tuple[NcclMethod, Message, int]]) -> list[NcclCall]:
    byte = nccl_dtype("uint8")
    return [
        NcclCall(method, Address(address), Address(address), nbytes, byte, peer=peer)
        for method, (address, nbytes), peer in moves
        if nbytes
    ]


class HostRail(Rail):
    """Sends and receives of the bootstrap, through host memory. The host waits for them."""

    blocks_host = True

    def __init__(self, resources: Resources, workspace: GroupWorkspace) -> None:
        super().__init__(resources, workspace)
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

    def steps(self, transfers: Sequence[Transfer], beside: Kernels) -> list[Step]:
        bootstrap, check = self._bootstrap, self._check
        sends = [(each.peer, self._view(*each.sent)) for each in transfers]
        # A rank that disagrees may send more than we expect, and its envelope must still arrive.
        receives = [
            (each.peer, self._view(each.received.address, self._message_bytes))
            for each in transfers
        ]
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
