"""One allocation on each rank, all of them mapped by every rank."""

from typing import Any

from allreduce.devices.base import Allocator, Memory
from allreduce.group.base import Group


class Region:
    def __init__(self, group: Group, allocator: Allocator, nbytes: int) -> None:
        """Collective. If any rank fails, all raise SetupError."""
        self.own = group.together(lambda: allocator.allocate(nbytes))
        offers = group.gather(self.own if group.in_one_process else group.together(self.own.export))

        def map_in(offer: Any) -> Memory:
            if group.in_one_process:
                return allocator.adopt(offer)
            return allocator.attach(offer, nbytes)

        self._mappings = group.together(
            lambda: [
                self.own if rank == group.rank else map_in(offer)
                for rank, offer in enumerate(offers)
            ]
        )
        self.own.stop_exporting()
        self.addresses = [mapping.address for mapping in self._mappings]

    def detach(self) -> None:
        """Unmap the peers' memory. CUDA wants that done before its owner frees it."""
        self._mappings.clear()
