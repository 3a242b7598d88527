"""The backend of the mpi path. MPI only moves bytes: it has no bfloat16, and promises no order."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from allreduce._native import Exchange, ExchangeStep, HostStep, Step
from allreduce.arrays import Buffer
from allreduce.backends.base import Backend, Resources
from allreduce.backends.call import CollectiveCall
from allreduce.backends.plan import Plan, Steps
from allreduce.backends.staged import StagedCollective, StagingKernels, staged_exchange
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
        if call.row.is_exchange:
            agreement = ExchangeStep(carrier.agree_on_turns)
            steps: Steps = [agreement, *staged_exchange(call, kernels, carrier, slice_bytes)]
        else:
            steps = StagedCollective(call, kernels, "twoshot").steps([carrier], slice_bytes)
        return Plan(
            # The next call may be on the CPU, and would overwrite the buffers at once.
            [*steps, *carrier.finish_kernels()],
            kernels.parameter,
            call.source_and_target if call.row.is_exchange else None,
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
    takes_arrays = False

    def __init__(self, resources: Resources, buffers: _MpiBuffers, on_gpu: bool) -> None:
        self._pack_bytes = resources.device_for(on_gpu).pack_bytes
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

    def gather(self, slice_bytes: int, root: int) -> Iterator[Step]:
        rank, source, target = self._bootstrap.rank, self._buffers.outgoing, self._buffers.incoming
        sent, received = ([range(0)] * self._bootstrap.size for _ in range(2))
        if rank == root:
            received = self._slices([slice_bytes] * len(sent), 0, slice_bytes)
            source, target = target, source
        else:
            sent[root] = range(rank * slice_bytes, (rank + 1) * slice_bytes)
        return self._exchange(self._bootstrap.all_to_all_v, source, target, sent, received)

    def exchange(self, slice_bytes: int, from_array: bool, to_array: bool) -> Iterator[Step]:
        def move(exchange: Exchange, offset: int) -> None:
            sent, received = (
                self._slices(segments, offset * self._pack_bytes, slice_bytes)
                for segments in (exchange.sent_bytes, exchange.received_bytes)
            )
            buffers = self._buffers
            self._bootstrap.all_to_all_v(buffers.outgoing, buffers.incoming, sent, received)

        yield from self.finish_kernels()
        yield ExchangeStep(move)

    def agree_on_turns(self, exchange: Exchange, offset: int) -> None:
        """Each turn is a collective of MPI, so all ranks take as many as the longest pair needs."""
        longest = np.full(self._bootstrap.size, exchange.longest_units)
        self._bootstrap.allgather_slices(longest.view(np.uint8).data)
        exchange.longest_units = int(longest.max())

    def broadcast(self, nbytes: int, root: int) -> Iterator[Step]:
        return self._exchange(self._bootstrap.broadcast, self._buffers.outgoing[:nbytes], root)

    def finish_kernels(self) -> Iterator[Step]:
        if finish_stream := self._finish_stream:
            yield HostStep(lambda _, stream: finish_stream(stream))

    def _slices(self, segments: Sequence[int], done: int, slice_bytes: int) -> list[range]:
        """Return what the peers' slices of a buffer hold of segments of these sizes."""
        sizes = [min(max(nbytes - done, 0), slice_bytes) for nbytes in segments]
        sizes[self._bootstrap.rank] = 0
        return [range(rank * slice_bytes, rank * slice_bytes + n) for rank, n in enumerate(sizes)]

    def _exchange(self, method: Callable[..., None], *arguments: object) -> Iterator[Step]:
        yield from self.finish_kernels()
        yield HostStep(lambda *_: method(*arguments))
