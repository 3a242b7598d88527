"""Which ranks a `RankError` blames, and what it shows of them."""

import ctypes
import threading
import time

import numpy as np
import pytest
from support.job import Job
from support.marks import slow_except
from support.ranks import world

import allreduce
from allreduce.testing import RankError


def failure_of(method, function, *arguments, deadline=1, ranks=3, **options):
    with Job(ranks) as job:
        job.run(open_a_pipeline)  # So that the deadline need cover no import.
        job._deadline = deadline
        with pytest.raises(RankError) as caught:
            getattr(job, method)(function, *arguments, **options)
    return caught.value


def open_a_pipeline():
    with allreduce.Pipeline(device="cpu") as pipe:
        pipe.allreduce_async(np.ones(4)).wait()


def oversleep(seconds=100):
    time.sleep(seconds)


def be_late(pipe, wait, seconds=100):
    oversleep(seconds) if pipe.rank == 2 else None
    wait(pipe)


WAITS = {
    "barrier": lambda pipe: pipe.barrier(),
    "handle": lambda pipe: pipe.allreduce_async(np.ones(4)).wait(),
    "mpi": lambda pipe: world().Barrier(),
    "close": lambda pipe: None,
}


@pytest.mark.parametrize("wait", slow_except(WAITS, "barrier", "mpi"))
def test_the_sleeper_is_blamed_and_those_that_wait_are_folded(wait):
    error = failure_of("run_with_pipeline", be_late, WAITS[wait], device="cpu")
    sleeper, waiters = str(error).split("ranks 0-1 gave no answer within 1 s, waiting for other")
    assert (error.ranks, error.__cause__) == ([2], None)
    assert sleeper.startswith("rank 2 gave no answer within 1 s")
    assert "time.sleep(seconds)" in sleeper
    assert len(str(error).splitlines()) <= 12
    assert "allreduce/testing" not in sleeper + waiters


def test_the_sleeper_is_blamed_if_the_pipeline_times_out_first():
    error = failure_of(
        "run_with_pipeline", be_late, WAITS["barrier"], deadline=2.5, device="cpu", timeout=1
    )
    assert error.ranks == [2]
    assert str(error).index("in oversleep") < str(error).index("ranks 0-1 raised")
    assert str(error).count("rank 2 did not answer") == 1


def be_late_in_a_pair():
    comm = world().Split(world().rank > 0)
    with allreduce.Pipeline(comm, device="cpu", timeout=1) as pipe:
        oversleep(2) if world().rank == 2 else None
        pipe.barrier()


@pytest.mark.slow
def test_a_rank_that_wakes_too_late_is_blamed_by_its_rank_in_the_job():
    error = failure_of("run", be_late_in_a_pair, deadline=60)
    assert (error.ranks, error.__cause__.ranks) == ([2], [1])


def leave_early(pipe=None):
    if world().rank != 1:
        pipe.barrier() if pipe else world().Barrier()


def test_a_rank_that_returned_is_blamed_if_all_the_others_wait():
    error = failure_of("run", leave_early)
    assert error.ranks == [1]
    assert str(error).startswith("rank 1 returned while other ranks still needed it\nranks 0, 2 ")


@pytest.mark.slow
def test_a_rank_that_closed_its_pipeline_early_is_blamed():
    assert failure_of("run_with_pipeline", leave_early, deadline=60, device="cpu").ranks == [1]


def return_wait_or_keep_the_gil():
    if world().rank == 1:
        world().recv(source=2)
    elif world().rank == 2:
        threading.Thread(target=lambda: ctypes.PyDLL(None).sleep(100)).start()
        oversleep()


@pytest.mark.slow
def test_a_rank_that_returned_is_spared_if_another_is_stuck_even_without_its_gil():
    error = failure_of("run", return_wait_or_keep_the_gil)
    assert error.ranks == [2]
    assert "rank 0" not in str(error)
    assert "Another thread:" in str(error)
    assert "PyDLL(None).sleep(100)" in str(error)


def wait_for_each_other():
    world().recv(source=1 - world().rank)


@pytest.mark.parametrize("function", slow_except([wait_for_each_other, oversleep], oversleep))
def test_ranks_that_are_all_stuck_are_all_blamed(function):
    error = failure_of("run", function, ranks=2)
    assert error.ranks == [0, 1]
    assert str(error).count(f"in {function.__name__}") == 1


def crash():
    ctypes.string_at(0)


@pytest.mark.slow
def test_a_crash_shows_its_stack():
    error = failure_of("run", crash, deadline=60, ranks=1)
    assert str(error).startswith(
        f'rank 0 died of signal 11 (Segmentation fault):\n  File "{__file__}'
    )
