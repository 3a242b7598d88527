"""The symmetric heap: the arrays of `Pipeline.empty`, which every rank can address."""

import bisect
import weakref
from dataclasses import dataclass

from allreduce.arrays import Buffer
from allreduce.bootstrap.base import Bootstrap
from allreduce.devices.base import Allocator
from allreduce.transport.region import Region


@dataclass(frozen=True)
class _Allocation:
    region: Region
    nbytes: int
    location: int  # The same on every rank, never 0, and never reused.
    buffer: weakref.ref[Buffer]


class SymmetricHeap:
    """Allocations that every rank has a twin of, and can find by their location."""

    def __init__(self, bootstrap: Bootstrap, allocator: Allocator, gpu: int | None) -> None:
        self._bootstrap = bootstrap
        self._allocator = allocator
        self._gpu = gpu
        self._allocations: list[_Allocation] = []  # By address.
        self._next_location = 1

    def allocate(self, nbytes: int) -> Buffer:
        """Collective, and only once every rank's calls have ended."""
        self._reclaim()
        region = Region(self._bootstrap, self._allocator, nbytes)
        buffer = Buffer(region.own.address, nbytes, self._gpu, region.own)
        allocation = _Allocation(region, nbytes, self._next_location, weakref.ref(buffer))
        bisect.insort(self._allocations, allocation, key=_address)
        self._next_location += nbytes
        return buffer

    def locate(self, address: int, nbytes: int) -> tuple[int, list[int]] | None:
        """If these bytes lie in the heap, return their location, and their twins' addresses."""
        index = bisect.bisect_right(self._allocations, address, key=_address) - 1
        if index < 0:
            return None
        allocation = self._allocations[index]
        offset = address - _address(allocation)
        if offset + nbytes > allocation.nbytes:
            return None
        return allocation.location + offset, [base + offset for base in allocation.region.addresses]

    def detach(self) -> None:
        for allocation in self._allocations:
            allocation.region.detach()

    def _reclaim(self) -> None:
        """Free what every rank has dropped. Until then a call may still need the mappings."""
        dropped = [each.location for each in self._allocations if each.buffer() is None]
        unused = set.intersection(*map(set, self._bootstrap.gather(dropped)))
        self._allocations = [each for each in self._allocations if each.location not in unused]


def _address(allocation: _Allocation) -> int:
    return allocation.region.own.address
