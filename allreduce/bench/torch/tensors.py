"""PyTorch tensors over a benchmark's arrays, on the streams of its clock."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from allreduce.arrays import PYTORCH, Array, Buffer
from allreduce.bench.context import BenchContext
from allreduce.bench.patterns import address_of
from allreduce.bench.timers import Clock
from allreduce.dtypes import dtype_name


class TensorContext(BenchContext):
    """A context whose calls are given PyTorch tensors."""

    def as_given(self, array: Array) -> torch.Tensor:
        return tensor_over(array)

    @contextlib.contextmanager
    def clock(self) -> Iterator[Clock]:
        """Open a clock whose current streams are PyTorch's too."""
        gpus = dict.fromkeys(rank.gpu.index for rank in self.ranks if rank.gpu)
        with super().clock() as clock, contextlib.ExitStack() as stack:
            for gpu in reversed(gpus):  # Each also selects its GPU, and the first must stay.
                stack.enter_context(torch.cuda.stream(current_cupy_stream(gpu)))
            yield clock


def can_use_gpu() -> bool:
    return bool(torch.cuda.is_available())


def current_cupy_stream(gpu: int) -> "torch.cuda.Stream":
    import cupy

    return torch.cuda.ExternalStream(cupy.cuda.get_current_stream(gpu).ptr, gpu)


def tensor_over(array: Array) -> torch.Tensor:
    """Return a tensor that has the memory of a contiguous NumPy or CuPy array."""
    gpu = None if isinstance(array, np.ndarray) else array.device.id
    dtype = dtype_name(array.dtype)
    if not array.size:  # It may have no address.
        device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        return torch.empty(array.shape, dtype=getattr(torch, dtype), device=device)
    return PYTORCH.wrap(Buffer(address_of(array), array.nbytes, gpu, array), array.shape, dtype)
