"""Jobs whose ranks count as separate hosts, for NCCL too, which then talks through loopback."""

import os
from pathlib import Path

import pytest
from support.collective_checks import (
    allgather_sizes,
    broadcast_sizes,
    reduce_lists,
    reduce_scatter_sizes,
    reduce_sizes_on_wire,
    reduce_to_roots,
)
from support.exchanges import EXCHANGES, exchange_sizes
from support.job import Job
from support.ranks import Case, catch, kept_pipe, open_pipe, world

from allreduce import MismatchError, PeerLostError
from allreduce.backends.nccl_link import Marks
from allreduce.comm.communicator import Communicator


def log_nccl(folder):
    """Before this process first uses NCCL, which reads these once."""
    os.environ["NCCL_DEBUG"] = "INFO"
    os.environ["NCCL_DEBUG_FILE"] = str(Path(folder, f"{world().rank}.log"))


@pytest.fixture(
    scope="module",
    params=[
        ("cpu", "abbb"),
        pytest.param(("gpu", "abc"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def cluster(request, tmp_path_factory):
    """The job, its device, and the folder of NCCL's logs."""
    (device, hosts), folder = request.param, tmp_path_factory.mktemp("nccl")
    with Job(len(hosts), nodes=hosts, mps=device == "gpu") as job:
        job.run(log_nccl, folder)
        yield job, device, folder


def reduce_in_rank_order(device):
    pipe = kept_pipe(device, reproducible=True)
    cases = [Case.random(pipe, 1001, "bfloat16"), Case.random(pipe, 2_200_001)]
    digests = [case.reduce(op) for case, op in zip(cases, ("avg", "sum"), strict=True)]
    return pipe.explain(cases[0].array).path, Communicator.of(pipe).topology.node_count, *digests


def test_reproducible_gives_the_bits_of_rank_order(cluster):
    job, device, folder = cluster
    ((path, nodes, *_),) = set(job.run(reduce_in_rank_order, device))
    assert (path, nodes) == ("hierarchical", 2 if device == "cpu" else 3)
    if device == "gpu":
        assert "via NET/Socket" in (folder / "0.log").read_text()


def make_every_call(device):
    pipe = kept_pipe(device)
    path = "nccl" if device == "gpu" else "mpi"
    broadcast_sizes(pipe, path, "float16")
    allgather_sizes(pipe, path, "uint8")
    reduce_scatter_sizes(pipe, path, "int32")
    reduce_to_roots(pipe, path)
    for collective in EXCHANGES:
        exchange_sizes(pipe, "auto", collective)
    reduce_lists(pipe, path)
    reduce_sizes_on_wire(pipe, path, "q8_0", "float32", "sum")
    case = Case.random(pipe, 100_000, "int64")
    pipe.allreduce_async(case.array).wait()
    return case.check()


def test_every_collective_by_a_library_alone(cluster):
    job, device, _ = cluster
    assert len(set(job.run(make_every_call, device))) == 1


def expect_too_much(device):
    with open_pipe(device) as pipe:
        counts = [1] * pipe.size
        counts[0] += pipe.rank == 2
        x, out = Case.random(pipe, pipe.size), Case.random(pipe, sum(counts))
        error, _ = catch(MismatchError, pipe.alltoall, x.array, out.array, recv_counts=counts)
    out.assert_untouched()
    return str(error)


def test_every_node_names_the_pair_that_disagrees(cluster):
    job, device, _ = cluster
    for message in job.run(expect_too_much, device):
        assert "rank 0 sends 1 element to rank 2, which expects 2" in message


def withhold_a_vote():
    """As a rank does whose NCCL call was aborted, and which may have passed garbage on."""
    pipe = open_pipe("gpu")
    case = Case.random(pipe, 1000)
    case.reduce(path="nccl")
    comm = Communicator.of(pipe)
    marks = comm.nccl_link.marks
    if pipe.rank == 1:
        marks.steps = lambda header, nbytes: Marks.steps(marks, bytes(len(header)), nbytes)
        comm.planner.cache.clear()
    error, _ = catch(PeerLostError, case.reduce, path="nccl")
    pipe.close()
    return str(error)


def test_a_result_that_a_rank_does_not_vouch_for_is_an_error(cluster):
    job, device, _ = cluster
    if device == "cpu":
        pytest.skip("MPI passes nothing on when a rank fails")
    for message in job.run(withhold_a_vote):
        assert "the result of call 2 cannot be trusted" in message
