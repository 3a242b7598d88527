"""Ranks that are late, stopped, gone or dead.

A fault here spoils its job, so most tests start their own, and without MPS, which a killed client
can upset.
"""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
from support.faults import (
    NOTICE_SECONDS,
    SHORT_TIMEOUT,
    keep_calling,
    set_timeout,
    signal_self_later,
    warm_pipe,
)
from support.job import DEADLINE, DIED, Job
from support.marks import slow_except
from support.paths import (
    OURS,
    every_path_most_of_them_slow,
    on_devices,
    skip_without_nccl,
)
from support.ranks import Case, catch, kept_pipe, open_pipe, reduce_now, sleeping_barrier, world

from allreduce import LocalPipeline, PeerLostError, PeerTimeoutError, SetupError
from allreduce.backends.nccl_link import NcclLink
from allreduce.comm import resources
from allreduce.fault.monitor import Monitor
from allreduce.testing.pool import JobPool

PR_SET_TIMERSLACK, SLACK_NANOSECONDS = 29, 1_000_000


def be_late(device, path):
    with open_pipe(device, timeout=10) as pipe:
        case = Case.random(pipe, 1 << 18)
        time.sleep(pipe.rank == 1)
        return case.reduce(path=path)


@on_devices("auto", "ring", "nccl", "mpi", quick="auto")
def test_a_late_rank_is_waited_for(job, device, path):
    skip_without_nccl(job(3), path)
    assert len(set(job(3).run(be_late, device, path))) == 1


CALLS = {
    "allreduce": lambda pipe, x: pipe.allreduce(x),
    "many": lambda pipe, x: pipe.allreduce_many([x[:5], x[5:]]),
    "async": lambda pipe, x: pipe.allreduce_async(x).wait(),
    "broadcast": lambda pipe, x: pipe.broadcast(x),
    "allgather": lambda pipe, x: pipe.allgather(x[pipe.rank :][:1], x[:3]),
    "reduce_scatter": lambda pipe, x: pipe.reduce_scatter(x[:3], x[pipe.rank :][:1]),
    "barrier": lambda pipe, x: pipe.barrier(),
    "empty": lambda pipe, x: pipe.empty(8, "float32"),
    "close": lambda pipe, x: pipe.close(),
}


def never_call(device, path, call="allreduce", **options):
    pipe = open_pipe(device, path=path, **options)
    case, outcome = Case.random(pipe, 1 << 18), None
    if call != "close":
        CALLS[call](pipe, Case.random(pipe, 1 << 18).array)
    set_timeout(pipe)
    if pipe.rank != 1:
        error, seconds = catch(
            PeerTimeoutError, lambda: (CALLS[call](pipe, case.array), pipe.synchronize())
        )
        outcome = error.ranks, seconds
    sleeping_barrier()
    if pipe.rank == 1:
        assert catch(PeerTimeoutError, pipe.allreduce, case.array)[0].ranks == [1]
    pipe.close()
    if options.get("check", True):
        case.assert_untouched()
    return outcome


def assert_named_at_the_deadline(outcomes, culprit):
    ranks, seconds = zip(*outcomes[:culprit], *outcomes[culprit + 1 :], strict=True)
    assert ranks == ([culprit],) * len(ranks)
    assert 0.9 * SHORT_TIMEOUT < max(seconds) < SHORT_TIMEOUT + 3


@pytest.fixture(scope="module")
def spoilt_pool():
    """For timeouts, after which a job works on but must be aborted in the end."""
    with contextlib.closing(JobPool(Job)) as pool:
        yield pool


def nap_longer():
    """Ten thousand naps a second would keep much of a core busy while a rank awaits a deadline."""
    ctypes.CDLL(None).prctl(PR_SET_TIMERSLACK, ctypes.c_ulong(SLACK_NANOSECONDS))


@pytest.fixture
def spoilt_job(spoilt_pool):
    job = spoilt_pool.get(3, deadline=DEADLINE, mps=False)
    job.run(nap_longer)
    return job


@every_path_most_of_them_slow
def test_a_rank_that_never_calls_is_named_at_the_deadline(spoilt_job, device, path):
    skip_without_nccl(spoilt_job, path)
    assert_named_at_the_deadline(spoilt_job.run(never_call, device, path), 1)


@pytest.mark.parametrize("call", slow_except(list(CALLS)[1:], "barrier", "close"))
def test_every_call_has_a_deadline(spoilt_job, device, call):
    assert_named_at_the_deadline(spoilt_job.run(never_call, device, "auto", call), 1)


@pytest.mark.slow
@on_devices("nccl", "mpi")
def test_unchecked_calls_have_a_deadline(device, path):
    with Job(3) as job:
        skip_without_nccl(job, path)
        assert_named_at_the_deadline(job.run(never_call, device, path, check=False), 1)


def be_stopped(device, path):
    pipe, array = warm_pipe(device, path, 1 << 22)
    pids = world().allgather(os.getpid())
    set_timeout(pipe)
    if pipe.rank == 1:
        signal_self_later(signal.SIGSTOP, 0.1)
    error, seconds = catch(PeerTimeoutError, keep_calling, pipe, array)
    if pipe.rank == 0:
        assert "stopped by a signal" in str(error)
        time.sleep(0.2)
        os.kill(pids[1], signal.SIGCONT)
    pipe.close()
    return error.ranks, seconds


@every_path_most_of_them_slow
def test_a_rank_that_is_stopped_in_mid_call_is_named(spoilt_job, device, path):
    """Those that wait for it hold up others in turn, but are not at fault."""
    with Job(3) if path in ("nccl", "mpi") else contextlib.nullcontext(spoilt_job) as job:
        skip_without_nccl(job, path)
        outcomes = job.run(be_stopped, device, path)
    assert_named_at_the_deadline(outcomes, 1)
    assert outcomes[1][0] == [1], "once it goes on, it must tell the same story"


def be_suspended_together(device, path):
    """Rank 0 is waiting when all stop for thrice the timeout. Rank 1 comes once they go on."""
    pipe, array = warm_pipe(device, path, 1000)
    pids = " ".join(map(str, world().allgather(os.getpid())))
    set_timeout(pipe, 1)
    if pipe.rank == 1:
        time.sleep(0.1)
        subprocess.run(f"kill -STOP {pids}; sleep 3; kill -CONT {pids}", shell=True, check=True)
        time.sleep(0.1)
    reduce_now(pipe, array)
    pipe.close()
    return float(array[0])


@on_devices("auto", "nccl", "mpi", quick="auto")
def test_time_in_which_all_ranks_were_stopped_does_not_count(job, device, path):
    skip_without_nccl(job(2), path)
    assert job(2).run(be_suspended_together, device, path) == [2, 2]


def lack_a_thread(device, role):
    start = threading.Thread.start

    def start_unless_short(thread):
        if world().rank == 1 and thread.name == f"allreduce-{role}":
            raise RuntimeError("can't start new thread")
        start(thread)

    with mock.patch.object(threading.Thread, "start", start_unless_short):
        error, _ = catch(SetupError, open_pipe, device)
    return error.ranks, f"cannot start the {role} thread" in str(error)


@pytest.mark.parametrize(
    ("device", "role"), [("cpu", "watchdog"), pytest.param("gpu", "clock", marks=pytest.mark.gpu)]
)
def test_a_thread_that_cannot_start_is_an_error_on_all_ranks(job, device, role):
    assert job(3).run(lack_a_thread, device, role) == [([1], True)] * 3


def have_no_room_for_a_stack():
    open_pipe("cpu").close()
    threading.stack_size(1 << 30)  # Stacks of the usual size are cached.
    used = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    if world().rank == 1:
        resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20), resource.RLIM_INFINITY))
        assert "ulimit -v" in str(catch(SetupError, LocalPipeline, ["cpu"] * 2)[0])
    error, _ = catch(SetupError, open_pipe, "cpu")
    return error.ranks, "ulimit -v" in str(error)


def test_a_real_limit_of_address_space_is_an_error_on_all_ranks():
    with Job(2) as job:
        assert job.run(have_no_room_for_a_stack) == [([1], True)] * 2


def never_join(device):
    world().Barrier()  # Or a rank that was slow to import this file would be late too.
    if world().rank == 1:
        return None
    error, seconds = catch(SetupError, open_pipe, device, timeout=SHORT_TIMEOUT)
    return error.ranks, seconds


def test_a_rank_that_never_joins_is_named(device):
    with Job(3) as job:
        assert_named_at_the_deadline(job.run(never_join, device), 1)
        job.is_healthy = False


def join_late(seconds):
    world().Barrier()
    time.sleep(seconds * (world().rank == 1))
    return catch(SetupError, open_pipe, "cpu", timeout=SHORT_TIMEOUT)[0].ranks


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0.75, 1.3], ids=["in the liveness probe", "after it"])
def test_a_rank_that_joins_too_late_blames_itself(seconds):
    with Job(3) as job:
        assert job.run(join_late, seconds) == [[1]] * 3
        job.is_healthy = False


def die_now(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def break_off_set_up(device, how):
    kept_pipe(device)  # So that starting CUDA is not timed.
    world().Barrier()
    fault = {"side_effect": {"dies": die_now, "is interrupted": KeyboardInterrupt}[how]}
    if world().rank == 2:
        with mock.patch.object(resources, "assign_devices", **fault):
            catch(KeyboardInterrupt, open_pipe, device)
        return None
    error, seconds = catch(SetupError, open_pipe, device)
    return error.ranks, seconds < NOTICE_SECONDS


@pytest.mark.parametrize("how", slow_except(["dies", "is interrupted"], "dies"))
def test_a_rank_that_breaks_off_set_up_is_named_at_once(device, how):
    with Job(3) as job:
        assert job.run(break_off_set_up, device, how, may_die=[2])[:2] == [([2], True)] * 2
        job.is_healthy = False


def outlive_rank_two(pipe, work):
    """Return whom the error names, and how long it took, and closing after it."""
    error, seconds = catch(PeerLostError, work)
    start = time.monotonic()
    pipe.close()
    return error.ranks, seconds, time.monotonic() - start


def assert_noticed(outcomes, allowance=0.0):
    *survivors, killed = outcomes
    assert killed == DIED
    for ranks, seconds, closing_seconds in survivors:
        assert ranks == [2]
        assert seconds < NOTICE_SECONDS + allowance
        assert closing_seconds < 4


def die(device, path, moment):
    pipe, array = warm_pipe(device, path, 1 << 20, timeout=100)
    if pipe.rank == 2:
        signal_self_later(signal.SIGKILL, 0.05)
        time.sleep(100 * (moment == "before"))
    return outlive_rank_two(pipe, lambda: keep_calling(pipe, array))


def check_a_kill(device, path, moment):
    with Job(3) as job:
        skip_without_nccl(job, path)
        assert_noticed(job.run(die, device, path, moment, may_die=[2]))


@on_devices(*OURS, "nccl", "mpi", quick="twoshot")
def test_a_rank_killed_during_a_call_is_named_whatever_the_timeout(device, path):
    check_a_kill(device, path, "during")


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu-mapped", "gpu-engines"])
def test_a_rank_killed_on_the_pinned_transport(device):
    check_a_kill(device, "auto", "during")


@pytest.mark.slow
@on_devices("auto", "nccl", "mpi")
def test_a_rank_killed_before_a_call_is_named_whatever_the_timeout(device, path):
    check_a_kill(device, path, "before")


def die_while_the_hosts_are_stuck(device):
    pipe, array = warm_pipe(device, "auto", 1000, timeout=30)
    if pipe.rank == 2:
        die_now()

    def call():
        pipe.allreduce(array)
        if device == "gpu":  # As an extension's launch does when the stream is full.
            ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()
        pipe.synchronize()

    return outlive_rank_two(pipe, call)


def put_the_watchdog_to_sleep():
    mock.patch.object(Monitor, "look_for_deaths").start()


def test_kernels_notice_a_death_without_their_hosts(device):
    with Job(3) as job:
        job.run(put_the_watchdog_to_sleep)
        assert_noticed(job.run(die_while_the_hosts_are_stuck, device, may_die=[2]))


def die_in_nccl_set_up(step):
    pipe = open_pipe("gpu")
    array = Case.random(pipe, 1000).array
    if pipe.rank == 2:
        mock.patch.object(NcclLink, step, die_now).start()
    return outlive_rank_two(pipe, lambda: pipe.allreduce(array, path="nccl"))


@pytest.mark.gpu
@pytest.mark.parametrize("step", ["_open", "_warm_up"], ids=["init", "first call"])
def test_a_rank_killed_while_nccl_connects(step):
    with Job(3) as job:
        skip_without_nccl(job, "nccl")
        assert_noticed(job.run(die_in_nccl_set_up, step, may_die=[2]), allowance=15)


def raise_on_one_rank(device, path, check=True):
    pipe = open_pipe(device, check=check)
    case = Case.random(pipe, 1000)
    world().Barrier()
    if pipe.rank == 1:
        with pytest.raises(KeyError), pipe:
            raise KeyError("weights")
        return None
    with pipe:
        error, seconds = catch(PeerLostError, case.reduce, path=path)
    case.assert_untouched()
    return str(error), error.ranks, seconds < 5


@on_devices("auto", "ring", "nccl", "mpi")
def test_peers_learn_why_a_rank_left(job, device, path):
    skip_without_nccl(job(3), path)
    first, _, last = job(3).run(raise_on_one_rank, device, path)
    for message, ranks, is_prompt in (first, last):
        assert "raised KeyError: 'weights'" in message
        assert (ranks, is_prompt) == ([1], True)


@pytest.mark.slow
def test_an_unchecked_call_notices_that_a_rank_left():
    with Job(2) as job:
        assert job.run(raise_on_one_rank, "cpu", "mpi", check=False)[0][1:] == ([1], True)
        job.is_healthy = False


def close_while_one_has_left_and_one_is_slow():
    pipe = open_pipe("cpu")
    with contextlib.suppress(KeyError), pipe:
        time.sleep([0.1, 0, 0.4][pipe.rank])
        if pipe.rank == 1:
            raise KeyError
    return repr(pipe).endswith("closed>")


def test_a_rank_that_has_left_is_not_waited_for_in_close(job):
    assert job(3).run(close_while_one_has_left_and_one_is_slow) == [True] * 3


def interrupt_a_wait(device, path):
    pipe = open_pipe(device)
    case = Case.random(pipe, 1000)
    case.reduce(path=path)
    if pipe.rank == 0:
        signal_self_later(signal.SIGINT, 0.3)
        _, seconds = catch(KeyboardInterrupt, case.reduce, path=path)
        assert seconds < 3
    sleeping_barrier()
    error, _ = catch(PeerLostError, pipe.barrier)
    pipe.close()
    return error.ranks


@on_devices("auto", "nccl", "mpi")
def test_ctrl_c_ends_a_wait(job, device, path):
    skip_without_nccl(job(2), path)
    assert job(2).run(interrupt_a_wait, device, path) == [[0], [0]]


def call_in_a_forked_child(device):
    """Rank 0 forks while its call is waiting for rank 1."""
    pipe = kept_pipe(device)
    case, code = Case.random(pipe, 8), 7
    if pipe.rank == 0:
        handle = pipe.allreduce_async(case.array)
        if not (child := os.fork()):
            signal.alarm(DEADLINE // 2)
            try:
                calls = [handle.wait, handle.done, pipe.barrier, lambda: pipe.allreduce(case.array)]
                errors = [str(catch(RuntimeError, call)[0]) for call in calls]
                os._exit(7 if all("forked child" in error for error in errors) else 1)
            finally:
                os._exit(2)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    sleeping_barrier()
    (pipe.allreduce_async(case.array) if pipe.rank else handle).wait()
    pipe.synchronize()
    return code, case.check()


def test_a_forked_child_cannot_call_or_wait_in_its_parents_place(job, device):
    ((code, _),) = set(job(2).run(call_in_a_forked_child, device))
    assert code == 7
