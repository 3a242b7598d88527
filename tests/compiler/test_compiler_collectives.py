"""Collectives inside compiled functions, in real jobs."""

import contextlib
import time

import numpy as np
import pytest
from support import reference
from support.faults import set_timeout
from support.graphs import (
    Copies,
    assert_all_same,
    build,
    check_compiled,
    executables_of,
    graph_launches,
    on_host,
    steps_of,
)
from support.op_arrays import BF16, F16, F32, Array
from support.op_harness import library_on
from support.paths import NO_NCCL, every_path, on_pinned
from support.ranks import can_run, catch, download, kept_pipe, new_stream, open_pipe, upload, world

from allreduce import MismatchError, PeerTimeoutError, ops

FUSED_NORM = "allreduce + add + rms_norm"


def assert_norm_is_close(results, expected):
    """The first array is a norm, whose squares a GPU adds in another order when it is fused."""
    rounding = {4: 2.0**-20, 2: 2.0**-7}[results[0].itemsize]
    np.testing.assert_allclose(*(each[0].astype(float) for each in (results, expected)), rounding)
    assert_all_same(results[1:], expected[1:])


def fuse_sum_and_norm(device):
    pipe = kept_pipe(device, reproducible=True)

    def new_arrays(x, residual, weight):
        residual = ops.add(residual, ops.allreduce(x, pipe))
        return ops.rms_norm(residual, weight, 1e-3), residual

    def in_place(x, residual, weight):
        ops.add(ops.allreduce(ops.tanh(x), pipe), residual, out=residual)
        return ops.rms_norm(residual)

    def sum_is_returned(x, residual, weight):
        total = ops.allreduce(x, pipe)
        return ops.rms_norm(ops.add(residual, total), weight), total

    def average(x, residual, weight):
        return ops.rms_norm(ops.add(residual, ops.allreduce(x, pipe, "avg")), weight)

    for function in (new_arrays, in_place, sum_is_returned, average):
        for shape, dtype in (((2, 4096), BF16), ((3, 100), F32), ((70, 2048), F16)):
            recipes = [Array(shape, dtype), Array(shape, dtype), Array(shape[1:], dtype)]
            compiled = check_compiled(
                library_on(device), function, recipes, pipe.rank, assert_norm_is_close
            )
            is_fused = FUSED_NORM in steps_of(compiled, *build(recipes))
            assert is_fused == (function in (new_arrays, in_place))
    pipe.synchronize()


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_sum_a_residual_and_a_norm_are_one_step(job, device, ranks):
    job(ranks).run(fuse_sum_and_norm, device)


def layers(pipe):
    """Whole numbers, so every path is exact. The result is 12 n * n times the sum of all x."""

    def function(x):
        total = ops.allreduce(ops.scale(x, 2), pipe)
        parts = ops.reduce_scatter(ops.scale(total, 2), pipe)
        return ops.allreduce(ops.scale(ops.allgather(parts, pipe), 3), pipe)

    return function


def check_layers(pipe, function, step, count=96):
    x = upload(pipe, np.full(count, step + pipe.rank, np.float32))
    total = sum(step + rank for rank in range(pipe.size))
    assert (download(function(x)) == 12 * pipe.size**2 * total).all()


def replay_on_path(device, path):
    """On the way, one rank forgets its graph, and all change their shape."""
    if not can_run(kept_pipe(device), path):
        return NO_NCCL
    with open_pipe(device, path=path) as pipe:
        function = layers(pipe)
        compiled = ops.compile(function)
        for step in range(9):
            if step == 3 and pipe.rank == 1:
                compiled.clear()
            check_layers(pipe, compiled, step, 600_000 if step in (5, 6) else 96)
            check_layers(pipe, function, step)
        pipe.synchronize()
        calls = pipe.stats().calls
    error, _ = catch(ValueError, check_layers, pipe, compiled, 0)
    assert "closed" in str(error)
    return calls


def check_path(job, device, path):
    results = job.run(replay_on_path, device, path)
    if NO_NCCL in results:
        pytest.skip(NO_NCCL)
    assert results == [9 * 2 * 4] * job.size


@every_path
def test_every_path(job, device, path):
    check_path(job(2), device, path)


@on_pinned("auto")
def test_pinned_memory(job, device, path):
    check_path(job(2), device, path)


def go_own_ways(device):
    pipe = kept_pipe(device)
    function = layers(pipe)
    ways = [function, ops.compile(function), ops.compile(function, graphs=False, fuse=False)]
    for step in range(24):
        if step % 7 == pipe.rank:
            ways[1].clear()
        check_layers(pipe, ways[(step // (pipe.rank + 1) + pipe.rank) % 3], step)
    pipe.synchronize()


def test_ranks_capture_at_different_moments_or_never(job, device):
    job(3).run(go_own_ways, device)


def fuse_on_one_rank(device):
    pipe = kept_pipe(device)

    def function(x, residual):
        residual = ops.add(residual, ops.allreduce(x, pipe))
        return ops.rms_norm(residual), residual

    recipes = [Array((4, 4096), BF16)] * 2
    compiled = ops.compile(function, fuse=pipe.rank == 0)
    for seed in range(3):
        arguments = Copies(library_on(device), build(recipes, (seed, pipe.rank))).arrays
        way = function if pipe.rank == 2 else compiled
        assert_norm_is_close(on_host(way(*arguments)), on_host(function(*arguments)))
    pipe.synchronize()


def test_ranks_may_fuse_differently(job, device):
    job(3).run(fuse_on_one_rank, device)


def count_launches():
    pipe = kept_pipe("gpu")
    compiled = ops.compile(layers(pipe))
    check_layers(pipe, compiled, 0)
    (replayer,) = (each.replayer for each in executables_of(compiled))
    before = graph_launches()
    check_layers(pipe, compiled, 1)
    return graph_launches() - before, replayer.whole is not None, replayer.captures


@pytest.mark.gpu
@pytest.mark.smoke
def test_a_call_with_collectives_is_one_launch(job):
    assert job(2).run(count_launches) == [(1, True, 1)] * 2


def run_behind_a_late_rank(width):
    """With PDL the others' blocks wait on the shared GPU, where the late rank's must fit too."""
    import cupy

    with open_pipe("gpu", timeout=10) as pipe, new_stream():
        weights = ops.quantize(cupy.full((width, width), 127 / 128 / width, np.float32), "q8_0")
        x = cupy.ones((4, width), np.float32)

        @ops.compile
        def blocks(x):
            residual = x
            for _ in range(4):
                residual = ops.add(residual, ops.allreduce(ops.linear(x, weights), pipe))
                x = ops.rms_norm(residual)
            return x

        for step in range(12):
            time.sleep(0.02 * (step % pipe.size == pipe.rank))
            x = blocks(x)
        pipe.synchronize()
        return bool(np.allclose(x.get(), 1))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1024, 8192])
def test_early_blocks_starve_no_rank(job, width):
    assert job(8).run(run_behind_a_late_rank, width) == [True] * 8


def differ(device):
    pipe = open_pipe(device)
    compiled = ops.compile(lambda x: ops.allreduce(ops.exp(x), pipe))

    def call(count):
        compiled(upload(pipe, np.zeros(count, np.float32)))
        pipe.synchronize()

    call(8)
    call(16)
    error, _ = catch(MismatchError, call, 8 << pipe.rank)
    pipe.close()
    return str(error)


def test_ranks_that_replay_different_graphs_are_told_how(job, device):
    for message in job(2).run(differ, device):
        assert "float32[8]" in message
        assert "float32[16]" in message


def stay_away(device):
    pipe = open_pipe(device)
    compiled = ops.compile(layers(pipe))
    check_layers(pipe, compiled, 0)
    set_timeout(pipe)
    compiled.clear()  # Its plans hold the old timeout.

    def call():
        compiled(upload(pipe, np.zeros(96, np.float32)))
        pipe.synchronize()

    missing = catch(PeerTimeoutError, call)[0].ranks if pipe.rank == 0 else None
    world().Barrier()
    with contextlib.suppress(PeerTimeoutError):  # The absent rank learns of it here.
        pipe.close()
    return missing


def test_a_rank_that_stays_away_is_named(job, device):
    assert list(job(2).run(stay_away, device)[0]) == [1]


def fail_to_trace_on_one_rank(device):
    pipe = open_pipe(device)
    x = upload(pipe, np.ones(8, np.float32))

    @ops.compile
    def function(x, branches):
        return ops.allreduce(x if branches and ops.sum(x) else ops.exp(x), pipe)

    def call(branches):
        function(x, branches)
        pipe.synchronize()

    call(False)
    if pipe.rank == 1:
        catch(TypeError, call, True)
    error, _ = catch(MismatchError, call, False)
    pipe.close()
    return str(error)


def test_a_call_that_one_rank_could_not_trace_is_not_matched_with_its_next(job, device):
    assert all("refused" in each for each in job(2).run(fail_to_trace_on_one_rank, device))


def fail_after_the_collective():
    pipe, table = kept_pipe("cpu"), np.ones((2, 3), np.float32)
    compiled = ops.compile(lambda x, indices: ops.get_rows(ops.allreduce(x, pipe), indices))
    if pipe.rank == 1:
        catch(IndexError, compiled, table, np.array([2]))
    else:
        compiled(table, np.array([0]))
    return compiled(table, np.array([1])).tolist()


def test_an_error_after_the_last_collective_does_the_peers_no_harm(job):
    assert job(2).run(fail_after_the_collective) == [[[2, 2, 2]]] * 2


def call_methods():
    pipe, held = kept_pipe("cpu"), np.ones(4, np.float32)
    for function in (pipe.allreduce, lambda _: pipe.allreduce(held), lambda _: pipe.barrier()):
        error, _ = catch(TypeError, ops.compile(function), held)
        assert "Use ops.allreduce" in str(error)
    reference.assert_reduced(pipe.allreduce(held.copy()), [held] * pipe.size)


def test_a_pipelines_methods_cannot_be_traced(job):
    job(2).run(call_methods)
