"""Makes arrays for warm calls, which run no Python."""

import functools
import sys
from collections.abc import Callable

import numpy as np

from allreduce.arrays import CUPY, NUMPY, Array, DeviceLike, Library, dtype_of
from allreduce.ops.view import TensorView

Allocator = Callable[[], Array]


def allocator(view: TensorView, library: Library, device: DeviceLike) -> Allocator:
    """Return `library.empty` for a dense view, as a function that has no Python frame.

    The device must be current when that is called.
    """
    dtype = dtype_of(library, view.dtype)
    if library is NUMPY:
        return functools.partial(np.empty, view.shape, dtype)
    if library is CUPY:
        return functools.partial(sys.modules["cupy"].ndarray, view.shape, dtype)
    return functools.partial(sys.modules["torch"].empty, view.shape, dtype=dtype, device=device)
