"""A world of one, where every collective's result is its input."""

import dataclasses
from collections.abc import Sequence

from allreduce.backends.staged import Staging
from allreduce.backends.steps import Steps
from allreduce.backends.task import Task
from allreduce.devices import layout
from allreduce.devices.base import Device
from allreduce.fault.flight_recorder import Turn


class CopyPlan:
    """For allgather and reduce_scatter, whose result is another array."""

    def __init__(self, task: Task, device: Device) -> None:
        self.header = task.header("oneshot")
        self._direction = 1 if task.collective == "allgather" else -1
        source_first = dataclasses.replace(task, arrays=task.arrays[:: self._direction])
        self._staging = Staging(source_first, device, layout.Call(ranks=1), ["copy"])

    def steps(self, addresses: Sequence[int], stream: int, turn: Turn) -> Steps:
        self._staging.set_pointers(addresses[:: self._direction])
        for offset, units in self._staging.chunks():
            self._staging.launch("copy", stream, units, offset=offset)
        yield from ()
