"""Our own paths, one-shot, two-shot and ring, as a single kernel of `csrc/collectives/`."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

from allreduce.backends.rmsnorm import Norm
from allreduce.backends.steps import Steps, WaitingKernel
from allreduce.backends.task import Task
from allreduce.backends.tiling import Gating, choose_tiling, needs_entry_barrier
from allreduce.devices import layout
from allreduce.devices.base import Grid, KernelSpec
from allreduce.devices.parameter import Parameter
from allreduce.fault.flight_recorder import Turn
from allreduce.transport.symmetric import SymmetricHeap
from allreduce.transport.workspace import Workspace

if TYPE_CHECKING:
    from allreduce.devices.cuda import GpuLaunch


class KernelPlan:
    def __init__(
        self,
        task: Task,
        path: str,
        workspace: Workspace,
        heap: SymmetricHeap | None,
        gating: Gating = "never",
        norm: Norm | None = None,
    ) -> None:
        """If the kernel can also do the `norm`, it `has_norm`, and takes all of its arrays."""
        device, geometry = workspace.device, workspace.geometry
        tiling = choose_tiling(task, path, device, geometry)
        self.header = task.header(path, channels=tiling.grid.thread_groups)
        norm = norm if norm and norm.can_join(tiling) else None
        self.has_norm = norm is not None
        if norm:
            parameter = norm.parameter(workspace.new_call())
        else:
            parameter = task.parameter(workspace.new_call(), task.coding(device.pack_bytes))
        self.call = call = parameter.call
        call.header = layout.Header.from_buffer_copy(self.header)
        call.bytes = task.nbytes
        call.rounds, call.slice_units = tiling.rounds, tiling.slice_units

        array = task.arrays[0]
        is_dense = (
            task.collective in ("allreduce", "broadcast")
            and task.wire == "exact"
            and array.contiguous
            and array.misalignment % device.pack_bytes == 0
        )
        view = parameter.view
        if is_dense:
            view = "ragged" if array.nbytes % device.pack_bytes else "dense"
        spec = task.spec(tiling.kernel, view)._replace(
            collective="allreduce" if task.is_list else task.collective,
            ranks=geometry.ranks,
            pinned=geometry.is_pinned,
        )
        self.launch = device.prepare(
            norm.after(spec, parameter) if norm else spec, tiling.grid, call
        )
        if needs_entry_barrier(tiling, gating):
            call.token = layout.Phase.entry
            entry_barrier = KernelSpec("barrier", ranks=geometry.ranks, pinned=geometry.is_pinned)
            cast("GpuLaunch", self.launch).follow(
                cast("GpuLaunch", device.prepare(entry_barrier, Grid(1, 1), call))
            )
        self._context = device.context
        # Points the next launch at the arrays at some addresses.
        self.set_pointers: Callable[[Sequence[int]], None] = parameter.set_pointers
        if heap and is_dense and tiling.kernel == "twoshot_simple":
            self.set_pointers = functools.partial(_aim_in_heap, parameter, heap, array.nbytes)

    def steps(self, addresses: Sequence[int], stream: int, turn: Turn) -> Steps:
        self.set_pointers(addresses)
        self.call.number = turn.number
        yield WaitingKernel(self.launch, stream, self._context)


def _aim_in_heap(
    parameter: Parameter, heap: SymmetricHeap, nbytes: int, addresses: Sequence[int]
) -> None:
    parameter.set_pointers(addresses)
    location, twins = heap.locate(addresses[0], nbytes) or (0, [])
    parameter.call.header.location = location
    parameter.call.peer_arrays[: len(twins)] = twins
