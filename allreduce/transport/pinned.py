"""The pinned transport: page-locked host memory, for GPUs that cannot write to each other."""

from typing import TYPE_CHECKING

from allreduce.bootstrap.topology import Topology
from allreduce.devices import links
from allreduce.devices.base import Allocator
from allreduce.devices.cpu import Cpu
from allreduce.transport.base import PCIE_ONESHOT_BYTES, Setting, Transport
from allreduce.transport.geometry import pinned_geometry
from allreduce.transport.workspace import Workspace

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu
    from allreduce.devices.gpu_memory import MappedMemory, PinnedMemory


class PinnedTransport(Transport):
    """Workspaces in host memory, which every GPU reaches over its own link."""

    name = "pinned"
    on_gpu = True
    is_pinned = True

    def oneshot_bytes(self, topology: Topology) -> int:
        return PCIE_ONESHOT_BYTES

    def allocator(self, setting: Setting) -> Allocator:
        assert setting.gpu is not None
        return _PinnedAllocator(setting.cpu, setting.gpu)

    def open(self, setting: Setting) -> tuple[Workspace, None]:
        bootstrap, gpu = setting.bootstrap, setting.gpu
        assert gpu is not None
        geometry = pinned_geometry(bootstrap.size, setting.max_blocks)
        return Workspace(bootstrap, gpu, self.allocator(setting), geometry, setting.control), None


class _PinnedAllocator:
    """Allocates host memory that is shared, page-locked, and near its GPU."""

    def __init__(self, cpu: Cpu, gpu: "Gpu") -> None:
        self._cpu = cpu
        self._gpu = gpu

    def allocate(self, nbytes: int) -> "PinnedMemory":
        with links.running_on_numa_node(links.numa_node_of(self._gpu.bus_id)):
            host = self._cpu.allocate(nbytes)
        return self._gpu.pin(host, nbytes)

    def attach(self, handle: "int | PinnedMemory", nbytes: int) -> "MappedMemory":
        from allreduce.devices.gpu_memory import MappedMemory

        if isinstance(handle, int):
            return self._gpu.pin(self._cpu.attach(handle, nbytes), nbytes)
        return MappedMemory(self._gpu.context, handle.host, handle)
