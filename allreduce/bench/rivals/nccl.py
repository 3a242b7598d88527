"""NCCL's symmetric kernels, which it takes for arrays in a registered window.

CuPy has no windows, so these functions are called through ctypes, in the library that it loaded.
"""

import ctypes
import functools
import os
import re
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import TYPE_CHECKING

from allreduce.arrays import CUPY, Array, Buffer, round_up
from allreduce.backends.nccl_link import nccl_module, nccl_version
from allreduce.bench.context import BenchContext
from allreduce.bench.nccl_calls import nccl_arguments, nccl_function
from allreduce.bench.rivals.base import RivalCall
from allreduce.bench.timers import BoundCall, GpuClock
from allreduce.bench.trial import Trial
from allreduce.errors import SetupError

if TYPE_CHECKING:
    import cupy

_FIRST_VERSION_WITH_WINDOWS = 22_700
_FIRST_VERSION_WITH_CALL_CONFIG = 23_100
_SYMMETRIC_KERNEL = re.compile("ncclSymk?DevKernel")

# From nccl.h.
_WIN_COLL_SYMMETRIC = 1
_WIN_REQUIRED_ALIGNMENT = 4096
_API_MAGIC = 0xCAFEBEEF
_UNSET = -(2**31)
_MAX_CTAS = 64


class _CallConfig(ctypes.Structure):
    """The first version of `ncclCollConfig_t`, which later releases take too."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("ext", c_void_p),
        ("minCTAs", c_int),
        ("maxCTAs", c_int),
        ("nvlsCTAs", c_int),
        ("cgaClusterSize", c_int),
        ("algSelection", c_char_p),
        ("forceAlgSelection", c_int),
        ("CTAPolicy", c_int),
        ("userProfilerTag", c_uint64),
    )

    def __init__(self, min_blocks: int) -> None:
        super().__init__(ctypes.sizeof(self), _API_MAGIC, _FIRST_VERSION_WITH_CALL_CONFIG)
        self.minCTAs = min_blocks
        self.maxCTAs = self.nvlsCTAs = self.cgaClusterSize = self.CTAPolicy = _UNSET


class NcclSymmetric:
    """The `Rival` that is a symmetric window of the pipeline's NCCL communicator."""

    def __init__(self, context: BenchContext, room: int) -> None:
        """Collective. NCCL must be connected."""
        if nccl_module().get_version() < _FIRST_VERSION_WITH_WINDOWS:
            raise SetupError(f"it needs NCCL 2.27 or later, and this is {nccl_version()}")
        self.description = f"NCCL {nccl_version()} on a symmetric window"
        link, all_or_none = context.first.nccl_link, context.first.bootstrap.all_or_none
        self._comm, self._handle = link.comm, c_void_p(link.comm.comm)
        self._address, self._window = c_void_p(), c_void_p()
        nbytes = round_up(max(1, room), _WIN_REQUIRED_ALIGNMENT)
        all_or_none(lambda: nccl_function("MemAlloc")(byref(self._address), c_size_t(nbytes)))
        try:
            all_or_none(lambda: self._register(nbytes))
        except SetupError:
            self.close()
            raise
        buffer = Buffer(self._address.value or 0, nbytes, link.gpu.index, self)
        self.memory = CUPY.wrap(buffer, (nbytes,), "uint8")

    def calls(self, trial: Trial, source: Array, target: Array) -> list[RivalCall]:
        assert isinstance(trial.clock, GpuClock)
        movement, (stream,) = trial.row.movement, trial.clock.rank_streams
        arrays = source.data.ptr, target.data.ptr
        count, *how = nccl_arguments(trial)
        method = getattr(self._comm, movement.nccl)
        usual = functools.partial(method, *arrays, count, *how, stream.ptr)
        calls = [RivalCall("nccl-symmetric", usual)]
        if nccl_module().get_version() >= _FIRST_VERSION_WITH_CALL_CONFIG:
            # NCCL takes just the blocks that its model of NVLink asks for. More can be quicker.
            blocks = min(_MAX_CTAS, int(os.getenv("NCCL_MAX_CTAS") or _MAX_CTAS))
            function = nccl_function(f"{movement.nccl[0].upper()}{movement.nccl[1:]}Config")
            operands = *map(c_void_p, arrays), c_size_t(count), *how
            settings = self._handle, c_void_p(stream.ptr), byref(_CallConfig(blocks))
            widest = functools.partial(function, *operands, *settings)
            calls.append(RivalCall(f"nccl-symmetric:{blocks}-blocks", widest))
        for each in calls:
            _require_symmetric_kernel(trial, each.call, stream)
        return calls

    def close(self) -> None:
        nccl_function("CommWindowDeregister")(self._handle, self._window)
        nccl_function("MemFree")(self._address)

    def _register(self, nbytes: int) -> None:
        arguments = self._address, c_size_t(nbytes), byref(self._window), _WIN_COLL_SYMMETRIC
        nccl_function("CommWindowRegister")(self._handle, *arguments)
        if not self._window:  # NCCL calls that a success.
            raise SetupError("NCCL has no symmetric memory here; NCCL_DEBUG=INFO shows why")


def _require_symmetric_kernel(trial: Trial, call: BoundCall, stream: "cupy.cuda.Stream") -> None:
    """Raise SetupError if NCCL falls back to another kernel, which it does silently. Collective."""
    call()  # Whatever a first call sets up is then no part of the capture.
    trial.clock.synchronize()
    launched = set().union(*trial.context.gather(_kernel_names(call, stream)))
    if not launched or not all(map(_SYMMETRIC_KERNEL.search, launched)):
        names = ", ".join(sorted(launched)) or "no kernel"
        raise SetupError(f"NCCL launched {names}, and not a symmetric kernel")


def _kernel_names(call: BoundCall, stream: "cupy.cuda.Stream") -> list[str]:
    """Return the mangled names of the kernels that a call launches on this stream."""
    from cuda.bindings import driver as cu

    from allreduce.devices.driver import checked

    stream.begin_capture()
    try:
        call()
    finally:
        graph = stream.end_capture()
    count = checked(cu.cuGraphGetNodes(graph.graph))
    launches = [
        checked(cu.cuGraphKernelNodeGetParams(node))
        for node in cu.cuGraphGetNodes(graph.graph, count)[1]
        if checked(cu.cuGraphNodeGetType(node)) == cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
    ]
    names = (
        cu.cuFuncGetName(launch.func) if int(launch.func) else cu.cuKernelGetName(launch.kern)
        for launch in launches
    )
    return [checked(name).decode() for name in names]
