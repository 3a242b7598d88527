"""The CPU as a device: shared memory that has no name, and the kernels built with the package."""

import contextlib
import ctypes
import mmap
import os
import weakref
from typing import Any

from allreduce.devices import layout, native
from allreduce.devices.base import Grid, KernelSpec, Launch
from allreduce.errors import SetupError


class HostMemory:
    """A mapping of a `memfd`, which leaves no file behind however the process ends."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self._descriptor = descriptor
        self._close = weakref.finalize(self, os.close, descriptor)
        # Through libc, because Python's mmap would keep a descriptor open for each mapping.
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc.mmap(None, nbytes, access, mmap.MAP_SHARED, descriptor, 0)
        if self.address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, self.address, nbytes).atexit = False

    def export(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def stop_exporting(self) -> None:
        self._close()


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def require_memory(nbytes: int, ranks: int) -> None:
    """A memfd is not refused for its size: reserving it would summon the out-of-memory killer."""
    installed_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    if nbytes * ranks > installed_bytes:
        raise SetupError(
            f"cannot allocate {nbytes:,} bytes for each of {ranks} ranks: "
            f"the machine has {installed_bytes:,}"
        )


class Cpu:
    gpu: int | None = None
    pack_bytes = layout.CPU_PACK_BYTES
    lockstep_lanes = 1
    context = contextlib.nullcontext()

    def __init__(self) -> None:
        self._kernels = native.kernels(native.best_instruction_set())

    def team_size(self, spec: KernelSpec) -> int:
        return 1

    def allocate(self, nbytes: int) -> HostMemory:
        try:
            descriptor = os.memfd_create("allreduce")
            memory = HostMemory(descriptor, nbytes)
            os.fchmod(descriptor, 0o600)
            # Reserved now, so that a shortage is an error here and not a SIGBUS later.
            os.posix_fallocate(descriptor, 0, nbytes)
        except OSError as error:
            raise SetupError(
                f"cannot allocate {nbytes:,} bytes of shared memory: {error}"
            ) from None
        return memory

    def attach(self, handle: str, nbytes: int) -> HostMemory:
        try:
            memory = HostMemory(os.open(handle, os.O_RDWR), nbytes)
        except OSError as error:
            raise SetupError(f"cannot map a peer's shared memory: {error}") from None
        memory.stop_exporting()
        return memory

    def adopt(self, memory: HostMemory) -> HostMemory:
        return memory

    def clear(self, address: int, nbytes: int) -> None:
        ctypes.memset(address, 0, nbytes)

    def read(self, address: int, nbytes: int) -> bytes:
        return ctypes.string_at(address, nbytes)

    def write(self, address: int, content: bytes) -> None:
        ctypes.memmove(address, content, len(content))

    def prepare(self, spec: KernelSpec, grid: Grid, call: Any) -> Launch:
        run_kernel, parameter = self._kernels.run_kernel, ctypes.byref(call)
        signature = layout.Signature(
            collective=layout.Collective[spec.collective],
            dtype=layout.DType[spec.dtype],
            wire=layout.Wire[spec.wire],
        )
        kernel = self._kernels.find_kernel(layout.Kernel[spec.kernel], ctypes.byref(signature))
        if kernel is None:
            raise SetupError(f"the CPU has no kernel for {spec}")

        def launch(stream: int) -> None:
            run_kernel(kernel, parameter)

        return launch

    def run(self, launch: Launch) -> None:
        launch(0)
