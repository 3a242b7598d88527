"""Loads plans on a GPU, and runs them. Importing this needs cuda-bindings."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from allreduce.arrays import Library
from allreduce.devices import compiler, layout, native
from allreduce.devices.base import OpKernel
from allreduce.devices.cublas import Cublas, Matrix
from allreduce.devices.cuda import Gpu
from allreduce.devices.driver import checked, require_success
from allreduce.ops.plan import Launch, MatrixProduct, Plan
from allreduce.ops.view import View


class OpGpu(Gpu):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._op_functions: dict[tuple[OpKernel, int], tuple[int, int]] = {}

    @functools.cached_property
    def cublas(self) -> Cublas:
        return Cublas(self.context)

    def new_plan(self) -> Plan:
        return Plan(self.architecture, self.multiprocessors, self.under_mps)

    def is_capturing(self, stream: int) -> bool:
        with self.context:
            return bool(checked(cu.cuStreamIsCapturing(stream)))

    @contextlib.contextmanager
    def graph_memory(self, nbytes: int, stream: int) -> Iterator[int]:
        """Memory that belongs to a capture. CuPy's pool would hand its own out between replays."""
        if not nbytes:
            yield 0
            return
        with self.context:
            address = checked(cu.cuMemAllocAsync(nbytes, stream))
            try:
                yield int(address)
            finally:
                cu.cuMemFreeAsync(address, stream)

    def load_op(self, kernel: OpKernel, least_shared_bytes: int) -> tuple[int, int]:
        """Return a kernel's function, and the bytes of shared memory that its launch must give."""
        if (key := (kernel, least_shared_bytes)) not in self._op_functions:
            module = self.load_module(compiler.op_cubin(kernel, self.architecture))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self.context.aside():
                function = checked(cu.cuModuleGetFunction(module, b"op_kernel"))
                needed = checked(cu.cuModuleGetGlobal(module, b"as_large_as_shared"))
                shared_bytes = max(needed, least_shared_bytes)
                checked(cu.cuFuncSetAttribute(function, limit, shared_bytes))
            self._op_functions[key] = int(function), shared_bytes
        return self._op_functions[key]


gpu_at = functools.cache(OpGpu)


class LoadedStep(NamedTuple):
    run: Callable[[Sequence[int], int], None]  # Takes a call's addresses and its stream.
    slots: Collection[int]
    # For a kernel of ours: its arguments for some addresses, as a graph's node takes them.
    arguments: Callable[[Sequence[int]], int] | None = None


class LoadedPlan:
    """No run changes it, so threads may share it."""

    def __init__(self, gpu: OpGpu, plan: Plan) -> None:
        self._gpu = gpu
        self._scratch_bytes = plan.scratch_bytes
        self._steps = [load_step(gpu, step).run for step in plan.steps]

    def run(self, addresses: Sequence[int], library: Library, device: Any) -> None:
        """Queue the steps on the library's current stream."""
        stream = library.current_stream(self._gpu.index)
        nbytes = self._scratch_bytes
        if not nbytes:
            self._queue((*addresses, 0, 0), stream)
        elif self._gpu.is_capturing(stream):
            with self._gpu.graph_memory(nbytes, stream) as address:
                self._queue((*addresses, address, 0), stream)
        else:
            # The library reuses memory in stream order, so this may be freed at once.
            scratch = library.empty((nbytes,), "uint8", device)
            self._queue((*addresses, library.inspect(scratch)[0], 0), stream)

    def _queue(self, addresses: Sequence[int], stream: int) -> None:
        for step in self._steps:
            step(addresses, stream)


def load_step(gpu: OpGpu, step: Launch | MatrixProduct, uses_pdl: bool = True) -> LoadedStep:
    if isinstance(step, Launch):
        return _load_launch(gpu, step, uses_pdl)
    return _load_product(gpu, step)


def _load_launch(gpu: OpGpu, launch: Launch, uses_pdl: bool) -> LoadedStep:
    pdl_attribute = gpu.pdl_attribute if uses_pdl else None
    function, shared_bytes = gpu.load_op(
        launch.kernel, launch.claimed_bytes if pdl_attribute else 0
    )
    walk, settings = map(ctypes.addressof, (launch.walk, launch.settings))
    prepared = ctypes.pointer(
        layout.OpLaunch(
            context=gpu.context.handle,
            function=function,
            walk=walk,
            settings=settings,
            attribute=pdl_attribute.getPtr() if pdl_attribute else 0,
            blocks=launch.blocks,
            threads=launch.kernel.threads,
            shared_bytes=shared_bytes,
        )
    )
    places = [(view.slot, view.offset) for view in launch.operands]
    pack, launch_op = struct.Struct(f"{len(places)}q").pack, native.queue().launch_op
    operands = (ctypes.c_int64 * len(places))()
    pointers = (ctypes.c_void_p * 3)(ctypes.addressof(operands), walk, settings)

    def run(addresses: Sequence[int], stream: int, pointed_into: Launch = launch) -> None:
        packed = pack(*[addresses[slot] + offset for slot, offset in places])
        require_success(launch_op(prepared, packed, stream))

    def arguments(addresses: Sequence[int]) -> int:
        operands[:] = [addresses[slot] + offset for slot, offset in places]
        return ctypes.addressof(pointers)

    return LoadedStep(run, {slot for slot, _ in places}, arguments)


def _load_product(gpu: OpGpu, product: MatrixProduct) -> LoadedStep:
    cublas, workspace = gpu.cublas, product.workspace

    def run(addresses: Sequence[int], stream: int) -> None:
        def matrix(view: View) -> Matrix:
            rows, columns = view.shape
            pitch = view.strides[0] // view.itemsize if rows > 1 else columns
            return Matrix(addresses[view.slot] + view.offset, view.dtype, rows, columns, pitch)

        memory = addresses[workspace.slot] + workspace.offset, workspace.count
        cublas.multiply(matrix(product.out), matrix(product.x), matrix(product.w), memory, stream)

    return LoadedStep(run, {view.slot for view in product})
