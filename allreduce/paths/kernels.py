"""Our own paths: one-shot, two-shot and ring, each a single kernel of `csrc/collectives/`."""

from allreduce.arrays import ArrayInfo
from allreduce.devices import layout
from allreduce.devices.base import KernelSpec, describe_array
from allreduce.group.signatures import make_header
from allreduce.paths.tiling import choose_tiling
from allreduce.transport.heap import SymmetricHeap
from allreduce.transport.workspace import Workspace


class KernelPlan:
    def __init__(
        self, array: ArrayInfo, op: str, path: str, workspace: Workspace, heap: SymmetricHeap
    ) -> None:
        device, geometry = workspace.device, workspace.geometry
        tiling = choose_tiling(path, array.nbytes, device, geometry)
        self.header = make_header(
            "allreduce",
            count=array.count,
            dtype=array.dtype,
            op=op,
            path=path,
            on_gpu=array.gpu is not None,
            channels=tiling.grid.teams,
        )
        self._call = call = workspace.new_call()
        call.header = layout.Header.from_buffer_copy(self.header)
        call.rounds, call.slice_packs = tiling.rounds, tiling.slice_packs
        describe_array(call, array)
        self._array = call.array

        dense = array.contiguous and array.misalignment % device.pack_bytes == 0
        self._heap = heap if dense and tiling.kernel == "twoshot_flagged" else None
        self._nbytes = array.nbytes
        spec = KernelSpec(tiling.kernel, array.dtype, op, geometry.ranks, dense)
        self.launch = device.prepare(spec, tiling.grid, call)

    def aim(self, address: int) -> None:
        """Point the next launch at the array at `address`."""
        self._array.base = address
        if self._heap is not None:
            location, twins = self._heap.locate(address, self._nbytes) or (0, [])
            self._call.header.location = location
            self._call.peer_arrays[: len(twins)] = twins
