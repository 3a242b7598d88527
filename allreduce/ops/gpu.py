"""Loads plans on a GPU, and runs them. Importing this needs cuda-bindings."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from cuda.bindings import driver as cu

from allreduce._native import HostStep, KernelArguments, LaunchOp, OpArguments, Step, is_capturing
from allreduce.arrays import DeviceLike, Library, Stream
from allreduce.devices import compiler
from allreduce.devices.base import OpKernel
from allreduce.devices.cublas import Cublas, Matrix
from allreduce.devices.cuda import Gpu
from allreduce.devices.driver import checked
from allreduce.ops.plan import CublasGemm, OpLaunch, OpPlan
from allreduce.ops.view import TensorView


class OpGpu(Gpu):
    """A GPU as the ops use it, with their loaded kernels and a cuBLAS handle."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._op_functions: dict[tuple[OpKernel, int], tuple[int, int]] = {}

    @functools.cached_property
    def cublas(self) -> Cublas:
        return Cublas(self.context)

    def new_plan(self) -> OpPlan:
        return OpPlan(self.architecture, self.multiprocessors, self.under_mps)

    def is_capturing(self, stream: Stream) -> bool:
        return is_capturing(stream, self.context.handle)

    @contextlib.contextmanager
    def graph_memory(self, nbytes: int, stream: Stream) -> Iterator[int]:
        """Allocate memory that belongs to a capture. CuPy's pool reuses its own between replays."""
        if not nbytes:
            yield 0
            return
        with self.context:
            address = checked(cu.cuMemAllocAsync(nbytes, stream))
            try:
                yield int(address)
            finally:
                cu.cuMemFreeAsync(address, stream)

    def load_op(self, kernel: OpKernel, min_shared_bytes: int) -> tuple[int, int]:
        """Return a kernel's function, and the bytes of shared memory that its launch must give."""
        if (key := (kernel, min_shared_bytes)) not in self._op_functions:
            module = self.load_module(compiler.op_cubin(kernel, self.architecture))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self.context.aside():
                function = checked(cu.cuModuleGetFunction(module, b"op_kernel"))
                needed = checked(cu.cuModuleGetGlobal(module, b"as_large_as_shared"))
                shared_bytes = max(needed, min_shared_bytes)
                checked(cu.cuFuncSetAttribute(function, limit, shared_bytes))
            self._op_functions[key] = int(function), shared_bytes
        return self._op_functions[key]


gpu_at = functools.cache(OpGpu)


class LoadedStep(NamedTuple):
    """A step of a plan that is ready to be queued."""

    step: Step
    slots: Collection[int]  # Whose addresses it uses.
    arguments: KernelArguments | None = None  # If it is a kernel of ours.


class LoadedPlan:
    """A plan whose kernels are loaded. No run changes it, so threads may share it."""

    def __init__(self, gpu: OpGpu, plan: OpPlan) -> None:
        self._gpu = gpu
        self.scratch_bytes = plan.scratch_bytes
        self.steps = [load_step(gpu, step).step for step in plan.steps]

    def run(self, addresses: Sequence[int], library: Library, device: DeviceLike) -> None:
        """Queue the steps on the library's current stream."""
        stream = library.current_stream(self._gpu.index)
        nbytes = self.scratch_bytes
        if not nbytes:
            self._queue((*addresses, 0, 0), stream)
        elif self._gpu.is_capturing(stream):
            with self._gpu.graph_memory(nbytes, stream) as address:
                self._queue((*addresses, address, 0), stream)
        else:
            # The library reuses memory in stream order, so this may be freed at once.
            scratch = library.empty((nbytes,), "uint8", device)
            self._queue((*addresses, library.inspect(scratch)[0], 0), stream)

    def _queue(self, addresses: Sequence[int], stream: Stream) -> None:
        with self._gpu.context:
            for step in self.steps:
                step.run(addresses, stream)


def load_step(gpu: OpGpu, step: OpLaunch | CublasGemm, uses_pdl: bool = True) -> LoadedStep:
    if isinstance(step, OpLaunch):
        return _load_launch(gpu, step, uses_pdl)
    return _load_gemm(gpu, step)


def _load_launch(gpu: OpGpu, launch: OpLaunch, uses_pdl: bool) -> LoadedStep:
    uses_pdl = uses_pdl and gpu.has_pdl
    function, shared_bytes = gpu.load_op(launch.kernel, launch.claimed_bytes if uses_pdl else 0)
    locations = [(view.slot, view.offset) for view in launch.operands]
    arguments = OpArguments(locations, launch.iterator, launch.settings)
    step = LaunchOp(
        arguments, function, launch.blocks, launch.kernel.threads, shared_bytes, uses_pdl
    )
    return LoadedStep(step, {view.slot for view in launch.operands}, arguments)


def _load_gemm(gpu: OpGpu, gemm: CublasGemm) -> LoadedStep:
    cublas, workspace = gpu.cublas, gemm.workspace

    def run(addresses: Sequence[int], stream: Stream) -> None:
        def matrix(view: TensorView) -> Matrix:
            rows, columns = view.shape
            pitch = view.strides[0] // view.itemsize if rows > 1 else columns
            return Matrix(addresses[view.slot] + view.offset, view.dtype, rows, columns, pitch)

        memory = addresses[workspace.slot] + workspace.offset, workspace.count
        cublas.multiply(matrix(gemm.out), matrix(gemm.x), matrix(gemm.w), memory, stream)

    return LoadedStep(HostStep(run), {view.slot for view in gemm})
