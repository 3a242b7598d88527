"""The kernel of `--after-write`, which stands for the layer of a model that produces an array.

Calls that follow each other directly can overlap, which hides part of their latency.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from allreduce.arrays import Array, ceil_div
from allreduce.bench.timers import BoundCall, Clock, GpuClock

if TYPE_CHECKING:
    import cupy

_THREADS = 256
_BYTES_A_THREAD = 16

# The compiler cannot know that `zero` is 0, so it must keep the stores.
SOURCE = """
extern "C" __global__ void rewrite(unsigned char* x, size_t nbytes, unsigned zero) {
  const size_t start = (size_t{blockIdx.x} * blockDim.x + threadIdx.x) * sizeof(uint4);
  if (start + sizeof(uint4) <= nbytes) {
    uint4* const pack = reinterpret_cast<uint4*>(x + start);
    const uint4 old = *pack;
    *pack = uint4{old.x ^ zero, old.y ^ zero, old.z ^ zero, old.w ^ zero};
  } else {
    for (size_t i = start; i < nbytes; ++i) x[i] ^= zero;
  }
}
"""


def bind_writes(clock: Clock, inputs: Sequence[Sequence[Array]], apart: bool) -> list[BoundCall]:
    """Return calls that read each rank's inputs, and write the same bits back.

    They use the ranks' own streams if `apart`, or else the current ones.
    """
    import cupy

    assert isinstance(clock, GpuClock)
    return [
        _bind_write(x, own if apart else cupy.cuda.get_current_stream(x.device.id))
        for arrays, own in zip(inputs, clock.rank_streams, strict=True)
        for x in arrays
    ]


def _bind_write(x: Array, stream: "cupy.cuda.Stream") -> BoundCall:
    device = x.device
    with device:
        kernel = _rewrite().kernel  # Now, since loading it would wait for kernels that spin.
    blocks = max(1, ceil_div(x.nbytes, _THREADS * _BYTES_A_THREAD))
    arguments = np.uint64(x.data.ptr), np.uint64(x.nbytes), np.uint32(0)

    def write() -> None:
        with device:
            kernel((blocks,), (_THREADS,), arguments, stream=stream)

    return write


@functools.cache
def _rewrite() -> "cupy.RawKernel":
    import cupy

    return cupy.RawKernel(SOURCE, "rewrite")
