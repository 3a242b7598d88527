"""The CUDA driver's errors and contexts. Importing this needs cuda-bindings."""

import contextlib
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from allreduce.errors import AllreduceError


class CudaError(AllreduceError):
    """A driver call failed."""


def checked(result: tuple[Any, ...]) -> Any:
    """Return the value of a driver call, or raise its error."""
    if result[0]:
        name, meaning = cu.cuGetErrorName(result[0])[1], cu.cuGetErrorString(result[0])[1]
        raise CudaError(f"{name.decode()}: {meaning.decode()}")
    return result[-1]


class Context:
    """A GPU's primary context, which CuPy and PyTorch use too.

    Inside `with` it is current; afterwards the caller's device is as it was.
    """

    def __init__(self, device: Any) -> None:
        self._handle = checked(cu.cuDevicePrimaryCtxRetain(device))

    def __enter__(self) -> None:
        checked(cu.cuCtxPushCurrent(self._handle))

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Like `with`, for work that must neither join nor spoil a graph being captured."""
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self:
            previous = checked(cu.cuThreadExchangeStreamCaptureMode(relaxed))
            try:
                yield
            finally:
                cu.cuThreadExchangeStreamCaptureMode(previous)
