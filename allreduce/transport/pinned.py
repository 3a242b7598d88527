"""Allocates the memory of the pinned transport: shared, page-locked, and near its GPU."""

from allreduce.devices import links
from allreduce.devices.cpu import Cpu
from allreduce.devices.cuda import Gpu
from allreduce.devices.gpu_memory import MappedMemory, PinnedMemory


class PinnedHost:
    def __init__(self, cpu: Cpu, gpu: Gpu) -> None:
        self._cpu = cpu
        self._gpu = gpu

    def allocate(self, nbytes: int) -> PinnedMemory:
        with links.running_on(links.node_of(self._gpu.bus_id)):
            host = self._cpu.allocate(nbytes)
        return self._gpu.pin(host, nbytes)

    def attach(self, handle: int | PinnedMemory, nbytes: int) -> MappedMemory:
        if isinstance(handle, PinnedMemory):
            return MappedMemory(self._gpu.context, handle.host, handle)
        return self._gpu.pin(self._cpu.attach(handle, nbytes), nbytes)
