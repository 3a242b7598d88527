"""Pipelines on the pinned transport that always use a kernel, or always the copy engines.

Without a GPU the same protocol runs on the CPU, with `memmove` for the copy engines. All then
runs in the order in which it was queued, which is the order most likely to deadlock.
"""

import ctypes
import dataclasses
from unittest import mock

from allreduce._native import HostStep, LaunchKernel
from allreduce.backends import copy_engine, staged
from allreduce.backends.copy_engine import STREAMS, CopyEngineBackend, CopyEngines
from allreduce.comm.communicator import Communicator
from allreduce.devices import layout
from allreduce.transport.geometry import cpu_geometry
from allreduce.transport.workspace import Workspace

KINDS = ("cpu-mapped", "cpu-engines", "gpu-mapped", "gpu-engines")


class SerialEngines(CopyEngineBackend):
    """Plans for the CPU: the copy engines' steps are replaced by ones that run at once."""

    def __init__(self, resources, workspace):
        super().__init__(resources)
        with mock.patch.multiple(copy_engine, SideStreams=mock.DEFAULT, Event=mock.DEFAULT):
            self.engines = CopyEngines(workspace, context=0)

    def plan(self, call):
        def copy(target, source, nbytes, stream):
            return HostStep(lambda *_: ctypes.memmove(target, source, nbytes))

        def on_own_stream(launch, stream=0, **fields):
            return LaunchKernel(launch, **fields)

        def nothing(*_):
            return HostStep(lambda *_: None)

        def barrier(kernel, _):
            return LaunchKernel(kernel.launch, is_collective=True, phase=layout.Phase.transfer)

        steps = {"Fork": nothing, "Join": nothing, "Copy": copy, "TransferBarrier": barrier}
        with (
            mock.patch.multiple(copy_engine, **steps),
            mock.patch.object(staged, "LaunchKernel", on_own_stream),
        ):
            return super().plan(call)


def force(pipe, kind):
    """Make a new pipeline one of `KINDS`."""
    comm = Communicator.of(pipe)
    if kind.startswith("cpu"):
        geometry = dataclasses.replace(
            cpu_geometry(pipe.size),
            oneshot_ll_bytes=2048 // pipe.size,
            twoshot_ll_bytes=2048 // pipe.size,
            is_pinned=True,
            staging_bytes=2 * STREAMS * (64 << 10),
        )
        control = comm.monitor.control.address
        workspace = Workspace(comm.bootstrap, comm.cpu, comm.cpu, geometry, control)
        comm.transports.workspaces["shared"] = workspace
        del comm.transports.heaps["shared"]  # The pinned transport has none.
        comm.planner.backends[CopyEngineBackend] = SerialEngines(comm, workspace)
    force_copy_engines(comm.planner, kind.endswith("engines"))


def force_copy_engines(planner, are_wanted):
    class Forced(type(planner)):
        def _with_choice(self, *arguments):
            call = super()._with_choice(*arguments)
            choice = dataclasses.replace(call.choice, transport="pinned", copy_engines=True)
            forced = call._replace(choice=choice)
            if are_wanted and call.choice.transport and CopyEngineBackend.supports(forced, None):
                return forced
            return call._replace(choice=dataclasses.replace(call.choice, copy_engines=False))

    planner.__class__ = Forced
