"""Long runs, counters that wrap, threads, and pipelines side by side."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import reference
from support.collective_checks import EPOCH, jump_to, wrap_counters
from support.faults import set_timeout, warm_pipe
from support.job import Job
from support.marks import slow_except
from support.paths import OURS, every_path_and_transport, run_on_path
from support.ranks import (
    Case,
    assign,
    catch,
    download,
    kept_pipe,
    new_stream,
    open_pipe,
    slot_memory,
    upload,
    world,
)

from allreduce import PeerTimeoutError


@pytest.mark.parametrize("path", OURS)
def test_counters_wrap(job, device, path):
    job(3).run(wrap_counters, device, path)


def reuse_an_ll_stamp_of_long_ago(device):
    with open_pipe(device) as pipe:
        jump_to(pipe, 100)
        Case.random(pipe, 250).reduce(path="oneshot")
        for boundary in range(EPOCH, 5 * EPOCH, EPOCH):
            jump_to(pipe, boundary - 1)
            Case.random(pipe, 1).reduce(path="oneshot")
        jump_to(pipe, (1 << 32) + 100)
        words = download(slot_memory(pipe)[0]).view("u4")
        assert 101 not in words[1::2], "a word would pass for one of the next step"
        world().Barrier()
        Case.random(pipe, 250).reduce(path="oneshot")


def test_a_stale_ll_word_never_passes_for_a_fresh_one(job, device):
    job(2).run(reuse_an_ll_stamp_of_long_ago, device)


def make_mixed_calls(device, batches):
    pipe = kept_pipe(device)
    shared, private = random.Random(5), random.Random(pipe.rank)
    counts = [0, 1, 33, 1024, 5000, 20_000, 100_000 if device == "cpu" else 700_000]
    pool_size = 10 * counts[-1]
    pools = [upload(pipe, np.zeros(pool_size, np.int32)), pipe.empty(pool_size, "int32")]
    for _ in range(batches):
        # A batch's calls follow each other unsynchronised, on parts of the pools that may overlap.
        pattern = np.random.default_rng(shared.getrandbits(32)).integers(0, 2**31, pool_size, "i4")
        expected = [pattern * np.int32(pipe.rank + 1) for _ in pools]
        is_fresh = [np.ones(pool_size, bool) for _ in pools]
        plan = []
        for pool, values in zip(pools, expected, strict=True):
            assign(pool, values)
        for _ in range(100):
            pool, count = shared.randrange(2), shared.choice(counts)
            start = shared.randrange((pool_size - count) // 32) * 32
            part = slice(start, start + count)
            plan.append((pools[pool][part], shared.choice(OURS)))
            first_sum = pattern[part] * np.int32(pipe.size * (pipe.size + 1) // 2)
            later_sum = expected[pool][part] * np.int32(pipe.size)
            expected[pool][part] = np.where(is_fresh[pool][part], first_sum, later_sum)
            is_fresh[pool][part] = False
        for array, path in plan:
            if private.random() < 0.03:
                time.sleep(private.random() / 1000)
            pipe.allreduce(array, path=path)
        pipe.synchronize()
        for pool, values in zip(pools, expected, strict=True):
            assert np.array_equal(download(pool), values)


@pytest.mark.parametrize("ranks", slow_except([2, 3, 8], 2, 3))
def test_mixed_calls_with_random_delays(job, device, ranks):
    job(ranks).run(make_mixed_calls, device, 24 // ranks)


def call_from_threads(pipe, path):
    arrays = [upload(pipe, np.ones(5000, np.int64)) for _ in range(40)]

    def work(own):
        for array in own:
            pipe.allreduce(array, path=path)

    threads = [threading.Thread(target=work, args=(arrays[start::2],)) for start in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    pipe.synchronize()
    return {int(value) for array in arrays for value in np.unique(download(array))}


@every_path_and_transport
def test_calls_from_two_threads_take_turns(job, device, path):
    assert run_on_path(job(3), call_from_threads, device, path) == {3}


def drive_two_pipelines_from_two_threads(first, path):
    def work(cases):
        for case in cases:
            time.sleep(random.random() / 1000)
            case.reduce(path=path)

    with open_pipe("cpu") as second, ThreadPoolExecutor(2) as threads:
        runs = [[Case.random(pipe, 3000) for _ in range(20)] for pipe in (first, second)]
        list(threads.map(work, runs))


@pytest.mark.parametrize("path", [*OURS, "mpi"])
def test_two_pipelines_in_any_order_from_two_threads(job, path):
    run_on_path(job(2), drive_two_pipelines_from_two_threads, "cpu", path)


def drive_two_pipelines_on_two_streams(first, path):
    with open_pipe("gpu") as second:
        runs = [[Case.random(pipe, 3000) for _ in range(20)] for pipe in (first, second)]
        streams = new_stream(), new_stream()
        for cases in zip(*runs, strict=True):
            for case, stream in zip(cases, streams, strict=True):
                case.pipe.allreduce(case.array, path=path, stream=stream)
        first.synchronize()
    return [case.check(path=path) for run in runs for case in run]


@pytest.mark.gpu
@pytest.mark.parametrize("path", [*OURS, "nccl", "mpi"])
def test_two_pipelines_at_once_on_two_streams(job, path):
    run_on_path(job(2), drive_two_pipelines_on_two_streams, "gpu", path)


def cross_two_pipelines_on_one_stream():
    pairs = [warm_pipe("gpu", "auto", 8) for _ in range(2)]
    set_timeout(pairs[0][0])
    set_timeout(pairs[1][0], 10)
    for pipe, array in pairs[:: 1 - 2 * world().rank]:
        pipe.allreduce(array, "max")
    error, _ = catch(PeerTimeoutError, pairs[0][0].synchronize)
    for pipe, _ in pairs:
        pipe.close()
    return str(error)


@pytest.mark.gpu
def test_gpu_pipelines_in_different_orders_are_told_so_at_the_deadline():
    with Job(2) as job:
        for message in job.run(cross_two_pipelines_on_one_stream):
            assert "in one order" in message


def use_split_communicators(device):
    half = world().Split(world().rank % 2, -world().rank)
    with open_pipe(device) as whole, open_pipe(device, half) as part:
        assert (part.rank, part.size) == (half.rank, 2)
        for seed in range(5):
            inputs = reference.random_inputs([seed, world().rank % 2], 2, 3000, "float32")
            cases = Case(part, inputs), Case.random(whole, 3000)
            for case in cases:
                case.pipe.allreduce(case.array)
            for case in cases:
                case.pipe.synchronize()
                case.check()
    half.Free()


def test_pipelines_are_independent(job, device):
    job(4).run(use_split_communicators, device)
