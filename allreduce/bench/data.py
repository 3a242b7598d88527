"""The arrays that a sweep reduces: filled from a random pattern, and checked against its reduction.

The check is bit for bit. Only q8_0 needs a tolerance.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from allreduce.arrays import round_up
from allreduce.bench.context import BenchContext
from allreduce.bench.patterns import PERIOD, bits_of, bound_for, draw_pattern, reduce_patterns
from allreduce.dtypes import float_limits, numpy_dtype

_ALIGNMENT = 512  # That of CuPy's allocator.
# Half a step of a block's scale, which is rounded up to BF16, over its largest value.
_Q8_ERROR = 1.02 / 254


def room_for(nbytes: int, arrays: int) -> int:
    """Return the bytes in which `Data` lays out some arrays, with gaps between them."""
    return (arrays - 1) * (round_up(nbytes, _ALIGNMENT) + _ALIGNMENT) + nbytes


def wire_error(ranks: int, by_ring: bool) -> float:
    """Return the most error of a lossy wire, over the largest result that the inputs could make.

    The inputs together, and the result, are each rounded once; a ring's partial sums too.
    """
    return (2 + (ranks / 2 if by_ring else 0)) * _Q8_ERROR  # That of bf16 is a little less.


class Data:
    def __init__(
        self, context: BenchContext, memory: Sequence[Any], nbytes: int, dtype: str, arrays: int = 1
    ) -> None:
        """`memory` is an array of bytes for each of the team's ranks."""
        self._context = context
        self._module = _cupy() if context.on_gpu else np
        self._dtype = numpy_dtype(dtype)
        self._bits = np.dtype(f"u{self._dtype.itemsize}")
        self._count = nbytes // self._dtype.itemsize
        starts = [room_for(nbytes, index + 1) - nbytes for index in range(arrays)]
        self._raw = [[whole[start : start + nbytes] for start in starts] for whole in memory]
        self.lists = [[raw.view(self._dtype) for raw in each] for each in self._raw]

    def fill(self, seed: int | None) -> None:
        """None stands for zeros."""
        for rank, index, bits in self._each_array():
            with self._device_of(bits):
                if seed is None:
                    bits.fill(0)
                    continue
                for part, pattern in self._parts(
                    bits, self._encoded(self._pattern(seed, rank, index))
                ):
                    part[...] = pattern

    def count_wrong(self, seed: int, op: str, wire: str | None = None, path: str = "auto") -> int:
        """Count over this process's ranks."""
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

    def _each_array(self) -> Iterator[tuple[int, int, Any]]:
        for rank, arrays in zip(self._context.ranks, self._raw, strict=True):
            for index, raw in enumerate(arrays if self._count else ()):
                yield rank.bootstrap.rank, index, raw.view(self._bits)

    def _device_of(self, array: Any) -> Any:
        return array.device if self._context.on_gpu else contextlib.nullcontext()

    def _pattern(self, seed: int, rank: int, index: int) -> Any:
        count = min(PERIOD, self._count)
        return draw_pattern([seed, rank, index], self._dtype, self._context.size, count)

    def _result(self, seed: int, index: int, op: str, wire: str | None) -> Any:
        patterns = [self._pattern(seed, rank, index) for rank in range(self._context.size)]
        result = reduce_patterns(patterns, op, self._dtype)
        return result.astype(numpy_dtype("bfloat16")) if wire == "bf16" else result

    def _q8_tolerance(self, op: str, path: str) -> float:
        ranks = self._context.size
        largest = bound_for(ranks) * (1 if op == "avg" else ranks)
        error = wire_error(ranks, by_ring=path == "ring")
        return largest * (error + float(float_limits(self._dtype).eps) / 2)

    def _count_far(self, bits: Any, result: Any, tolerance: float) -> int:
        far = 0
        for part, expected in self._parts(bits, result.astype(np.float32)):
            if self._dtype.name == "bfloat16":  # CuPy's kernels need not know the type.
                values = (part.astype(np.uint32) << np.uint32(16)).view(np.float32)
            else:
                values = part.view(self._dtype)
            # Counting the near ones makes a NaN wrong.
            far += part.size - int((abs(values - expected) <= tolerance).sum())
        return far

    def _encoded(self, values: Any) -> Any:
        return bits_of(values, self._dtype)

    def _parts(self, bits: Any, values: Any) -> list[tuple[Any, Any]]:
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
