"""One allocation on each rank, all of them mapped by every rank."""

from typing import Any

from allreduce.devices.base import Allocator, Memory
from allreduce.errors import SetupError
from allreduce.group.base import Group


class Region:
    def __init__(self, group: Group, allocator: Allocator, nbytes: int) -> None:
        """Collective. If any rank fails, all raise SetupError."""
        self._group = group
        self._mappings: list[Memory] = []
        self.own = group.together(lambda: allocator.allocate(nbytes))
        offer = self.own if group.in_one_process else group.together(self.own.export)
        offers = group.gather((offer, nbytes))
        try:
            group.together(lambda: self._map_all(allocator, offers, nbytes))
        except SetupError:
            self.detach_together()
            raise
        finally:
            self.own.stop_exporting()
        self.addresses = [mapping.address for mapping in self._mappings]

    def detach(self) -> None:
        """Unmap the peers' memory. CUDA wants that done before its owner frees it."""
        self._mappings.clear()

    def detach_together(self) -> None:
        """Collective. Afterwards this rank's own memory may be freed."""
        self.detach()
        self._group.gather(None)

    def _map_all(self, allocator: Allocator, offers: list[Any], nbytes: int) -> None:
        for rank, (offer, offered_bytes) in enumerate(offers):
            if offered_bytes != nbytes:
                raise SetupError(f"rank {rank} offers {offered_bytes} bytes, not {nbytes}")
            if rank == self._group.rank:
                self._mappings.append(self.own)
            elif self._group.in_one_process:
                self._mappings.append(allocator.adopt(offer))
            else:
                self._mappings.append(allocator.attach(offer, nbytes))
