"""GPU memory that other processes can map, given its descriptor.

CUDA's older IPC handles would be simpler, but they are short strings with which any user of the
machine can open the memory. And this memory lives until the last process has unmapped it, so ranks
may let go in any order.
"""

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from allreduce.devices.cuda import Gpu
from allreduce.devices.driver import CudaError, checked
from allreduce.errors import SetupError

_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_GRANULARITY = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED


class SharedGpuMemory:
    """One process's mapping of GPU memory that others may map too."""

    def __init__(self, gpu: Gpu, allocation: Any, nbytes: int) -> None:
        """Take an allocation over. This needs the context to be current."""
        self._gpu, self._nbytes = gpu, nbytes
        self._allocation = held = [allocation]  # `make_private` replaces it.
        self._closers: list[weakref.finalize[..., SharedGpuMemory]] = []
        self._access = access = cu.CUmemAccessDesc()
        _locate(access.location, gpu)
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        with contextlib.ExitStack() as undo:
            undo.callback(lambda: cu.cuMemRelease(held[0]))
            self.address = int(checked(cu.cuMemAddressReserve(nbytes, 0, 0, 0)))
            undo.callback(cu.cuMemAddressFree, self.address, nbytes)
            checked(cu.cuMemMap(self.address, nbytes, 0, allocation, 0))
            undo.callback(cu.cuMemUnmap, self.address, nbytes)
            checked(cu.cuMemSetAccess(self.address, nbytes, [access], 1))
            # Unmapping need not wait for kernels that use the memory. Freeing a plain byte first
            # does, and unlike synchronising it spoils no capture.
            undo.callback(cu.cuMemFree, checked(cu.cuMemAlloc(1)))
            gpu.context.release_with(self, contextlib.ExitStack.close, undo.pop_all())

    def export(self) -> int:
        with self._gpu.context.aside():
            descriptor = int(
                checked(cu.cuMemExportToShareableHandle(self._allocation[0], _DESCRIPTOR, 0))
            )
        self._closers.append(weakref.finalize(self, os.close, descriptor))
        return descriptor

    def stop_exporting(self) -> None:
        while self._closers:
            self._closers.pop()()

    def make_private(self) -> None:
        address, nbytes = self.address, self._nbytes
        fresh = ShareableGpu(self._gpu).allocate(nbytes)
        with self._gpu.context.aside():
            checked(cu.cuCtxSynchronize())
            checked(cu.cuMemcpyDtoD(fresh.address, address, nbytes))
            checked(cu.cuCtxSynchronize())
            checked(cu.cuMemUnmap(address, nbytes))
            # The old allocation is then released with `fresh`.
            self._allocation[0], fresh._allocation[0] = fresh._allocation[0], self._allocation[0]
            checked(cu.cuMemMap(address, nbytes, 0, self._allocation[0], 0))
            checked(cu.cuMemSetAccess(address, nbytes, [self._access], 1))


class ShareableGpu:
    """The allocator of the peer transport, where ranks are processes."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._properties = cu.CUmemAllocationProp()
        self._properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.requestedHandleTypes = _DESCRIPTOR
        _locate(self._properties.location, gpu)

    def allocate(self, nbytes: int) -> SharedGpuMemory:
        with self._trying_to(f"allocate {nbytes:,} bytes on GPU {self._gpu.index}"):
            rounded = self._round_up(nbytes)
            allocation = checked(cu.cuMemCreate(rounded, self._properties, 0))
            return SharedGpuMemory(self._gpu, allocation, rounded)

    def attach(self, handle: int, nbytes: int) -> SharedGpuMemory:
        """The driver refuses to map more than there is."""
        with self._trying_to(f"map {nbytes:,} bytes of a peer's GPU memory"):
            allocation = checked(cu.cuMemImportFromShareableHandle(handle, _DESCRIPTOR))
            return SharedGpuMemory(self._gpu, allocation, self._round_up(nbytes))

    def _round_up(self, nbytes: int) -> int:
        page = int(checked(cu.cuMemGetAllocationGranularity(self._properties, _GRANULARITY)))
        return -(-nbytes // page) * page

    @contextlib.contextmanager
    def _trying_to(self, action: str) -> Iterator[None]:
        try:
            with self._gpu.context.aside():
                yield
        except CudaError as error:
            raise SetupError(f"cannot {action}: {error}") from None


def _locate(location: Any, gpu: Gpu) -> None:
    location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, gpu.index
