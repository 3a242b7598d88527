"""The mpi path. MPI has no bfloat16 and promises no order, so it moves bytes and we add them:
the ranks swap slices, each reduces its own in rank order, and all gather the results.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from allreduce.arrays import ArrayInfo
from allreduce.devices.cpu import Cpu
from allreduce.group.mpi import Group
from allreduce.group.signatures import make_header
from allreduce.paths.staging import Stager, sliced_chunks

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu, PinnedMemory

BUFFER_BYTES = 2 << 20


class MpiBuffers:
    """An outgoing and an incoming buffer. MPI never sees a caller's array."""

    def __init__(self, cpu: Cpu, gpu: "Gpu | None") -> None:
        self._gpu = gpu
        self._memory = cpu.allocate(2 * BUFFER_BYTES)
        self._memory.stop_exporting()
        self.outgoing_address = self._memory.address
        self.incoming_address = self._memory.address + BUFFER_BYTES
        both = memoryview((ctypes.c_uint8 * (2 * BUFFER_BYTES)).from_address(self._memory.address))
        self.outgoing, self.incoming = both.cast("B")[:BUFFER_BYTES], both.cast("B")[BUFFER_BYTES:]

    @functools.cached_property
    def pinned_outgoing(self) -> "PinnedMemory":
        assert self._gpu is not None
        return self._gpu.pin(self._memory, self.outgoing_address, BUFFER_BYTES)


class MpiPlan:
    def __init__(
        self,
        array: ArrayInfo,
        op: str,
        group: Group,
        cpu: Cpu,
        gpu: "Gpu | None",
        buffers: MpiBuffers,
        finish_stream: Callable[[int], None],
    ) -> None:
        """`gpu` is given for a GPU array; `finish_stream` blocks until a stream of it is idle."""
        self.header = make_header(
            "allreduce", count=array.count, dtype=array.dtype, op=op, path="mpi", on_gpu=bool(gpu)
        )
        self._nbytes = array.nbytes
        self._group = group
        self._buffers = buffers
        self._finish_stream = finish_stream if gpu else None
        self._staged = buffers.pinned_outgoing.address if gpu else buffers.outgoing_address
        self._stage = Stager(gpu or cpu, "stage", array, op, group.size)
        self._fold = Stager(cpu, "fold", array, op, group.size)
        self._unstage = Stager(gpu or cpu, "unstage", array, op, group.size)

    def run(self, address: int, stream: int) -> None:
        ranks = self._group.size
        for offset, slice_bytes in sliced_chunks(self._nbytes, BUFFER_BYTES, ranks):
            self._stage(stream, address, offset, self._staged, ranks * slice_bytes)
            self._finish(stream)
            self._reduce_outgoing(slice_bytes)
            self._unstage(stream, address, offset, self._staged, ranks * slice_bytes)
        # The next call may be on the CPU, and would overwrite the buffer at once.
        self._finish(stream)

    def _reduce_outgoing(self, slice_bytes: int) -> None:
        group, buffers = self._group, self._buffers
        outgoing = buffers.outgoing[: group.size * slice_bytes]
        incoming = buffers.incoming[: group.size * slice_bytes]
        group.complete(group.comm.Ialltoall(outgoing, incoming), "an mpi call", buffers)
        self._fold(0, 0, 0, buffers.incoming_address, slice_bytes)
        gather = group.comm.Iallgather(incoming[:slice_bytes], outgoing)
        group.complete(gather, "an mpi call", buffers)

    def _finish(self, stream: int) -> None:
        if self._finish_stream:
            self._finish_stream(stream)
