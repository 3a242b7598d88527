"""Plans, memory and work grow no faster than the job does."""

import functools
import gc
import itertools
import random
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from support.graphs import executables_of
from support.job import ENVIRONMENT
from support.ranks import catch, download, kept_pipe
from support.work import assert_linear

from allreduce import LocalPipeline, ops
from allreduce.comm import planner
from allreduce.comm.communicator import Communicator
from allreduce.compiler import memory
from allreduce.ops import dispatch


def module_for(device):
    return np if device == "cpu" else pytest.importorskip("cupy")


def scattered(device, chooser, counts, step=1):
    """Return arrays of ones, each a random number of steps past an aligned address."""
    pitch = (max(counts) // 64 + 2) * 64
    rows = module_for(device).ones((len(counts), pitch), np.float32)
    starts = [step * chooser.randrange(16) for _ in counts]
    return [row[start:][:count] for row, start, count in zip(rows, starts, counts, strict=True)]


def counting_plans():
    prepare = planner.Planner._prepare
    return mock.patch.object(planner.Planner, "_prepare", autospec=True, side_effect=prepare)


def call_at_new_addresses(device):
    pipe = kept_pipe(device)
    chooser, plans = random.Random(pipe.rank), []
    calls = [
        (lambda *arrays: pipe.allreduce_many(arrays), [5] * 40, 1, 2),
        (pipe.allgather, [33, 66], 1, 1),
        (pipe.reduce_scatter, [66, 33], 1, 2),
        (lambda *arrays: pipe.allreduce_rmsnorm(*arrays, 0), [128] * 3, 4, 1),
    ]
    for call, counts, step, expected in calls:
        with counting_plans() as prepare:
            for _ in range(20):
                arrays = scattered(device, chooser, counts, step)
                call(*arrays)
                pipe.synchronize()
                result = arrays[0] if len(arrays) == 3 else arrays[-1]
                np.testing.assert_allclose(download(result), expected, rtol=1e-5)
        plans.append(prepare.call_count)
    return plans


def test_a_call_on_several_arrays_has_few_plans_wherever_they_lie(job, device):
    """allgather and reduce_scatter have a second, for when both their arrays are aligned."""
    for listed, gathered, reduced, normed in job(2).run(call_at_new_addresses, device):
        assert (listed, normed) == (1, 1)
        assert {gathered, reduced} <= {1, 2}


def test_a_local_pipeline_has_one_plan_a_rank(device, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    chooser = random.Random(0)
    with LocalPipeline(["cpu" if device == "cpu" else 0] * 2, timeout=20) as pipe:
        for _ in range(20):
            lists = pipe.allreduce_many([scattered(device, chooser, [5] * 40) for _ in range(2)])
            pipe.synchronize()
            assert all((download(x) == 2).all() for x in itertools.chain(*lists))
        assert [len(comm.planner.cache) for comm in Communicator.all_of(pipe)] == [1, 1]


def pass_misaligned_elements():
    import cupy

    pipe, (x, y) = kept_pipe("gpu"), cupy.ones((2, 64), np.float32)
    pipe.allreduce_many([x[:8], y[:8]])
    skewed = cupy.ndarray((8,), np.float32, y.data + 2)
    assert "not aligned" in str(catch(ValueError, pipe.allreduce_many, [x[:8], skewed])[0])
    pipe.synchronize()


@pytest.mark.gpu
def test_a_list_with_misaligned_elements_is_rejected_even_if_a_similar_one_has_a_plan(job):
    job(2).run(pass_misaligned_elements)


def measure_growth(lengths_differ):
    pipe, chooser, used = kept_pipe("cpu"), random.Random(0), []
    tracemalloc.start()
    with mock.patch.object(planner, "_MAX_PLANNED_ARRAYS", 200 if lengths_differ else 1 << 20):
        for step in range(30):
            pipe.allreduce_many(scattered("cpu", chooser, [1 + step * lengths_differ] * 50))
            if step in (9, 29):
                gc.collect()
                used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert Communicator.of(pipe).planner.cache
    return used[1] - used[0]


@pytest.mark.parametrize("lengths_differ", [False, True])
def test_fresh_lists_leave_memory_flat(job, lengths_differ):
    """A plan for each step would add about 1 MB."""
    assert max(job(2).run(measure_growth, lengths_differ)) < 100_000


def reduce_columns(device):
    pipe, matrices = kept_pipe(device), []

    def prepare(count):
        matrices.append(module_for(device).ones((2, 6, count), np.float32))
        first, second = (list(matrix.T) for matrix in matrices[-1])
        pipe.allreduce_many(first)  # Loads the kernels. Other addresses are checked anew.
        return lambda: pipe.allreduce_many(second)

    assert_linear(prepare, 50)
    pipe.synchronize()
    assert all((download(each) == 2).all() for each in matrices)


def test_the_columns_of_a_matrix(job, device):
    job(2).run(reduce_columns, device)


def test_the_columns_of_one_matrix_dealt_out_to_local_ranks():
    with LocalPipeline(["cpu"] * 2) as pipe:

        def prepare(count):
            columns = list(np.ones((6, 2 * count), np.float32).T)
            with pytest.raises(ValueError, match="share memory"):
                pipe.allreduce_many([columns[:count], columns[count - 1 : -1]])
            return lambda: pipe.allreduce_many([columns[::2], columns[1::2]])

        assert_linear(prepare, 50)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("retrace", [True, False])
def test_ops_on_the_cpu_have_one_plan_wherever_their_arrays_lie(library, retrace):
    module, chooser = pytest.importorskip(library), random.Random(0)
    compiled = ops.compile(ops.concat, retrace=retrace)
    dispatch.check.cache_clear()
    for _ in range(20):
        arrays = list(map(module.asarray, scattered("cpu", chooser, [3] * 10)))
        assert ops.concat(arrays).tolist() == compiled(arrays).tolist() == [1] * 30
    assert dispatch.check.cache_info().misses == len(executables_of(compiled)) == 1


def in_place(xs):
    for x in xs[1:]:
        ops.tanh(ops.softmax(x, out=xs[0]), out=xs[0])
    return xs[0]


def in_one_temporary(xs):
    total = ops.copy(xs[0])
    return [ops.tanh(ops.exp(x, out=total)) for x in xs]


def products_of_one_x(xs):
    x = ops.repeat(xs[0], (16, 4))  # Too many rows to fuse.
    return [ops.linear(x, w[None]) for w in xs]


FUNCTIONS = {
    "a concat": ops.concat,
    "a concat of temporaries": lambda xs: ops.concat([ops.exp(x) for x in xs]),
    "in two rounds": lambda xs: ops.concat([ops.tanh(y) for y in [ops.exp(x) for x in xs]]),
    "parts of a concat": lambda xs: [ops.exp(y) for y in ops.concat([x[None] for x in xs])],
    "a chain": lambda xs: functools.reduce(lambda y, _: ops.softmax(y), xs),
    "a chain of copies": lambda xs: functools.reduce(lambda y, _: ops.copy(y), xs),
    "writes to each": lambda xs: [ops.exp(x, out=x) for x in xs],
    "writes to one": in_place,
    "writes to one temporary": in_one_temporary,
    "products of one x": products_of_one_x,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_compiling_is_linear(function):
    def prepare(count):
        x = np.random.default_rng(0).random((4, count), np.float32)
        expected = np.array(function(list(x.copy().T)))

        def compile_and_call():
            np.testing.assert_array_equal(ops.compile(function)(list(x.T)), expected)

        return compile_and_call

    assert_linear(prepare, 100)


@pytest.mark.parametrize("max_gaps", [1, 1000])
def test_temporaries_take_the_lowest_free_bytes_and_never_anothers(monkeypatch, max_gaps):
    monkeypatch.setattr(memory, "_MAX_GAPS", max_gaps)
    for seed in range(50):
        chooser = random.Random(seed)
        steps = chooser.randint(1, 40)
        arena, taken = memory._Occupancy(steps), np.zeros((steps, 300), bool)
        for _ in range(40):
            size, first = chooser.randint(1, 7), chooser.randrange(steps)
            last = min(steps - 1, first + chooser.choice((0, 1, 3, 30)))
            life = taken[first : last + 1]
            lowest = life.any(0).tobytes().index(bytes(size))
            offset = arena.allocate(size, first, last)
            assert offset == lowest or max_gaps == 1
            assert not life[:, offset : offset + size].any()
            life[:, offset : offset + size] = True
