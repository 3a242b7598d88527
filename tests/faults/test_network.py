"""Nodes that are network namespaces, joined by a real link, which may be slow or be cut."""

import json
import subprocess
import threading

import numpy as np
import pytest
from support import reference
from support.collective_checks import allgather_sizes, broadcast_sizes, reduce_scatter_sizes
from support.commands import ALLREDUCE, run
from support.faults import keep_calling, set_timeout
from support.job import DEADLINE, DIED, Job
from support.marks import slow_except
from support.network import SLOW_LINK, NetworkJob, cut_links, sent_by_node, slow_link
from support.ranks import Case, catch, kept_pipe, open_pipe, sleeping_barrier, world

from allreduce import AllreduceError, PeerLostError, PeerTimeoutError
from allreduce.bootstrap.mpi_comms import MpiLivenessProbe
from allreduce.bootstrap.waiting import becomes_true
from allreduce.comm.communicator import Communicator
from allreduce.launcher.job import WatchedProcess

PATHS = ["mpi", "hierarchical"]
MIB = 1 << 20


@pytest.fixture(scope="module")
def network():
    with NetworkJob([2, 2]) as job:
        yield job


def nodes_as_seen():
    from mpi4py import MPI

    theirs = world().Split_type(MPI.COMM_TYPE_SHARED).allgather(world().rank)
    return Communicator.of(kept_pipe("cpu")).topology.neighbours_of(world().rank), theirs


def test_we_and_mpi_find_the_same_nodes(network):
    assert network.run(nodes_as_seen) == [([0, 1], [0, 1])] * 2 + [([2, 3], [2, 3])] * 2


def make_calls(path):
    pipe = kept_pipe("cpu")
    cases = [Case.random(pipe, 1001, "bfloat16"), Case.random(pipe, 1_200_001)]
    with reference.in_groups("aabb"):
        broadcast_sizes(pipe, path, "float16")
        allgather_sizes(pipe, path, "uint8")
        reduce_scatter_sizes(pipe, path, "bfloat16")
        return tuple(case.reduce(path=path) for case in cases)


@pytest.mark.parametrize("path", PATHS)
def test_results_are_right_across_the_link(network, path):
    assert len(set(network.run(make_calls, path))) == 1


def arrays_sent(path):
    """Return what this node sends in one allreduce, as a multiple of the array's bytes."""
    pipe, x = kept_pipe("cpu"), np.ones(MIB, np.float32)
    sleeping_barrier()
    before = sent_by_node()
    sleeping_barrier()
    pipe.allreduce(x, path=path)
    sleeping_barrier()
    return (sent_by_node() - before).nbytes / x.nbytes


@pytest.mark.parametrize(("path", "least", "most"), [("mpi", 1.5, 2.2), ("hierarchical", 1, 1.1)])
def test_the_bytes_that_leave_a_node(network, path, least, most):
    sent = network.run(arrays_sent, path)
    assert least <= min(sent) <= max(sent) < most


def sum_in_process_group(bootstrap):
    import torch
    import torch.distributed as dist
    from support.torch_groups import default_group

    with default_group("cpu", bootstrap):
        before, x = sent_by_node(), torch.full([MIB], world().rank + 1.0)
        dist.all_reduce(x)
        dist.barrier()
        return x.unique().tolist(), (sent_by_node() - before).nbytes > x.nbytes / 2


@pytest.mark.slow
@pytest.mark.usefixtures("with_torch")
@pytest.mark.parametrize("bootstrap", ["mpi", "store"])
def test_a_process_group_crosses_the_link_by_mpi_or_by_gloo(network, bootstrap):
    assert network.run(sum_in_process_group, bootstrap) == [([10.0], True)] * 4


def break_in_mid_call(path, breaker, action):
    """One rank does something once the calls are under way. Return each rank's error."""
    pipe, x = open_pipe("cpu", path=path), np.ones(4 * MIB, np.float32)
    pipe.allreduce(x[:MIB])
    set_timeout(pipe, 2)
    before = sent_by_node()

    def act_when_under_way():
        assert becomes_true(lambda: (sent_by_node() - before).nbytes > MIB, DEADLINE)
        action()

    if pipe.rank == breaker:
        threading.Thread(target=act_when_under_way).start()
    error, _ = catch(AllreduceError, keep_calling, pipe, x)
    pipe.close()
    return error


@pytest.mark.parametrize("path", slow_except(PATHS, "hierarchical"))
def test_each_side_of_a_partition_names_the_other_and_the_job_ends(path):
    with NetworkJob([2, 2], "1gbit") as job:
        errors = job.run(break_in_mid_call, path, 0, cut_links)
        assert job.ends_by_itself()
    assert [error.ranks for error in errors] == [[2, 3], [2, 3], [0, 1], [0, 1]], errors
    assert all(isinstance(error, PeerTimeoutError | PeerLostError) for error in errors)
    assert f"process {job.pids[2]} on node1" in str(errors[0])


def die():
    """It first stands still, until its peers wait for it: MPICH may crash in a send to the dead."""
    subprocess.run(["sh", "-c", "kill -STOP $PPID; sleep 0.5; kill -KILL $PPID"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
def test_a_death_beyond_the_link_is_named(path):
    with NetworkJob([2, 2], "1gbit") as job:
        *errors, last = job.run(break_in_mid_call, path, 3, die, may_die=[3])
        assert job.ends_by_itself()
    assert last == DIED
    assert [(type(error), error.ranks) for error in errors] == [(PeerLostError, [3])] * 3, errors
    assert f"process {job.pids[3]} on node1" in str(errors[0])


def hear_of_a_death_at_second_hand():
    """Rank 2's note has reached only rank 0. Return how many notes this rank sends."""
    probe, rank = MpiLivenessProbe(world().Dup()), world().rank
    if rank == 2:
        probe._peers = [0]
        probe.answer({"dead": [3]})
    elif rank < 2:
        assert becomes_true(lambda: probe.has_begun(waited_seconds=1), DEADLINE)
        probe.answer({})
    return len(probe.sends)


def test_no_note_is_sent_to_a_rank_that_another_node_has_seen_die():
    with Job(4) as job:
        assert job.run(hear_of_a_death_at_second_hand) == [2, 2, 1, 0]


@pytest.mark.slow
def test_the_benchmark_runs_over_a_slow_link(tmp_path):
    bench = ["bench", "--device", "cpu", "-b", "64K", "-e", "64K", "--iters", 1, "--vs", "mpi"]
    outcome = run([*slow_link([2, 1], "1gbit"), *ALLREDUCE, *bench, "--json", "out"], tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    stored = json.loads((tmp_path / "out").read_text())
    assert (stored["ranks"], stored["rows"][0]["wrong"]) == (3, 0)
    assert "on 2 simulated nodes" in stored["hardware"]


def test_each_node_has_the_rate_and_ends_with_a_killed_launcher():
    report = 'echo $$ $(tc qdisc show dev eth0); exec sleep "$0"'
    command = [*slow_link([1, 1], "123mbit"), "sh", "-c", report, str(DEADLINE)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            lines = [launcher.stdout.readline() for _ in range(2)]
            ranks = [WatchedProcess.of(int(line.split()[0])) for line in lines]
        finally:
            launcher.kill()
    assert all("rate 123Mbit" in line for line in lines)
    assert becomes_true(lambda: not any(rank.is_alive() for rank in ranks), DEADLINE / 2)


def test_bad_counts_of_ranks_show_the_usage(tmp_path):
    outcome = run([SLOW_LINK, "1gbit", "2,0", "true"], tmp_path)
    assert (outcome.returncode, outcome.stderr[:6]) == (2, "usage:")
