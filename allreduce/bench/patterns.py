"""Test patterns, and the arrays that are filled from them and checked against their reduction.

A pattern is random small integers, whose sums are exact in any order and any dtype. So one check,
bit for bit, serves every path, and only the q8_0 wire needs a tolerance. The test suite is what
checks rounding.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from allreduce.arrays import Array, HostArray, round_up
from allreduce.bench.context import BenchContext
from allreduce.dtypes import float_limits, numpy_dtype

PERIOD = 65_521  # After this a pattern repeats. A prime, so that no tile can stand in for another.
_LARGEST_EXACT_BFLOAT16 = 256
_REDUCERS: dict[str, Any] = {"sum": np.sum, "avg": np.sum, "min": np.min, "max": np.max}
_ALIGNMENT = 512  # That of CuPy's allocator.
# Half a step of a block's scale, which is rounded up to BF16, over its largest value.
_Q8_ERROR = 1.02 / 254


def bound_for(ranks: int) -> int:
    """Return the largest magnitude in a pattern."""
    return max(1, _LARGEST_EXACT_BFLOAT16 // ranks)


def draw_pattern(seeds: Sequence[int], dtype: np.dtype[Any], ranks: int, count: int) -> HostArray:
    """Return `count` random integers, small enough for an exact sum over `ranks`."""
    bound = bound_for(ranks)
    return np.random.default_rng(seeds).integers(0 if dtype.kind == "u" else -bound, bound, count)


def reduce_patterns(patterns: Sequence[HostArray], op: str, dtype: np.dtype[Any]) -> HostArray:
    """Return what an allreduce must make of a pattern for each rank."""
    result = _REDUCERS[op](patterns, axis=0)
    if op == "avg":
        wide = np.float64 if dtype == np.float64 else np.float32
        result = result.astype(wide) / wide(len(patterns))
    return np.asarray(result)


def bits_of(values: HostArray, dtype: np.dtype[Any]) -> HostArray:
    """Return the bits that these values have in `dtype`, as unsigned integers."""
    return values.astype(dtype).view(f"u{dtype.itemsize}")


def room_for(nbytes: int, arrays: int) -> int:
    """Return the bytes in which `PatternArrays` lays out some arrays, with gaps between them."""
    return (arrays - 1) * (round_up(nbytes, _ALIGNMENT) + _ALIGNMENT) + nbytes


def wire_error(ranks: int, by_ring: bool) -> float:
    """Return the largest error of a lossy wire, over the largest result that the inputs could make.

    The inputs together, and the result, are each rounded once; a ring's partial sums too.
    """
    return (2 + (ranks / 2 if by_ring else 0)) * _Q8_ERROR  # That of bf16 is a little less.


class PatternArrays:
    """The arrays of a trial: `lists` has a list of them for each of the context's ranks."""

    def __init__(
        self,
        context: BenchContext,
        memory: Sequence[Array],
        nbytes: int,
        dtype: str,
        arrays: int = 1,
    ) -> None:
        """Lay them out in `memory`, which is an array of bytes for each rank."""
        self._context = context
        self._module = _cupy() if context.on_gpu else np
        self._dtype = numpy_dtype(dtype)
        self._bits = np.dtype(f"u{self._dtype.itemsize}")
        self._count = nbytes // self._dtype.itemsize
        starts = [room_for(nbytes, index + 1) - nbytes for index in range(arrays)]
        self._raw = [[whole[start : start + nbytes] for start in starts] for whole in memory]
        self.lists = [[raw.view(self._dtype) for raw in each] for each in self._raw]

    def fill(self, seed: int | None) -> None:
        """Fill each array with its own pattern, or for None with zeros."""
        for rank, index, bits in self._each_array():
            with self._device_of(bits):
                if seed is None:
                    bits.fill(0)
                    continue
                encoded = self._encoded(self._pattern(seed, rank, index))
                for part, pattern in self._parts(bits, encoded):
                    part[...] = pattern

    def count_wrong(self, seed: int, op: str, wire: str | None = None, path: str = "auto") -> int:
        """Return how many elements of this process's ranks differ from the reduced patterns."""
        results = [self._result(seed, index, op, wire) for index in range(len(self._raw[0]))]
        wrong = 0
        for _, index, bits in self._each_array():
            with self._device_of(bits):
                if wire == "q8_0":
                    wrong += self._count_far(bits, results[index], self._q8_tolerance(op, path))
                else:
                    parts = self._parts(bits, self._encoded(results[index]))
                    wrong += sum(int((part != pattern).sum()) for part, pattern in parts)
        return wrong

    def _each_array(self) -> Iterator[tuple[int, int, Array]]:
        for rank, arrays in zip(self._context.ranks, self._raw, strict=True):
            for index, raw in enumerate(arrays if self._count else ()):
                yield rank.bootstrap.rank, index, raw.view(self._bits)

    def _device_of(self, array: Array) -> contextlib.AbstractContextManager[object]:
        return array.device if self._context.on_gpu else contextlib.nullcontext()

    def _pattern(self, seed: int, rank: int, index: int) -> HostArray:
        count = min(PERIOD, self._count)
        return draw_pattern([seed, rank, index], self._dtype, self._context.size, count)

    def _result(self, seed: int, index: int, op: str, wire: str | None) -> HostArray:
        patterns = [self._pattern(seed, rank, index) for rank in range(self._context.size)]
        result = reduce_patterns(patterns, op, self._dtype)
        return result.astype(numpy_dtype("bfloat16")) if wire == "bf16" else result

    def _q8_tolerance(self, op: str, path: str) -> float:
        ranks = self._context.size
        largest = bound_for(ranks) * (1 if op == "avg" else ranks)
        error = wire_error(ranks, by_ring=path == "ring")
        return largest * (error + float(float_limits(self._dtype).eps) / 2)

    def _count_far(self, bits: Array, result: HostArray, tolerance: float) -> int:
        far = 0
        for part, expected in self._parts(bits, result.astype(np.float32)):
            if self._dtype.name == "bfloat16":  # CuPy's kernels need not know the type.
                values = (part.astype(np.uint32) << np.uint32(16)).view(np.float32)
            else:
                values = part.view(self._dtype)
            # Counting the near ones makes a NaN wrong.
            far += part.size - int((abs(values - expected) <= tolerance).sum())
        return far

    def _encoded(self, values: HostArray) -> HostArray:
        return bits_of(values, self._dtype)

    def _parts(self, bits: Array, values: HostArray) -> list[tuple[Array, Array]]:
        """Pair an array's whole periods, and its rest, with the values of one period."""
        pattern = self._module.asarray(values)
        periods, rest = divmod(bits.size, PERIOD)
        parts = [(bits[periods * PERIOD :], pattern[:rest])] if rest else []
        if periods:
            parts.append((bits[: periods * PERIOD].reshape(periods, PERIOD), pattern))
        return parts


def _cupy() -> Any:
    import cupy

    return cupy
