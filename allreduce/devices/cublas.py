"""cuBLAS with a handle of our own: CuPy refuses to call it while a graph is captured."""

import ctypes
import threading
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from allreduce.arrays import Stream
from allreduce.devices.discovery import advise_install
from allreduce.devices.driver import Context, CudaError
from allreduce.errors import SetupError

# From cublas_api.h and library_types.h.
_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_AS_IS, _TRANSPOSED = 0, 1
_COMPUTE_IN_F32 = 68
_ANY_ALGORITHM = -1
_NO_16_BIT_PARTIAL_SUMS = 16


class Matrix(NamedTuple):
    """A row-major matrix in GPU memory."""

    address: int
    dtype: str
    rows: int
    columns: int
    pitch: int  # From one row to the next, in elements.

    @property
    def arguments(self) -> tuple[Any, ...]:
        return c_void_p(self.address), c_int(_TYPES[self.dtype]), c_int64(self.pitch)


class Cublas:
    """A cuBLAS handle on one GPU, which multiplies matrices with sums in F32."""

    def __init__(self, context: Context) -> None:
        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except DynamicLibNotFoundError as error:
            raise SetupError(advise_install("cuBLAS")) from error
        self._library.cublasGetStatusString.restype = ctypes.c_char_p
        self._context = context
        self._lock = threading.Lock()  # The handle holds a call's stream and workspace.
        self._handle = c_void_p()
        with context.aside():
            self._call("cublasCreate_v2", byref(self._handle))
            self._call("cublasSetMathMode", self._handle, _NO_16_BIT_PARTIAL_SUMS)

    def multiply(
        self, out: Matrix, x: Matrix, w: Matrix, workspace: tuple[int, int], stream: Stream
    ) -> None:
        """Queue `out = x @ w.T`. `workspace` is an address and a size."""
        with self._lock, self._context.aside():
            self._call("cublasSetStream_v2", self._handle, c_void_p(stream))
            address, nbytes = workspace
            self._call("cublasSetWorkspace_v2", self._handle, c_void_p(address), c_size_t(nbytes))
            # cuBLAS reads by columns, so it sees each matrix transposed.
            self._call(
                "cublasGemmEx_64",
                self._handle,
                _TRANSPOSED,
                _AS_IS,
                *map(c_int64, (w.rows, x.rows, x.columns)),
                byref(c_float(1)),
                *w.arguments,
                *x.arguments,
                byref(c_float(0)),
                *out.arguments,
                _COMPUTE_IN_F32,
                _ANY_ALGORITHM,
            )

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            reason = self._library.cublasGetStatusString(status).decode()
            raise CudaError(f"{name} failed: {reason}")
