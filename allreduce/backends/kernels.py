"""The backend of our own paths, one-shot, two-shot and ring: one kernel of `csrc/collectives/`."""

from typing import cast

from allreduce._native import GpuLaunch, Launch, LaunchKernel, Reach
from allreduce.backends import rmsnorm
from allreduce.backends.base import Backend
from allreduce.backends.call import CollectiveCall
from allreduce.backends.plan import Plan
from allreduce.backends.tiling import Tiling, choose_tiling, needs_entry_barrier
from allreduce.bootstrap.topology import Topology
from allreduce.devices import layout
from allreduce.devices.base import LL_KERNELS, Grid, KernelSpec
from allreduce.devices.parameter import Parameter
from allreduce.transport.symmetric import SymmetricHeap
from allreduce.transport.workspace import Workspace


class KernelBackend(Backend):
    """Runs a collective as a single kernel, which talks to its peers through a transport."""

    @staticmethod
    def supports(call: CollectiveCall, topology: Topology) -> bool:
        choice = call.choice
        return choice.path in call.row.algorithms and not (
            choice.copy_engines or call.row.is_exchange
        )

    def plan(self, call: CollectiveCall) -> Plan:
        transports, transport = self._resources.transports, call.choice.transport or ""
        workspace = transports.workspaces[transport]
        device, geometry = workspace.device, workspace.geometry
        tiling = choose_tiling(call, device, geometry)
        pulls = call.choice.pulls and tiling.kernel.endswith("_simple")
        header = call.header(pulls=pulls, channels=tiling.grid.thread_groups)
        template = workspace.new_call()
        template.header = layout.Header.from_bytes(header)
        template.bytes = call.nbytes
        template.rounds, template.slice_units = tiling.rounds, tiling.slice_units

        has_norm = rmsnorm.can_be_fused(call, tiling)
        dense_view, heap = _dense_view(call), transports.heaps.get(transport)
        if has_norm:
            parameter = rmsnorm.parameter_of(call, template)
        else:
            parameter = call.parameter(template, call.coding(device.pack_bytes))
        if heap and dense_view and _can_be_direct(call, tiling):
            self._offer(call, tiling, parameter, heap)
        spec = call.kernel_spec(tiling.kernel, dense_view or parameter.view)._replace(
            collective="allreduce" if call.row.is_allreduce else call.collective,
            ranks=geometry.ranks,
            pinned=geometry.is_pinned,
            pulls=pulls,
            one_pass_lanes=tiling.one_pass_lanes,
        )
        spec = rmsnorm.with_norm(spec, call, parameter) if has_norm else spec
        uses_pdl = call.uses_pdl and (tiling.kernel in LL_KERNELS or tiling.rounds == 1)
        launch = device.prepare(spec, tiling.grid, parameter.call, uses_pdl)

        shares_gpu = self._resources.topology.ranks_per_gpu > 1
        has_entry_barriers = call.on_gpu and self._resources.has_entry_barriers
        if has_entry_barriers and needs_entry_barrier(tiling, shares_gpu):
            add_entry_barrier(workspace, launch)
        step = LaunchKernel(launch, is_collective=True)
        return Plan([step], parameter, header=header, compares_headers=True, has_epilogue=has_norm)

    def _offer(
        self, call: CollectiveCall, tiling: Tiling, parameter: Parameter, heap: SymmetricHeap
    ) -> None:
        """Have the call skip staging wherever the peers can address its array.

        That costs a link more if it reads where staging writes, or takes two steps for one. Unless
        the call pulls, only a two-shot allreduce of `pipe.empty` arrays pays for it.
        """
        is_one_step = tiling.kernel == "oneshot_simple" and tiling.rounds == 1
        costs_more = (call.row.reduces or is_one_step) and not call.choice.pulls
        if costs_more and tiling.kernel != "twoshot_simple":
            return
        reach, topology = Reach.heap, self._resources.topology
        if self._resources.bootstrap.in_one_process and not costs_more:
            reach = Reach.cuda_malloc if call.on_gpu and not topology.is_one_gpu else Reach.any
        parameter.offer_if_reachable(call.sent[-1].nbytes, heap.index, reach)


def add_entry_barrier(workspace: Workspace, launch: Launch) -> None:
    geometry = workspace.geometry
    spec = KernelSpec("barrier", ranks=geometry.ranks, pinned=geometry.is_pinned)
    barrier = workspace.device.prepare(spec, Grid(1, 1), launch.call)
    cast(GpuLaunch, launch).follow(cast(GpuLaunch, barrier))


def _can_be_direct(call: CollectiveCall, tiling: Tiling) -> bool:
    """Whether the kernel takes an offer: `can_be_direct` in `kernels.h` says the same."""
    if call.collective == "reduce" or call.is_out_of_place:
        return False
    if tiling.kernel == "ring":
        return call.collective == "broadcast"
    return tiling.kernel not in LL_KERNELS


def _dense_view(call: CollectiveCall) -> str | None:
    """Return the view of contiguous and aligned arrays, which have quicker kernels.

    The CPU has one kernel for all views, which needs no alignment.
    """
    if call.row.is_list or not call.is_exact or not all(x.contiguous for x in call.sent):
        return None
    if not call.on_gpu:
        return "dense"
    if any(x.misalignment % layout.GPU_PACK_BYTES for x in call.sent):
        return None
    if call.sent[0].nbytes % layout.GPU_PACK_BYTES == 0:
        return "dense"
    return "ragged" if len(call.sent) == 1 else None  # A whole's segments would be misaligned.
