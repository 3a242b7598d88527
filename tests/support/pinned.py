"""Pipelines on the pinned transport that always use a kernel, or always the copy engines.

Without a GPU the same protocol runs on the CPU, with `memmove` for the copy engines. All then
runs in the order in which it was queued, which is the order most likely to deadlock.
"""

import contextlib
import ctypes
import dataclasses
from unittest import mock

from allreduce.backends.copy_engine import STREAMS, CopyEngineBackend, CopyEngines
from allreduce.comm.communicator import Communicator
from allreduce.transport.geometry import cpu_geometry
from allreduce.transport.workspace import Workspace

KINDS = ("cpu-mapped", "cpu-engines", "gpu-mapped", "gpu-engines")


class SerialStreams:
    """Stands in for the copy engines' streams and events on the CPU."""

    context = contextlib.nullcontext()

    def fork(self, stream):
        return range(STREAMS)

    def join(self, stream, sides):
        pass

    def new_event(self):
        return mock.NonCallableMock(record=id, wait=id)

    def copy(self, target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)


def force(pipe, kind):
    """Make a new pipeline one of `KINDS`."""
    comm = Communicator.of(pipe)
    if kind.startswith("cpu"):
        geometry = dataclasses.replace(
            cpu_geometry(pipe.size), is_pinned=True, staging_bytes=2 * STREAMS * (64 << 10)
        )
        control = comm.monitor.control.address
        workspace = Workspace(comm.bootstrap, comm.cpu, comm.cpu, geometry, control)
        comm.transports.workspaces["shared"] = workspace
        comm.planner.backends[CopyEngineBackend].engines = CopyEngines(workspace, SerialStreams())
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
