"""The kernels of `mark.h`, by which NCCL's calls are timed and counted, in graph replays too."""

import ctypes
from typing import Any

from allreduce.devices import layout
from allreduce.devices.base import Device, Grid, KernelSpec
from allreduce.devices.parameter import Parameter
from allreduce.group.control import STATUSES_OFFSET
from allreduce.transport.workspace import read_tally

_STATE_BYTES = ctypes.sizeof(layout.ChannelState)


class Marks:
    def __init__(self, device: Device, control: int, place: int, ranks: int) -> None:
        """`control` is the control block's address on the device."""
        self._device = device
        self._memory = device.allocate(_STATE_BYTES + ctypes.sizeof(ctypes.c_uint64))
        device.clear(self._memory.address, _STATE_BYTES)
        self.ballot = self._memory.address + _STATE_BYTES
        template = layout.Call(
            rank=place,
            ranks=ranks,
            states=self._memory.address,
            abort=control,
            statuses=control + STATUSES_OFFSET,
            buffer=self.ballot,
        )
        self._call = Parameter(template).call
        self._launch = device.prepare(KernelSpec("mark"), Grid(1, 1), self._call)

    def describe(self, header: bytes, number: int, nbytes: int) -> None:
        """Say which call the next marks are for."""
        call = self._call
        call.header = layout.Header.from_buffer_copy(header)
        call.number, call.bytes = number, nbytes

    def launch(self, mark: str, stream: int) -> None:
        self._call.token = layout.Mark[mark]
        self._launch(stream)

    def tally(self) -> Any:
        return read_tally(self._device, self._memory.address)
