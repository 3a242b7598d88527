"""The local kernels of calls whose bytes are moved for us, which takes dense buffers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from allreduce.devices import layout
from allreduce.devices.base import Device, Grid, Launch
from allreduce.paths.task import Task, divide_up, round_up

_MOST_BLOCKS = 256
_MOST_BYTES = 1 << 32  # A kernel counts units in 32 bits.


class Staging:
    """Some kernels of `staging.h`, ready for one task."""

    def __init__(
        self,
        task: Task,
        device: Device,
        template: Any,
        kernels: Iterable[str],
        most_blocks: int = _MOST_BLOCKS,
    ) -> None:
        """`template` is a `Call` with the rank and the number of ranks."""
        self.coding = task.coding(device.pack_bytes)
        self.units = task.units(self.coding)
        self._parameter = task.parameter(template, self.coding)
        self._call = self._parameter.call
        self._call.header.signature.op = layout.Op[task.op]
        self._launches: dict[str, Launch] = {}
        for kernel in kernels:
            spec = task.spec(kernel, "strided" if kernel == "fold" else self._parameter.view)
            blocks = min(most_blocks, self.units // device.team_size(spec) + 1)
            self._launches[kernel] = device.prepare(spec, Grid(blocks, 1), self._call)

    def aim(self, addresses: Sequence[int]) -> None:
        self._parameter.aim(addresses)

    def launch(
        self,
        kernel: str,
        stream: int,
        units: int,
        *,
        offset: int = 0,
        buffer: int = 0,
        own: int = 0,
        segments: int = 0,
        hop: int = 0,
    ) -> None:
        """The numbers are those of `Call`."""
        call = self._call
        call.units, call.offset, call.buffer = units, offset, buffer
        call.own, call.segments, call.hop = own, segments, hop
        self._launches[kernel](stream)

    def chunks(self, slice_bytes: int = _MOST_BYTES, slices: int = 1) -> Iterator[tuple[int, int]]:
        """Yield the first unit of each chunk, and the units in each of its slices."""
        group = self.coding.group
        most = max(1, slice_bytes // (self.coding.nbytes * group)) * group
        for offset in range(0, self.units, most * slices):
            yield offset, min(most, round_up(divide_up(self.units - offset, slices), group))
