"""Memory that a GPU can address: its own, and the host's once that is page-locked."""

import ctypes
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from allreduce.devices.driver import Context, CudaError, checked
from allreduce.devices.host_memory import HostMemory
from allreduce.errors import SetupError


class GpuMemory:
    def __init__(self, context: Context, address: int, release: Callable[[int], Any]) -> None:
        self.address = address
        self.context = context
        context.release_with(self, release, address)

    def export(self) -> str:
        with self.context.aside():
            handle = checked(cu.cuIpcGetMemHandle(self.address))
        return ctypes.string_at(handle.getPtr(), cu.CU_IPC_HANDLE_SIZE).hex()

    def stop_exporting(self) -> None:
        """A CUDA handle cannot be withdrawn; only the job's own ranks are told it."""


class MappedMemory:
    """Host memory that is page-locked, and lies at `address` for one GPU."""

    def __init__(self, context: Context, host: HostMemory, lock: object) -> None:
        """`lock` keeps the pages locked while it lives."""
        self.host = host
        self._lock = lock
        with context.aside():
            self.address = int(checked(cu.cuMemHostGetDevicePointer(host.address, 0)))

    def export(self) -> str:
        return self.host.export()

    def stop_exporting(self) -> None:
        self.host.stop_exporting()


class PinnedMemory(MappedMemory):
    """Page-locks host memory, for every GPU of the process, while this object lives."""

    def __init__(self, context: Context, host: HostMemory, nbytes: int) -> None:
        def unpin(address: int, keep_mapped: object = host) -> None:
            cu.cuMemHostUnregister(address)

        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        try:
            with context.aside():
                checked(cu.cuMemHostRegister(host.address, nbytes, flags))
            context.release_with(self, unpin, host.address)
            super().__init__(context, host, None)
        except CudaError as error:
            raise SetupError(f"cannot page-lock {nbytes:,} bytes of memory: {error}") from None
