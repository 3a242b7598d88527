"""The shared transport: shared host memory, for arrays on the CPU."""

from allreduce.bootstrap.topology import Topology
from allreduce.transport.base import Setting, Transport
from allreduce.transport.geometry import cpu_geometry
from allreduce.transport.symmetric import SymmetricHeap
from allreduce.transport.workspace import Workspace


class SharedTransport(Transport):
    """Workspaces and a symmetric heap in memfds that every rank maps."""

    name = "shared"
    on_gpu = False

    def oneshot_bytes(self, topology: Topology) -> int:
        return 2048

    def open(self, setting: Setting) -> tuple[Workspace, SymmetricHeap]:
        bootstrap, cpu = setting.bootstrap, setting.cpu
        geometry = cpu_geometry(bootstrap.size, setting.max_blocks)
        workspace = Workspace(bootstrap, cpu, cpu, geometry, setting.control)
        return workspace, SymmetricHeap(bootstrap, cpu, None)
