"""The mpi path. MPI has no bfloat16 and promises no order, so it only moves bytes."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from allreduce.arrays import Buffer
from allreduce.devices import layout
from allreduce.devices.cpu import Cpu
from allreduce.group.base import Group
from allreduce.group.ledger import Turn
from allreduce.interrupts import uninterrupted
from allreduce.paths.relay import ROUTES, Relay, route_of
from allreduce.paths.staging import Staging
from allreduce.paths.steps import Steps
from allreduce.paths.task import Task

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
        group: Group,
        device: "Cpu | Gpu",
        buffers: MpiBuffers,
        finish_stream: Callable[[int], None],
    ) -> None:
        """`finish_stream` blocks until a GPU stream is idle."""
        self.header = task.header("mpi")
        self.stream = 0
        self.outgoing = (buffers.pinned if task.on_gpu else buffers.memory).address
        self.incoming = self.outgoing + buffers.nbytes
        self._group = group
        self._buffers = buffers
        self._finish_stream = finish_stream if task.on_gpu else None
        route = route_of(task)
        template = layout.Call(rank=group.rank, ranks=group.size)
        self._staging = Staging(task, device, template, ROUTES[route].kernels)
        self._relay = Relay(task, route, self._staging, group.rank, group.size)

    def steps(self, addresses: Sequence[int], stream: int, turn: Turn) -> Steps:
        self.stream = stream
        self._staging.aim(addresses)
        yield from self._relay.steps([self], self._buffers.nbytes // self._group.size)
        # The next call may be on the CPU, and would overwrite the buffers at once.
        self._finish_kernels()

    def swap(self, slice_bytes: int) -> Steps:
        self._finish_kernels()
        buffers, end = self._buffers, self._group.size * slice_bytes
        self._group.swap_slices(buffers.outgoing[:end], buffers.incoming[:end])
        yield from ()

    def gather(self, slice_bytes: int) -> Steps:
        self._finish_kernels()
        end = self._group.size * slice_bytes
        self._group.gather_slices(self._buffers.outgoing[:end])
        yield from ()

    def spread(self, nbytes: int, root: int) -> Steps:
        self._finish_kernels()
        self._group.spread(self._buffers.outgoing[:nbytes], root)
        yield from ()

    def _finish_kernels(self) -> None:
        if self._finish_stream:
            self._finish_stream(self.stream)
