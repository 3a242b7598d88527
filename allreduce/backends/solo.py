"""The backend for a world of one, where every collective's result is its input."""

from dataclasses import replace

from allreduce.backends.base import Backend
from allreduce.backends.call import CollectiveCall
from allreduce.backends.plan import Plan, Repeat, Steps
from allreduce.backends.staged import Chunk, StagingKernels
from allreduce.bootstrap.topology import Topology
from allreduce.devices import layout

_UNITS_A_LAUNCH = 1 << 24


class SoloBackend(Backend):
    """Copies `x` to `out`, or does nothing for a collective that works in place."""

    @staticmethod
    def supports(call: CollectiveCall, topology: Topology) -> bool:
        return topology.size == 1

    def plan(self, call: CollectiveCall) -> Plan:
        # There is nobody to compare the header with, but the flight recorder keeps it.
        logged = Plan(
            (), header=call.header(), compares_headers=True, host_counted_bytes=call.nbytes
        )
        if call.row.is_list or len(call.sent) == 1:
            return logged
        order, device = call.source_and_target, self._resources.device_for(call.on_gpu)
        if call.row.is_exchange:
            kernels = StagingKernels(call, device, layout.Call(ranks=1))
            copy = kernels.launch("copy_segment", Chunk(0, _UNITS_A_LAUNCH), sent_to=0)
            steps: Steps = [Repeat([copy], None, _UNITS_A_LAUNCH)]
        else:
            in_order = call._replace(
                wire=None, feedback_index=0, arrays=tuple(call.arrays[i] for i in order)
            )
            kernels = StagingKernels(in_order, device, layout.Call(ranks=1))
            steps = kernels.over_all_units("copy")
        return replace(logged, steps=steps, parameter=kernels.parameter, operands=order)
