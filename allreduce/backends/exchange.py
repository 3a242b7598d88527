"""The backend of our own paths for an exchange: the kernel of `csrc/collectives/exchange.h`.

A plan knows no count, so its grid is the same for all. `LaunchExchange` tiles each call natively.
"""

from typing import cast

from allreduce._native import GpuLaunch, LaunchExchange
from allreduce.backends.base import Backend
from allreduce.backends.call import CollectiveCall
from allreduce.backends.kernels import add_entry_barrier
from allreduce.backends.plan import Plan
from allreduce.backends.tiling import header_lanes
from allreduce.bootstrap.topology import Topology
from allreduce.devices import layout
from allreduce.devices.base import Grid
from allreduce.devices.compiler import MAX_BLOCK_THREADS


class ExchangeBackend(Backend):
    """Runs an exchange as a single kernel, in which each pair of ranks talks directly."""

    @staticmethod
    def supports(call: CollectiveCall, topology: Topology) -> bool:
        choice = call.choice
        return (
            call.row.is_exchange and choice.path in call.row.algorithms and not choice.copy_engines
        )

    def plan(self, call: CollectiveCall) -> Plan:
        resources, reduces = self._resources, call.row.reduces
        workspace = resources.transports.workspaces[call.choice.transport or ""]
        device, geometry = workspace.device, workspace.geometry
        header, grid = call.header(channels=geometry.blocks), Grid(geometry.blocks, 1)
        template = workspace.new_call()
        template.header = layout.Header.from_bytes(header)
        parameter = call.parameter(template, call.coding(device.pack_bytes), geometry.ranks)

        view = "flat" if all(array.contiguous for array in call.arrays) else "strided"
        spec = call.kernel_spec("exchange", view)._replace(
            collective="reduce_scatterv" if reduces else "alltoall",
            ranks=geometry.ranks,
            pinned=geometry.is_pinned,
        )
        in_rounds, in_one_pass = device.prepare(spec, grid, parameter.call, call.uses_pdl), None
        if call.on_gpu and not reduces:
            spec = spec._replace(one_pass_lanes=MAX_BLOCK_THREADS)
            in_one_pass = cast(GpuLaunch, device.prepare(spec, grid, parameter.call, call.uses_pdl))
        # No rank knows whether the call is large, so it pays only where it could starve its peers.
        if call.on_gpu and resources.has_entry_barriers and resources.topology.ranks_per_gpu > 1:
            for launch in filter(None, (in_rounds, in_one_pass)):
                add_entry_barrier(workspace, launch)

        max_ll_bytes = min(geometry.oneshot_ll_bytes, geometry.blocks * geometry.ll_slice_bytes)
        even_slot_bytes = geometry.even_exchange_slice_bytes
        # All that a rank reduces must be cut alike.
        slot_bytes = even_slot_bytes if reduces else geometry.exchange_slice_bytes
        step = LaunchExchange(
            in_rounds,
            in_one_pass,
            header_lanes=2 * header_lanes(geometry.ranks),
            channels=geometry.blocks,
            pack_bytes=device.pack_bytes,
            lockstep_lanes=device.lockstep_lanes,
            max_ll_units=0 if reduces else max_ll_bytes // device.pack_bytes,
            slot_units=slot_bytes // device.pack_bytes,
            even_slot_units=even_slot_bytes // device.pack_bytes,
        )
        return Plan([step], parameter, call.source_and_target, header, compares_headers=True)
