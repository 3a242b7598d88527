"""The mpi path. MPI has no bfloat16 and promises no order, so it only moves bytes."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from allreduce.arrays import Buffer
from allreduce.backends.staged import ROUTES, Relay, Staging, route_of
from allreduce.backends.steps import Steps
from allreduce.backends.task import Task
from allreduce.bootstrap.base import Bootstrap
from allreduce.devices import layout
from allreduce.devices.cpu import Cpu
from allreduce.fault.flight_recorder import Turn
from allreduce.interrupts import uninterrupted

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu
    from allreduce.devices.gpu_memory import PinnedMemory

BUFFER_BYTES = 2 << 20
_SMALLEST_SLICE_BYTES = 16 << 10


class MpiBuffers:
    """An outgoing and an incoming buffer. MPI never sees a caller's array."""

    def __init__(self, cpu: Cpu, gpu: "Gpu | None", ranks: int) -> None:
        self._gpu = gpu
        self.nbytes = max(BUFFER_BYTES, ranks * _SMALLEST_SLICE_BYTES)
        self.memory = cpu.allocate(2 * self.nbytes)
        self.memory.stop_exporting()
        both = np.asarray(Buffer(self.memory.address, 2 * self.nbytes, None, self.memory)).data
        self.outgoing, self.incoming = both[: self.nbytes], both[self.nbytes :]

    @functools.cached_property
    def pinned(self) -> "PinnedMemory":
        assert self._gpu is not None
        return uninterrupted(self._gpu.pin, self.memory, 2 * self.nbytes)


class MpiPlan:
    """It is its own lane. Its exchanges block, so it has no steps for others to take."""

    def __init__(
        self,
        task: Task,
        bootstrap: Bootstrap,
        device: "Cpu | Gpu",
        buffers: MpiBuffers,
        finish_stream: Callable[[int], None],
    ) -> None:
        """`finish_stream` blocks until a GPU stream is idle."""
        self.header = task.header("mpi")
        self.stream = 0
        self.outgoing = (buffers.pinned if task.on_gpu else buffers.memory).address
        self.incoming = self.outgoing + buffers.nbytes
        self._bootstrap = bootstrap
        self._buffers = buffers
        self._finish_stream = finish_stream if task.on_gpu else None
        route = route_of(task)
        template = layout.Call(rank=bootstrap.rank, ranks=bootstrap.size)
        self._staging = Staging(task, device, template, ROUTES[route].kernels)
        self._relay = Relay(task, route, self._staging, bootstrap.rank, bootstrap.size)

    def steps(self, addresses: Sequence[int], stream: int, turn: Turn) -> Steps:
        self.stream = stream
        self._staging.set_pointers(addresses)
        yield from self._relay.steps([self], self._buffers.nbytes // self._bootstrap.size)
        # The next call may be on the CPU, and would overwrite the buffers at once.
        self._finish_kernels()

    def all_to_all(self, slice_bytes: int) -> Steps:
        self._finish_kernels()
        buffers, end = self._buffers, self._bootstrap.size * slice_bytes
        self._bootstrap.all_to_all(buffers.outgoing[:end], buffers.incoming[:end])
        yield from ()

    def gather(self, slice_bytes: int) -> Steps:
        self._finish_kernels()
        end = self._bootstrap.size * slice_bytes
        self._bootstrap.allgather_slices(self._buffers.outgoing[:end])
        yield from ()

    def broadcast(self, nbytes: int, root: int) -> Steps:
        self._finish_kernels()
        self._bootstrap.broadcast(self._buffers.outgoing[:nbytes], root)
        yield from ()

    def _finish_kernels(self) -> None:
        if self._finish_stream:
            self._finish_stream(self.stream)
