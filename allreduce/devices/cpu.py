"""The CPU as a device: shared memory, and the kernels built with the package."""

import contextlib
import ctypes
import os

from allreduce._native import CpuKernels, Launch, has_avx2
from allreduce.devices import host_memory, layout
from allreduce.devices.base import Grid, KernelSpec
from allreduce.devices.files import installed
from allreduce.devices.host_memory import HostMemory
from allreduce.errors import SetupError


def best_instruction_set() -> str:
    return "avx2" if has_avx2() else "baseline"


class Cpu:
    """Runs the kernels that were compiled with the package, on the calling thread."""

    gpu: int | None = None
    pack_bytes = layout.CPU_PACK_BYTES
    lockstep_lanes = 1
    context = contextlib.nullcontext()

    def __init__(self) -> None:
        library = installed("lib") / f"libkernels_{best_instruction_set()}.so"
        self._kernels = CpuKernels(os.fsencode(library))

    def thread_group_size(self, spec: KernelSpec) -> int:
        return 1

    def allocate(self, nbytes: int) -> HostMemory:
        return host_memory.allocate(nbytes)

    def attach(self, handle: int | HostMemory, nbytes: int) -> HostMemory:
        return handle if isinstance(handle, HostMemory) else host_memory.attach(handle, nbytes)

    def clear(self, address: int, nbytes: int) -> None:
        ctypes.memset(address, 0, nbytes)

    def read(self, address: int, nbytes: int) -> bytes:
        return ctypes.string_at(address, nbytes)

    def write(self, address: int, content: bytes) -> None:
        ctypes.memmove(address, content, len(content))

    def prepare(
        self, spec: KernelSpec, grid: Grid, call: layout.Struct, uses_pdl: bool = False
    ) -> Launch:
        # The CPU is one block, and a thread group one thread.
        thread_groups = grid.thread_groups_per_block
        signature = layout.Signature(
            collective=layout.Collective[spec.collective],
            dtype=layout.DType[spec.dtype],
            wire=layout.Wire[spec.wire],
        )
        launch = self._kernels.prepare(call, layout.Kernel[spec.kernel], signature, thread_groups)
        if launch is None:
            raise SetupError(f"the CPU has no kernel for {spec}")
        return launch

    def run(self, launch: Launch) -> None:
        launch(0)
