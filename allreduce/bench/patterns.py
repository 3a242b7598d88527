"""Random small integers, whose sums are exact in any order and any dtype.

So one check, bit for bit, serves every path; the test suite is what checks rounding.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

PERIOD = 65_521  # After this a pattern repeats. A prime, so that no tile can stand in for another.
_LARGEST_EXACT_BFLOAT16 = 256
_REDUCERS: dict[str, Any] = {"sum": np.sum, "avg": np.sum, "min": np.min, "max": np.max}


def bound_for(ranks: int) -> int:
    """Return the largest magnitude in a pattern."""
    return max(1, _LARGEST_EXACT_BFLOAT16 // ranks)


def draw_pattern(seeds: Sequence[int], dtype: np.dtype[Any], ranks: int, count: int) -> Any:
    bound = bound_for(ranks)
    return np.random.default_rng(seeds).integers(0 if dtype.kind == "u" else -bound, bound, count)


def reduce_patterns(patterns: Sequence[Any], op: str, dtype: np.dtype[Any]) -> Any:
    """`patterns` has one for each rank."""
    result = _REDUCERS[op](patterns, axis=0)
    if op == "avg":
        wide = np.float64 if dtype == np.float64 else np.float32
        return result.astype(wide) / wide(len(patterns))
    return result


def bits_of(values: Any, dtype: np.dtype[Any]) -> Any:
    """Return the bits that these values have in `dtype`, as unsigned integers."""
    return values.astype(dtype).view(f"u{dtype.itemsize}")
