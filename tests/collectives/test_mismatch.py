"""Ranks that disagree all raise MismatchError, soon, with their arrays untouched."""

import contextlib
import time

import numpy as np
import pytest
from support.faults import NOTICE_SECONDS
from support.job import Job
from support.marks import slow_except
from support.mismatches import check_disagreement, disagree, own_case
from support.paths import (
    every_path_and_transport,
    every_path_most_of_them_slow,
    on_devices,
    skip_without_nccl,
)
from support.ranks import Case, catch, open_pipe, reduce_now, world

from allreduce import MismatchError
from allreduce.backends.call import CollectiveCall
from allreduce.comm.communicator import Communicator


@every_path_most_of_them_slow
@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        ([{"count": 409600}], [{"count": 409598}], ("float32[409600]", "float32[409598]")),
        ([{"count": 8}], [{"count": 1 << 24}], ("[8]", "[16777216]")),
        ([{"count": 1 << 22}], [{"count": 0}], ("[4194304]", "[0]")),
        ([{"dtype": "float16"}], [{"dtype": "bfloat16"}], (" float16", " bfloat16")),
        ([{"op": "sum"}], [{"op": "max"}], ("sum", "max")),
        ([{"count": 8}, {"count": 16}], [{"count": 16}, {"count": 8}], ("[8]", "[16]")),
    ],
    ids=["count", "size class", "empty", "dtype", "op", "order"],
)
def test_different_calls(job, device, path, usual, odd, words):
    check_disagreement(job, device, path, usual, odd, words)


@on_devices("oneshot", "twoshot")
@pytest.mark.parametrize("counts", [(4096, 8), (8, 0), (100, 1 << 22)], ids=str)
def test_two_ranks_whose_data_never_comes(job, device, path, counts):
    """Two ranks poll for headers and data at once."""
    calls = ([{"count": count}] for count in counts)
    for _, ranks, seconds in job(2).run(disagree, device, path, *calls):
        assert ranks == [0, 1]
        assert seconds < NOTICE_SECONDS


@on_devices("twoshot", "ring", "nccl", "mpi")
def test_different_paths(job, device, path):
    words = ("by oneshot", f"by {path}")
    check_disagreement(job, device, "oneshot", [{}], [{"path": path}], words)


@pytest.mark.gpu
def test_different_devices(job):
    words = ("on the GPU", "on the CPU")
    check_disagreement(job, "gpu", "auto", [{}], [{"library": "numpy"}], words)


def stray(device, action, path="auto"):
    pipe = open_pipe(device, path=path)
    case = own_case(pipe)
    Communicator.of(pipe).planner.bind(CollectiveCall("allreduce"), [case.array])
    world().Barrier()

    def skip_a_call():
        catch(TypeError, pipe.allreduce, "oops")
        reduce_now(pipe, case.array)

    def skip_a_call_and_dawdle():
        catch(TypeError, pipe.allreduce, "oops")
        time.sleep(2.5)
        pipe.synchronize()

    actions = {
        "skip": skip_a_call,
        "dawdle": skip_a_call_and_dawdle,
        "barrier": pipe.barrier,
        "empty": lambda: pipe.empty(8, "float32"),
        "close": pipe.close,
    }
    own = actions[action] if pipe.rank == 1 else lambda: reduce_now(pipe, case.array)
    error, seconds = catch(MismatchError, own)
    pipe.close()
    case.assert_untouched()
    return str(error), error.ranks, seconds


@pytest.mark.parametrize(
    ("action", "word"),
    slow_except(
        [
            ("dawdle", "refused"),
            ("barrier", "barrier"),
            ("empty", "empty float32[8]"),
            ("close", "close"),
        ],
        "barrier",
        "empty",
        "close",
    ),
)
def test_one_rank_does_something_else(job, device, action, word):
    results = job(3).run(stray, device, action)
    for message, ranks, _ in results:
        assert word in message.splitlines()[2]
        assert ranks == [1]
    assert results[0][2] < 2


@every_path_and_transport
def test_a_rank_that_goes_on_after_an_argument_error_is_not_summed_a_call_ahead(job, device, path):
    skip_without_nccl(job(3), path)
    for message, ranks, _ in job(3).run(stray, device, "skip", path):
        assert "refused" in message.splitlines()[2]
        assert "TypeError: expected a NumPy, CuPy or PyTorch array, or one with" in message
        assert "not str" in message
        assert ranks == [1]


def disagree_unchecked(device):
    with open_pipe(device, check=False) as pipe:
        Case.random(pipe, 1000).reduce(path="mpi")
        array = np.ones(8)
        path = "mpi" if pipe.rank else "oneshot"
        return catch(MismatchError, pipe.allreduce, array, path=path)[0].ranks


def test_without_the_check_the_watchdog_still_notices(device):
    with Job(2) as own_job:  # An MPI request is left hanging, so no other test should follow.
        assert own_job.run(disagree_unchecked, device) == [[0, 1], [0, 1]]


def disagree_unchecked_within_a_pack():
    with open_pipe("cpu", check=False) as pipe:
        with contextlib.suppress(MismatchError):  # The watchdog may be quicker than the call.
            pipe.allreduce(np.ones(8 + pipe.rank, np.float32), path="mpi")
        return str(catch(MismatchError, pipe.barrier)[0])


def test_a_barrier_vouches_for_unchecked_calls():
    with Job(2) as own_job:
        for message in own_job.run(disagree_unchecked_within_a_pack):
            assert "arrays may have changed" in message


def close_with_an_unseen_fault():
    pipe = open_pipe("gpu")
    pipe.allreduce(own_case(pipe, 8 + 4 * world().rank).array)
    catch(MismatchError, pipe.close)
    pipe.close()


@pytest.mark.gpu
def test_close_raises_a_fault_that_nothing_else_did(job):
    job(2).run(close_with_an_unseen_fault)
