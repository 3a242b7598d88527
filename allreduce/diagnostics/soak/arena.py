"""The memory in which a soak's calls run, and what it must hold afterwards.

The arrays of a batch of calls lie in one buffer for each rank, with guard bytes between them. So
one copy fills them all, and one comparison verifies them all.
"""

import functools
import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from allreduce.arrays import Array, HostArray, StreamLike, library_of, round_up
from allreduce.bench.context import BenchContext
from allreduce.bench.patterns import PERIOD, bits_of, draw_pattern, reduce_patterns
from allreduce.diagnostics.soak.calls import ALIGNMENT, MAX_LISTED, STRIDES, CallKind, SoakCall
from allreduce.dtypes import ITEMSIZES, numpy_dtype

_GUARD_BYTES = ALIGNMENT  # At least, on each side of an array.
_MIN_CAPACITY = 8 << 20


class PlacedCall(NamedTuple):
    """A call, and where its arrays lie in the arena."""

    call: SoakCall
    arrays: list[slice]  # Of all the bytes, viewed as the call's dtype.
    end: int  # The byte after its last guard.


def room_for(largest: int) -> int:
    """Return the bytes that hold any one call up to this size, and many small ones."""
    arrays = 2 * max(STRIDES) * largest
    return round_up(max(_MIN_CAPACITY, arrays + MAX_LISTED * 4 * ALIGNMENT), ALIGNMENT)


def lay_out(calls: Iterable[SoakCall], capacity: int) -> list[PlacedCall]:
    """Place calls one after another, up to the first that does not fit."""
    batch = []
    end = 0
    for call in calls:
        itemsize, stride = ITEMSIZES[call.kind.dtype], call.stride
        arrays = []
        for count in call.counts:
            lowest = (end + _GUARD_BYTES) // itemsize + call.offset
            beyond = lowest + count * abs(stride)
            first = lowest if stride > 0 else beyond - 1
            arrays.append(slice(first, first + count * stride, stride))
            end = round_up(beyond * itemsize + _GUARD_BYTES, ALIGNMENT)
        if end > capacity:
            break
        batch.append(PlacedCall(call, arrays, end))
    return batch


class SoakPatterns:
    """Periodic test patterns, from which every input and every expected result is copied.

    Each dtype has one pattern, which each rank reads with a shift of its own. So the reduction over
    the ranks is a periodic pattern too, and new data with its right result costs only a copy.
    A `phase` says where in the period a copy begins. `bits` is a view as unsigned integers.
    """

    def __init__(self, seed: int, ranks: int, kinds: Iterable[CallKind]) -> None:
        self._seed = seed
        self._shifts = random.Random(seed).sample(range(PERIOD), ranks)
        needed = {(kind.dtype, op) for kind in kinds for op in (None, kind.op)}
        self._patterns = {(dtype, op): self._make_pattern(dtype, op) for dtype, op in needed}

    def write_input(self, bits: HostArray, dtype: str, rank: int, phase: int) -> None:
        self._write(bits, dtype, None, phase + self._shifts[rank])

    def write_result(self, bits: HostArray, dtype: str, op: str, phase: int) -> None:
        self._write(bits, dtype, op, phase)

    def _write(self, bits: HostArray, dtype: str, op: str | None, phase: int) -> None:
        pattern, phase = self._patterns[dtype, op], phase % PERIOD
        while bits.size > PERIOD:
            bits[:PERIOD] = pattern[phase : phase + PERIOD]
            bits = bits[PERIOD:]
        bits[...] = pattern[phase : phase + bits.size]

    def _make_pattern(self, name: str, op: str | None) -> HostArray:
        """Return two periods, so that a whole one follows every phase."""
        dtype = numpy_dtype(name)
        values = draw_pattern([self._seed], dtype, len(self._shifts), PERIOD)
        if op:
            values = reduce_patterns([np.roll(values, -shift) for shift in self._shifts], op, dtype)
        pattern: HostArray = np.tile(bits_of(values, dtype), 2)
        return pattern


class Mistake(NamedTuple):
    """The first wrong element or guard byte that one call left on one rank."""

    position: int  # Of the call in its batch.
    rank: int
    text: str


class ExpectedMemory:
    """What one rank's arena must hold, before a batch and after it, computed on the host.

    `phases` has the phase of the test patterns for each call of the batch.
    """

    def __init__(self, patterns: SoakPatterns, rank: int, ranks: int, capacity: int) -> None:
        self._patterns, self._rank, self._ranks = patterns, rank, ranks
        self.bytes = np.full(capacity, 0, np.uint8)  # Unlike zeros, it is resident from the start.
        self._bits = {dtype: self.bytes.view(f"u{size}") for dtype, size in ITEMSIZES.items()}

    def write_inputs(self, batch: Sequence[PlacedCall], phases: Sequence[int]) -> None:
        # Guards differ between ranks, or an overrun could replace one with its like.
        self.bytes[: batch[-1].end] = (phases[0] + self._rank) % 255 + 1
        write = self._patterns.write_input
        for placed, phase in zip(batch, phases, strict=True):
            kind, arrays = placed.call.kind, placed.arrays
            for array in arrays if kind.collective == "allreduce_many" else arrays[:1]:
                write(self._bits[kind.dtype][array], kind.dtype, self._rank, phase + array.start)

    def write_results(self, batch: Sequence[PlacedCall], phases: Sequence[int]) -> None:
        patterns = self._patterns
        for placed, phase in zip(batch, phases, strict=True):
            call, arrays = placed.call, placed.arrays
            collective, dtype, op = call.kind.collective, call.kind.dtype, call.kind.op
            bits, first_phase = self._bits[dtype], phase + arrays[0].start
            if collective == "broadcast":
                patterns.write_input(bits[arrays[0]], dtype, call.root, first_phase)
            elif op is None:
                for rank, part in enumerate(bits[arrays[1]].reshape(self._ranks, call.counts[0])):
                    patterns.write_input(part, dtype, rank, first_phase)
            elif collective == "reduce_scatter":
                own_phase = first_phase + self._rank * call.counts[1]
                patterns.write_result(bits[arrays[1]], dtype, op, own_phase)
            else:
                for array in arrays:
                    patterns.write_result(bits[array], dtype, op, phase + array.start)

    def compare(self, batch: Sequence[PlacedCall], found: HostArray) -> list[Mistake]:
        """Return the first mistake of each call that has one."""
        differs = found != self.bytes[: found.size]
        if not differs.any():
            return []
        mistakes, start = [], 0
        for position, placed in enumerate(batch):
            if differs[start : placed.end].any():
                byte = start + int(differs[start : placed.end].argmax())
                mistakes.append(Mistake(position, self._rank, self._describe(placed, byte, found)))
            start = placed.end
        return mistakes

    def _describe(self, placed: PlacedCall, byte: int, found: HostArray) -> str:
        dtype = numpy_dtype(placed.call.kind.dtype)
        element = byte // dtype.itemsize
        for number, array in enumerate(placed.arrays):
            if element in (elements := range(array.start, array.stop, array.step)):
                wrong, right = (each.view(dtype)[element] for each in (found, self.bytes))
                where = f"element {elements.index(element)} of array {number}"
                return f"{where} is {wrong}, not {right}"
        distance = byte - placed.arrays[0].start * dtype.itemsize
        return f"a guard was overwritten, {distance} bytes from the first element"


class Arena:
    """A buffer for each rank of this process. It uses only copies, and no kernel of CuPy's."""

    def __init__(
        self, context: BenchContext, patterns: SoakPatterns, capacity: int, symmetric: bool = False
    ) -> None:
        """Allocate the buffers, with `pipe.empty` if `symmetric`. Collective."""
        self.symmetric = symmetric
        self._context = context
        # Each rank's arrays lie at other offsets.
        buffers = context.allocate(capacity + context.size * ALIGNMENT, symmetric)
        self._memory = [
            _aligned(buffer[rank.bootstrap.rank * ALIGNMENT :], capacity)
            for rank, buffer in zip(context.ranks, buffers, strict=True)
        ]
        self._views: dict[str, list[Array]] = {}
        self._expected = [
            ExpectedMemory(patterns, rank.bootstrap.rank, context.size, capacity)
            for rank in context.ranks
        ]
        # Touch it all now, or it would look like a leak as it came into use.
        for memory, expected in zip(self._memory, self._expected, strict=True):
            self._upload(memory, expected.bytes)

    def fill(self, batch: Sequence[PlacedCall], phases: Sequence[int]) -> None:
        """Write the inputs of a batch, and work out the results to expect."""
        end = batch[-1].end
        for memory, expected in zip(self._memory, self._expected, strict=True):
            expected.write_inputs(batch, phases)
            self._upload(memory[:end], expected.bytes[:end])
            expected.write_results(batch, phases)

    def bind(self, placed: PlacedCall) -> Callable[..., Any]:
        """Return the pipeline's method, with every argument but `stream` built in."""
        kind = placed.call.kind
        collective, dtype = kind.collective, kind.dtype
        if dtype not in self._views:
            self._views[dtype] = [memory.view(numpy_dtype(dtype)) for memory in self._memory]
        by_rank: list[Any] = [
            [view[array] for array in placed.arrays] for view in self._views[dtype]
        ]
        if collective == "allreduce_many":
            by_rank = [[arrays] for arrays in by_rank]
        arguments = [*zip(*by_rank, strict=True)] if self._context.is_local else by_rank[0]
        if collective != "allgather":
            arguments.append(kind.op or placed.call.root)
        method = getattr(self._context.pipe, collective)
        return functools.partial(method, *arguments, path=kind.path)

    def find_mistakes(self, batch: Sequence[PlacedCall]) -> list[Mistake]:
        """Return at most one mistake for each call and rank. Synchronize the pipeline first."""
        mistakes = []
        for memory, expected in zip(self._memory, self._expected, strict=True):
            mistakes += expected.compare(batch, self._download(memory[: batch[-1].end]))
        return mistakes

    def _upload(self, target: Array, source: HostArray) -> None:
        if not self._context.on_gpu:
            target[...] = source
            return
        from cupy import cuda

        with target.device:
            stream = cuda.get_current_stream()
            target.set(source, stream)
            stream.synchronize()  # The source is about to change, and calls may take other streams.

    def _download(self, source: Array) -> Array:
        if not self._context.on_gpu:
            return source
        with source.device:
            return source.get()


def _aligned(memory: Array, nbytes: int) -> Array:
    address, _ = library_of(memory).inspect(memory)
    return memory[-address % ALIGNMENT :][:nbytes]


def make_calls(
    arena: Arena,
    batch: Sequence[PlacedCall],
    streams: Sequence[StreamLike] = (),
    before_each: Callable[[], None] = lambda: None,
) -> None:
    """Make the calls of a batch one after another, without synchronizing.

    `streams` has one for each call; by default they all take the current one.
    """
    methods = list(map(arena.bind, batch))  # First, so that the calls follow each other closely.
    handles = []
    for placed, method, stream in itertools.zip_longest(batch, methods, streams):
        before_each()
        result = method(stream=stream)
        if placed.call.kind.collective == "allreduce_async":
            handles.append(result)
    for handle in handles:
        handle.wait()
