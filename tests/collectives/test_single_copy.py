"""Large moves on the CPU, which ranks read straight out of each other's arrays."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from support.faults import NOTICE_SECONDS, signal_self_later
from support.job import Job
from support.ranks import catch, open_with_threads, slot_memory, workspace_of, world

from allreduce import PeerLostError

MOVES = ["broadcast", "allgather", "alltoall", "scatter"]
COUNT = 1_048_577  # Just over 4 MiB.
ROOT = 1
NOBODY, PR_SET_DUMPABLE = 65534, 4


@pytest.fixture(scope="module", autouse=True)
def linux_allows_it():
    """Yama may let a process read only its descendants, so a child stands in for a sibling."""
    command = [sys.executable, "-c", f"open('/proc/{os.getpid()}/mem')"]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("processes may not read each other's memory here")


def slots_of(pipe):
    pipe.barrier()
    slots = slot_memory(pipe).copy()
    pipe.barrier()
    return slots


def is_staged(pipe, collective, source_step=1, target_step=1, count=COUNT):
    """Make a call, and check its result. Return whether it wrote this rank's slots."""
    rank, seed = pipe.rank, pipe.stats().calls
    sent = np.random.default_rng(seed).integers(0, 1 << 30, (pipe.size, pipe.size, count), "int32")
    source, expected = {
        "broadcast": (sent[rank, 0], sent[ROOT, 0]),
        "allgather": (sent[rank, 0], sent[:, 0]),
        "alltoall": (sent[rank], sent[:, rank]),
        "gather": (sent[rank, 0], sent[:, 0]),
        "scatter": (sent[rank], sent[ROOT, rank]),
    }[collective]
    x = np.repeat(source.ravel(), source_step)[::source_step]
    out = np.zeros(expected.size * target_step, "int32")[::target_step]
    arrays = (x,) if collective == "broadcast" else (x, out)
    keywords = {} if collective.startswith("all") else {"root": ROOT}
    before = slots_of(pipe)
    getattr(pipe, collective)(*arrays, **keywords)
    if collective != "gather" or rank == ROOT:
        assert np.array_equal(arrays[-1], expected.ravel())
    return bool((slots_of(pipe) != before).any())


def staged_moves(pipe, **keywords):
    return {collective for collective in MOVES if is_staged(pipe, collective, **keywords)}


def with_threads(threads):
    with open_with_threads(threads) as pipe:
        assert workspace_of(pipe).geometry.channels == threads
        return staged_moves(pipe)


@pytest.mark.parametrize("ranks", [2, 3])
def test_contiguous_arrays_are_not_staged(job, ranks):
    assert job(ranks).run(with_threads, 1) == [set()] * ranks


def test_a_call_of_several_threads_is_staged(job):
    assert set().union(*job(2).run(with_threads, 2)) == {"broadcast", "allgather"}


def where_slots_are_quicker():
    with open_with_threads(1) as pipe:
        return staged_moves(pipe, count=COUNT - 2), is_staged(pipe, "gather")


def test_smaller_moves_and_gathers_are_staged(job):
    smaller, gathers = zip(*job(2).run(where_slots_are_quicker), strict=True)
    assert set().union(*smaller) == set(MOVES)
    assert gathers[ROOT]


def with_counts(counts):
    with open_with_threads(1) as pipe:
        rank, ranks = pipe.rank, range(pipe.size)

        def segment(sender, receiver):
            return np.arange(counts[sender][receiver], dtype="int32") * 9 + 3 * sender + receiver

        x = np.concatenate([segment(rank, peer) for peer in ranks])
        expected = np.concatenate([segment(peer, rank) for peer in ranks])
        out, received = np.zeros_like(expected), [row[rank] for row in counts]
        pipe.alltoall(x, out, send_counts=counts[rank], recv_counts=received)
        return np.array_equal(out, expected)


def test_one_exchange_mixes_single_copies_with_slots(job):
    counts = [[COUNT, COUNT, 100_000], [5, 0, 100_000], [0, 5 * COUNT, 7]]
    assert job(3).run(with_counts, counts) == [True] * 3


def with_a_strided_array(strided_rank, step):
    with open_with_threads(1) as pipe:
        return staged_moves(pipe, **{step: 2 if pipe.rank == strided_rank else 1})


@pytest.mark.parametrize(
    ("rank", "step", "expected"),
    [
        (ROOT, "source_step", {"broadcast", "allgather", "alltoall", "scatter"}),
        (ROOT, "target_step", {"allgather", "alltoall"}),
        (0, "source_step", {"broadcast", "allgather", "alltoall"}),
        (0, "target_step", {"allgather", "alltoall", "scatter"}),
    ],
)
def test_what_leaves_or_enters_a_strided_array_is_staged(job, rank, step, expected):
    assert set().union(*job(3).run(with_a_strided_array, rank, step)) == expected


def staged_after_one_strided_target():
    with open_with_threads(1) as pipe:
        return is_staged(pipe, "scatter", target_step=2 if pipe.rank == 0 else 1)


def test_a_strided_array_stages_only_its_own_pairs(job):
    assert job(3).run(staged_after_one_strided_target) == [True, False, False]


def with_pulling_off_on_one_rank():
    variables = {"ALLREDUCE_PULL": "0"} if world().rank == 1 else {}
    with mock.patch.dict(os.environ, variables):
        pipe = open_with_threads(1)
    with pipe:
        return is_staged(pipe, "alltoall")


def test_one_rank_can_turn_it_off_for_all(job):
    assert job(3).run(with_pulling_off_on_one_rank) == [True] * 3


@contextlib.contextmanager
def unreadable():
    """No rank can read another meanwhile. Root could, so it steps down."""
    prctl, user = ctypes.CDLL(None).prctl, os.geteuid()
    os.seteuid(user or NOBODY)
    prctl(PR_SET_DUMPABLE, 0)
    try:
        yield
    finally:
        os.seteuid(user)
        prctl(PR_SET_DUMPABLE, 1)


def before_during_and_after_a_ban():
    with open_with_threads(1) as pipe:
        before = staged_moves(pipe)
        with unreadable():
            during = staged_moves(pipe)
        return before, during, staged_moves(pipe)


def test_ranks_that_lose_the_right_to_read_stage(job):
    before, during, after = zip(*job(2).run(before_during_and_after_a_ban), strict=True)
    assert before == after == (set(), set())
    assert set().union(*during) == set(MOVES)


def under_a_ban():
    with mock.patch("allreduce.devices.host_memory.can_read", return_value=world().rank != 1):
        pipe = open_with_threads(1)
    with pipe:
        return is_staged(pipe, "alltoall")


def test_a_rank_that_cannot_read_at_set_up_turns_it_off_for_all(job):
    assert job(3).run(under_a_ban) == [True] * 3


def exchange_until_a_death():
    pipe = open_with_threads(1)
    x, out = np.ones((2, pipe.size * COUNT), "int32")

    def keep_calling():
        while True:
            pipe.alltoall(x, out)

    if pipe.rank == 1:
        signal_self_later(signal.SIGKILL, 0.2)
    error, seconds = catch(PeerLostError, keep_calling)
    return error.ranks, seconds < 0.2 + NOTICE_SECONDS


def test_a_rank_that_dies_while_it_lends_is_named():
    with Job(2) as fresh:
        assert fresh.run(exchange_until_a_death, may_die=[1])[0] == ([1], True)
