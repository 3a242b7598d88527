"""The patterns by which the benchmarks and the soak verify results."""

import functools

import numpy as np
import pytest

from allreduce.bench.patterns import bits_of, draw_pattern, reduce_patterns
from allreduce.dtypes import DTYPES, numpy_dtype

COMBINE = {
    **dict.fromkeys(("sum", "avg"), np.add),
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


def as_a_tree(combine, arrays):
    if len(arrays) == 1:
        return arrays[0]
    return combine(as_a_tree(combine, arrays[::2]), as_a_tree(combine, arrays[1::2]))


@pytest.mark.parametrize("ranks", [2, 3, 8, 32])
def test_a_reduction_has_the_same_bits_in_any_order_and_tells_elements_apart(ranks):
    for row in DTYPES.values():
        dtype, wide = numpy_dtype(row.name), numpy_dtype(row.accumulator)
        for op in row.ops:
            patterns = [draw_pattern([7, rank], dtype, ranks, 500, op) for rank in range(ranks)]
            expected = bits_of(reduce_patterns(patterns, op, dtype), dtype)
            assert (expected[1:] != expected[:-1]).sum() > 50 or op in ("min", "max", "and", "or")
            held = [pattern.astype(dtype).astype(wide) for pattern in patterns]
            for order in (functools.reduce, as_a_tree):
                result = order(COMBINE[op], held)
                if op == "avg":
                    result = (result.view(result.real.dtype) / ranks).view(wide)
                assert result.astype(dtype).tobytes() == expected.tobytes(), (row.name, op)
