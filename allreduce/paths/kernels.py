"""Our own paths, one-shot, two-shot and ring, as a single kernel of `csrc/collectives/`."""

from collections.abc import Sequence

from allreduce.devices import layout
from allreduce.paths.steps import Steps, WaitingKernel
from allreduce.paths.task import Task
from allreduce.paths.tiling import choose_tiling
from allreduce.transport.heap import SymmetricHeap
from allreduce.transport.workspace import Workspace


class KernelPlan:
    def __init__(
        self, task: Task, path: str, workspace: Workspace, heap: SymmetricHeap | None
    ) -> None:
        device, geometry = workspace.device, workspace.geometry
        tiling = choose_tiling(task, path, device, geometry)
        self.header = task.header(path, channels=tiling.grid.teams)
        parameter = task.parameter(workspace.new_call(), task.coding(device.pack_bytes))
        self._call = call = parameter.call
        call.header = layout.Header.from_buffer_copy(self.header)
        call.rounds, call.slice_units = tiling.rounds, tiling.slice_units

        array = task.arrays[0]
        is_dense = (
            task.collective in ("allreduce", "broadcast")
            and task.wire == "exact"
            and array.contiguous
            and array.misalignment % device.pack_bytes == 0
        )
        spec = task.spec(tiling.kernel, "dense" if is_dense else parameter.view)._replace(
            collective="allreduce" if task.is_list else task.collective,
            ranks=geometry.ranks,
            pinned=geometry.is_pinned,
        )
        self.launch = device.prepare(spec, tiling.grid, call)
        self._parameter = parameter
        self._heap = heap if is_dense and tiling.kernel == "twoshot_flagged" else None
        self._nbytes = array.nbytes
        self._context = device.context

    def aim(self, addresses: Sequence[int]) -> None:
        """Point the next launch at these arrays."""
        self._parameter.aim(addresses)
        if self._heap is None:
            return
        location, twins = self._heap.locate(addresses[0], self._nbytes) or (0, [])
        self._call.header.location = location
        self._call.peer_arrays[: len(twins)] = twins

    def steps(self, addresses: Sequence[int], stream: int, alike: bool) -> Steps:
        self.aim(addresses)
        yield WaitingKernel(self.launch, stream, self._context)
