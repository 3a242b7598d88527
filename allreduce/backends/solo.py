"""The backend for a world of one, where every collective's result is its input."""

from allreduce.backends.base import Backend
from allreduce.backends.call import CollectiveCall
from allreduce.backends.plan import Plan
from allreduce.backends.staged import StagingKernels
from allreduce.bootstrap.topology import Topology
from allreduce.devices import layout


class SoloBackend(Backend):
    """Copies `x` to `out`, or does nothing for a collective that works in place."""

    @staticmethod
    def supports(call: CollectiveCall, topology: Topology) -> bool:
        return topology.size == 1

    def plan(self, call: CollectiveCall) -> Plan:
        if call.row.is_list or len(call.sent) == 1:
            return Plan((), host_counted_bytes=call.nbytes)
        source_first = (0, 1) if call.row.operand(0).access == "read" else (1, 0)
        copy = call._replace(arrays=tuple(call.arrays[index] for index in source_first))
        device = self._resources.device_for(call.on_gpu)
        kernels = StagingKernels(copy, device, layout.Call(ranks=1))
        steps = kernels.over_all_units("copy")
        return Plan(steps, kernels.parameter, source_first, host_counted_bytes=call.nbytes)
