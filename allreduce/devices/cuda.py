"""One GPU as a device: its memory, and kernels compiled at first use."""

import ctypes
from typing import Any

from cuda.bindings import driver as cu

from allreduce.arrays import Stream
from allreduce.devices import compiler, discovery, layout, native
from allreduce.devices.base import Grid, KernelSpec, Launch
from allreduce.devices.driver import Context, CudaError, checked, device_of, require_success
from allreduce.devices.gpu_memory import GpuMemory, PinnedMemory
from allreduce.devices.host_memory import HostMemory
from allreduce.errors import SetupError
from allreduce.interrupts import uninterrupted

_OLDEST_ARCHITECTURE = 70


class GpuLaunch:
    """A kernel with its grid and its parameter."""

    def __init__(self, config: Any, function: Any, call: layout.Struct) -> None:
        self._config, self._call, self._stream = config, call, 0
        self._launch = layout.Launch(config.getPtr(), int(function), ctypes.addressof(call))
        self._address = ctypes.addressof(self._launch)
        self._entry_barrier: GpuLaunch | None = None

    def follow(self, entry_barrier: "GpuLaunch") -> None:
        """From now on, launch another kernel just before this one."""
        self._entry_barrier, self._launch.entry_barrier = (
            entry_barrier,
            entry_barrier.on(self._stream),
        )

    def arguments(self) -> int:
        """Return the address of the kernel's array of arguments, as a graph's node takes it."""
        self._call.number = 0
        offset: int = layout.Launch.call.offset
        return self._address + offset

    def on(self, stream: Stream) -> int:
        """Choose the stream, and return the address of the `Launch` for native code."""
        if stream != self._stream:
            self._config.hStream = self._stream = stream
            if self._entry_barrier:
                self._entry_barrier.on(stream)
        return self._address

    def __call__(self, stream: Stream) -> None:
        """Launch it. This needs the context to be current."""
        require_success(native.queue().launch_kernel(self.on(stream)))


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
        self.pdl_attribute = _pdl_attribute() if major >= 9 and driver_version >= 12_030 else None
        self.under_mps = driver_version >= 12_030 and bool(self._attribute("MPS_ENABLED"))
        self.context = Context(self._device)
        self._checked_stream = 0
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
        if stream == self._checked_stream:
            return
        with self.context.aside():
            device = device_of(stream)
        if device != int(self._device):
            raise ValueError(f"the stream is on GPU {device}, but the pipeline is on {self.index}")
        self._checked_stream = stream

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
        self, spec: KernelSpec, grid: Grid, call: layout.Struct, allows_pdl: bool = True
    ) -> GpuLaunch:
        function = self.load(spec)
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid.blocks, 1, 1
        config.blockDimX, config.blockDimY = (
            grid.lanes or self.thread_group_size(spec),
            grid.thread_groups_per_block,
        )
        config.blockDimZ = 1
        if self.pdl_attribute and spec.uses_pdl and allows_pdl:
            config.attrs, config.numAttrs = [self.pdl_attribute], 1
        return GpuLaunch(config, function, call)

    def run(self, launch: Launch, stream: Stream | None = None) -> None:
        stream = self.stream if stream is None else stream
        with self.context.aside():
            launch(stream)
            checked(cu.cuStreamSynchronize(stream))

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


def _pdl_attribute() -> Any:
    """Return the attribute that lets a kernel start before the one ahead of it has ended."""
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _text(padded: bytes) -> str:
    return padded.partition(b"\0")[0].decode()
