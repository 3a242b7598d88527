"""The CUDA side of every op against its NumPy side, called directly and replayed from a graph."""

import numpy as np
import pytest
from support.op_arrays import POISON
from support.op_bounds import assert_same
from support.op_cases import CASES, OP_NAMES, cases_of
from support.op_harness import (
    Call,
    CuPy,
    PyTorch,
    awkward_view,
    check_call,
    each_case,
    expect_of_gpu,
    noting,
    suits_pytorch,
)
from support.ranks import capture, new_stream

from allreduce import ops

pytestmark = pytest.mark.gpu
every_op = pytest.mark.parametrize("op", OP_NAMES)


@each_case(CASES)
def test_cupy_arrays(case):
    args, kwargs = case.arguments()
    expectation = expect_of_gpu(case.op, args, kwargs)
    views = ("plain", None, awkward_view(case, expectation.result))
    check_call(CuPy(), case.op, args, kwargs, expectation, views)


def check_replays(case, call, replay):
    """Values, indices and lengths all change from one replay to the next."""
    for turn in (1, 2):
        args, kwargs = case.arguments(turn)
        call.refill(args, kwargs)
        replay()
        expect_of_gpu(case.op, args, kwargs).check(call.result())


def occupy_free_memory():
    """Return poisoned arrays over all that CuPy's pool would hand out on the current stream."""
    import cupy

    pool = cupy.get_default_memory_pool()
    taken, size = [], 1 << pool.free_bytes().bit_length()
    while size >= 512:  # The pool's unit.
        free = pool.free_bytes()
        if free >= size:
            taken.append(CuPy().upload(np.full(size, POISON, np.uint8)))
        if pool.free_bytes() >= free:
            size //= 2
    return taken


def check_cupy_graph(case, stream):
    import cupy

    call = Call(CuPy(), case.op, *case.arguments())
    stream.synchronize()
    cupy.get_default_memory_pool().free_all_blocks()  # So that what is free later was scratch.
    graph = capture(stream, call.launch)
    bystanders = occupy_free_memory()
    check_replays(case, call, lambda: graph.launch(stream))
    for each in bystanders:
        assert (each.get() == POISON).all(), "a replay wrote to memory that the pool gave away"


@every_op
def test_cupy_graphs(op):
    with new_stream() as stream:
        for case in cases_of(op):
            with noting(case.id):
                check_cupy_graph(case, stream)


@every_op
def test_pytorch_tensors_and_graphs(with_torch, op):
    import torch

    library = PyTorch("cuda")
    for case in list(filter(suits_pytorch, cases_of(op)))[::7]:
        with noting(case.id):
            args, kwargs = case.arguments()
            check_call(library, op, args, kwargs, expect_of_gpu(op, args, kwargs), (None, "padded"))
            call, graph = Call(library, op, args, kwargs), torch.cuda.CUDAGraph()
            marker = torch.zeros(1, device="cuda")
            with torch.cuda.graph(graph):
                marker.zero_()  # PyTorch warns of an empty graph.
                call.launch()
            check_replays(case, call, graph.replay)


@pytest.mark.huge
def test_more_elements_than_an_int32_counts():
    """Row `i` of the large array is row `i % 3` of the small one, until the last is replaced."""
    import cupy

    rows, width = 3 * 174_763, 4096
    assert (rows - 1) * width >= 1 << 31
    small = np.random.default_rng(0).integers(-8, 8, (4, width)).astype(np.float16)
    pattern, last = cupy.asarray(small[:3]), cupy.asarray(small[3:])
    picks = cupy.asarray(np.array([0, rows // 2, rows - 2, rows - 1]))
    picked = small[[0, rows // 2 % 3, (rows - 2) % 3, 3]]

    large = ops.repeat(pattern, (rows, width))
    ops.set_rows(large, picks[3:], last)
    assert_same(ops.get_rows(large, picks).get(), picked)
    for op, others in (("sum", ()), ("argmax", ()), ("linear", (small[:1],))):
        function = getattr(ops, op)
        result = function(large, *map(cupy.asarray, others)).get()
        assert_same(result[picks.get()], function(picked, *others), bitwise=False)
    as_weights = ops.linear(last, large).get()[:, picks.get()]
    assert_same(as_weights, ops.linear(small[3:], picked), bitwise=False)
    blocks = ops.get_rows(ops.quantize(large, "q8_0"), picks).get()
    assert_same(blocks, ops.dequantize(ops.quantize(picked, "q8_0")), bitwise=False)

    ops.scale(large, 2, out=large)
    ops.add(large, last, out=large)
    ops.relu(large[:, ::-1], out=large[:, ::-1])
    picked = np.maximum(2 * picked + small[3:], 0)
    assert_same(large[-1].get(), picked[-1], bitwise=False)
    assert_same(ops.get_rows(large, picks).get(), picked, bitwise=False)
    ops.rms_norm(large, out=large)
    np.testing.assert_allclose(ops.get_rows(large, picks).get(), ops.rms_norm(picked), 2.0**-10)
