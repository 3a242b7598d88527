"""A compiled function never replays stale work, keeps its results safe, and its memory bounded."""

import gc
import pickle
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from support.graphs import (
    Copies,
    assert_all_same,
    build,
    check_compiled,
    executables_of,
    on_host,
    outcome,
)
from support.op_arrays import BF16, F16, Array
from support.op_harness import PyTorch, library_on
from support.ranks import assign, capture, new_stream

from allreduce import arrays, ops
from allreduce.compiler import compiled as caching

both_ways = pytest.mark.parametrize("retrace", [True, False])


def on(device, *recipes, seed=0):
    return Copies(library_on(device), build(recipes, seed)).arrays


def assert_as_eager(compiled, *args, **kwargs):
    assert_all_same(*(on_host(way(*args, **kwargs)) for way in (compiled, compiled.__wrapped__)))


def block(x, w, gate=ops.swiglu, eps=1e-6, factor=0.5):
    normed = ops.rms_norm(x, eps=eps)
    return ops.softmax(ops.scale(gate(ops.linear(normed, w), ops.linear(x, w)), factor))


@both_ways
def test_any_change_of_an_argument_is_seen(device, retrace):
    compiled, held = ops.compile(block, retrace=retrace), []
    x, w = Array((2, 64)), Array((64, 64))
    changes = [
        (x, w, {}),
        (Array((3, 64)), w, {}),
        (Array((20, 64)), w, {}),
        (Array((2, 64), F16), w, {}),
        (Array((2, 64), view="pitched"), w, {}),
        (Array((2, 64), view="unaligned"), w, {}),
        (x, Array((64, 64), view="transposed"), {}),
        (x, Array((64, 64), "q4_0"), {}),
        (x, w, {"gate": ops.geglu}),
        (x, w, {"eps": 0.5}),
        *((x, w, {"factor": factor}) for factor in (2, 3.0, float("inf"))),
    ]
    for seed, (*recipes, settings) in enumerate(changes * 3):
        held.append(on(device, *recipes, seed=seed))
        assert_as_eager(compiled, *held[-1], **settings)


class Layer:
    def __init__(self, w):
        self.w, self.gate, self.eps, self.factor = w, ops.swiglu, 1e-6, 0.5

    def eager(self, x):
        return block(x, self.w, self.gate, self.eps, self.factor)

    compiled = ops.compile(eager)


def test_any_change_of_what_the_function_reads_is_seen(device):
    x, w, other = on(device, Array((2, 64)), *[Array((64, 64))] * 2)
    layer = Layer(w)
    for name, value in (("w", w), ("w", other), ("gate", ops.geglu), ("eps", 0.5), ("factor", 3)):
        setattr(layer, name, value)
        assert_all_same(on_host(layer.compiled(x)), on_host(layer.eager(x)))


@both_ways
def test_new_values_in_the_same_arrays_are_seen(device, retrace):
    x, w = on(device, Array((2, 64)), Array((64, 64)))
    compiled = ops.compile(lambda x: block(x, w), retrace=retrace)
    for seed in range(3):
        for array, values in zip(
            (x, w), build([Array(x.shape), Array(w.shape)], seed), strict=True
        ):
            assign(array, values)
        assert_as_eager(compiled, x)


def test_without_retracing_the_function_runs_once_for_each_kind_of_arguments(device):
    function = mock.Mock(wraps=ops.exp)
    compiled = ops.compile(function, retrace=False)
    for x in on(device, Array((5,)), Array((5,)), Array((6,)), Array((5,))):
        assert_all_same(on_host(compiled(x)), on_host(ops.exp(x)))
    assert function.call_count == 2


def test_without_retracing_a_parameter_whose_data_is_replaced_is_seen(with_torch):
    import torch

    weight, x = torch.nn.Parameter(torch.ones(2, 4)), torch.ones(4)
    compiled = ops.compile(lambda x: ops.linear(x, weight), retrace=False)
    for value in (1, 2, 3):
        weight.data = torch.full((2, 4), float(value))
        assert compiled(x).tolist() == [4 * value] * 2


def test_alignment_beyond_a_pack_makes_no_new_program():
    compiled, (whole,) = ops.compile(ops.exp), build([Array((64,))])
    for start in range(0, 32, 4):
        compiled(whole[start:][:8])
    assert len(executables_of(compiled)) == 1


def test_new_addresses_and_numbers_need_no_new_program_or_capture(device):
    compiled, held = ops.compile(block), []
    for seed in range(5):
        held.append(on(device, Array((2, 64)), Array((64, 64)), seed=seed))
        assert_as_eager(compiled, *held[-1], factor=seed)
    (executable,) = executables_of(compiled)
    assert device == "cpu" or executable.replayer.captures == 1


@pytest.mark.gpu
def test_a_product_by_cublas_whose_arrays_move_leaves_the_graph():
    compiled, held = ops.compile(block), []
    for seed in range(5):
        held.append(on("gpu", Array((20, 64), BF16), Array((64, 64), BF16), seed=seed))
        assert_as_eager(compiled, *held[-1])
    assert executables_of(compiled)[0].replayer.captures == 2


@both_ways
def test_results_that_are_held_are_not_overwritten(device, retrace):
    compiled = ops.compile(lambda x: ops.softmax(ops.softmax(x))[1:], retrace=retrace)
    inputs = on(device, *[Array((3, 64))] * 4)
    results = [compiled(x) for x in inputs]
    assert_all_same(on_host(results), on_host(list(map(compiled.__wrapped__, inputs))))


def test_a_replay_allocates_only_its_results_and_those_only_unless_asked(device):
    x, w = on(device, Array((2, 64)), Array((64, 64)))
    library = arrays.library_of(x)
    for reuse_results, allocations in ((False, 1), (True, 0)):
        compiled = ops.compile(lambda x: ops.argsort(block(x, w)), reuse_results=reuse_results)
        first = compiled(x)
        with mock.patch.object(library, "empty", wraps=library.empty) as empty:
            assert (compiled(x) is first) == reuse_results
        assert empty.call_count == allocations


@both_ways
def test_a_reused_result_may_be_the_next_argument(device, retrace):
    def step(x):
        return ops.add(ops.softmax(x), x.T)

    compiled = ops.compile(step, reuse_results=True, retrace=retrace)
    (x,) = (expected,) = on(device, Array((300, 300)))
    for _ in range(4):
        x, expected = compiled(x), step(expected)
    assert_all_same(on_host(x), on_host(expected))


def test_temporaries_share_memory_by_their_lifetimes(device):
    def deep(x):
        for _ in range(20):
            x = ops.softmax(x)
        return x

    compiled = check_compiled(library_on(device), deep, [Array((4, 256))])
    assert executables_of(compiled)[0].arena_bytes == 2 * 4096


def memory_in_use(device):
    """Return bytes, and CUDA graphs. A GPU's own count of free memory includes other processes."""
    gc.collect()
    graphs = sum(type(each).__name__ == "CudaGraph" for each in gc.get_objects())
    pool = sys.modules["cupy"].get_default_memory_pool().total_bytes() if device == "gpu" else 0
    return tracemalloc.get_traced_memory()[0] + pool, graphs


@pytest.mark.slow
@both_ways
def test_a_thousand_shapes_leave_memory_bounded(device, retrace):
    """Their temporaries come to 305 MiB in all."""
    compiled = ops.compile(lambda x: ops.sum(ops.exp(ops.add(x, x))), retrace=retrace)
    (whole,) = on(device, Array((3000, 32)))
    tracemalloc.start()
    try:
        for rows in range(2000, 3000):
            compiled(whole[:rows])
            if rows == 2100:
                before = memory_in_use(device)
        after = memory_in_use(device)
    finally:
        tracemalloc.stop()
    assert len(executables_of(compiled)) == caching.MAX_PROGRAMS
    assert after[0] - before[0] < 12 << 20  # The checks of single ops are kept for 4,096 calls.
    assert after[1] <= before[1]
    assert_as_eager(compiled, whole[:2000])


def test_growing_shapes_seldom_allocate():
    compiled, whole = ops.compile(lambda x: ops.sum(ops.exp(x))), np.ones((400, 64), np.float32)
    sizes = set()
    for rows in range(100, 400):
        compiled(whole[:rows])
        sizes.add(executables_of(compiled)[0].arena.nbytes)
    assert len(sizes) == 5


def test_an_idle_program_goes_and_its_memory_with_it(device):
    compiled = ops.compile(lambda x: ops.sum(ops.exp(x)))
    large, small = on(device, Array((100, 256)), Array((1, 256)))
    with mock.patch.object(caching.time, "monotonic", return_value=0) as clock:
        compiled(large)
        idle = weakref.ref(executables_of(compiled)[0])
        clock.return_value = caching.IDLE_SECONDS - 1
        compiled(small)
        assert idle() is not None
        clock.return_value = caching.IDLE_SECONDS + 1
        assert_as_eager(compiled, small)
    assert idle() is None
    assert executables_of(compiled)[0].arena.nbytes == 1024
    compiled.clear()
    assert executables_of(compiled) == []


@both_ways
def test_no_argument_or_result_is_kept_alive(retrace):
    compiled, x = ops.compile(lambda x: ops.exp(x)[1:], retrace=retrace), np.ones(9, np.float32)
    gc.disable()
    try:
        references = [weakref.ref(x), weakref.ref(compiled(x).base)]
        del x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_threads_share_a_function(device):
    compiled, start = ops.compile(block), threading.Barrier(4)

    def work(seed):
        x, w = on(device, Array((2, 64)), Array((64, 64)), seed=seed)
        start.wait()
        results = [compiled(x, w) for _ in range(50)]
        assert_all_same(on_host(results), on_host(block(x, w)) * 50)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@ops.compile
def decorated(x):
    return ops.exp(x)


def test_compiled_functions_nest_and_pickle():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    inner = pickle.loads(pickle.dumps(ops.compile(ops.tanh)))
    outer = ops.compile(lambda x: ops.exp(inner(x)))
    x = np.ones(3, np.float32)
    assert "tanh + exp" in outer.explain(x)
    assert_all_same([outer(x)], [ops.exp(ops.tanh(x))])


@both_ways
def test_arguments_and_results_may_be_nested(retrace):
    def function(pair, *, named):
        return {"sum": ops.add(*pair), "rest": [named["q"], pair[0], None, "text"]}

    x, y, q = build([Array((3,)), Array((3,)), Array((32,), "q8_0")])
    compiled = ops.compile(function, retrace=retrace)
    for _ in range(2):
        result = compiled((x, y), named={"q": q})
        assert result["sum"].tolist() == (x + y).tolist()
        blocks, same, *others = result["rest"]
        assert (blocks.data is q.data, same is x, others) == (True, True, [None, "text"])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1],
        lambda x: x[..., ::-2, None, 1:],
        lambda x: x[-1, 2, 3, ...],
        lambda x: x[:, 9:],
        lambda x: x.T,
        lambda x: x.transpose(1, 0, 2).reshape(4, 2, 3, 2),
        lambda x: x.swapaxes(0, 2).reshape(-1),
        lambda x: x[:, ::2].reshape(4, 6),
        lambda x: x.reshape(1, 8, 1, 6),
    ],
)
def test_views_are_numpys(device, view):
    def function(x):
        made = ops.exp(x)
        return ops.copy(view(x)), ops.tanh(view(made)), view(made)

    check_compiled(library_on(device), function, [Array((2, 4, 6), view="pitched")])


@pytest.mark.gpu
def test_each_stream_has_its_own_temporaries():
    compiled, calls = ops.compile(block), []
    for seed in range(3):
        calls.append(
            (on("gpu", Array((8, 2048)), Array((2048, 2048)), seed=seed), new_stream(), [])
        )
    for _ in range(30):
        for arguments, stream, results in calls:
            with stream:
                results.append(compiled(*arguments))
    for arguments, stream, results in calls:
        stream.synchronize()
        assert_all_same(on_host(results), on_host(block(*arguments)) * 30)


@pytest.mark.gpu
def test_in_a_graph_of_cupy():
    recipes, compiled = [Array((2, 64)), Array((64, 64))], ops.compile(block)
    (x, w), results = on("gpu", *recipes), []
    with new_stream() as stream:
        graph = capture(stream, lambda: results.append(compiled(x, w)))
        for seed in (1, 2):
            assign(x, build(recipes, seed)[0])
            graph.launch(stream)
            assert_all_same(on_host(results), on_host(block(x, w)))


@pytest.mark.gpu
def test_in_a_graph_of_pytorch(with_torch):
    import torch

    expected, copies = outcome(PyTorch("cuda"), block, build([Array((2, 64)), Array((64, 64))]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.compile(block)(*copies.arrays)
    graph.replay()
    assert_all_same(on_host(result), expected[:1])
