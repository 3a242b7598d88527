"""The backend of our own paths, one-shot, two-shot and ring: one kernel of `csrc/collectives/`."""

from typing import cast

from allreduce._native import GpuLaunch, LaunchKernel
from allreduce.backends import rmsnorm
from allreduce.backends.base import Backend
from allreduce.backends.call import CollectiveCall
from allreduce.backends.plan import Plan
from allreduce.backends.tiling import choose_tiling, needs_entry_barrier
from allreduce.bootstrap.topology import Topology
from allreduce.devices import layout
from allreduce.devices.base import LL_KERNELS, Grid, KernelSpec


class KernelBackend(Backend):
    """Runs a collective as a single kernel, which talks to its peers through a transport."""

    @staticmethod
    def supports(call: CollectiveCall, topology: Topology) -> bool:
        choice = call.choice
        return choice.path in call.row.algorithms and not choice.copy_engines

    def plan(self, call: CollectiveCall) -> Plan:
        transports, transport = self._resources.transports, call.choice.transport or ""
        workspace = transports.workspaces[transport]
        device, geometry = workspace.device, workspace.geometry
        tiling = choose_tiling(call, device, geometry)
        header = call.header(channels=tiling.grid.thread_groups)
        template = workspace.new_call()
        template.header = layout.Header.from_bytes(header)
        template.bytes = call.nbytes
        template.rounds, template.slice_units = tiling.rounds, tiling.slice_units

        has_norm = rmsnorm.can_be_fused(call, tiling)
        dense_view, heap = _dense_view(call, device.pack_bytes), transports.heaps.get(transport)
        if has_norm:
            parameter = rmsnorm.parameter_of(call, template)
        else:
            parameter = call.parameter(template, call.coding(device.pack_bytes))
        if heap and dense_view and tiling.kernel == "twoshot_simple":
            parameter.look_in(heap.index)
        spec = call.kernel_spec(tiling.kernel, dense_view or parameter.view)._replace(
            collective="allreduce" if call.row.is_allreduce else call.collective,
            ranks=geometry.ranks,
            pinned=geometry.is_pinned,
        )
        spec = rmsnorm.with_norm(spec, call, parameter) if has_norm else spec
        uses_pdl = call.uses_pdl and tiling.kernel in LL_KERNELS
        launch = device.prepare(spec, tiling.grid, parameter.call, uses_pdl)

        shares_gpu = self._resources.topology.ranks_per_gpu > 1
        has_entry_barriers = call.on_gpu and self._resources.has_entry_barriers
        if has_entry_barriers and needs_entry_barrier(tiling, shares_gpu):
            spec = KernelSpec("barrier", ranks=geometry.ranks, pinned=geometry.is_pinned)
            barrier = device.prepare(spec, Grid(1, 1), parameter.call)
            cast(GpuLaunch, launch).follow(cast(GpuLaunch, barrier))
        step = LaunchKernel(launch, is_collective=True)
        return Plan([step], parameter, header=header, compares_headers=True, has_epilogue=has_norm)


def _dense_view(call: CollectiveCall, pack_bytes: int) -> str | None:
    """Return the view of a lone, contiguous and aligned array, which has quicker kernels."""
    array, *others = call.sent
    if others or call.row.is_list or not call.is_exact:
        return None
    if not array.contiguous or array.misalignment % pack_bytes:
        return None
    return "ragged" if array.nbytes % pack_bytes else "dense"
