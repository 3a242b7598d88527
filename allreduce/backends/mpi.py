"""The backend of the mpi path. MPI only moves bytes: it has no bfloat16, and promises no order."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from allreduce._native import HostStep, Step
from allreduce.arrays import Buffer
from allreduce.backends.base import Backend, Resources
from allreduce.backends.call import CollectiveCall
from allreduce.backends.plan import Plan
from allreduce.backends.staged import StagedCollective, StagingKernels
from allreduce.bootstrap.topology import Topology
from allreduce.devices import layout
from allreduce.interrupts import made_once

if TYPE_CHECKING:
    from allreduce.devices.gpu_memory import PinnedMemory

BUFFER_BYTES = 2 << 20
_MIN_SLICE_BYTES = 16 << 10


class MpiBackend(Backend):
    """Runs a collective by moving its chunks through the bootstrap, one at a time.

    That is MPI; under torchrun it is Gloo, and in a `LocalPipeline` a copy between threads.
    """

    @staticmethod
    def supports(call: CollectiveCall, topology: Topology) -> bool:
        return call.choice.path == "mpi"

    def plan(self, call: CollectiveCall) -> Plan:
        resources = self._resources
        rank, ranks = resources.bootstrap.rank, resources.bootstrap.size
        device = resources.device_for(call.on_gpu)
        kernels = StagingKernels(call, device, layout.Call(rank=rank, ranks=ranks))
        carrier = _MpiCarrier(resources, self._buffers, call.on_gpu)
        slice_bytes = self._buffers.nbytes // ranks
        steps = StagedCollective(call, kernels, "twoshot").steps([carrier], slice_bytes)
        return Plan(
            # The next call may be on the CPU, and would overwrite the buffers at once.
            [*steps, *carrier.finish_kernels()],
            kernels.parameter,
            header=call.header(),
            blocks_host=True,
            host_counted_bytes=call.nbytes,
        )

    @made_once
    def _buffers(self) -> "_MpiBuffers":
        return _MpiBuffers(self._resources)


class _MpiBuffers:
    """An outgoing and an incoming buffer in host memory. MPI never sees a caller's array."""

    def __init__(self, resources: Resources) -> None:
        self._gpu = resources.gpu
        self.nbytes = max(BUFFER_BYTES, resources.bootstrap.size * _MIN_SLICE_BYTES)
        self.memory = resources.cpu.allocate(2 * self.nbytes)
        self.memory.stop_exporting()
        both = np.asarray(Buffer(self.memory.address, 2 * self.nbytes, None, self.memory)).data
        self.outgoing, self.incoming = both[: self.nbytes], both[self.nbytes :]

    @made_once
    def pinned(self) -> "PinnedMemory":
        assert self._gpu is not None
        return self._gpu.pin(self.memory, 2 * self.nbytes)


class _MpiCarrier:
    """Exchanges the buffers' bytes on the host, once the kernels that fill them have ended."""

    stream = 0

    def __init__(self, resources: Resources, buffers: _MpiBuffers, on_gpu: bool) -> None:
        self.outgoing = (buffers.pinned if on_gpu else buffers.memory).address
        self.incoming = self.outgoing + buffers.nbytes
        self._bootstrap, self._buffers = resources.bootstrap, buffers
        self._finish_stream = resources.finish_stream if on_gpu else None

    def all_to_all(self, slice_bytes: int) -> Iterator[Step]:
        end = self._bootstrap.size * slice_bytes
        outgoing, incoming = self._buffers.outgoing[:end], self._buffers.incoming[:end]
        return self._exchange(self._bootstrap.all_to_all, outgoing, incoming)

    def allgather(self, slice_bytes: int) -> Iterator[Step]:
        end = self._bootstrap.size * slice_bytes
        return self._exchange(self._bootstrap.allgather_slices, self._buffers.outgoing[:end])

    def broadcast(self, nbytes: int, root: int) -> Iterator[Step]:
        return self._exchange(self._bootstrap.broadcast, self._buffers.outgoing[:nbytes], root)

    def finish_kernels(self) -> Iterator[Step]:
        if finish_stream := self._finish_stream:
            yield HostStep(lambda _, stream: finish_stream(stream))

    def _exchange(self, method: Callable[..., None], *arguments: object) -> Iterator[Step]:
        yield from self.finish_kernels()
        yield HostStep(lambda *_: method(*arguments))
