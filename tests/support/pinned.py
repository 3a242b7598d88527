"""Pipelines on the pinned transport that take one of its two ways at every size.

Without a GPU the same protocol runs on the CPU, with `memmove` for the copy engines. All then
runs in the order in which it was queued, which is the order most likely to deadlock.
"""

import contextlib
import ctypes
import dataclasses
from unittest import mock

from allreduce.backends.copy_engine import CopyEngines
from allreduce.comm.communicator import Communicator
from allreduce.transport.geometry import cpu_geometry
from allreduce.transport.workspace import Workspace

KINDS = ("cpu-mapped", "cpu-engines", "gpu-mapped", "gpu-engines")
_LANES = 3


class SerialStreams:
    context = contextlib.nullcontext()

    def fork(self, stream):
        return range(_LANES)

    def join(self, stream, sides):
        pass

    def new_event(self):
        return mock.NonCallableMock(record=id, wait_event=id)

    def copy(self, target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)


def force(pipe, kind):
    parts = Communicator.of(pipe)
    if kind.startswith("cpu"):
        geometry = dataclasses.replace(
            cpu_geometry(pipe.size), copy_lanes=_LANES, copy_slot_bytes=64 << 10
        )
        control = parts.monitor.control.address
        workspace = Workspace(parts.bootstrap, parts.cpu, parts.cpu, geometry, control)
        parts.transports.workspaces["shared"] = workspace
        parts.copy_engines = CopyEngines(workspace, SerialStreams())
    force_way(Communicator.of(pipe).planner, kind.endswith("engines"))


def force_way(planner, copy_engines):
    choose = type(planner)._choose

    class Forced(type(planner)):
        def _choose(self, request):
            choice = choose(self, request)
            is_possible = choice.transport and (request.is_allreduce or choice.path != "ring")
            return dataclasses.replace(choice, copy_engines=copy_engines and bool(is_possible))

    planner.__class__ = Forced
