"""Large calls on the CPU, which several threads share. Here they do so whatever the cores."""

import contextlib
import os
import resource
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.faults import NOTICE_SECONDS, signal_self_later
from support.job import Job
from support.marks import slow_except
from support.paths import OURS
from support.ranks import (
    Case,
    catch,
    channel_states,
    offset_in_state,
    open_with_threads,
    workspace_of,
    world,
)

from allreduce import MismatchError, PeerLostError
from allreduce.comm.communicator import Communicator
from allreduce.devices.base import Grid
from allreduce.transport.geometry import cpu_threads

MIB = 1 << 18  # In elements.


@pytest.mark.parametrize(
    ("cores", "ranks", "max_blocks", "threads"),
    [
        (1, 2, None, 1),
        (2, 2, None, 1),
        (7, 2, None, 3),
        (64, 2, None, 4),
        (64, 2, 2, 2),
        (64, 2, 32, 4),
    ],
)
def test_ranks_share_the_cores(cores, ranks, max_blocks, threads):
    assert cpu_threads(cores, ranks, max_blocks) == threads


def threaded_pipe():
    """The rank with the fewest cores decides."""
    pipe = open_with_threads(3 + world().rank)
    assert workspace_of(pipe).geometry.channels == 3
    return pipe


def counters_of(pipe):
    offset = offset_in_state("counter")
    return channel_states(pipe)[:, offset : offset + 8].view(np.uint64).ravel()


def sums(path):
    with threaded_pipe() as pipe:
        for count, threads in [(2 * MIB - 64, 1), (2 * MIB + 1, 2), (5 * MIB + 3, 3)]:
            before = counters_of(pipe).copy()
            Case.random(pipe, count).reduce(path=path)
            assert np.count_nonzero(counters_of(pipe) != before) == threads
        Case.random(pipe, 6 * MIB, "bfloat16").reduce("avg", path)
        shared = pipe.empty(3 * MIB + 1, "float32")
        shared[:] = np.arange(shared.size) + pipe.rank
        assert np.array_equal(pipe.allreduce(shared, "max", path=path), np.arange(shared.size) + 2)
        whole = pipe.allgather(shared + pipe.rank, np.empty((3, shared.size), "float32"), path=path)
        assert np.array_equal(whole, shared + np.arange(3)[:, None])
        assert pipe.stats().calls == 6


@pytest.mark.parametrize("path", slow_except(OURS, "twoshot"))
def test_the_results(job, path):
    job(3).run(sums, path)


@contextlib.contextmanager
def no_room_for_threads():
    """Their stacks are what fails, since root is exempt from a limit on their number."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 20), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def sum_without_threads():
    with threaded_pipe() as pipe:
        case = Case.random(pipe, 3 * MIB)
        with no_room_for_threads() if pipe.rank else contextlib.nullcontext():
            pipe.allreduce(case.array)
        case.check()


@pytest.mark.slow
def test_a_rank_that_can_start_no_thread_does_their_work():
    with Job(2) as fresh:  # The C library keeps the stacks of threads that have ended.
        fresh.run(sum_without_threads)


def disagree():
    pipe = threaded_pipe()
    case = Case.random(pipe, 8 if pipe.rank == 1 else 3 * MIB)
    error, seconds = catch(MismatchError, pipe.allreduce, case.array)
    case.assert_untouched()
    pipe.close()
    return error.ranks, seconds < NOTICE_SECONDS


def test_a_mismatch_ends_every_thread(job):
    assert job(3).run(disagree) == [([1], True)] * 3


def interrupt_the_last_thread():
    """Rank 1 makes the call on its first channel alone, so only rank 0's first thread ends."""
    pipe, array = threaded_pipe(), np.ones(3 * MIB, np.float32)
    if pipe.rank == 0:
        signal_self_later(signal.SIGINT, 0.3)
        assert catch(KeyboardInterrupt, pipe.allreduce, array)[1] < 3
    else:
        cpu = Communicator.of(pipe).cpu
        prepare = cpu.prepare
        with mock.patch.object(
            cpu, "prepare", lambda spec, _, *rest: prepare(spec, Grid(1, 1), *rest)
        ):
            pipe.allreduce(array)
    world().Barrier()
    error, _ = catch(PeerLostError, pipe.barrier)
    pipe.close()
    return error.ranks


def test_ctrl_c_ends_the_wait_for_another_thread(job):
    assert job(2).run(interrupt_the_last_thread) == [[0], [0]]
