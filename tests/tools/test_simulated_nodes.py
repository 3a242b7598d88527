"""ALLREDUCE_NODE_NAME, and the ways to set it: `--nodes`, and `nodes=` of a test job."""

import json
import os
import socket
from unittest import mock

import pytest
from support.commands import (
    ALLREDUCE,
    assert_fails,
    assert_refused,
    run,
    run_here,
    without_mpi,
    write_script,
)
from support.ranks import open_pipe, world

from allreduce.comm.communicator import Communicator
from allreduce.devices import discovery
from allreduce.launcher.nodes import NCCL_ON_LOOPBACK
from allreduce.testing import Job, run_on_ranks

SHORT = ["-b", "4K", "-e", "4K", "--iters", 2]


def neighbours(pipe):
    return Communicator.of(pipe).topology.neighbours_of(pipe.rank)


def test_a_job_takes_a_name_for_each_rank(allreduce_job):
    job = allreduce_job(3, nodes=["west wing", "-n", "west wing"], mps=False)
    assert job.run_with_pipeline(neighbours, device="cpu") == [[0, 2], [1], [0, 2]]
    assert job.run(os.getenv, "NCCL_HOSTID") == ["west wing", "-n", "west wing"]
    assert allreduce_job(3, nodes=("west wing", "-n", "west wing"), mps=False) is job
    job.close()


def test_a_count_divides_the_ranks_in_their_order():
    assert run_on_ranks(neighbours, 3, nodes=2, device="cpu") == [[0, 1], [0, 1], [2]]


@pytest.mark.parametrize(
    ("nodes", "kind", "cause"),
    [
        (0, ValueError, "from 1 to the number of ranks, 2, not 0"),
        (3, ValueError, "from 1 to the number of ranks, 2, not 3"),
        (["a"], ValueError, "a name for each of the 2 ranks"),
        (["a", " "], ValueError, "a name for each of the 2 ranks"),
        ([0, 1], TypeError, "an integer or a name for each rank"),
        (True, TypeError, "an integer or a name for each rank"),
    ],
)
def test_bad_nodes_are_refused(nodes, kind, cause):
    with pytest.raises(kind, match=cause):
        Job(2, nodes=nodes)


def open_with_names(names, machines):
    """Return this rank's neighbours, how errors name it, and what NCCL is told."""
    rank = world().rank
    with (
        mock.patch.dict(os.environ, allreduce_node_name=names[rank]),
        mock.patch("allreduce.bootstrap.descriptors.boot_id", return_value=machines[rank]),
        mock.patch("allreduce.bootstrap.placement.boot_id", return_value=machines[rank]),
        open_pipe("cpu") as pipe,
    ):
        host = Communicator.of(pipe).monitor.control.processes[rank].host
        return neighbours(pipe), host, os.getenv("NCCL_HOSTID")


def test_names_part_ranks_but_never_join_machines(job):
    nodes, hosts, told = zip(*job(4).run(open_with_names, ["a", "", "a", "a"], "xxxy"), strict=True)
    assert nodes == ([0, 2], [1], [0, 2], [3])
    assert hosts[:2] == (f"a of {socket.gethostname()}", socket.gethostname())
    assert told[0] == told[2] != told[3]
    assert told[1] is None


def test_run_names_the_nodes_and_keeps_nccl_on_loopback(tmp_path):
    names = ["ALLREDUCE_NODE_NAME", "NCCL_HOSTID", *NCCL_ON_LOOPBACK]
    text = f"import os; os.write(1, (' '.join(map(os.getenv, {names})) + '\\n').encode())"
    command = [*ALLREDUCE, "run", "-n", 3, "--nodes", 2, "--no-mps", write_script(tmp_path, text)]
    unset = ["env", "-u", "NCCL_SOCKET_IFNAME", "-u", "NCCL_IB_DISABLE"]
    outcome = run([*unset, *command], tmp_path, NCCL_RAS_ENABLE="own", NCCL_HOSTID="inherited")
    expected = [f"node{node} node{node} lo 1 own" for node in (0, 0, 1)]
    assert sorted(outcome.stdout.splitlines()) == expected, outcome.stderr


@pytest.mark.parametrize(
    ("device", "baseline"), [("cpu", "mpi"), pytest.param("gpu", "nccl", marks=pytest.mark.gpu)]
)
def test_bench_says_that_its_nodes_are_simulated(tmp_path, device, baseline):
    command = ["bench", "--nodes", 2, "-n", 2, "--device", device, "--vs", baseline, *SHORT]
    outcome = run([*ALLREDUCE, *command, "--json", "nodes.json"], tmp_path)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    stored = json.loads((tmp_path / "nodes.json").read_text())
    assert "on 2 simulated nodes" in stored["hardware"]
    assert stored["rows"][0]["peer_time_us"] > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bench --nodes 0", "'0' is not a whole number from 1 up"),
        ("bench -n 2 --nodes 3", "--nodes 3 needs a rank for each, but -n is 2"),
        ("run -n 2 --nodes 3 script.py", "--nodes 3 needs a rank for each, but -n is 2"),
        ("bench model tiny -n 1 --nodes 2", "--nodes 2 needs a rank for each, but -n is 1"),
        ("soak 1 --local --nodes 2", "--local is one process"),
        ("bench --ops --nodes 2", "--nodes cannot be used with --ops"),
    ],
)
def test_the_commands_refuse_nodes_that_cannot_be(capsys, arguments, cause):
    assert_refused(capsys, arguments.split(), cause)


def test_nodes_need_a_job_of_the_commands_own(job, tmp_path):
    for outcome in job(2).run(run_here, "bench", "--nodes", 2):
        assert_fails(outcome, 2, "give each its ALLREDUCE_NODE_NAME")
    outcome = run([*ALLREDUCE, "bench", "--nodes", 2], tmp_path, **without_mpi(tmp_path))
    assert_fails(outcome, 2, "--nodes cannot run: no MPI library was found")


def placement(pipe):
    comm = Communicator.of(pipe)
    return pipe.device, comm.topology.ranks_per_gpu


@pytest.mark.gpu
def test_simulated_nodes_take_the_gpus_in_turn_and_know_who_shares_one(job):
    gpus = len(discovery.visible_gpus())
    expected = [(rank % gpus, -(-4 // gpus)) for rank in range(4)]
    assert job(4, nodes=2).run_with_pipeline(placement) == expected
