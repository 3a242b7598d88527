"""The shared transport: shared host memory, for arrays on the CPU."""

import logging
import os

from allreduce.bootstrap.topology import Topology
from allreduce.devices import host_memory, layout
from allreduce.devices.base import Allocator
from allreduce.transport.base import Setting, Transport
from allreduce.transport.geometry import cpu_geometry
from allreduce.transport.symmetric import SymmetricHeap
from allreduce.transport.workspace import Workspace

logger = logging.getLogger("allreduce")


class SharedTransport(Transport):
    """Workspaces and a symmetric heap in memfds that every rank maps."""

    name = "shared"
    on_gpu = False

    def oneshot_bytes(self, topology: Topology) -> int:
        return 2048

    def allocator(self, setting: Setting) -> Allocator:
        return setting.cpu

    def open(self, setting: Setting) -> tuple[Workspace, SymmetricHeap]:
        bootstrap, cpu = setting.bootstrap, setting.cpu
        geometry = cpu_geometry(bootstrap.size, setting.max_blocks)
        workspace = Workspace(bootstrap, cpu, cpu, geometry, setting.control)
        obstacle = _obstacle_to_single_copies(setting, workspace.states.address)
        if obstacle is None:
            layout.ChannelState.at(workspace.states.address).pid = os.getpid()
        elif bootstrap.rank == 0:
            logger.info("large moves on the CPU take two copies, since %s", obstacle)
        return workspace, SymmetricHeap(bootstrap, cpu, None)


def _obstacle_to_single_copies(setting: Setting, address: int) -> str | None:
    """Collective. Say why some rank may not read another's memory, which has this `address`."""
    gather, obstacle = setting.bootstrap.gather, None
    peers = zip(setting.processes, gather(address), strict=True)
    if setting.pull is False:
        obstacle = "ALLREDUCE_PULL is off"
    elif not all(process.birth for process in setting.processes):
        obstacle = "the ranks do not share a PID namespace"
    elif not all(host_memory.can_read(process.pid, at) for process, at in peers):
        obstacle = "Linux does not let the ranks read each other's memory"
    return next(filter(None, gather(obstacle)), None)
