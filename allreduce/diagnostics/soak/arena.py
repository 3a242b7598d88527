"""The memory in which a soak's calls run, and what it must hold afterwards.

The arrays of a batch of calls lie in one buffer for each rank, with guard bytes between them. So
one copy fills them all, and one comparison verifies them all.
"""

import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from allreduce.arrays import Array, HostArray, StreamLike, library_of, round_up
from allreduce.bench.context import BenchContext
from allreduce.bench.patterns import PERIOD, bits_dtype, bits_of, draw_pattern, reduce_patterns
from allreduce.diagnostics.soak.calls import ALIGNMENT, MAX_LISTED, STRIDES, CallKind, SoakCall
from allreduce.diagnostics.soak.collectives import REDUCED, SoakArray
from allreduce.dtypes import ITEMSIZES, numpy_dtype

_GUARD_BYTES = ALIGNMENT  # At least, on each side of an array.
_MIN_CAPACITY = 8 << 20


class PlacedCall(NamedTuple):
    """A call, and where its arrays lie in the arena."""

    call: SoakCall
    starts: list[int]  # Each array's first element, in all the bytes viewed as the call's dtype.
    end: int  # The byte after its last guard.

    def slices(self, rank: int) -> list[slice | None]:
        """Return where a rank's arrays lie. One that is shorter than a peer's has more guards."""
        stride = self.call.stride
        return [
            array and slice(start, start + array.length * stride, stride)
            for array, start in zip(self.call.arrays[rank], self.starts, strict=True)
        ]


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
        starts = []
        for length in call.lengths:
            lowest = (end + _GUARD_BYTES) // itemsize + call.offset
            beyond = lowest + length * abs(stride)
            starts.append(lowest if stride > 0 else beyond - 1)
            end = round_up(beyond * itemsize + _GUARD_BYTES, ALIGNMENT)
        if end > capacity:
            break
        batch.append(PlacedCall(call, starts, end))
    return batch


class SoakPatterns:
    """Periodic test patterns, from which every input and every expected result is copied.

    Each dtype and op has one pattern, which each rank reads with a shift of its own. So the
    reduction over the ranks is a periodic pattern too, and new data with its right result costs
    only a copy. A `phase` says where in the period a copy begins.
    """

    def __init__(self, seed: int, ranks: int, kinds: Iterable[CallKind]) -> None:
        self._shifts = random.Random(seed).sample(range(PERIOD), ranks)
        self._inputs: dict[tuple[str, str | None], HostArray] = {}
        self._reduced: dict[tuple[str, str | None], HostArray] = {}
        for name, op in {(kind.dtype, kind.op) for kind in kinds}:
            dtype = numpy_dtype(name)
            values = draw_pattern([seed], dtype, ranks, PERIOD, op or "sum")
            self._inputs[name, op] = bits_of(values, dtype)
            if op:
                shifted = [np.roll(values, -shift) for shift in self._shifts]
                self._reduced[name, op] = bits_of(reduce_patterns(shifted, op, dtype), dtype)

    def write(self, bits: HostArray, kind: CallKind, sender: int | None, phase: int) -> None:
        """Write the inputs of the rank `sender`, or for `REDUCED` the reduction of all ranks'."""
        if sender is REDUCED:
            pattern = self._reduced[kind.dtype, kind.op]
        else:
            pattern, phase = self._inputs[kind.dtype, kind.op], phase + self._shifts[sender]
        rest = pattern[phase % PERIOD :]
        while bits.size > rest.size:
            bits[: rest.size] = rest
            bits, rest = bits[rest.size :], pattern
        bits[...] = rest[: bits.size]


class Mistake(NamedTuple):
    """The first wrong element or guard byte that one call left on one rank."""

    position: int  # Of the call in its batch.
    rank: int
    text: str


class ExpectedMemory:
    """What one rank's arena must hold, before a batch and after it, computed on the host.

    `phases` has the phase of the test patterns for each call of the batch.
    """

    def __init__(self, patterns: SoakPatterns, rank: int, capacity: int) -> None:
        self._patterns, self._rank = patterns, rank
        self.bytes = np.full(capacity, 0, np.uint8)  # Unlike zeros, it is resident from the start.

    def write_inputs(self, batch: Sequence[PlacedCall], phases: Sequence[int]) -> None:
        # Guards differ between ranks, or an overrun could replace one with its like.
        self.bytes[: batch[-1].end] = (phases[0] + self._rank) % 255 + 1
        for placed, phase in zip(batch, phases, strict=True):
            start = 0  # A list's arrays follow each other in the pattern.
            for array, bits in self._arrays(placed):
                if array.is_input:
                    self._patterns.write(bits, placed.call.kind, self._rank, phase + start)
                    start += array.length

    def write_results(self, batch: Sequence[PlacedCall], phases: Sequence[int]) -> None:
        for placed, phase in zip(batch, phases, strict=True):
            for array, bits in self._arrays(placed):
                rest = bits
                for sender, start, length in array.result:
                    self._patterns.write(rest[:length], placed.call.kind, sender, phase + start)
                    rest = rest[length:]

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

    def _arrays(self, placed: PlacedCall) -> Iterator[tuple[SoakArray, HostArray]]:
        """Yield this rank's arrays in a call, each with its bits."""
        bits = self.bytes.view(bits_dtype(numpy_dtype(placed.call.kind.dtype)))
        for array, where in zip(
            placed.call.arrays[self._rank], placed.slices(self._rank), strict=True
        ):
            if array:
                yield array, bits[where]

    def _describe(self, placed: PlacedCall, byte: int, found: HostArray) -> str:
        dtype = numpy_dtype(placed.call.kind.dtype)
        element = byte // dtype.itemsize
        for number, array in enumerate(placed.slices(self._rank)):
            if array and element in (elements := range(array.start, array.stop, array.step)):
                wrong, right = (each.view(dtype)[element] for each in (found, self.bytes))
                where = f"element {elements.index(element)} of array {number}"
                return f"{where} is {wrong}, not {right}"
        distance = byte - placed.starts[0] * dtype.itemsize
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
            ExpectedMemory(patterns, rank.bootstrap.rank, capacity) for rank in context.ranks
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
        call, kind, context = placed.call, placed.call.kind, self._context
        if kind.dtype not in self._views:
            dtype = numpy_dtype(kind.dtype)
            self._views[kind.dtype] = [memory.view(dtype) for memory in self._memory]
        ranks = [comm.rank for comm in context.ranks]
        by_rank: list[Any] = [
            [where and view[where] for where in placed.slices(rank)]
            for rank, view in zip(ranks, self._views[kind.dtype], strict=True)
        ]
        if kind.row.counted == "list":
            by_rank = [[arrays] for arrays in by_rank]
        arguments, keywords = by_rank[0], call.keywords(ranks[0])
        if context.is_local:
            arguments = [*zip(*by_rank, strict=True)]
            if kind.row.counted == "pair":
                keywords = {
                    name: [call.keywords(each)[name] for each in ranks] for name in keywords
                }
        if "out" in kind.row.keywords:
            keywords["out"] = arguments.pop()
        method = getattr(context.pipe, kind.row.method)
        return functools.partial(method, *arguments, **keywords, path=kind.path)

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
