"""The CUDA driver's errors, events and contexts. Importing this needs cuda-bindings."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from allreduce.errors import AllreduceError


class CudaError(AllreduceError):
    """A driver call failed."""


def checked(result: tuple[Any, ...]) -> Any:
    """Return the value of a driver call, or raise its error."""
    require_success(result[0])
    return result[-1]


def require_success(status: int) -> None:
    if status:
        code = cu.CUresult(status)
        message = f"{code.name}: {cu.cuGetErrorString(code)[1].decode()}"
        if code == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            is_unknown, free, total = cu.cuMemGetInfo()  # It needs a context.
            message += "" if is_unknown else f"; the GPU has {free:,} of {total:,} bytes free"
        raise CudaError(message)


def is_ready(result: tuple[Any, ...]) -> bool:
    """Return the answer of a query."""
    if result[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
        return False
    checked(result)
    return True


def new_event() -> Any:
    return checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


def has_passed(event: Any) -> bool:
    return is_ready(cu.cuEventQuery(event))


def device_of(stream: int) -> int:
    """A default stream is that of the current context."""
    checked(cu.cuCtxPushCurrent(checked(cu.cuStreamGetCtx(stream))))
    try:
        return int(checked(cu.cuCtxGetDevice()))
    finally:
        cu.cuCtxPopCurrent()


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

    def release_with(self, owner: object, release: Callable[[Any], Any], item: Any) -> None:
        """Call `release(item)` when `owner` is collected."""

        def run() -> None:
            with self.aside():
                release(item)

        weakref.finalize(owner, run).atexit = False
