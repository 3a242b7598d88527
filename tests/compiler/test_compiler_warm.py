"""With `retrace=False`, a call like an earlier one reaches its graph without any Python."""

import gc
import weakref
from typing import NamedTuple

import numpy as np
import pytest
from support.frames import frames_of
from support.graphs import Copies, assert_all_same, build, executables_of, on_host
from support.op_arrays import Array
from support.op_harness import PyTorch, library_on
from support.ranks import kept_pipe, open_pipe

from allreduce import ops

ROWS = Array((4, 64))


class Pair(NamedTuple):
    first: object
    second: object


def assert_warm(device, compiled, *args, **kwargs):
    frames = frames_of(compiled, *args, **kwargs)
    if device == "cpu":  # There is no graph, so Python runs the actions.
        assert frames[:2] == ["Compiled.__call__", "WarmTrace.run"]
    else:
        assert frames == ["Compiled.__call__"]


def check_nested(library, device):
    (w,) = Copies(library, build([Array((64, 64), "q4_0")])).arrays

    def function(pair, tag, *, factor):
        y = ops.scale(ops.linear(ops.add(*pair), w), factor)
        return Pair(y[1:], [ops.quantize(y, "q8_0"), pair.first.T])

    compiled, tag = ops.compile(function, retrace=False), object()
    pairs = [Pair(*Copies(library, build([ROWS, ROWS], seed)).arrays) for seed in range(4)]
    compiled(pairs[0], tag, factor=2)
    assert_warm(device, compiled, pairs[1], tag, factor=2)
    results = [compiled(pair, tag, factor=2) for pair in pairs]
    for pair, result in zip(pairs, results, strict=True):
        expected = function(pair, tag, factor=2)
        assert (type(result), type(result.second)) == (Pair, list)
        assert_all_same(*(on_host([each.first, *each.second]) for each in (result, expected)))


def test_a_warm_call_runs_no_python(device):
    check_nested(library_on(device), device)


def test_nor_does_one_on_tensors(with_torch, device):
    check_nested(PyTorch("cuda" if device == "gpu" else "cpu"), device)


def sum_warmly(device):
    pipes = [kept_pipe(device), open_pipe(device)]
    held = [Copies(library_on(device), build([ROWS], seed)).arrays for seed in range(4)]
    for used in (pipes[:1], pipes):

        def function(x, used=used):
            for pipe in used * 2:
                x = ops.allreduce(ops.tanh(x), pipe)
            return x

        compiled = ops.compile(function, retrace=False)
        compiled(*held[0])
        assert_warm(device if len(used) == 1 else "cpu", compiled, *held[1])
        for arguments in held:
            assert_all_same(on_host(compiled(*arguments)), on_host(function(*arguments)))
    pipes[1].close()
    with pytest.raises(ValueError, match="closed"):
        compiled(*held[0])


def test_with_collectives(job, device):
    job(2).run(sum_warmly, device)


def test_arguments_that_come_to_overlap_are_refused(device):
    compiled = ops.compile(lambda x, out: ops.exp(x, out=out), retrace=False)
    (whole,) = Copies(library_on(device), build([Array((256,))])).arrays
    for _ in range(2):
        compiled(whole[:64], whole[64:128])
        assert_warm(device, compiled, whole[128:192], whole[:64])
        with pytest.raises(ValueError, match="shares memory"):
            compiled(whole[:64], whole[60:124])


def test_a_warm_call_takes_nothing_that_a_cold_one_refuses():
    compiled = ops.compile(lambda x, out, k=1: ops.top_k(ops.exp(x, out=out), k), retrace=False)
    x, out, frozen = build([ROWS] * 3)
    frozen.flags.writeable = False
    for bad in ((x, frozen, 1), (x, out, True), (x, out, {1}), (np.ma.masked_array(x), out, 1)):
        compiled(x, out, 1)
        with pytest.raises((TypeError, ValueError)):
            compiled(*bad)


def test_a_warm_call_follows_an_arena_that_has_grown(device):
    compiled = ops.compile(lambda x: ops.softmax(ops.softmax(x)), retrace=False)
    small, large = Copies(library_on(device), build([ROWS, Array((400, 64))])).arrays
    compiled(small)
    compiled(large)
    assert "Executable.run" in frames_of(compiled, small)
    assert_warm(device, compiled, small)
    assert len(executables_of(compiled)) == 2


def test_a_function_that_is_part_of_a_cycle_is_collected():
    class Owner:
        def __init__(self):
            self.step = ops.compile(lambda x, owner: (ops.exp(x), owner), retrace=False)

    owner = Owner()
    for _ in range(2):
        owner.step(np.ones(1, np.float32), owner)
    reference = weakref.ref(owner)
    del owner
    gc.collect()
    assert reference() is None
