"""The collectives over a carrier that only moves bytes: NCCL, MPI or the copy engines.

Our kernels of `csrc/collectives/staging.h` copy each chunk of the arrays into a dense buffer, and
do all the arithmetic. So the results have the same bits as those of our own paths.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple, Protocol

from allreduce._native import Launch, LaunchKernel, Step
from allreduce.arrays import ceil_div, round_up
from allreduce.backends.call import CollectiveCall
from allreduce.backends.plan import Repeat, Steps
from allreduce.devices import layout
from allreduce.devices.base import Device, Grid
from allreduce.dtypes import DTYPES

_MAX_BLOCKS = 256
_MAX_BYTES = 1 << 32  # A kernel counts units in 32 bits.


class Chunk(NamedTuple):
    """The stretch of the arrays that goes through the buffers at once."""

    offset: int  # Its first unit.
    units: int  # In each of its slices.


class StagingKernels:
    """Loads the staging kernels for one call, and makes the steps that launch them."""

    def __init__(
        self,
        call: CollectiveCall,
        device: Device,
        template: layout.Struct,
        max_blocks: int = _MAX_BLOCKS,
        uses_pdl: bool = False,
    ) -> None:
        """`template` is a `Call` with the rank and the number of ranks."""
        self.coding = call.coding(device.pack_bytes)
        self.units = call.units(self.coding)
        self.parameter = call.parameter(template, self.coding)
        self._call, self._device, self._max_blocks = call, device, max_blocks
        self._uses_pdl = uses_pdl
        self._launches: dict[str, Launch] = {}

    def launch(
        self,
        kernel: str,
        chunk: Chunk,
        stream: int = 0,
        *,
        buffer: int = 0,
        own: int = 0,
        segmented_array: int | None = None,
        hop: int = 0,
        mark: int = 0,
        sent_to: int | None = None,
        received_from: int | None = None,
    ) -> LaunchKernel:
        """Return the step that runs a kernel on a chunk. `LaunchKernel` has the same keywords."""
        return LaunchKernel(
            self._load(kernel),
            stream=stream,
            offset=chunk.offset,
            units=chunk.units,
            buffer=buffer,
            own=own,
            segments=0 if segmented_array is None else self.parameter.call.ranks,
            segmented_array=segmented_array or 0,
            hop=hop,
            mark=mark,
            sent_to=sent_to,
            received_from=received_from,
        )

    def over_all_units(self, kernel: str) -> Steps:
        """Return the steps that run a kernel which needs no buffer on the whole array."""
        return self.in_chunks(lambda chunks: [self.launch(kernel, each) for each in chunks])

    def in_chunks(
        self,
        steps_for: Callable[[Sequence[Chunk]], Iterable[Step]],
        slice_bytes: int = _MAX_BYTES,
        slices: int = 1,
        period: int = 1,
    ) -> Steps:
        """Cut the arrays into chunks of `slices` slices, and return the steps for them all.

        The steps for `period` chunks in a row must serve for the next so many too.
        """
        granule = self.coding.granule
        most = max(1, slice_bytes // (self.coding.nbytes * granule)) * granule

        def chunks(start: int, end: int) -> list[Chunk]:
            return [
                Chunk(offset, min(most, round_up(ceil_div(end - offset, slices), granule)))
                for offset in range(start, end, most * slices)
            ]

        stride = period * slices * most
        times = self.units // stride
        repeated = [Repeat(list(steps_for(chunks(0, stride))), times, stride)] if times else []
        return [*repeated, *steps_for(chunks(times * stride, self.units))]

    def _load(self, kernel: str) -> Launch:
        if kernel not in self._launches:
            takes_no_array = kernel == "reduce_staged" and not self._call.has_feedback
            view = "strided" if takes_no_array else self.parameter.view
            spec, device = self._call.kernel_spec(kernel, view), self._device
            needed = self.units // device.thread_group_size(spec) + 1
            blocks = (
                self._max_blocks if self._call.row.is_exchange else min(self._max_blocks, needed)
            )
            self._launches[kernel] = device.prepare(
                spec, Grid(blocks, 1), self.parameter.call, self._uses_pdl
            )
        return self._launches[kernel]


class Carrier(Protocol):
    """Moves bytes between the ranks' buffers. Each buffer has a slice for each rank."""

    stream: int  # An index into the frame's streams.
    outgoing: int
    incoming: int

    def all_to_all(self, slice_bytes: int) -> Iterable[Step]:
        """Send each peer its outgoing slice. Ours come into their senders' incoming slices."""

    def allgather(self, slice_bytes: int) -> Iterable[Step]:
        """Send our outgoing slice to all. Theirs come into the other outgoing slices."""

    def gather(self, slice_bytes: int, root: int) -> Iterable[Step]:
        """The same, but only to the root."""

    def broadcast(self, nbytes: int, root: int) -> Iterable[Step]:
        """Give everyone the start of the root's outgoing buffer."""


class RingCarrier(Carrier, Protocol):
    """A carrier that can also pass bytes round a ring."""

    def shift(self, nbytes: int) -> Iterable[Step]:
        """Pass the start of the incoming buffer on to the next rank."""


class ExchangeCarrier(Carrier, Protocol):
    """A carrier that can also move a count of bytes that it learns only as the plan runs."""

    takes_arrays: bool  # Whether it can use a contiguous array in place of a buffer.

    def exchange(self, slice_bytes: int, from_array: bool, to_array: bool) -> Iterable[Step]:
        """As `all_to_all`, for what each segment has at the frame's offset."""


def staged_exchange(
    call: CollectiveCall, kernels: StagingKernels, carrier: ExchangeCarrier, slice_bytes: int
) -> Steps:
    """Return the steps of an exchange. Each turn of them moves a slice of every segment."""
    rank, reduces = kernels.parameter.call.rank, call.row.reduces
    peers = [peer for peer in range(kernels.parameter.call.ranks) if peer != rank]
    chunk = Chunk(0, slice_bytes // kernels.coding.nbytes)
    slice_bytes = chunk.units * kernels.coding.nbytes
    source, target = (call.arrays[index] for index in call.source_and_target)
    from_array = carrier.takes_arrays and source.contiguous
    to_array = carrier.takes_arrays and target.contiguous and not reduces

    def stage(peer: int) -> Step:
        buffer = carrier.outgoing + peer * slice_bytes
        return kernels.launch("stage_segment", chunk, buffer=buffer, sent_to=peer)

    def unstage(slices: int, peer: int) -> Step:
        buffer = slices + peer * slice_bytes
        return kernels.launch("unstage_segment", chunk, buffer=buffer, received_from=peer)

    steps = [] if from_array else list(map(stage, peers))
    steps += carrier.exchange(slice_bytes, from_array, to_array)
    if reduces:
        own = carrier.outgoing + rank * slice_bytes
        add = kernels.launch("reduce_staged", chunk, buffer=carrier.incoming, own=own, sent_to=rank)
        steps += [stage(rank), add, unstage(carrier.outgoing, rank)]
    else:
        steps.append(kernels.launch("copy_segment", chunk, sent_to=rank))
        steps += [] if to_array else [unstage(carrier.incoming, peer) for peer in peers]
    return [Repeat(steps, None, chunk.units)]


class StagedCollective:
    """Writes the steps of a collective over carriers. Each route is the steps for one chunk."""

    def __init__(self, call: CollectiveCall, kernels: StagingKernels, algorithm: str) -> None:
        """`algorithm` says how an allreduce is to go. The other collectives have only one way."""
        self._call, self._kernels = call, kernels
        self._rank: int = kernels.parameter.call.rank
        self._ranks: int = kernels.parameter.call.ranks
        self._unit_bytes = kernels.coding.nbytes
        self._route, is_sliced = self._ROUTES[
            algorithm if call.row.is_allreduce else call.collective
        ]
        self.slices = self._ranks if is_sliced else 1

    def steps(self, carriers: Sequence[Carrier], slice_bytes: int, slots: int = 1) -> Steps:
        """Return the steps for all chunks, which go to the carriers in turn.

        The steps repeat after `slots` chunks for each carrier, by when one that takes turns between
        so many slots is back at its first.
        """

        def steps_for(chunks: Sequence[Chunk]) -> Iterator[Step]:
            shares = [chunks[index :: len(carriers)] for index in range(len(carriers))]
            return _interleave(
                [step for chunk in share for step in self._route(self, carrier, chunk)]
                for carrier, share in zip(carriers, shares, strict=True)
            )

        return self._kernels.in_chunks(steps_for, slice_bytes, self.slices, slots * len(carriers))

    def _oneshot(self, carrier: Carrier, chunk: Chunk) -> Iterator[Step]:
        own = self._own_slice(carrier, chunk)
        yield self._launch("stage", carrier, chunk, buffer=own)
        yield from carrier.allgather(self._bytes(chunk))
        yield self._launch("reduce_staged", carrier, chunk, buffer=carrier.outgoing, own=own)
        yield self._launch("unstage", carrier, chunk, buffer=own)

    def _twoshot(self, carrier: Carrier, chunk: Chunk) -> Iterator[Step]:
        yield self._launch("stage", carrier, self._all_slices(chunk), buffer=carrier.outgoing)
        yield from self._scatter_and_reduce(carrier, chunk)
        yield from self._gather_results(carrier, chunk)

    def _ring(self, carrier: RingCarrier, chunk: Chunk) -> Iterator[Step]:
        own = self._own_slice(carrier, chunk)
        # An exact partial sum travels in the type in which it is added.
        growth = DTYPES[self._call.dtype].widening if self._call.is_exact else 1
        for hop in range(self._ranks):
            if hop:
                yield from carrier.shift(self._bytes(chunk) * growth)
            first = chunk.offset + (self._rank - 1 - hop) % self._ranks * chunk.units
            part = Chunk(first, chunk.units)
            yield self._launch(
                "accumulate", carrier, part, buffer=carrier.incoming, own=own, hop=hop
            )
        # Host memory is equally far from all ranks, so the results need not go round.
        yield from self._gather_results(carrier, chunk)

    def _reduce(self, carrier: Carrier, chunk: Chunk) -> Iterator[Step]:
        whole, root = self._all_slices(chunk), self._call.root
        yield self._launch("stage", carrier, whole, buffer=carrier.outgoing)
        yield from self._scatter_and_reduce(carrier, chunk)
        yield from carrier.gather(self._bytes(chunk), root)
        unstage = self._launch("unstage", carrier, whole, buffer=carrier.outgoing)
        if self._rank == root:
            yield unstage

    def _reduce_scatter(self, carrier: Carrier, chunk: Chunk) -> Iterator[Step]:
        yield self._launch("stage", carrier, chunk, buffer=carrier.outgoing, segmented_array=1)
        yield from self._scatter_and_reduce(carrier, chunk)
        yield self._launch("unstage", carrier, chunk, buffer=self._own_slice(carrier, chunk))

    def _allgather(self, carrier: Carrier, chunk: Chunk) -> Iterator[Step]:
        yield self._launch("stage", carrier, chunk, buffer=self._own_slice(carrier, chunk))
        yield from carrier.allgather(self._bytes(chunk))
        yield self._launch("unstage", carrier, chunk, buffer=carrier.outgoing, segmented_array=1)

    def _broadcast(self, carrier: Carrier, chunk: Chunk) -> Iterator[Step]:
        whole, root = self._all_slices(chunk), self._call.root
        # Every rank loads both kernels, so that a call with another root has none to compile.
        stage = self._launch("stage", carrier, whole, buffer=carrier.outgoing)
        unstage = self._launch("unstage", carrier, whole, buffer=carrier.outgoing)
        if self._rank == root:
            yield stage
        yield from carrier.broadcast(self._bytes(whole), root)
        if self._rank != root:
            yield unstage

    def _scatter_and_reduce(self, carrier: Carrier, chunk: Chunk) -> Iterator[Step]:
        own = self._own_slice(carrier, chunk)
        yield from carrier.all_to_all(self._bytes(chunk))
        part = Chunk(chunk.offset + self._rank * chunk.units, chunk.units)
        yield self._launch("reduce_staged", carrier, part, buffer=carrier.incoming, own=own)

    def _gather_results(self, carrier: Carrier, chunk: Chunk) -> Iterator[Step]:
        yield from carrier.allgather(self._bytes(chunk))
        yield self._launch("unstage", carrier, self._all_slices(chunk), buffer=carrier.outgoing)

    def _launch(self, kernel: str, carrier: Carrier, chunk: Chunk, **fields: int) -> Step:
        return self._kernels.launch(kernel, chunk, carrier.stream, **fields)

    def _bytes(self, chunk: Chunk) -> int:
        return chunk.units * self._unit_bytes

    def _own_slice(self, carrier: Carrier, chunk: Chunk) -> int:
        return carrier.outgoing + self._rank * self._bytes(chunk)

    def _all_slices(self, chunk: Chunk) -> Chunk:
        return Chunk(chunk.offset, self._ranks * chunk.units)

    # Each route, and whether a chunk of the array fills all the buffer's slices, or only one.
    _ROUTES: ClassVar[dict[str, tuple[Callable[..., Iterator[Step]], bool]]] = {
        "oneshot": (_oneshot, False),
        "twoshot": (_twoshot, True),
        "ring": (_ring, True),
        "reduce": (_reduce, True),
        "reduce_scatter": (_reduce_scatter, False),
        "allgather": (_allgather, False),
        "broadcast": (_broadcast, True),
    }


def _interleave(runs: Iterable[Sequence[Step]]) -> Iterator[Step]:
    """Take turns between runs of steps, going on to the next after each collective step."""

    def stretches(steps: Sequence[Step]) -> list[Sequence[Step]]:
        ends = [index + 1 for index, step in enumerate(steps) if step.is_collective]
        return [steps[start:end] for start, end in itertools.pairwise([0, *ends, len(steps)])]

    for turn in itertools.zip_longest(*map(stretches, runs), fillvalue=()):
        yield from itertools.chain(*turn)
