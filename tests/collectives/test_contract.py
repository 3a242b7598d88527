"""Every path, device, dtype and rank count gives the promised bits, the same on every rank."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import reference
from support.collective_checks import reduce_views
from support.marks import slow_except
from support.paths import every_path, run_on_path
from support.ranks import Case


def reduce_sizes(pipe, path, dtype, op):
    # Small and large, in whole packs and not: each takes another kernel or branch.
    large = (1100 << 10 if pipe.device == "cpu" else 5 << 20) // pipe.size
    counts = (5, 4096, large // reference.numpy_dtype(dtype).itemsize // 64 * 64)
    return [Case.random(pipe, count, dtype).reduce(op, path) for count in (*counts, counts[2] + 3)]


@every_path
@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("ranks", slow_except([1, 2, 3, 4, 8], 1, 2, 3))
def test_sum(job, device, path, dtype, ranks):
    run_on_path(job(ranks), reduce_sizes, device, path, dtype, "sum")


@every_path
@pytest.mark.parametrize(
    ("dtype", "op"),
    [(dtype, op) for dtype in reference.DTYPES for op in reference.ops_for(dtype)[1:]],
)
def test_other_ops(job, device, path, dtype, op):
    run_on_path(job(3), reduce_sizes, device, path, dtype, op)


@st.composite
def memory_orders(draw, dimensions):
    """How one rank holds an array: an offset, a step on each axis, an order of the axes."""
    steps = st.lists(st.sampled_from([1, 1, 2, -1, -3]), min_size=dimensions, max_size=dimensions)
    return draw(st.integers(0, 5)), draw(steps), draw(st.permutations(range(dimensions)))


@st.composite
def calls(draw, ranks):
    shape = draw(st.lists(st.integers(0, 24), min_size=1, max_size=3))
    dtype = draw(st.sampled_from(reference.DTYPES))
    op = draw(st.sampled_from(reference.ops_for(dtype)))
    orders = [draw(memory_orders(len(shape))) for _ in range(ranks)]
    return shape, dtype, op, orders, draw(st.integers(0, 2**32))


@every_path
@settings(max_examples=40)
@given(call=calls(ranks=3))
def test_elements_pair_by_logical_index(job, device, path, call):
    run_on_path(job(3), reduce_views, device, path, *call)
