"""An op's call that is like an earlier one runs no Python, and takes only what that would."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.frames import frames_of
from support.graphs import Copies, assert_all_same, build, on_host
from support.op_arrays import F16, I32, Array
from support.op_harness import PyTorch, library_on

from allreduce import Pipeline, ops

ROWS = Array((4, 64))

CALLS = {
    "in place": (ops.add, [ROWS, ROWS], lambda x, y: ((x, y), {"out": x})),
    "a number": (ops.mul, [ROWS], lambda x: ((x, id(x) % 1000 / 7), {})),
    "an integer": (ops.clamp, [ROWS], lambda x: ((x, 0), {})),
    "a flag": (ops.gelu, [ROWS], lambda x: ((x, True), {})),
    "no weight": (ops.rms_norm, [ROWS], lambda x: ((x, None, 1e-5), {})),
    "a dtype": (ops.cast, [ROWS, Array((1,), F16)], lambda x, y: ((x, y.dtype), {})),
    "a shape": (ops.repeat, [ROWS, Array((8, 64))], lambda x, y: ((x, y.shape), {})),
    "a list": (ops.concat, [ROWS, ROWS], lambda x, y: (([x, y],), {})),
    "scratch": (ops.sum, [Array((1 << 20,))], lambda x: ((x, [0]), {})),
    "quantised operand": (ops.linear, [ROWS, Array((8, 64), "q4_0")], lambda *both: (both, {})),
    "quantised result": (ops.quantize, [ROWS], lambda x: ((x, "q8_0"), {})),
}


def check_warm(library, device, name):
    function, recipes, arrange = CALLS[name]
    held = [Copies(library, build(recipes, seed)).arrays for seed in (0, 1, 1)]
    cold, warm, again = (arrange(*arrays) for arrays in held)
    function(*cold[0], **cold[1])
    frames = frames_of(function, *warm[0], **warm[1])
    if device == "cpu":  # NumPy computes, and Python directs that.
        assert frames[:2] == [function.__name__, "CheckedCall.compute"]
    else:
        assert frames == [function.__name__]
    args, kwargs = again
    expected = on_host(ops.compile(lambda: function(*args))())  # By way of Python's checks.
    assert_all_same(on_host(function(*args, **kwargs)), expected)


@pytest.mark.parametrize("name", CALLS)
def test_a_warm_call_runs_no_python(device, name):
    check_warm(library_on(device), device, name)


@pytest.mark.parametrize("name", CALLS)
def test_nor_does_one_on_tensors(with_torch, device, name):
    check_warm(PyTorch("cuda" if device == "gpu" else "cpu"), device, name)


def test_a_collective_is_checked_natively():
    x = np.ones(4, np.float32)
    with Pipeline(device="cpu") as pipe:
        for function in (ops.allreduce, ops.allgather, ops.reduce_scatter):
            function(x, pipe)
            assert "bind" not in frames_of(function, x.copy(), pipe)
            assert function(x, pipe).tolist() == x.tolist()


def test_an_overlap_is_refused_after_calls_that_had_none(device):
    (whole,) = Copies(library_on(device), build([Array((256,))])).arrays
    for _ in range(2):
        ops.exp(whole[:64], out=whole[64:128])
        ops.exp(whole[:64], out=whole[:64])
        ops.exp(whole[:128:2], out=whole[1:128:2])
        for x, out in ((whole[:64], whole[60:124]), (whole[:128:2], whole[4:132:2])):
            with pytest.raises(ValueError, match="shares memory"):
                ops.exp(x, out=out)
        ops.fwht(whole[:64], out=whole[64:128])
        ops.repeat(whole[:64], (64,), out=whole[64:128])
        with pytest.raises(ValueError, match="shares memory"):
            ops.repeat(whole[:64], (64,), out=whole[:64])


def test_a_warm_call_takes_nothing_that_a_cold_one_refuses():
    x, frozen, indices = build([ROWS, ROWS, Array((2,), I32)])
    frozen.flags.writeable = False
    indices[:] = 0
    blocks, shape = ops.quantize(x, "q8_0"), [8, 64]
    pairs = [
        (lambda out: ops.exp(x, out=out), x.copy(), frozen),
        (lambda out: ops.exp(x, out=out), x.copy(), 1.0),
        (ops.exp, x, np.ma.masked_array(x)),
        (ops.exp, x, x.astype(">f4")),
        (ops.exp, x, x.view(np.int32)),
        (ops.dequantize, blocks, blocks.data),
        (lambda number: ops.add(x, number), 1, 10**400),
        (lambda number: ops.add(x, number), 1, None),
        (lambda k: ops.top_k(x, k), 1, True),
        (lambda k: ops.top_k(x, k), 1, 1.0),
        (lambda descending: ops.argsort(x, descending), True, 1),
        (lambda dtype: ops.cast(x, dtype), np.float16, np.float64),
        (lambda extents: ops.repeat(x, extents), shape, [8.0, 64]),
        (lambda each: ops.get_rows(x, each), indices, indices + 4),
    ]
    for call, good, bad in pairs:
        for _ in range(2):
            call(good)
            with pytest.raises((TypeError, ValueError, IndexError)):
                call(bad)
    shape[0] = 12
    assert ops.repeat(x, shape).shape == (12, 64)


def test_a_warm_op_is_still_traced():
    x = np.ones(3, np.float32)
    ops.exp(x)
    assert "1 op in 1 step" in ops.compile(lambda: ops.exp(x)).explain()


def test_threads_and_finalizers_call_ops_at_once(device):
    (x,) = Copies(library_on(device), build([ROWS])).arrays
    (values,) = on_host(x)

    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            ops.add(x, -1.0)

    def work(number):
        for _ in range(200):
            Cycle()
            assert_all_same(on_host(ops.add(x, number)), [values + np.float32(number)])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_warm_calls_leak_no_reference(device):
    x, w = Copies(library_on(device), build([ROWS, Array((8, 64), "q4_0")])).arrays

    def counts_after_calls():
        for _ in range(100):
            ops.linear(x, w)
            ops.add(x, 0.0, out=x)
            blocks = ops.quantize(x, "q8_0")
        return [sys.getrefcount(each) for each in (x, w, w.data, blocks, blocks.data)]

    assert counts_after_calls() == counts_after_calls()
