"""Where a rank's arrays lie: in NumPy, or in CuPy on a stream of the model's own."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from allreduce.arrays import CUPY, Buffer
from allreduce.dtypes import numpy_dtype
from allreduce.ops.view import Shape

_MAX_SPARE_BYTES = 256 << 20


class OnCpu:
    def current(self) -> contextlib.AbstractContextManager[object]:
        """All other methods, and all ops, must be called inside this."""
        return contextlib.nullcontext()

    def total_bytes(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def zeros(self, shape: Shape, dtype: str) -> Any:
        return np.zeros(shape, numpy_dtype(dtype))

    def window(self, shape: Shape, dtype: str) -> tuple[Any, Any]:
        """Return the same memory as a NumPy array, and as one for ops."""
        array = self.zeros(shape, dtype)
        return array, array

    def upload(self, array: Any) -> Any:
        return array

    def download(self, array: Any) -> Any:
        return array

    def finish(self) -> None:
        """Wait for the ops so far."""

    def trim(self) -> None:
        """Give back memory that arrays no longer use, if it is much."""


class OnGpu(OnCpu):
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

    def zeros(self, shape: Shape, dtype: str) -> Any:
        return self._cupy.zeros(shape, numpy_dtype(dtype))

    def window(self, shape: Shape, dtype: str) -> tuple[Any, Any]:
        count = math.prod(shape)
        pinned = self._cupy.cuda.alloc_pinned_memory(count * numpy_dtype(dtype).itemsize)
        host = np.frombuffer(pinned, numpy_dtype(dtype), count).reshape(shape)
        return host, CUPY.wrap(Buffer(pinned.ptr, host.nbytes, self._index, pinned), shape, dtype)

    def upload(self, array: Any) -> Any:
        uploaded = self._cupy.empty(array.shape, array.dtype)
        uploaded.set(array)  # Unlike `asarray`, it leaves no pinned copy in a pool.
        return uploaded

    def download(self, array: Any) -> Any:
        return array.get()

    def finish(self) -> None:
        self._stream.synchronize()

    def trim(self) -> None:
        pool = self._cupy.get_default_memory_pool()
        if pool.free_bytes() > _MAX_SPARE_BYTES:
            pool.free_all_blocks(self._stream)


Place = OnCpu | OnGpu


def place_for(device: int | str) -> Place:
    return OnGpu(device) if isinstance(device, int) else OnCpu()
