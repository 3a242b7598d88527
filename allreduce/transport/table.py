"""The table of transports, and how a rank opens them. All ranks fall back together."""

import logging
from collections.abc import Callable

from allreduce.bootstrap.topology import Topology
from allreduce.errors import SetupError, in_one_line
from allreduce.transport.base import Setting, Transport
from allreduce.transport.group import GroupWorkspace
from allreduce.transport.peer import PeerTransport
from allreduce.transport.pinned import PinnedTransport
from allreduce.transport.shared import SharedTransport
from allreduce.transport.symmetric import SymmetricHeap
from allreduce.transport.workspace import PROBE, Workspace

logger = logging.getLogger("allreduce")

# In the order of the fallback.
TRANSPORTS: dict[str, Transport] = {
    each.name: each for each in (PeerTransport(), PinnedTransport(), SharedTransport())
}
GPU_TRANSPORTS = tuple(name for name, each in TRANSPORTS.items() if each.on_gpu)
TRANSPORT_CHOICES = ("auto", *TRANSPORTS)


class OpenTransports:
    """The workspaces and symmetric heaps that one rank has, by the name of their transport."""

    def __init__(self) -> None:
        self.workspaces: dict[str, Workspace] = {}
        self.group_workspaces: dict[str, GroupWorkspace] = {}  # If the ranks are several groups.
        self.heaps: dict[str, SymmetricHeap] = {}

    def open_for_cpu(self, setting: Setting) -> None:
        """Collective. Open the CPU's transports, where the job can use them."""
        for transport in TRANSPORTS.values():
            if not transport.on_gpu and _is_needed(transport, setting.topology):
                self._open(transport, setting)
            if not transport.on_gpu and _is_needed_in_groups(transport, setting.topology):
                self._open_in_groups(transport, setting)

    def open_for_gpu(self, setting: Setting, asked: str) -> Topology:
        """Collective. Open the first that works for all ranks, and the first for their groups.

        Returns the topology, with why others do not.
        """
        bootstrap, topology, gpu = setting.bootstrap, setting.topology, setting.gpu
        assert gpu is not None
        asked_by_any = bootstrap.gather(asked)
        for name in GPU_TRANSPORTS:
            if reason := _reason_to_skip(name, asked_by_any, topology):
                topology = topology.without_transport(name, reason)

        def opens(
            name: str, open_it: Callable[[Transport, Setting], None], transport: Transport
        ) -> bool:
            nonlocal topology
            # A compiler's failure is no reason to fall back.
            bootstrap.all_or_none(lambda: gpu.load(PROBE))
            try:
                open_it(transport, setting)
            except SetupError as error:
                problem = f"the {name} transport failed its proof ({in_one_line(error)})"
                topology = topology.without_transport(name, problem)
                if bootstrap.rank == 0 and asked == "auto":
                    logger.warning("%s; falling back", problem)
                return False
            return True

        transports = [TRANSPORTS[name] for name in GPU_TRANSPORTS]
        for each in transports:
            if _is_needed(each, topology) and opens(each.name, self._open, each):
                break
        for each in transports:
            if _is_needed_in_groups(each, topology) and opens(
                each.name_in_groups, self._open_in_groups, each
            ):
                break
        return topology

    @property
    def all_workspaces(self) -> list[Workspace]:
        return [*self.workspaces.values(), *self.group_workspaces.values()]

    @property
    def gpu_workspace(self) -> Workspace | None:
        """The workspace of the one GPU transport that is open, if any is."""
        return next(filter(None, map(self.workspaces.get, GPU_TRANSPORTS)), None)

    def heap_for(self, on_gpu: bool) -> SymmetricHeap | None:
        heaps = self.heaps.items()
        return next((heap for name, heap in heaps if TRANSPORTS[name].on_gpu == on_gpu), None)

    def detach(self) -> None:
        """Unmap the peers' memory."""
        for workspace in self.all_workspaces:
            workspace.region.detach()
        for heap in self.heaps.values():
            heap.detach()

    def _open(self, transport: Transport, setting: Setting) -> None:
        self.workspaces[transport.name], heap = transport.open(setting)
        if heap:
            self.heaps[transport.name] = heap

    def _open_in_groups(self, transport: Transport, setting: Setting) -> None:
        self.group_workspaces[transport.name] = GroupWorkspace(setting, transport)


def _is_needed_in_groups(transport: Transport, topology: Topology) -> bool:
    return len(topology.groups(transport.on_gpu)) > 1 and not transport.obstacle_in_groups(topology)


def _is_needed(transport: Transport, topology: Topology) -> bool:
    return topology.size > 1 and not transport.obstacle(topology)


def _reason_to_skip(name: str, asked_by_any: list[str], topology: Topology) -> str | None:
    for later in GPU_TRANSPORTS[GPU_TRANSPORTS.index(name) + 1 :]:
        if later in asked_by_any:
            return f"a rank asked for '{later}'"
    return None if name in asked_by_any else TRANSPORTS[name].drawback(topology)
