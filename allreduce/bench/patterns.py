"""Test patterns, and the arrays that are filled from them and checked after a collective.

A pattern is random values, mostly small integers, whose reduction is exact in any order. So one
check, bit for bit, serves every path, and only wires of blocks and a norm need a tolerance. The
test suite is what checks rounding.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from allreduce.arrays import Array, HostArray, round_up
from allreduce.bench.context import BenchContext
from allreduce.dtypes import DTYPES, ITEMSIZES, float_limits, numpy_dtype

PERIOD = 65_521  # After this a pattern repeats. A prime, so that no tile can stand in for another.
_PERIOD_ROWS = 13  # That of a matrix is whole rows, so that their norms repeat too.
_LARGEST_EXACT_BFLOAT16 = 256
_LARGEST_EXACT_FLOAT8 = 8
_WIDEST_WORD = 8
_REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "prod": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "land": np.logical_and,
    "lor": np.logical_or,
    "lxor": np.logical_xor,
}
_FACTORS: dict[str, Sequence[Any]] = {
    "float": (-2, -1, 2),
    "signed": (-3, -1, 2),
    "unsigned": (2, 3, 5),
    # No product of these has a part that is zero, whose sign would depend on the order.
    "complex": (1 + 2j, -2 + 1j, -1 - 2j, 2 - 1j),
}
ALIGNMENT = 512  # That of CuPy's allocator.
# Half a step of a block's scale, which is rounded up to BF16, over its largest value.
_Q8_ERROR = 1.02 / 254
# The worst case of q4 would let anything pass. This is ten standard deviations for uniform values.
_Q4_ERROR = 10 * 0.097 / math.sqrt(3)


def bound_for(ranks: int) -> int:
    """Return the largest magnitude in a pattern."""
    return max(1, _LARGEST_EXACT_BFLOAT16 // ranks)


def draw_pattern(
    seeds: Sequence[int], dtype: np.dtype[Any], ranks: int, count: int, op: str = "sum"
) -> HostArray:
    """Return `count` random values, whose reduction over `ranks` is the same in any order."""
    random, row = np.random.default_rng(seeds), DTYPES[dtype.name]
    member = row.kernel_op(op)

    def seldom(rare: HostArray | int, usual: HostArray | int) -> HostArray:
        """Give about one rank a rare value, or most results would be alike, or too large."""
        return np.where(random.integers(0, ranks + 1, count) == 0, rare, usual)

    if member.startswith("logical"):
        true = random.integers(1, 128, count)
        values = seldom(0, true) if member == "logical_and" else seldom(true, 0)
        return values.astype(dtype)
    if member.startswith("bit"):
        return random.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    if op == "prod":
        return seldom(random.choice(_FACTORS[row.kind], count), 1)
    bound = bound_for(ranks)
    if row.itemsize == 1 and row.kind != "unsigned":
        # A sum of FP8 may be rounded, but only once. One of int8 must fit: MPI's need not wrap.
        bound = _LARGEST_EXACT_FLOAT8 if row.is_float else max(1, bound // 2)
    if row.kind == "complex":
        return random.integers(-bound, bound, 2 * count).astype(np.float64).view(np.complex128)
    return random.integers(0 if row.kind == "unsigned" else -bound, bound, count)


def reduce_patterns(patterns: Sequence[HostArray], op: str, dtype: np.dtype[Any]) -> HostArray:
    """Return what an allreduce must make of a pattern for each rank."""
    result = np.asarray(_REDUCERS[op].reduce(patterns))
    if op != "avg":
        return result
    row = DTYPES[dtype.name]
    wide = numpy_dtype(row.accumulator)
    real = numpy_dtype(DTYPES[row.computes_as].accumulator)
    # NumPy would multiply a complex number by the reciprocal, which rounds twice.
    return np.asarray(result.astype(wide).view(real) / real.type(len(patterns))).view(wide)


def bits_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the unsigned integer of a dtype's size, or for 16 bytes NumPy's opaque type."""
    return np.dtype(f"{'u' if dtype.itemsize <= _WIDEST_WORD else 'V'}{dtype.itemsize}")


def bits_of(values: HostArray, dtype: np.dtype[Any]) -> HostArray:
    """Return the bits that these values have in `dtype`, as its `bits_dtype`."""
    return values.astype(dtype).view(bits_dtype(dtype))


def wire_error(wire: str, ranks: int, by_ring: bool) -> float:
    """Return the largest error of a lossy wire, over the largest result that the inputs could make.

    The inputs together, and the result, are each rounded once; a ring's partial sums too.
    """
    roundings = 2 + (ranks / 2 if by_ring else 0)
    if wire == "q4":
        return math.sqrt(roundings) * _Q4_ERROR
    return roundings * _Q8_ERROR  # That of bf16 is a little less.


@dataclass(frozen=True)
class ArrayLayout:
    """An array's shape, and into how many *parts* it is cut. Each has its own pattern."""

    shape: tuple[int, ...]
    parts: int = 1
    counts: tuple[int, ...] = ()  # The rows of each part, unless the parts are equal.

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def part_sizes(self) -> list[int]:
        """The elements of each part."""
        columns = math.prod(self.shape[1:])
        return [rows * columns for rows in self.counts] or [self.count // self.parts] * self.parts

    @property
    def periods(self) -> list[int]:
        """The elements of each part's pattern."""
        longest = PERIOD if len(self.shape) == 1 else _PERIOD_ROWS * self.shape[-1]
        return [min(longest, size) for size in self.part_sizes]

    def cut(self, counts: Sequence[int]) -> "ArrayLayout":
        """Return the layout of the array's first rows, in parts of these counts."""
        return ArrayLayout((sum(counts), *self.shape[1:]), len(counts), tuple(counts))


# One of the calls that a trial makes in turn: for each rank of the job, the layouts of its arrays.
Step = Sequence[Sequence[ArrayLayout]]


def address_of(array: Array) -> int:
    """Return where a NumPy or CuPy array begins."""
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def room_for(layouts: Sequence[ArrayLayout], dtype: str) -> int:
    """Return the bytes in which `PatternArrays` lays out some arrays."""
    return _spans(layouts, ITEMSIZES[dtype])[-1].stop


def _spans(layouts: Sequence[ArrayLayout], itemsize: int) -> list["slice[int, int, None]"]:
    """Return the bytes that each array takes, with gaps between them."""
    sizes = [layout.count * itemsize for layout in layouts]
    starts = itertools.accumulate(
        (round_up(size, ALIGNMENT) + ALIGNMENT for size in sizes), initial=0
    )
    return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]


@dataclass(frozen=True)
class Patterns:
    """What every rank holds before a call. Parts are numbered through all of a rank's arrays."""

    seed: int
    dtype: np.dtype[Any]
    ranks: int
    periods: Sequence[Sequence[int]]  # By rank and part.
    op: str = "sum"

    def of(self, rank: int, part: int) -> HostArray:
        seeds = self.seed, rank, part
        return draw_pattern(seeds, self.dtype, self.ranks, self.periods[rank][part], self.op)

    def reduced(self, part: int) -> HostArray:
        patterns = [self.of(rank, part) for rank in range(self.ranks)]
        return reduce_patterns(patterns, self.op, self.dtype)


class Expected(NamedTuple):
    """One period of what a part must hold. With no error allowed, the bits must be the same."""

    values: HostArray
    relative_error: float = 0
    absolute_error: float = 0


class RankBytes(NamedTuple):
    """The bytes of one rank's arrays."""

    rank: int
    layouts: Sequence[ArrayLayout]
    arrays: list[Array]
    parts: list[list[Array]]  # Of each array.


class PatternArrays:
    """The arrays of one step of a trial.

    For each of the context's ranks, `lists` has a list of them, and `bytes` their bytes.
    """

    def __init__(
        self,
        context: BenchContext,
        memory: Sequence[Array],
        layouts: Sequence[ArrayLayout],
        dtype: str,
        step: Step,
    ) -> None:
        """Lay `layouts` out in each rank's `memory`, and take the start of each for the step."""
        self._context = context
        self._module = _cupy() if context.on_gpu else np
        self._dtype = numpy_dtype(dtype)
        self._word = f"u{min(self._dtype.itemsize, _WIDEST_WORD)}"  # CuPy's kernels know these.
        self._periods = [[period for each in own for period in each.periods] for own in step]
        starts = [span.start for span in _spans(layouts, self._dtype.itemsize)]
        ranks = [rank.bootstrap.rank for rank in context.ranks]
        self.bytes = [
            self._cut(whole, starts, rank, step[rank])
            for rank, whole in zip(ranks, memory, strict=True)
        ]
        self.lists = [
            [
                raw.view(self._dtype).reshape(layout.shape)
                for raw, layout in zip(own.arrays, own.layouts, strict=True)
            ]
            for own in self.bytes
        ]

    def fill(self, seed: int | None, op: str) -> None:
        """Fill each part with its own pattern, or for None with zeros."""
        patterns = Patterns(seed or 0, self._dtype, self._context.size, self._periods, op)
        for rank, part, bits in self._each_part():
            with self._device_of(bits):
                if seed is None:
                    bits.fill(0)
                    continue
                encoded = self._words_of(patterns.of(rank, part))
                for run, pattern in self._runs(bits, encoded):
                    run[...] = pattern

    def count_wrong(
        self,
        seed: int,
        expect: Callable[[Patterns, int, int], Expected],
        op: str,
        wire: str | None = None,
        path: str = "auto",
    ) -> int:
        """Return how many elements of this process's ranks are not what a call must leave."""
        patterns = Patterns(seed, self._dtype, self._context.size, self._periods, op)
        wrong = 0
        for rank, part, bits in self._each_part():
            expected = expect(patterns, rank, part)
            if wire == "bf16":
                expected = Expected(expected.values.astype(numpy_dtype("bfloat16")))
            elif wire:
                expected = Expected(expected.values, absolute_error=self._error_of(wire, op, path))
            with self._device_of(bits):
                if expected.relative_error or expected.absolute_error:
                    wrong += self._count_far(bits, expected)
                else:
                    runs = self._runs(bits, self._words_of(expected.values))
                    wrong += sum(int((run != pattern).sum()) for run, pattern in runs)
        return wrong

    def _cut(
        self, memory: Array, starts: Sequence[int], rank: int, layouts: Sequence[ArrayLayout]
    ) -> RankBytes:
        own = RankBytes(rank, layouts, [], [])
        for start, layout in zip(starts, layouts, strict=True):
            sizes = (size * self._dtype.itemsize for size in layout.part_sizes)
            bounds = list(itertools.accumulate(sizes, initial=start))
            own.arrays.append(memory[start : bounds[-1]])
            own.parts.append([memory[first:end] for first, end in itertools.pairwise(bounds)])
        return own

    def _each_part(self) -> Iterator[tuple[int, int, Array]]:
        """Yield the rank, the number and the bits of each part that is not empty."""
        for own in self.bytes:
            for number, raw in enumerate(itertools.chain(*own.parts)):
                if raw.size:
                    yield own.rank, number, raw.view(self._word)

    def _words_of(self, values: HostArray) -> HostArray:
        return bits_of(values, self._dtype).view(self._word)

    def _device_of(self, array: Array) -> contextlib.AbstractContextManager[object]:
        return array.device if self._context.on_gpu else contextlib.nullcontext()

    def _error_of(self, wire: str, op: str, path: str) -> float:
        ranks = self._context.size
        largest = bound_for(ranks) * (1 if op == "avg" else ranks)
        error = wire_error(wire, ranks, by_ring=path == "ring")
        if wire == "q4":  # Its error follows the sum's norm, and the patterns are independent.
            error /= math.sqrt(ranks)
        return largest * (error + float(float_limits(self._dtype).eps) / 2)

    def _count_far(self, bits: Array, expected: Expected) -> int:
        far = 0
        for run, pattern in self._runs(bits, expected.values.astype(np.float32)):
            if self._dtype.name == "bfloat16":  # CuPy's kernels need not know the type.
                values = (run.astype(np.uint32) << np.uint32(16)).view(np.float32)
            else:
                values = run.view(self._dtype)
            allowed = abs(pattern) * expected.relative_error + expected.absolute_error
            # Counting the near ones makes a NaN wrong.
            far += run.size - int((abs(values - pattern) <= allowed).sum())
        return far

    def _runs(self, bits: Array, values: HostArray) -> list[tuple[Array, Array]]:
        """Pair a part's whole periods, and its rest, with the values of one period."""
        pattern = self._module.asarray(values)
        periods, rest = divmod(bits.size, values.size)
        runs = [(bits[: bits.size - rest].reshape(periods, values.size), pattern)]
        if rest:
            runs.append((bits[bits.size - rest :], pattern[:rest]))
        return runs


def _cupy() -> Any:
    import cupy

    return cupy
