"""Memory that a GPU can address: its own, and the host's once that is page-locked."""

from typing import NoReturn

from cuda.bindings import driver as cu

from allreduce.devices.driver import Context, CudaError, checked
from allreduce.devices.host_memory import HostMemory
from allreduce.errors import SetupError


class GpuMemory:
    """GPU memory that never leaves this process. `transport/peer.py` has the kind that does."""

    def __init__(self, context: Context, nbytes: int) -> None:
        self.context = context
        with context.aside():
            self.address = int(checked(cu.cuMemAlloc(nbytes)))
        context.release_with(self, cu.cuMemFree, self.address)

    def export(self) -> NoReturn:
        raise TypeError("plain GPU memory cannot be shared between processes")

    def stop_exporting(self) -> None:
        """Do nothing, since it is never exported."""

    def make_private(self) -> None:
        """Do nothing, since no other process has it."""


class MappedMemory:
    """Host memory that is page-locked, and lies at `address` for one GPU.

    `lock` is an object that keeps the pages locked while it lives.
    """

    def __init__(self, context: Context, host: HostMemory, lock: object) -> None:
        self.host = host
        self._lock = lock
        with context.aside():
            self.address = int(checked(cu.cuMemHostGetDevicePointer(host.address, 0)))

    def export(self) -> int:
        return self.host.export()

    def stop_exporting(self) -> None:
        self.host.stop_exporting()

    def make_private(self) -> NoReturn:
        raise TypeError("page-locked memory cannot be moved")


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
