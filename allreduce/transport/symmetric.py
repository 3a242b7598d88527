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
    location: int  # The same on every rank, never 0, and never reused.
    buffer: weakref.ref[Buffer]


class SymmetricHeap:
    """Allocations that every rank has a twin of, and can find by their location."""

    def __init__(self, bootstrap: Bootstrap, allocator: Allocator, gpu: int | None) -> None:
        self._bootstrap = bootstrap
        self._allocator = allocator
        self._gpu = gpu
        self._allocations: list[_Allocation] = []
        self.index = HeapIndex()  # By which a launch finds the twins of an array.
        self._next_location = 1

    def allocate(self, nbytes: int) -> Buffer:
        """Collective, and only once every rank's calls have ended."""
        self._reclaim()
        region = Region(self._bootstrap, self._allocator, nbytes)
        buffer = Buffer(region.own.address, nbytes, self._gpu, region.own)
        self._allocations.append(_Allocation(region, self._next_location, weakref.ref(buffer)))
        self.index.add(buffer.address, nbytes, self._next_location, region.addresses)
        self._next_location += nbytes
        return buffer

    def detach(self) -> None:
        for allocation in self._allocations:
            allocation.region.detach()

    def _reclaim(self) -> None:
        """Free what every rank has dropped. Until then a call may still need the mappings."""
        dropped = [each.location for each in self._allocations if each.buffer() is None]
        unused = set.intersection(*map(set, self._bootstrap.gather(dropped)))
        for location in unused:
            self.index.remove(location)
        self._allocations = [each for each in self._allocations if each.location not in unused]
