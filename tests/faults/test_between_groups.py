"""A hierarchical call checks itself without the hosts, and its faults still name their ranks."""

import contextlib
import os
import signal
import time
from unittest import mock

import numpy as np
import pytest
from support import reference
from support.commands import run_script
from support.faults import NOTICE_SECONDS, on_nodes, set_timeout
from support.groups import PATH, job_for, layouts, open_grouped
from support.job import DIED, Job
from support.ranks import (
    Case,
    capture,
    catch,
    download,
    new_stream,
    open_pipe,
    sleeping_barrier,
    upload,
    world,
)

from allreduce import AllreduceError, MismatchError, PeerLostError, PeerTimeoutError
from allreduce.backends.call import CollectiveCall
from allreduce.bootstrap import mpi_comms
from allreduce.bootstrap.mpi import MpiBootstrap
from allreduce.comm.communicator import Communicator
from allreduce.fault.monitor import STALL_SECONDS

LARGE = 3_000_000


def connected_pipe(device, layout, **options):
    """The hosts compare the first call, for which they connect anyway. The next is call 2."""
    pipe = open_grouped(device, layout, path=PATH, **options)
    pipe.allreduce(upload(pipe, np.ones(8, np.float32)))
    pipe.synchronize()
    return pipe


def compile_for(pipe, array, op="sum"):
    Communicator.of(pipe).planner.bind(CollectiveCall("allreduce", op), [array])


def finish(pipe, array):
    """As a program does that waits for its GPU in CUDA, where only the watchdog can help it."""
    download(array)
    pipe.synchronize()


def refuse(pipe, array):
    catch(ValueError, pipe.allreduce, array, "no such op")
    pipe.barrier()


# What the odd ranks do in place of a sum of 1000 floats: their count, call, and words for it.
ODDITIES = {
    "op": (1000, lambda pipe, x: pipe.allreduce(x, "max"), "max float32[1000]"),
    "smaller": (8, lambda pipe, x: pipe.allreduce(x), "float32[8]"),
    "larger": (LARGE, lambda pipe, x: pipe.allreduce(x), f"float32[{LARGE}]"),
    "collective": (1000, lambda pipe, x: pipe.broadcast(x, 3), "from rank 3"),
    "path": (1000, lambda pipe, x: pipe.allreduce(x, path="mpi"), "by mpi"),
    "barrier": (1000, lambda pipe, x: pipe.barrier(), "barrier"),
    "refusal": (1000, refuse, "refused for its arguments"),
}


def disagree(device, layout, odd_ranks, oddity, allows_threads=True):
    with mock.patch.object(MpiBootstrap, "allows_threads", return_value=allows_threads):
        pipe = connected_pipe(device, layout)
        count, call, _ = ODDITIES[oddity]
        if pipe.rank not in odd_ranks:
            count, call = 1000, type(pipe).allreduce
        case = Case(pipe, [np.ones(count, np.float32)] * pipe.size)
        for op in ("sum", "max"):
            compile_for(pipe, case.array, op)
        sleeping_barrier()
        time.sleep(0.1 * (pipe.rank in odd_ranks))  # An error can list only the ranks that came.
        error, seconds = catch(
            MismatchError, lambda: (call(pipe, case.array), finish(pipe, case.array))
        )
        pipe.close()
    case.assert_untouched()
    return str(error), error.ranks, seconds


def assert_named(outcomes, odd_ranks, words):
    for message, ranks, seconds in outcomes:
        headline, usual, odd, *_ = message.splitlines()
        assert headline == "ranks disagree on call 2", message
        assert "allreduce sum float32[1000]" in usual, message
        assert words in odd, message
        # With no majority, all are named.
        assert ranks == (odd_ranks if len(odd_ranks) == 1 else [0, 1, 2, 3]), message
        assert seconds < NOTICE_SECONDS + 1


@pytest.mark.parametrize("oddity", ODDITIES)
@layouts("cpu abac", "cpu aabb", "cpu AABB", "gpu aabb")
def test_every_rank_names_the_odd_one_and_keeps_its_array(job, device, layout, oddity):
    outcomes = job_for(job, device, layout).run(disagree, device, layout, [3], oddity)
    assert_named(outcomes, [3], ODDITIES[oddity][2])


@pytest.mark.parametrize("oddity", ["op", "smaller", "larger", "barrier"])
@layouts("cpu aabb", "cpu AABB", "gpu aabb", "gpu AABB")
def test_groups_that_each_agree_within_find_that_they_differ(job, device, layout, oddity):
    outcomes = job_for(job, device, layout).run(disagree, device, layout, [2, 3], oddity)
    assert_named(outcomes, [2, 3], ODDITIES[oddity][2])


@pytest.mark.parametrize("oddity", ["larger", "barrier"])
def test_the_hosts_compare_the_calls_if_watchdogs_may_not_use_mpi(job, oddity):
    outcomes = job(4).run(disagree, "cpu", "aaab", [3], oddity, allows_threads=False)
    assert_named(outcomes, [3], ODDITIES[oddity][2])


def disagree_through_gloo(oddity):
    from support.torch_groups import default_group

    import allreduce.torch

    with on_nodes("aab"), default_group("cpu", "store"):
        pipe = allreduce.torch.pipeline()
        pipe.allreduce(np.ones(8))
        count, call, _ = ODDITIES[oddity] if pipe.rank == 2 else (1000, type(pipe).allreduce, "")
        x = np.ones(count, np.float32)
        error, seconds = catch(MismatchError, call, pipe, x)
    return error.ranks, set(x), seconds < NOTICE_SECONDS + 1


@pytest.mark.slow
@pytest.mark.usefixtures("with_torch")
@pytest.mark.parametrize("oddity", ["larger", "barrier"])
def test_the_same_holds_with_gloo_and_a_store(job, oddity):
    assert job(3).run(disagree_through_gloo, oddity) == [([2], {1}, True)] * 3


def go_astray_after_a_stall(how, shared_refusals):
    """Rank 2 is alone on its node, and does not come back to its pipeline."""
    pipe, x = connected_pipe("cpu", "aab"), np.ones(8)
    time.sleep(2 * STALL_SECONDS * (pipe.rank == 1))
    pipe.allreduce(x)
    for _ in range(shared_refusals):
        catch(ValueError, pipe.allreduce, x, "no such op")
    error = None
    if pipe.rank < 2:
        error, seconds = catch(AllreduceError, pipe.allreduce, x)
        assert seconds < NOTICE_SECONDS + 1
    elif how == "refuses":
        catch(ValueError, pipe.allreduce, x, "no such op")
    else:
        Communicator.of(pipe).leave("exited", False)
    sleeping_barrier()
    with contextlib.suppress(MismatchError):
        pipe.close()
    return error and (type(error), error.ranks)


@pytest.mark.parametrize(("how", "kind"), [("refuses", MismatchError), ("leaves", PeerLostError)])
@pytest.mark.parametrize("shared_refusals", [0, 2])
def test_a_rank_that_answers_no_probe_is_named_by_its_bulletin(job, how, kind, shared_refusals):
    outcomes = job(3).run(go_astray_after_a_stall, how, shared_refusals)
    assert outcomes == [(kind, [2]), (kind, [2]), None]


def leave_after_a_stall_and_an_argument_error():
    pipe, x = connected_pipe("cpu", "ab"), np.ones(8)
    time.sleep(2 * STALL_SECONDS * pipe.rank)
    pipe.allreduce(x)
    catch(ValueError, pipe.allreduce, x, "no such op")
    Communicator.of(pipe).leave("exited", False) if pipe.rank else pipe.close()
    return x.tolist()


def test_a_stall_leaves_nothing_behind_that_could_fail_a_right_program(job):
    assert job(2).run(leave_after_a_stall_and_an_argument_error) == [[2] * 8] * 2


def close_late(pipe):
    time.sleep(3 * STALL_SECONDS * pipe.rank)


def raise_in_turn(pipe):
    close_late(pipe)
    raise KeyError


def raise_on_one(pipe):
    if pipe.rank:
        raise_in_turn(pipe)


def disagree_late(pipe):
    close_late(pipe)
    pipe.barrier() if pipe.rank else pipe.allreduce(np.ones(8))


def count_strays(ending):
    """Count the messages on the program's next communicators, and the copies that we hold."""
    copies = set(mpi_comms._comms)
    with contextlib.suppress(KeyError, MismatchError), connected_pipe("cpu", "ab") as pipe:
        ending(pipe)
    sleeping_barrier()
    if ending is not close_late:
        open_pipe("cpu").close()  # Each set-up frees the copies that faults have left.
    strays, own = 0, [world().Dup() for _ in range(4)]  # MPI gives them our freed contexts.
    for comm in own:
        comm.Barrier()
        strays += comm.Iprobe()
        comm.Free()
    return strays, len(set(mpi_comms._comms) - copies)


@pytest.mark.parametrize("ending", [close_late, raise_in_turn, raise_on_one, disagree_late])
def test_no_bulletin_reaches_a_communicator_of_the_programs(job, ending):
    assert job(2).run(count_strays, ending) == [(0, 0)] * 2


def close_after_a_peer_gave_up(allows_threads):
    copies = set(mpi_comms._comms)
    with mock.patch.object(MpiBootstrap, "allows_threads", return_value=allows_threads):
        pipe = connected_pipe("cpu", "aab")
        set_timeout(pipe, 0.2 if pipe.rank == 2 else 60)
        if pipe.rank == 2:
            catch(PeerTimeoutError, pipe.close)
        sleeping_barrier()
        with contextlib.suppress(PeerTimeoutError):  # The barrier may end before they read of that.
            pipe.close()
    open_pipe("cpu").close()
    return len(set(mpi_comms._comms) - copies)


@pytest.mark.parametrize("allows_threads", [False, True])
def test_a_rank_that_closes_too_late_leaves_no_note_unread(doomed_job, allows_threads):
    ranks = doomed_job(3)
    assert ranks.run(close_after_a_peer_gave_up, allows_threads) == [0] * 3
    ranks.is_healthy = False


def test_a_rank_that_exits_still_helps_later_ones_to_close(tmp_path):
    script = """
        import os, time, allreduce
        from mpi4py import MPI

        rank = MPI.COMM_WORLD.rank
        os.environ["ALLREDUCE_NODE_NAME"] = str(rank)
        pipe = allreduce.Pipeline(device="cpu", timeout=20)
        assert pipe.allreduce(1) == 3
        if rank > 0:
            time.sleep(2 * (rank == 1))
            pipe.close()
    """
    outcome = run_script(tmp_path, 3, script)
    assert outcome.returncode == 0, outcome.stderr


def disagree_on_a_large_count(device, layout, more):
    pipe = connected_pipe(device, layout)
    case = Case(pipe, [np.ones(LARGE + more * (pipe.rank > 1), np.float32)] * pipe.size)
    compile_for(pipe, case.array)
    sleeping_barrier()
    catch(MismatchError, lambda: (pipe.allreduce(case.array), finish(pipe, case.array)))
    pipe.close()
    case.assert_untouched()


@pytest.mark.parametrize("more", [1, 4096])
@layouts("cpu aabb", "gpu aabb")
def test_large_messages_that_differ_a_little_change_no_array(job, device, layout, more):
    job_for(job, device, layout).run(disagree_on_a_large_count, device, layout, more)


def replay_another_graph(device, layout):
    pipe = connected_pipe(device, layout)
    cases = [Case.random(pipe, count) for count in (1000, LARGE)]
    stream = new_stream()
    graphs = [capture(stream, lambda case=case: pipe.allreduce(case.array)) for case in cases]
    sleeping_barrier()
    graphs[pipe.rank // 2].launch(stream)
    stream.synchronize()
    error, _ = catch(MismatchError, pipe.synchronize)
    del graphs
    pipe.close()
    cases[pipe.rank // 2].assert_untouched()
    return str(error)


@layouts("gpu aabb", "gpu AABB")
def test_groups_that_replay_different_graphs_are_told_so(job, device, layout):
    for message in job_for(job, device, layout).run(replay_another_graph, device, layout):
        assert "ranks disagree on a graph's replay (kernel call 2)" in message
        assert f"ranks 2-3: allreduce sum float32[{LARGE}]" in message


def replay_beside_an_eager_call(device, layout, count):
    pipe = connected_pipe(device, layout)
    case, stream = Case.random(pipe, count), new_stream()
    graph = capture(stream, lambda: pipe.allreduce(case.array))
    set_timeout(pipe, 2)
    sleeping_barrier()
    graph.launch(stream) if pipe.rank < 2 else pipe.allreduce(case.array, stream=stream)
    stream.synchronize()
    catch(AllreduceError, pipe.synchronize)
    del graph
    pipe.close()
    case.assert_untouched()


@layouts("gpu aabb")
@pytest.mark.parametrize("count", [1000, 40_000])
def test_a_replay_beside_an_eager_call_changes_no_array(job, device, layout, count):
    job_for(job, device, layout).run(replay_beside_an_eager_call, device, layout, count)


def straggle(device, layout):
    with connected_pipe(device, layout) as pipe, reference.in_groups(layout):
        before = pipe.stats().wait_seconds
        for _ in range(2):
            case = Case.random(pipe, 1000)
            sleeping_barrier()
            time.sleep(3 * STALL_SECONDS * (pipe.rank == 1))
            case.reduce(path=PATH)
            for _ in range(2):
                catch(ValueError, pipe.allreduce, case.array, "no such op")
            Case.random(pipe, 1000).reduce(path=PATH)
        return np.subtract(pipe.stats().wait_seconds, before)


@layouts("cpu abaa", "gpu aba")
def test_a_late_rank_is_no_fault_and_shows_in_the_stats_of_every_node(job, device, layout):
    waits = job_for(job, device, layout).run(straggle, device, layout)
    assert waits.pop(1).max() < 2 * STALL_SECONDS
    for row in waits:
        assert row[1] > 4 * STALL_SECONDS
        assert row[1] > 2 * np.delete(row, 1).max()


def count_what_the_hosts_do(device, layout):
    with connected_pipe(device, layout) as pipe:
        x = upload(pipe, np.zeros(1000, np.float32))
        pipe.allreduce(x)
        recorder = Communicator.of(pipe)._flight_recorder
        with mock.patch.object(recorder, "barrier") as barrier:
            sleeping_barrier()
            if pipe.rank == 0 and device == "gpu":  # Its peers can begin only once it has returned.
                pipe.allreduce(x)
            sleeping_barrier()
            if pipe.rank > 0 or device == "cpu":
                pipe.allreduce(x)
        pipe.synchronize()
        return barrier.call_count


@layouts("cpu aabb", "gpu aabb")
def test_no_host_waits_for_another_to_compare_a_call(job, device, layout):
    assert job_for(job, device, layout).run(count_what_the_hosts_do, device, layout) == [0] * 4


def lose_rank_two(device, layout, how):
    pipe = connected_pipe(device, layout)
    x = upload(pipe, np.ones(LARGE, np.float32))
    pipe.allreduce(x, "max")
    set_timeout(pipe, 1 if how == "sleeps" else 60)
    if pipe.rank == 2:
        if how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        with contextlib.suppress(KeyError, AllreduceError), pipe:
            time.sleep(3.5 * (how == "sleeps"))
            raise KeyError
        return None
    error, seconds = catch(AllreduceError, lambda: (pipe.allreduce(x, "max"), finish(pipe, x)))
    pipe.close()
    return type(error), error.ranks, seconds


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sleeps", "dies", "raises"])
@layouts("cpu abbb", "cpu ABBA", "gpu abb", "gpu aab")
def test_a_rank_that_is_late_dead_or_gone_is_named_in_every_group(device, layout, how):
    with Job(len(layout), nodes=list(layout) if device == "gpu" else 1) as job:
        outcomes = job.run(lose_rank_two, device, layout, how, may_die=[2])
        job.is_healthy = False
    assert outcomes.pop(2) == (DIED if how == "dies" else None)
    for kind, ranks, seconds in outcomes:
        assert (kind, ranks) == (PeerTimeoutError if how == "sleeps" else PeerLostError, [2])
        assert seconds < NOTICE_SECONDS + 1 + (how == "sleeps")
