"""The collectives over a carrier that only moves bytes: NCCL, MPI or the copy engines.

Our kernels stage each chunk of the array and do all the arithmetic, so the bits are our paths'.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from allreduce.arrays import ceil_div, round_up
from allreduce.backends.steps import Steps, interleave
from allreduce.backends.task import Task
from allreduce.devices import layout
from allreduce.devices.base import Device, Grid, Launch

_MAX_BLOCKS = 256
_MAX_BYTES = 1 << 32  # A kernel counts units in 32 bits.


class Staging:
    """Some kernels of `staging.h`, ready for one task."""

    def __init__(
        self,
        task: Task,
        device: Device,
        template: Any,
        kernels: Iterable[str],
        most_blocks: int = _MAX_BLOCKS,
    ) -> None:
        """`template` is a `Call` with the rank and the number of ranks."""
        self.coding = task.coding(device.pack_bytes)
        self.units = task.units(self.coding)
        self._parameter = task.parameter(template, self.coding)
        self._call = self._parameter.call
        self._call.header.signature.op = layout.Op[task.op]
        self._launches: dict[str, Launch] = {}
        for kernel in kernels:
            spec = task.spec(
                kernel, "strided" if kernel == "reduce_staged" else self._parameter.view
            )
            blocks = min(most_blocks, self.units // device.thread_group_size(spec) + 1)
            self._launches[kernel] = device.prepare(spec, Grid(blocks, 1), self._call)

    def set_pointers(self, addresses: Sequence[int]) -> None:
        self._parameter.set_pointers(addresses)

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

    def chunks(self, slice_bytes: int = _MAX_BYTES, slices: int = 1) -> Iterator[tuple[int, int]]:
        """Yield the first unit of each chunk, and the units in each of its slices."""
        granule = self.coding.granule
        most = max(1, slice_bytes // (self.coding.nbytes * granule)) * granule
        for offset in range(0, self.units, most * slices):
            yield offset, min(most, round_up(ceil_div(self.units - offset, slices), granule))


class Lane(Protocol):
    """A stream, and two buffers with a slice for each rank. Lanes work on different chunks."""

    stream: int
    outgoing: int
    incoming: int

    def all_to_all(self, slice_bytes: int) -> Steps:
        """Send each peer its outgoing slice. Ours come into their senders' incoming slices."""

    def gather(self, slice_bytes: int) -> Steps:
        """Send our outgoing slice to all. Theirs come into the other outgoing slices."""

    def broadcast(self, nbytes: int, root: int) -> Steps:
        """Give everyone the start of the root's outgoing buffer."""


class RingLane(Lane, Protocol):
    def shift(self, nbytes: int) -> Steps:
        """Pass the start of the incoming buffer on to the next rank."""


class _Route(NamedTuple):
    kernels: tuple[str, ...]
    is_sliced: bool  # Whether a chunk of the array fills the whole buffer, or only one slice.


ROUTES = {
    "oneshot": _Route(("stage", "reduce_staged", "unstage"), is_sliced=False),
    "twoshot": _Route(("stage", "reduce_staged", "unstage"), is_sliced=True),
    "ring": _Route(("accumulate", "unstage"), is_sliced=True),
    "reduce_scatter": _Route(("stage", "reduce_staged", "unstage"), is_sliced=False),
    "allgather": _Route(("stage", "unstage"), is_sliced=False),
    "broadcast": _Route(("stage", "unstage"), is_sliced=True),
}


def route_of(task: Task, path: str = "twoshot") -> str:
    return task.collective if task.collective in ROUTES else path


class Relay:
    def __init__(self, task: Task, route: str, staging: Staging, rank: int, ranks: int) -> None:
        self._carry_chunk: Callable[[Lane, int, int], Steps] = getattr(self, f"_{route}")
        self._slices = ranks if ROUTES[route].is_sliced else 1
        self._staging = staging
        self._launch = staging.launch
        self._unit_bytes = staging.coding.nbytes
        self._root = task.detail
        # Exact partial sums of 16-bit floats are F32.
        self._partial_growth = 2 if task.wire == "exact" and task.arrays[0].itemsize == 2 else 1
        self._rank = rank
        self._ranks = ranks

    def steps(self, lanes: Sequence[Lane], slice_bytes: int) -> Steps:
        """Chunks go to the lanes in turn, so a graph replays them through the same buffers."""

        def chunks_of(number: int) -> Steps:
            chunks = self._staging.chunks(slice_bytes, self._slices)
            for offset, units in itertools.islice(chunks, number, None, len(lanes)):
                yield from self._carry_chunk(lanes[number], offset, units)

        return interleave(map(chunks_of, range(len(lanes))))

    def _own_slice(self, lane: Lane, units: int) -> int:
        return lane.outgoing + self._rank * units * self._unit_bytes

    def _oneshot(self, lane: Lane, offset: int, units: int) -> Steps:
        own = self._own_slice(lane, units)
        self._launch("stage", lane.stream, units, offset=offset, buffer=own)
        yield from lane.gather(units * self._unit_bytes)
        self._launch("reduce_staged", lane.stream, units, buffer=lane.outgoing, own=own)
        self._launch("unstage", lane.stream, units, offset=offset, buffer=own)

    def _twoshot(self, lane: Lane, offset: int, units: int) -> Steps:
        self._launch("stage", lane.stream, self._ranks * units, offset=offset, buffer=lane.outgoing)
        yield from self._scatter_and_reduce(lane, units)
        yield from self._gather_results(lane, offset, units)

    def _ring(self, lane: RingLane, offset: int, units: int) -> Steps:
        own = self._own_slice(lane, units)
        for hop in range(self._ranks):
            if hop:
                yield from lane.shift(units * self._unit_bytes * self._partial_growth)
            first = offset + (self._rank - 1 - hop) % self._ranks * units
            self._launch(
                "accumulate",
                lane.stream,
                units,
                offset=first,
                buffer=lane.incoming,
                own=own,
                hop=hop,
            )
        # Host memory is equally far from all ranks, so the results need not go round.
        yield from self._gather_results(lane, offset, units)

    def _reduce_scatter(self, lane: Lane, offset: int, units: int) -> Steps:
        self._launch(
            "stage", lane.stream, units, offset=offset, buffer=lane.outgoing, segments=self._ranks
        )
        yield from self._scatter_and_reduce(lane, units)
        own = self._own_slice(lane, units)
        self._launch("unstage", lane.stream, units, offset=offset, buffer=own)

    def _allgather(self, lane: Lane, offset: int, units: int) -> Steps:
        own = self._own_slice(lane, units)
        self._launch("stage", lane.stream, units, offset=offset, buffer=own)
        yield from lane.gather(units * self._unit_bytes)
        self._launch(
            "unstage", lane.stream, units, offset=offset, buffer=lane.outgoing, segments=self._ranks
        )

    def _broadcast(self, lane: Lane, offset: int, units: int) -> Steps:
        units *= self._ranks
        if self._rank == self._root:
            self._launch("stage", lane.stream, units, offset=offset, buffer=lane.outgoing)
        yield from lane.broadcast(units * self._unit_bytes, self._root)
        if self._rank != self._root:
            self._launch("unstage", lane.stream, units, offset=offset, buffer=lane.outgoing)

    def _scatter_and_reduce(self, lane: Lane, units: int) -> Steps:
        yield from lane.all_to_all(units * self._unit_bytes)
        own = self._own_slice(lane, units)
        self._launch("reduce_staged", lane.stream, units, buffer=lane.incoming, own=own)

    def _gather_results(self, lane: Lane, offset: int, units: int) -> Steps:
        yield from lane.gather(units * self._unit_bytes)
        units *= self._ranks
        self._launch("unstage", lane.stream, units, offset=offset, buffer=lane.outgoing)
