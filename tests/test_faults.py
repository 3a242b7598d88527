"""Ranks that are late, stopped, gone or dead.

A fault here spoils its job, so most tests start their own, and without MPS, which a killed client
can upset.
"""

import gc
import os
import signal
import threading
import time
from pathlib import Path

import pytest
from support.job import DIED, Job
from support.paths import NO_NCCL, on_devices
from support.ranks import Case, can_run, catch, open_pipe, reduce_now, world

import allreduce
from allreduce import PeerLostError, PeerTimeoutError, SetupError


def be_late(device, path):
    with open_pipe(device, timeout=10) as pipe:
        case = Case.random(pipe, 100_000)
        time.sleep(pipe.rank == 1)
        return case.reduce(path=path)


@on_devices("auto", "mpi")
def test_a_late_rank_is_waited_for(job, device, path):
    assert len(set(job(3).run(be_late, device, path))) == 1


def never_call(device):
    results = []
    for path in ("oneshot", "twoshot", "ring", "mpi", "barrier"):
        with open_pipe(device) as warm:  # So that no kernel compiles against the short deadline.
            Case.random(warm, 1 << 20).reduce(path=path.replace("barrier", "auto"))
        pipe = open_pipe(device, timeout=1)
        case = Case.random(pipe, 1 << 20)
        world().Barrier()
        if pipe.rank != 1:
            call = pipe.barrier if path == "barrier" else lambda: case.reduce(path=path)  # noqa: B023
            error, seconds = catch(PeerTimeoutError, call)
            results.append((error.ranks, seconds))
        world().Barrier()
        if pipe.rank == 1:
            catch(PeerTimeoutError, pipe.allreduce, case.array)
        pipe.close()
        case.assert_untouched()
    return results


def test_a_rank_that_never_calls_is_named_at_the_deadline(device):
    with Job(3) as job:
        results = job.run(never_call, device)
    for ranks, seconds in results[0] + results[2]:
        assert ranks == [1]
        assert 0.7 < seconds < 5


def never_join():
    if world().rank == 1:
        return None
    error, seconds = catch(SetupError, allreduce.Pipeline, device="cpu", timeout=0.5)
    return error.ranks, seconds < 3


def test_a_rank_that_never_joins():
    with Job(2) as job:
        assert job.run(never_join)[0] == ([1], True)
        job.is_healthy = False


def die(device, path, during_call):
    pipe = open_pipe(device, timeout=100)
    if not can_run(pipe, path):
        return NO_NCCL
    case = Case.random(pipe, 1 << 20)
    case.reduce(path=path)
    pipe.barrier()
    if pipe.rank == 2:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGKILL)).start()
        time.sleep(0 if during_call else 100)

    def keep_calling():
        while True:
            reduce_now(pipe, case.array, "max", path=path)

    error, seconds = catch(PeerLostError, keep_calling)
    start = time.monotonic()
    pipe.close()
    return error.ranks, seconds, time.monotonic() - start


@on_devices("auto", "ring", "nccl", "mpi")
def test_a_killed_rank_is_named_whatever_the_timeout(device, path):
    during_call = path in ("ring", "nccl")
    with Job(3) as job:
        *survivors, killed = job.run(die, device, path, during_call, may_die=[2])
    if killed == NO_NCCL:
        pytest.skip(NO_NCCL)
    assert killed == DIED
    for ranks, seconds, closing_seconds in survivors:
        assert ranks == [2]
        assert seconds < 4
        assert closing_seconds < 4


def raise_on_one_rank(device, path, check=True):
    pipe = open_pipe(device, check=check)
    case = Case.random(pipe, 1000)
    if pipe.rank == 1:
        with pytest.raises(KeyError), pipe:
            raise KeyError("weights")
        return None
    with pipe:
        error, seconds = catch(PeerLostError, case.reduce, path=path)
    case.assert_untouched()
    return str(error), error.ranks, seconds < 5


@on_devices("auto", "mpi")
def test_peers_learn_why_a_rank_left(job, device, path):
    first, _, last = job(3).run(raise_on_one_rank, device, path)
    for message, ranks, is_prompt in (first, last):
        assert "raised KeyError: 'weights'" in message
        assert (ranks, is_prompt) == ([1], True)


def test_an_unchecked_call_notices_that_a_rank_left():
    with Job(2) as job:
        assert job.run(raise_on_one_rank, "cpu", "mpi", check=False)[0][1:] == ([1], True)
        job.is_healthy = False


def interrupt_a_wait(device, path):
    pipe = open_pipe(device)
    case = Case.random(pipe, 1000)
    case.reduce(path=path)
    if pipe.rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        _, seconds = catch(KeyboardInterrupt, case.reduce, path=path)
        assert seconds < 3
    world().Barrier()
    error, _ = catch(PeerLostError, pipe.barrier)
    pipe.close()
    return error.ranks


@on_devices("auto", "mpi")
def test_ctrl_c_ends_a_wait(job, device, path):
    assert job(2).run(interrupt_a_wait, device, path) == [[0], [0]]


def open_and_close(device):
    with open_pipe(device) as pipe:
        array = pipe.empty(1000, "float32")
        pipe.allreduce(array)
        pipe.allreduce(array, path="mpi")


def resources_after(cycle, device, cycles):
    def resources():
        world().Barrier()
        mappings = Path("/proc/self/maps").read_text().count("memfd:allreduce")
        descriptors = len(list(Path("/proc/self/fd").iterdir()))
        return mappings, descriptors, threading.active_count(), used_gpu_mebibytes(device)

    cycle(device)
    gc.collect()  # What earlier tests left; the cycles must not need it.
    before = resources()
    for _ in range(cycles):
        cycle(device)
    return before, resources()


def used_gpu_mebibytes(device):
    if device == "cpu":
        return 0
    import cupy

    free, total = cupy.cuda.Device().mem_info
    world().Barrier()
    return (total - free) >> 20


def test_closing_leaves_nothing_behind(job, device):
    for before, after in job(2).run(
        resources_after, open_and_close, device, 200 if device == "cpu" else 40
    ):
        assert after[:3] == before[:3]
        assert after[3] < before[3] + 32  # One workspace is more.
