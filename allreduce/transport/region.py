"""One allocation on each rank, all of them mapped by every rank."""

from allreduce.devices.base import Device
from allreduce.group.mpi import Group


class Region:
    def __init__(self, group: Group, device: Device, nbytes: int) -> None:
        """Collective. If any rank fails, all raise SetupError."""
        self.own = group.together(lambda: device.allocate(nbytes))
        handles = group.gather(group.together(self.own.export))
        self._mappings = group.together(
            lambda: [
                self.own if rank == group.rank else device.attach(handle, nbytes)
                for rank, handle in enumerate(handles)
            ]
        )
        self.own.stop_exporting()
        self.addresses = [mapping.address for mapping in self._mappings]

    def detach(self) -> None:
        """Unmap the peers' memory. CUDA wants that done before its owner frees it."""
        self._mappings.clear()
