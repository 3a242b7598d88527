"""One GPU as a device: its memory, and kernels compiled at first use."""

import ctypes
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from allreduce._native import GpuLaunch
from allreduce.arrays import Stream
from allreduce.devices import compiler, discovery, layout
from allreduce.devices.base import Grid, KernelSpec
from allreduce.devices.driver import Context, CudaError, checked, device_of, require_success
from allreduce.devices.gpu_memory import GpuMemory, PinnedMemory
from allreduce.devices.host_memory import HostMemory
from allreduce.errors import SetupError
from allreduce.interrupts import uninterrupted

_OLDEST_ARCHITECTURE = 70


class Gpu:
    """One GPU: its context, its memory, and the kernels that have been loaded on it."""

    pack_bytes = layout.GPU_PACK_BYTES
    lockstep_lanes = layout.WARP_SIZE

    def __init__(self, index: int) -> None:
        checked(cu.cuInit(0))
        self.gpu: int | None = index
        self.index = index
        self._device = checked(cu.cuDeviceGet(index))
        self.name: str = _text(checked(cu.cuDeviceGetName(256, self._device)))
        self.bus_id = discovery.bus_id(index)
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        major, minor = (
            self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
        )
        self.architecture = 10 * major + minor
        if self.architecture < _OLDEST_ARCHITECTURE:
            raise SetupError(f"{self.name} has compute capability {major}.{minor}; 7.0 is needed")
        driver_version = checked(cu.cuDriverGetVersion())
        # Before CUDA 12.3, graphs cannot capture a dependent launch, and MPS cannot be asked for.
        self.has_pdl: bool = major >= 9 and driver_version >= 12_030
        self.under_mps = driver_version >= 12_030 and bool(self._attribute("MPS_ENABLED"))
        self.context = Context(self._device)
        self._functions: dict[KernelSpec, Any] = {}
        self.stream = self.new_stream()

    def new_stream(self) -> int:
        """Create a stream that lives as long as this object."""
        with self.context.aside():
            stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.context.release_with(self, cu.cuStreamDestroy, stream)
        return int(stream)

    def thread_group_size(self, spec: KernelSpec) -> int:
        return compiler.thread_group_size(spec)

    def allocate(self, nbytes: int) -> GpuMemory:
        try:
            return GpuMemory(self.context, nbytes)
        except CudaError as error:
            message = f"cannot allocate {nbytes:,} bytes on GPU {self.index}: {error}"
            raise SetupError(message) from None

    def attach(self, handle: GpuMemory, nbytes: int) -> GpuMemory:
        if handle.context.handle != self.context.handle:
            with self.context.aside():
                (status,) = cu.cuCtxEnablePeerAccess(handle.context.handle, 0)
            if status != cu.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
                require_success(status)
        return handle

    def require_own(self, stream: Stream) -> None:
        """Refuse a stream of another GPU, on which no kernel of ours can be launched."""
        with self.context.aside():
            device = device_of(stream)
        if device != int(self._device):
            raise ValueError(f"the stream is on GPU {device}, but the pipeline is on {self.index}")

    def pin(self, host: HostMemory, nbytes: int) -> PinnedMemory:
        """Page-lock the start of some host memory."""
        return PinnedMemory(self.context, host, nbytes)

    def clear(self, address: int, nbytes: int) -> None:
        self.run(lambda stream: checked(cu.cuMemsetD8Async(address, 0, nbytes, stream)))

    def read(self, address: int, nbytes: int, stream: Stream | None = None) -> bytes:
        copy = ctypes.create_string_buffer(nbytes)
        target = ctypes.addressof(copy)
        self.run(lambda stream: checked(cu.cuMemcpyAsync(target, address, nbytes, stream)), stream)
        return copy.raw

    def write(self, address: int, content: bytes) -> None:
        copy = ctypes.create_string_buffer(content)
        source, nbytes = ctypes.addressof(copy), len(content)
        self.run(lambda stream: checked(cu.cuMemcpyHtoDAsync(address, source, nbytes, stream)))

    def prepare(
        self, spec: KernelSpec, grid: Grid, call: layout.Struct, uses_pdl: bool = False
    ) -> GpuLaunch:
        lanes = grid.lanes or self.thread_group_size(spec)
        shape = grid.blocks, lanes, grid.thread_groups_per_block
        return GpuLaunch(call, int(self.load(spec)), *shape, uses_pdl and self.has_pdl)

    def run(self, launch: Callable[[Stream], object], stream: Stream | None = None) -> None:
        stream = self.stream if stream is None else stream
        with self.context.aside():
            launch(stream)
            checked(cu.cuStreamSynchronize(stream))

    def synchronize(self) -> None:
        """Block until the whole GPU is idle."""
        with self.context:
            checked(cu.cuCtxSynchronize())

    def load(self, spec: KernelSpec) -> Any:
        if spec not in self._functions:
            uninterrupted(self._load, spec)
        return self._functions[spec]

    def load_module(self, code: bytes) -> Any:
        """Load machine code, which lives as long as this object."""
        with self.context.aside():
            module = checked(cu.cuModuleLoadData(code))
        self.context.release_with(self, cu.cuModuleUnload, module)
        return module

    def _load(self, spec: KernelSpec) -> None:
        module = self.load_module(compiler.cubin(spec, self.architecture))
        with self.context.aside():
            self._functions[spec] = checked(cu.cuModuleGetFunction(module, b"allreduce_kernel"))

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cu.cuDeviceGetAttribute(attribute, self._device)))


def _text(padded: bytes) -> str:
    return padded.partition(b"\0")[0].decode()
