"""The CUDA driver's errors and contexts. Importing this needs cuda-bindings."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from allreduce.arrays import Stream
from allreduce.errors import AllreduceError
from allreduce.interrupts import Scope, state

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class CudaError(AllreduceError):
    """A driver call failed."""


def checked(result: tuple[Any, ...]) -> Any:
    """Return the value of a driver call, or raise its error."""
    require_success(result[0])
    return result[-1]


def require_success(status: int) -> None:
    """Raise the error of a driver call, ours or the native executor's."""
    if status:
        code = cu.CUresult(status)
        message = f"{code.name}: {cu.cuGetErrorString(code)[1].decode()}"
        if code == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            is_unknown, free, total = cu.cuMemGetInfo()  # It needs a context.
            message += "" if is_unknown else f"; the GPU has {free:,} of {total:,} bytes free"
        raise CudaError(message)


def device_of(stream: Stream) -> int:
    """Return the index of a stream's GPU. A default stream is that of the current context."""
    with _RelaxedScope(checked(cu.cuStreamGetCtx(stream))):
        return int(checked(cu.cuCtxGetDevice()))


def primary_context(gpu: int) -> "Context":
    return Context(checked(cu.cuDeviceGet(gpu)))


class Context(Scope):
    """A GPU's primary context, which CuPy and PyTorch use too.

    Inside `with` it is current; afterwards the caller's device is as it was.
    """

    def __init__(self, device: cu.CUdevice) -> None:
        self.handle = int(checked(cu.cuDevicePrimaryCtxRetain(device)))

    def __enter__(self) -> None:
        callers = cu.cuCtxGetCurrent()[1]
        state.undos.append(functools.partial(cu.cuCtxSetCurrent, callers))
        if int(callers) != self.handle:
            checked(cu.cuCtxSetCurrent(self.handle))

    def aside(self) -> "_RelaxedScope":
        """Return a scope like `with`, for work that must neither join nor spoil a capture."""
        return _RelaxedScope(self.handle)

    def release_with(self, owner: object, release: Callable[[Any], Any], item: Any) -> None:
        """Call `release(item)` when `owner` is collected."""

        def run() -> None:
            with self.aside():
                release(item)

        weakref.finalize(owner, run).atexit = False


class _RelaxedScope(Scope):
    """Makes a context current, and relaxes the thread's capture mode, for a `with` block."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._callers_context = cu.cuCtxGetCurrent()[1]
        self._exchanges: list[tuple[Any, Any]] = []

    def __enter__(self) -> None:
        state.undos.append(self._undo)
        checked(cu.cuCtxSetCurrent(self._context))
        # In one step, so that no interrupt can lose the caller's mode.
        self._exchanges.extend(map(cu.cuThreadExchangeStreamCaptureMode, [_RELAXED]))
        checked(self._exchanges[0])

    def _undo(self) -> None:
        for status, callers_mode in self._exchanges:
            if not status:
                cu.cuThreadExchangeStreamCaptureMode(callers_mode)
        cu.cuCtxSetCurrent(self._callers_context)
