"""`split`: who gets which pipeline, over every bootstrap, and what faults do to it."""

import contextlib
import gc
import os
import signal
import threading
from unittest import mock

import numpy as np
import pytest
from support.commands import run_script
from support.faults import (
    NOTICE_SECONDS,
    SHORT_TIMEOUT,
    assert_no_more_held,
    held_resources,
    on_nodes,
    set_timeout,
)
from support.job import DIED, Job
from support.ranks import (
    Case,
    catch,
    download,
    kept_pipe,
    open_pipe,
    reduce_now,
    sleeping_barrier,
    upload,
    workspace_of,
    world,
)
from support.reference import in_groups

import allreduce
from allreduce import MismatchError, PeerLostError, PeerTimeoutError, SetupError, testing
from allreduce.bootstrap import mpi_comms
from allreduce.bootstrap.mpi import MpiBootstrap
from allreduce.comm import split
from allreduce.comm.communicator import Communicator


def members_of(pipe, path=None):
    """Return the ranks that a pipeline's have in the world, as a sum tells them."""
    own = np.zeros(pipe.size, np.int32)
    own[pipe.rank] = world().rank
    reduce_now(pipe, array := upload(pipe, own), path=path)
    return download(array).tolist()


def members_after_split(pipe, color, key=0):
    if (child := pipe.split(color, key)) is None:
        return None
    with child:
        assert child.device == pipe.device
        members = members_of(child)
        assert members_of(child, "mpi") == members
        assert members[child.rank] == world().rank
        return members


def members_by_mpi(color, key):
    from mpi4py import MPI

    part = world().Split(MPI.UNDEFINED if color is None else color, key)
    if part == MPI.COMM_NULL:
        return None
    members = part.allgather(world().rank)
    part.Free()
    return members


def compare_with_mpi(pipe, random_cases=4):
    random, rank = np.random.default_rng(0), pipe.rank
    cases = [(None, 0), (rank, 0), (7, -rank), (rank < 2, 0)]
    for _ in range(random_cases):
        colors, keys = random.integers(-1, 2, pipe.size), random.integers(-1, 2, pipe.size)
        cases.append((None if colors[rank] < 0 else colors[rank], keys[rank]))
    for color, key in cases:
        assert members_after_split(pipe, color, key) == members_by_mpi(color, key)


@pytest.mark.parametrize("ranks", [1, 4])
def test_the_groups_and_their_order_are_those_of_mpi(job, device, ranks):
    job(ranks).run(lambda: compare_with_mpi(kept_pipe(device)))


def split_a_process_groups_pipeline():
    from support.torch_groups import default_group

    with default_group("cpu", "store"):
        compare_with_mpi(allreduce.torch.pipeline(), random_cases=0)


def test_over_a_store(job, with_torch):
    job(3).run(split_a_process_groups_pipeline)


def split_where_mpi_allows_no_threads():
    with mock.patch.object(MpiBootstrap, "allows_threads", return_value=False):
        return members_after_split(kept_pipe("cpu"), 0, -world().rank)


def test_where_mpi_allows_no_threads(job):
    assert job(2).run(split_where_mpi_allows_no_threads) == [[1, 0]] * 2


def split_two_nodes():
    with (
        on_nodes("aabb"),
        open_pipe("cpu") as pipe,
        pipe.split(pipe.rank // 2) as within,
        pipe.split(pipe.rank % 2) as across,
    ):
        nodes = [Communicator.of(each).topology.node_count for each in (within, across)]
        return nodes, members_of(within), members_of(across)


def test_between_nodes(job):
    for rank, (nodes, within, across) in enumerate(job(4).run(split_two_nodes)):
        assert (nodes, within, across) == ([1, 2], [rank & 2, rank | 1], [rank & 1, rank | 2])


def outlive_the_parent(device):
    with open_pipe(device, path="ring", timeout=45, reproducible=False) as pipe:
        pipe.split(0).close()
        Case.random(pipe, 100).reduce()
        child = pipe.split(0, -pipe.rank)
    with child:
        grandchild = child.split(child.rank % 2)
    with grandchild:
        path = grandchild.explain(upload(grandchild, np.ones(8))).path
        return members_of(grandchild), path, Communicator.of(grandchild).bootstrap.timeout


def test_a_split_of_a_split_keeps_the_options_and_outlives_its_parents(job, device):
    members = [[2, 0], [3, 1]] * 2
    assert job(4).run(outlive_the_parent, device) == [(each, "ring", 45) for each in members]


def reduce_in_rows_and_columns():
    pipe = kept_pipe("gpu")
    with pipe.split(pipe.rank // 4) as row, pipe.split(pipe.rank % 4) as column:
        for each in (row, column) * 3:
            Case.random(each, 4 << 20).reduce()
        return [workspace_of(each).geometry.blocks for each in (pipe, row, column)]


@pytest.mark.gpu
def test_the_blocks_of_all_colors_fit_on_a_shared_gpu(job):
    for whole, *parts in job(8).run(reduce_in_rows_and_columns):
        assert max(parts) <= whole


BAD_PLACES = [
    (1.0, 0, TypeError, "color must be an integer or None, not 1.0"),
    ("red", 0, TypeError, "color must be an integer or None, not 'red'"),
    (-1, 0, ValueError, "color must not be negative, but is -1"),
    (0, None, TypeError, "key must be an integer, not None"),
    (None, 0.5, TypeError, "key must be an integer, not 0.5"),
]


def give_bad_places():
    pipe = kept_pipe("cpu")
    for color, key, kind, cause in BAD_PLACES:
        assert cause in str(catch(kind, pipe.split, color, key)[0])
    with pipe.split(0) as child:
        members = members_of(child)
    assert "closed" in str(catch(ValueError, child.split, 0)[0])
    return members


def test_bad_arguments_leave_the_pipeline_usable(job):
    assert job(2).run(give_bad_places) == [[0, 1]] * 2


def make_another_call(device, other, nodes):
    with on_nodes(nodes), in_groups(nodes), open_pipe(device) as pipe:
        Case.random(pipe, 8).reduce()  # It may compile.
        case = Case.random(pipe, 8)

        def refused_split():
            catch(TypeError, pipe.split, "red")
            pipe.split(0)

        calls = {
            "allreduce": lambda: reduce_now(pipe, case.array),
            "barrier": pipe.barrier,
            "refused": refused_split,
        }
        error, seconds = catch(
            MismatchError, calls[other] if pipe.rank == 1 else lambda: pipe.split(0)
        )
    case.assert_untouched()
    assert seconds < NOTICE_SECONDS
    return error.ranks, str(error)


@pytest.mark.parametrize("other", ["allreduce", "barrier", "refused"])
def test_a_rank_that_makes_another_call(job, device, other):
    for ranks, message in job(3).run(make_another_call, device, other, "aaa"):
        assert ranks == [1]
        assert "ranks 0, 2: split" in message


def test_a_rank_on_another_node_that_makes_another_call(job):
    for ranks, _ in job(3).run(make_another_call, "cpu", "allreduce", "aba"):
        assert ranks == [1]


def disagree_in_one_color():
    pipe = kept_pipe("cpu")
    with pipe.split(pipe.rank > 0, -pipe.rank) as part, part.split(0) as child:
        array = np.ones(9 if pipe.rank == 3 else 8)
        if pipe.rank == 0:
            outcome = members_of(child)
        else:
            outcome = str(catch(MismatchError, child.allreduce, array)[0])
    assert members_of(pipe) == [0, 1, 2, 3]
    return outcome


def test_a_fault_in_a_child_names_global_ranks_and_spares_the_others(job):
    alone, *messages = job(4).run(disagree_in_one_color)
    assert alone == [0]
    for message in messages:
        assert "within the group of global ranks 1-3" in message
        assert "rank 0: global rank 3, process" in message


def fail_to_set_up(pipe):
    """One rank of the second color cannot open its device."""
    failure = mock.patch("allreduce.bootstrap.placement._open_gpu", side_effect=OSError("no room"))
    with failure if pipe.rank == 3 else contextlib.nullcontext():
        return catch(SetupError, pipe.split, pipe.rank // 2)[0]


def test_if_one_color_cannot_be_set_up_none_is(job):
    def run():
        return fail_to_set_up(kept_pipe("cpu")), members_of(kept_pipe("cpu"))

    for error, members in job(4).run(run):
        assert "no room" in str(error)
        assert (error.ranks, members) == ([2, 3], [0, 1, 2, 3])


def leave_nothing(device):
    pipe = kept_pipe(device)

    def measure():
        members_after_split(pipe, pipe.rank // 2)  # It frees what faults have left of MPI's.
        gc.collect()
        sleeping_barrier()
        held = held_resources(device)
        sleeping_barrier()
        return held, len(mpi_comms._comms)

    held, comms = measure()
    for color in (None, pipe.rank, 0):
        members_after_split(pipe, color)
    fail_to_set_up(pipe)
    with pipe.split(0) as child:
        catch(MismatchError, child.allreduce, np.ones(pipe.rank + 1))
    held_after, comms_after = measure()
    assert_no_more_held(held, held_after)
    assert comms_after == comms


def test_nothing_is_left_behind(job, device):
    job(4).run(leave_nothing, device)


def before(owner, name, action):
    """Have rank 1 do something just before a step of `split`."""
    step = getattr(owner, name)

    def act_first(*arguments):
        if world().rank == 1:
            action()
        return step(*arguments)

    return mock.patch.object(owner, name, act_first)


STEPS = {
    "the call": (split, "checked_color_and_key"),
    "MPI's split": (MpiBootstrap, "_split_comm"),
    "set-up": (Communicator, "_set_up_fault_detection"),
}


def die_before(step):
    pipe = open_pipe("cpu")
    with before(*STEPS[step], lambda: os.kill(os.getpid(), signal.SIGKILL)):
        error, seconds = catch(PeerLostError, pipe.split, pipe.rank // 2)
    assert seconds < NOTICE_SECONDS
    return error.ranks


@pytest.mark.parametrize("step", STEPS)
def test_a_rank_that_dies(doomed_job, step):
    assert doomed_job(3).run(die_before, step, may_die=[1]) == [[1], DIED, [1]]


def stall_before(step):
    pipe = open_pipe("cpu")
    set_timeout(pipe)
    with before(*STEPS[step], lambda: threading.Event().wait(SHORT_TIMEOUT + NOTICE_SECONDS)):
        error, seconds = catch(PeerTimeoutError, pipe.split, 0)
    assert pipe.rank == 1 or seconds < SHORT_TIMEOUT + NOTICE_SECONDS
    return error.ranks


@pytest.mark.slow
@pytest.mark.parametrize("step", ["MPI's split", "set-up"])
def test_a_rank_that_stalls(step):
    with Job(2) as job:
        assert job.run(stall_before, step) == [[1], [1]]
        job.is_healthy = False


@pytest.mark.slow
def test_ctrl_c_ends_a_wait_in_mpis_split_and_then_the_job(tmp_path):
    script = """
        import signal, time, allreduce
        from allreduce.bootstrap.mpi import MpiBootstrap

        pipe = allreduce.Pipeline(device="cpu")
        if pipe.rank == 1:
            MpiBootstrap._split_comm = lambda *_: time.sleep(600)
        else:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.5)
        try:
            pipe.split(0)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
    """
    outcome = run_script(tmp_path, 2, script)
    assert "interrupted" in outcome.stdout
    assert outcome.returncode != 0


def split_locally(device):
    devices = ["cpu"] * 4 if device == "cpu" else testing.devices(4)
    with allreduce.LocalPipeline(devices, path="twoshot") as pipe:
        first, none, alone, last = pipe.split([5, None, 0, 5], [1, 0, 0, -1])
    assert first is last
    assert none is None
    with first, alone:
        assert (first.devices, alone.devices) == ((devices[3], devices[0]), (devices[2],))
        arrays = [upload(comm, np.ones(8)) for comm in Communicator.all_of(first)]
        assert first.explain(arrays).path == "twoshot"
        first.allreduce(arrays)
        first.synchronize()
        return [download(array).tolist() for array in arrays]


def test_a_local_pipeline(job, device):
    assert job(1).run(split_locally, device) == [[[2] * 8] * 2]


def test_a_local_pipeline_refuses_bad_arguments():
    with allreduce.LocalPipeline(["cpu"] * 2) as pipe:
        for color, key, kind, cause in BAD_PLACES:
            assert cause in str(catch(kind, pipe.split, [0, color], [0, key])[0])
        assert "colors must be a list" in str(catch(TypeError, pipe.split, 0)[0])
        assert "keys must hold one for each" in str(catch(ValueError, pipe.split, [0, 0], [0])[0])
        assert pipe.split([None, None]) == [None, None]
    assert "closed" in str(catch(ValueError, pipe.split, [0, 0])[0])
