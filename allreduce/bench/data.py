"""The array that a sweep reduces: filled from a random pattern, and checked against its reduction.

The pattern holds small integers, whose sums are exact in any order and any dtype. So one check, bit
for bit, serves every path; the test suite is what checks rounding.
"""

from typing import Any

import numpy as np

from allreduce.arrays import DTYPES
from allreduce.pipeline import Pipeline

_PERIOD = 65_521  # A prime, so that no tile can stand in for another.
_LARGEST_EXACT_BFLOAT16 = 256
_REDUCERS: dict[str, Any] = {"sum": np.sum, "avg": np.sum, "min": np.min, "max": np.max}


def array_module(pipe: Pipeline) -> Any:
    if pipe.device == "cpu":
        return np
    import cupy

    return cupy


class Data:
    def __init__(self, pipe: Pipeline, memory: Any, count: int, dtype: str) -> None:
        """`memory` is an array of bytes, on the pipeline's device."""
        self._pipe = pipe
        self._module = array_module(pipe)
        self._dtype = DTYPES[dtype]
        raw = memory[: count * self._dtype.itemsize]
        self.array = raw.view(self._dtype)
        self._bits = raw.view(f"u{self._dtype.itemsize}")

    def fill(self, seed: int) -> None:
        for part, pattern in self._parts(self._pattern(seed, self._pipe.rank)):
            part[...] = pattern

    def count_wrong(self, seed: int, op: str) -> int:
        patterns = [self._pattern(seed, rank) for rank in range(self._pipe.size)]
        expected = _REDUCERS[op](patterns, axis=0)
        if op == "avg":
            wide = np.float64 if self._dtype == np.float64 else np.float32
            expected = expected.astype(wide) / wide(self._pipe.size)
        return sum(int((part != pattern).sum()) for part, pattern in self._parts(expected))

    def _pattern(self, seed: int, rank: int) -> Any:
        bound = max(1, _LARGEST_EXACT_BFLOAT16 // self._pipe.size)
        lowest = 0 if self._dtype.kind == "u" else -bound
        generator = np.random.default_rng([seed, rank])
        return generator.integers(lowest, bound, min(_PERIOD, self._bits.size))

    def _parts(self, values: Any) -> list[tuple[Any, Any]]:
        """Pair the array's whole periods, and its rest, with the bits of `values`."""
        pattern = self._module.asarray(values.astype(self._dtype).view(self._bits.dtype))
        periods, rest = divmod(self._bits.size, _PERIOD)
        parts = [(self._bits[periods * _PERIOD :], pattern[:rest])]
        if periods:
            parts.append((self._bits[: periods * _PERIOD].reshape(periods, _PERIOD), pattern))
        return parts
