"""The device that holds a rank's weights and KV cache: NumPy's memory, or a GPU through CuPy.

`allreduce.devices` deals in addresses and kernels. A model needs arrays that it can pass to ops,
and a stream of its own, which is all that this adds.
"""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from allreduce.arrays import CUPY, Array, Buffer, HostArray
from allreduce.dtypes import numpy_dtype
from allreduce.ops.view import Shape

_MAX_SPARE_BYTES = 256 << 20  # That CuPy's pool may keep after a prompt.


class ModelDevice(Protocol):
    """Makes a model's arrays, and moves data between them and the host."""

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Make the device and its stream current. All other methods, and all ops, need that."""

    def total_bytes(self) -> int: ...

    def zeros(self, shape: Shape, dtype: str) -> Array: ...

    def pinned(self, shape: Shape, dtype: str) -> tuple[HostArray, Array]:
        """Allocate memory that the host and ops both reach, and return an array for each."""

    def upload(self, array: HostArray) -> Array: ...

    def download(self, array: Array) -> HostArray: ...

    def synchronize(self) -> None:
        """Wait for the ops so far."""

    def empty_cache(self) -> None:
        """Give back the memory of freed arrays, if it is much."""


def open_device(device: int | str) -> ModelDevice:
    """Return the device for a pipeline's `device`: a GPU's index, or "cpu"."""
    return CupyDevice(device) if isinstance(device, int) else NumpyDevice()


class NumpyDevice:
    """The CPU, on which nothing needs to be copied or waited for."""

    def current(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def total_bytes(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def zeros(self, shape: Shape, dtype: str) -> Array:
        return np.zeros(shape, numpy_dtype(dtype))

    def pinned(self, shape: Shape, dtype: str) -> tuple[HostArray, Array]:
        array = self.zeros(shape, dtype)
        return array, array

    def upload(self, array: HostArray) -> Array:
        return array

    def download(self, array: Array) -> HostArray:
        return np.asarray(array)

    def synchronize(self) -> None:
        pass

    def empty_cache(self) -> None:
        pass


class CupyDevice:
    """A GPU, with a stream of the model's own."""

    def __init__(self, index: int) -> None:
        import cupy

        self._cupy, self._index = cupy, index
        with cupy.cuda.Device(index):
            self._stream = cupy.cuda.Stream(non_blocking=True)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with self._cupy.cuda.Device(self._index), self._stream:
            yield

    def total_bytes(self) -> int:
        return int(self._cupy.cuda.runtime.memGetInfo()[1])

    def zeros(self, shape: Shape, dtype: str) -> Array:
        return self._cupy.zeros(shape, numpy_dtype(dtype))

    def pinned(self, shape: Shape, dtype: str) -> tuple[HostArray, Array]:
        count = math.prod(shape)
        pinned = self._cupy.cuda.alloc_pinned_memory(count * numpy_dtype(dtype).itemsize)
        host = np.frombuffer(pinned, numpy_dtype(dtype), count).reshape(shape)
        return host, CUPY.wrap(Buffer(pinned.ptr, host.nbytes, self._index, pinned), shape, dtype)

    def upload(self, array: HostArray) -> Array:
        uploaded = self._cupy.empty(array.shape, array.dtype)
        uploaded.set(array)  # Unlike `asarray`, it leaves no pinned copy in a pool.
        return uploaded

    def download(self, array: Array) -> HostArray:
        return np.asarray(array.get())

    def synchronize(self) -> None:
        self._stream.synchronize()

    def empty_cache(self) -> None:
        pool = self._cupy.get_default_memory_pool()
        if pool.free_bytes() > _MAX_SPARE_BYTES:
            pool.free_all_blocks(self._stream)
