"""Loads plans on a GPU, and runs them. Importing this needs cuda-bindings."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from allreduce.arrays import Library
from allreduce.devices import compiler, layout, native
from allreduce.devices.base import OpKernel
from allreduce.devices.cublas import Cublas, Matrix
from allreduce.devices.cuda import Gpu
from allreduce.devices.driver import checked, require_success
from allreduce.ops.plan import Launch, MatrixProduct, Plan
from allreduce.ops.view import View

# Takes a call's addresses and its stream.
Step = Callable[[Sequence[int], int], None]


class OpGpu(Gpu):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._op_functions: dict[OpKernel, tuple[int, int]] = {}

    @functools.cached_property
    def cublas(self) -> Cublas:
        return Cublas(self.context)

    def new_plan(self) -> Plan:
        return Plan(self.architecture, self.multiprocessors, self.under_mps)

    def load_op(self, kernel: OpKernel) -> tuple[int, int]:
        """Return a kernel's function, and the bytes of shared memory that its launch must give."""
        if kernel not in self._op_functions:
            module = self.load_module(compiler.op_cubin(kernel, self.architecture))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self.context.aside():
                function = checked(cu.cuModuleGetFunction(module, b"op_kernel"))
                shared_bytes = checked(cu.cuModuleGetGlobal(module, b"as_large_as_shared"))
                checked(cu.cuFuncSetAttribute(function, limit, shared_bytes))
            self._op_functions[kernel] = int(function), shared_bytes
        return self._op_functions[kernel]


gpu_at = functools.cache(OpGpu)


class LoadedPlan:
    """No run changes it, so threads may share it."""

    def __init__(self, gpu: OpGpu, plan: Plan) -> None:
        self._gpu = gpu
        self._plan = plan  # The launches point into it.
        self._steps = [
            _load_launch(gpu, step) if isinstance(step, Launch) else _load_product(gpu, step)
            for step in plan.steps
        ]

    def run(self, addresses: Sequence[int], library: Library, device: Any) -> None:
        """Queue the steps on the library's current stream."""
        stream = library.current_stream(self._gpu.index)
        nbytes = self._plan.scratch_bytes
        if not nbytes:
            self._queue((*addresses, 0, 0), stream)
            return
        with self._gpu.context:
            if not checked(cu.cuStreamIsCapturing(stream)):
                # The library reuses memory in stream order, so this may be freed at once.
                scratch = library.empty((nbytes,), "uint8", device)
                self._queue((*addresses, library.inspect(scratch)[0], 0), stream)
                return
            # The graph owns this memory. CuPy's pool would hand its own out again between replays.
            owned = checked(cu.cuMemAllocAsync(nbytes, stream))
            try:
                self._queue((*addresses, int(owned), 0), stream)
            finally:
                cu.cuMemFreeAsync(owned, stream)

    def _queue(self, addresses: Sequence[int], stream: int) -> None:
        for step in self._steps:
            step(addresses, stream)


def _load_launch(gpu: OpGpu, launch: Launch) -> Step:
    function, shared_bytes = gpu.load_op(launch.kernel)
    prepared = ctypes.pointer(
        layout.OpLaunch(
            context=gpu.context.handle,
            function=function,
            walk=ctypes.addressof(launch.walk),
            settings=ctypes.addressof(launch.settings),
            attribute=gpu.early_start.getPtr() if gpu.early_start else 0,
            blocks=launch.blocks,
            threads=launch.kernel.threads,
            shared_bytes=shared_bytes,
        )
    )
    places = [(view.slot, view.offset) for view in launch.operands]
    pack, launch_op = struct.Struct(f"{len(places)}q").pack, native.queue().launch_op

    def step(addresses: Sequence[int], stream: int) -> None:
        packed = pack(*[addresses[slot] + offset for slot, offset in places])
        require_success(launch_op(prepared, packed, stream))

    return step


def _load_product(gpu: OpGpu, product: MatrixProduct) -> Step:
    cublas, workspace = gpu.cublas, product.workspace

    def step(addresses: Sequence[int], stream: int) -> None:
        def matrix(view: View) -> Matrix:
            rows, columns = view.shape
            pitch = view.strides[0] // view.itemsize if rows > 1 else columns
            return Matrix(addresses[view.slot] + view.offset, view.dtype, rows, columns, pitch)

        memory = addresses[workspace.slot] + workspace.offset, workspace.count
        cublas.multiply(matrix(product.out), matrix(product.x), matrix(product.w), memory, stream)

    return step
