"""The local kernels of the nccl and mpi paths, whose libraries move only dense buffers."""

from collections.abc import Iterator

from allreduce.arrays import ArrayInfo
from allreduce.devices import layout
from allreduce.devices.base import Device, Grid, KernelSpec, describe_array

# Staged lengths are padded to whole packs, on either kind of device.
UNIT_BYTES = max(layout.CPU_PACK_BYTES, layout.GPU_PACK_BYTES)
_MOST_BLOCKS = 256


class Stager:
    """One of the kernels of `staging.h`, ready for one form of array."""

    def __init__(self, device: Device, kernel: str, array: ArrayInfo, op: str, ranks: int) -> None:
        self._call = layout.Call(ranks=ranks)
        describe_array(self._call, array)
        # Kernels that only copy or widen serve every op.
        spec = KernelSpec(kernel, array.dtype, "sum" if kernel in _COPIES else op)
        blocks = array.nbytes // (device.pack_bytes * device.team_size(kernel)) + 1
        self._launch = device.prepare(spec, Grid(min(blocks, _MOST_BLOCKS), 1), self._call)

    def __call__(self, stream: int, address: int, offset: int, buffer: int, nbytes: int) -> None:
        """Work on `nbytes` bytes, padded, at `offset` in the array at `address` and in `buffer`."""
        call = self._call
        call.array.base, call.offset = address, offset
        call.buffer, call.bytes = buffer, padded(nbytes)
        self._launch(stream)


_COPIES = ("stage", "stage_wide", "unstage")


def padded(nbytes: int) -> int:
    return -(-nbytes // UNIT_BYTES) * UNIT_BYTES


def chunks(nbytes: int, most: int) -> Iterator[tuple[int, int]]:
    """Yield the offset and the length of each chunk."""
    for offset in range(0, nbytes, most):
        yield offset, min(most, nbytes - offset)


def sliced_chunks(nbytes: int, buffer_bytes: int, ranks: int) -> Iterator[tuple[int, int]]:
    """Yield the offset of each chunk that fits a buffer, and the length of its `ranks` slices."""
    for offset, length in chunks(nbytes, buffer_bytes // (ranks * UNIT_BYTES) * ranks * UNIT_BYTES):
        yield offset, padded(-(-length // ranks))
