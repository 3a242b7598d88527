"""The symmetric heap: the arrays of `Pipeline.empty`, which every rank can address."""

import weakref
from dataclasses import dataclass

from allreduce._native import HeapIndex
from allreduce.arrays import Buffer
from allreduce.bootstrap.base import Bootstrap
from allreduce.devices.base import Allocator
from allreduce.transport.region import Region


@dataclass(frozen=True)
class _Allocation:
    region: Region
    buffer: weakref.ref[Buffer]


class SymmetricHeap:
    """Allocations that the ranks make together, and of which each maps all the others'."""

    def __init__(self, bootstrap: Bootstrap, allocator: Allocator, gpu: int | None) -> None:
        self._bootstrap = bootstrap
        self._allocator = allocator
        self._gpu = gpu
        self._allocations: list[_Allocation] = []  # In the same order on every rank.
        self.index = HeapIndex()  # By which a launch tells the peers where they find an array.

    def allocate(self, nbytes: int) -> Buffer:
        """Collective, and only once every rank's calls have ended."""
        self._reclaim()
        bootstrap = self._bootstrap
        region = Region(bootstrap, self._allocator, nbytes)
        mapped_at = [addresses[bootstrap.rank] for addresses in bootstrap.gather(region.addresses)]
        buffer = Buffer(region.own.address, nbytes, self._gpu, region.own)
        self._allocations.append(_Allocation(region, weakref.ref(buffer)))
        self.index.add(buffer.address, nbytes, mapped_at)
        return buffer

    def detach(self) -> None:
        for allocation in self._allocations:
            allocation.region.detach()

    def fence(self) -> None:
        """Move the arrays that are in use out of the peers' reach. They keep their addresses."""
        for allocation in self._allocations:
            if allocation.buffer():
                allocation.region.own.make_private()

    def _reclaim(self) -> None:
        """Free what every rank has dropped. Until then a call may still need the mappings."""
        dropped = [i for i, each in enumerate(self._allocations) if each.buffer() is None]
        unused = set.intersection(*map(set, self._bootstrap.gather(dropped)))
        for position in sorted(unused, reverse=True):
            self.index.remove(self._allocations.pop(position).region.own.address)
