"""Real jobs that are told they run on machines we lack."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from support import reference
from support.exercises import Exercise, comes_out_right
from support.faults import logged_warnings, on_nodes
from support.ranks import (
    Case,
    can_run,
    catch,
    download,
    open_pipe,
    reduce_now,
    upload,
    workspace_of,
    world,
)

from allreduce import MismatchError, PeerLostError, SetupError
from allreduce.bootstrap.mpi_comms import PrivateComm
from allreduce.comm.communicator import Communicator
from allreduce.transport.workspace import Workspace


def on_two_nodes():
    """Unequal ones, with three ranks."""
    return on_nodes("aba")


def dropping_writes(*transports):
    """Rank 1's probes never reach rank 0."""
    new_call = Workspace.new_call

    def misdirect(workspace):
        call = new_call(workspace)
        transport = "pinned" if workspace.geometry.is_pinned else "peer"
        if world().rank == 1 and workspace.device.gpu is not None and transport in transports:
            call.workspaces = [call.workspaces[1], *call.workspaces[1:]]
        return call

    return mock.patch.object(Workspace, "new_call", misdirect)


def check_promises(pipe):
    """Return the path of a large call, having checked what `auto` promises on any path."""
    for count in (1, 5_000_003):
        array = upload(
            pipe, np.full(count, [256, 1, 1][pipe.rank], reference.numpy_dtype("bfloat16"))
        )
        reduce_now(pipe, array)
        assert (download(array) == 258).all()
    Case.random(pipe, 1001, "int64").reduce()
    Case.random(pipe, 1001, "float16").reduce("max")
    large = Case.random(pipe, 4_500_001)
    path = pipe.explain(large.array).path
    pipe.allreduce(large.array, "avg")
    pipe.barrier()
    large.check("avg", "auto" if Communicator.of(pipe).options.reproducible else path)
    symmetric = pipe.empty(5, "float32")
    symmetric[:] = 1
    reduce_now(pipe, symmetric)
    assert download(symmetric).tolist() == [3] * 5
    return path


def span_nodes(device, options):
    with on_two_nodes(), open_pipe(device, **options) as pipe:
        array = upload(pipe, np.ones(8))
        assert "spans 2 nodes" in pipe.explain(array).reason
        assert "spans 2 nodes" in str(catch(SetupError, pipe.allreduce, array, path="ring")[0])
        with reference.in_groups(range(3) if options.get("reproducible") else "aba"):
            return check_promises(pipe)


@pytest.mark.parametrize("options", [{}, {"reproducible": True}, {"check": False}], ids=str)
def test_a_job_on_two_nodes(job, device, options):
    assert job(3).run(span_nodes, device, options) == ["hierarchical"] * 3


def disagree_across_nodes(device, skips):
    with on_two_nodes(), open_pipe(device) as pipe:
        case = Case.random(pipe, 8)
        is_odd = pipe.rank == 1
        if is_odd and skips:
            catch(TypeError, pipe.allreduce, None)
        error, _ = catch(MismatchError, pipe.allreduce, case.array[is_odd and not skips :])
        case.assert_untouched()
    return error.ranks


@pytest.mark.parametrize("skips", [False, True])
def test_a_mismatch_across_nodes(job, device, skips):
    assert job(3).run(disagree_across_nodes, device, skips) == [[1]] * 3


def leave_across_nodes(others_go_on):
    with on_two_nodes():
        pipe = open_pipe("cpu")
    if pipe.rank == 1:
        with contextlib.suppress(KeyError), pipe:
            raise KeyError
        return None
    with pipe:
        return catch(PeerLostError, pipe.barrier)[0].ranks if others_go_on else None


def test_a_rank_that_leaves_is_named_across_nodes(job):
    assert job(3).run(leave_across_nodes, others_go_on=True) == [[1], None, [1]]
    assert job(3).run(leave_across_nodes, others_go_on=False) == [None] * 3


def fail_the_proof(transports):
    with dropping_writes(*transports), logged_warnings() as warnings:
        error, _ = catch(SetupError, open_pipe, "gpu", transport=transports[-1])
        assert "writes from rank 1 did not arrive" in str(error)
        pipe = open_pipe("gpu")
    with pipe:
        choice = pipe.explain(upload(pipe, np.ones(8)))
        assert "did not arrive" in choice.reason
        library = "nccl" if can_run(pipe, "nccl") else "mpi"
        assert check_promises(pipe) == ("twoshot" if choice.transport else library)
    return choice.transport, len(warnings)


@pytest.mark.gpu
@pytest.mark.smoke
def test_dropped_writes_make_all_ranks_fall_back_with_one_warning(job):
    assert job(3).run(fail_the_proof, ["peer"]) == [("pinned", 1), ("pinned", 0), ("pinned", 0)]
    assert job(3).run(fail_the_proof, ["peer", "pinned"]) == [(None, 2), (None, 0), (None, 0)]


def fail_the_cpu_proof():
    with (
        mock.patch.object(Workspace, "_write_probes") if world().rank else contextlib.nullcontext()
    ):
        error, _ = catch(SetupError, open_pipe, "cpu")
    return str(error)


def test_the_proof_can_fail(job):
    for message in job(2).run(fail_the_cpu_proof):
        assert "writes from rank 1 did not arrive" in message


def lose_large_messages():
    """As MPICH does between containers, but with no setting that mends it."""
    post = PrivateComm.post

    def post_elsewhere(comm, collective, *buffers):
        if collective.name == "alltoall" and world().rank == 1:
            buffers = buffers[0], bytearray(collective.nbytes)
        return post(comm, collective, *buffers)

    with open_pipe("cpu") as pipe, mock.patch.object(PrivateComm, "post", post_elsewhere):
        # What earlier tests' faults have left may have made a message of the set-up large.
        Communicator.of(pipe).bootstrap._is_proven = False
        case = Case.random(pipe, 100_000)
        error, _ = catch(SetupError, case.reduce, path="mpi")
        case.assert_untouched()
    return "MPI loses large messages" in str(error), error.ranks


def test_an_mpi_that_loses_messages_gives_an_error_and_no_sum(job):
    assert job(3).run(lose_large_messages) == [(True, [1])] * 3


def go_round_a_ring_out_of_rank_order():
    with open_pipe("cpu") as pipe:
        comm, geometry = Communicator.of(pipe), workspace_of(pipe).geometry
        comm.transports.workspaces["shared"] = Workspace(
            comm.bootstrap, comm.cpu, comm.cpu, geometry, comm.monitor.control.address, [2, 0, 3, 1]
        )
        collectives = ("allreduce", "broadcast", "allgather", "reduce_scatter")
        assert all(comes_out_right(pipe, Exercise(name, "ring", 300_001)) for name in collectives)
        array = np.full(300_001, [2.0**30, 1, -(2.0**30), 1][pipe.rank], np.float32)
        return set(pipe.allreduce(array, path="ring").tolist())


def test_the_ring_follows_the_order_that_it_is_given(job):
    for sums in job(4).run(go_round_a_ring_out_of_rank_order):
        assert 2 in sums, "in rank order a one always comes between the large numbers, and is lost"
