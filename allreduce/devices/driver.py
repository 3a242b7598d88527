"""The CUDA driver's errors and contexts. Importing this needs cuda-bindings."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from cuda.bindings import driver as cu

from allreduce.errors import AllreduceError


class CudaError(AllreduceError):
    """A driver call failed."""


def checked(result: tuple[Any, ...]) -> Any:
    """Return the value of a driver call, or raise its error."""
    if result[0]:
        raise_error(result[0])
    return result[-1]


def raise_error(status: int) -> NoReturn:
    code = cu.CUresult(status)
    raise CudaError(f"{code.name}: {cu.cuGetErrorString(code)[1].decode()}")


class Context:
    """A GPU's primary context, which CuPy and PyTorch use too.

    Inside `with` it is current; afterwards the caller's device is as it was.
    """

    def __init__(self, device: Any) -> None:
        self.handle = int(checked(cu.cuDevicePrimaryCtxRetain(device)))

    def __enter__(self) -> None:
        checked(cu.cuCtxPushCurrent(self.handle))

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
