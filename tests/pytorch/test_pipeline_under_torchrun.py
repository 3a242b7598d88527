"""`Pipeline()` under torchrun and its like, where the ranks meet through PyTorch's store."""

import gc
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from support.commands import printed, run, write_script
from support.faults import (
    NOTICE_SECONDS,
    SHORT_TIMEOUT,
    assert_no_more_held,
    held_resources,
    on_nodes,
)
from support.ranks import Case, catch, open_pipe, sleeping_barrier, world
from support.reference import in_groups

import allreduce
from allreduce import SetupError
from allreduce.bootstrap.world import environment_for_new_job, started_by_torchrun
from allreduce.comm.communicator import Communicator

dist = pytest.importorskip("torch.distributed")

LOOPBACK = "127.0.0.1"
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; "
OPEN = "import allreduce; print(allreduce.Pipeline(device='cpu', timeout=0.5).size)"


def variables_of(rank, size, port):
    given = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port}
    return {name: str(value) for name, value in given.items()}


@pytest.fixture(scope="module")
def port():
    """That of a store which, like torchrun's, keeps the keys of all who came before."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        port, descriptor = listener.getsockname()[1], os.dup(listener.fileno())
    store = dist.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=descriptor)
    yield store.port  # noqa: PT022  # It serves until the fixture ends.


@pytest.fixture
def unserved_port():
    """A port that is ours, so nobody else's, and refuses connections until a rank serves it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]


def run_two_ranks(folder, text, port):
    """Start them as a launcher without an agent does, so that rank 0 serves the store."""
    command = [sys.executable, write_script(folder, text)]
    with ThreadPoolExecutor(2) as threads:
        return list(
            threads.map(lambda rank: run(command, folder, **variables_of(rank, 2, port)), (0, 1))
        )


def as_torchrun_rank(function, port, *arguments):
    """On a rank of a test job, as if torchrun had started it, which spares its slow start."""
    agent = {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    with mock.patch.dict(os.environ, variables_of(world().rank, world().size, port) | agent):
        return function(*arguments)


def use(pipe):
    comm = Communicator.of(pipe)
    assert type(comm.bootstrap).__name__ == "StoreBootstrap"
    assert (pipe.rank, pipe.size) == (world().rank, world().size)
    return tuple(Case.random(pipe, 1001).reduce(path=path) for path in ("auto", "mpi"))


def measure(device):
    gc.collect()
    sleeping_barrier()
    held = held_resources(device)
    sleeping_barrier()
    return held


def open_several(device):
    with open_pipe(device) as pipe:
        digests = [use(pipe)]
    before = measure(device)
    with open_pipe(device) as first, open_pipe(device) as second:
        digests += [use(second), use(first)]
        first.close()
        digests.append(use(second))
    assert_no_more_held(before, measure(device))
    return tuple(digests)


def test_pipelines_one_after_another_and_at_once(job, device, with_torch, port):
    assert len(set(job(3).run(as_torchrun_rank, open_several, port, device))) == 1


def open_in_a_process_group(backend):
    from support.torch_groups import default_group, of_rank

    with default_group("cpu", "store", backend):
        pipe = open_pipe("cpu")
        dist.all_reduce(tensor := of_rank(pipe.rank))
    with pipe:
        assert pipe.allreduce(of_rank(pipe.rank)).equal(tensor)
        return use(pipe)


@pytest.mark.parametrize("backend", ["gloo", "allreduce"])
def test_a_pipeline_outlives_a_process_group(job, port, backend):
    assert len(set(job(3).run(as_torchrun_rank, open_in_a_process_group, port, backend))) == 1


def span_nodes():
    before = measure("cpu")
    with on_nodes("aba"), open_pipe("cpu") as pipe, pipe.split(pipe.rank // 2) as part:
        with in_groups("aba"):
            digests, nodes = use(pipe), Communicator.of(pipe).topology.node_count
        pipe.close()
        Case.random(part, 1001).reduce()
        nodes = [nodes, Communicator.of(part).topology.node_count]
    assert_no_more_held(before, measure("cpu"))
    return digests, nodes


def test_between_nodes(job, port):
    digests, nodes = zip(*job(3).run(as_torchrun_rank, span_nodes, port), strict=True)
    assert len(set(digests)) == 1
    assert nodes == ([2, 2], [2, 2], [2, 1])


def open_without_the_last_rank():
    absent = None
    if world().rank < 2:
        error, seconds = catch(SetupError, open_pipe, "cpu", timeout=2 * SHORT_TIMEOUT)
        assert seconds < 2 * SHORT_TIMEOUT + NOTICE_SECONDS
        absent = error.ranks
    sleeping_barrier()
    with open_pipe("cpu") as pipe:
        use(pipe)
    return absent


def test_an_absent_rank_is_named_and_the_next_pipeline_opens(job, port):
    assert job(3).run(as_torchrun_rank, open_without_the_last_rank, port) == [[2], [2], None]


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ({}, True),
        ({"MASTER_PORT": ""}, False),
        ({"SLURM_STEP_NUM_TASKS": "2"}, True),
        ({"SLURM_STEP_NUM_TASKS": "4", "TORCHELASTIC_RUN_ID": "none"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, False),
    ],
    ids=["its like", "no port", "its like under srun", "under srun", "set by a script under MPI"],
)
def test_which_launcher_counts(others, expected):
    variables = environment_for_new_job() | variables_of(0, 4, 1) | others
    with mock.patch.dict(os.environ, variables, clear=True):
        assert started_by_torchrun() == expected


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("RANK", "2", "RANK must be from 0 to 1, not '2'"),
        ("MASTER_PORT", "http", "MASTER_PORT must be from 1 to 65535, not 'http'"),
    ],
)
def test_a_bad_variable(port, name, value, cause):
    with mock.patch.dict(os.environ, variables_of(0, 2, port) | {name: value}):
        assert cause in str(catch(SetupError, allreduce.Pipeline)[0])


def test_a_port_that_is_taken():
    with socket.create_server((LOOPBACK, 0)) as taken:
        port = taken.getsockname()[1]
        with mock.patch.dict(os.environ, variables_of(0, 2, port)):
            error, _ = catch(SetupError, allreduce.Pipeline)
    assert f"rank 0's store at {LOOPBACK}:{port} failed" in str(error)


def test_only_a_world_of_one_does_without_pytorch(tmp_path, unserved_port):
    command = [sys.executable, "-c", WITHOUT_TORCH + OPEN]
    assert run(command, tmp_path, **variables_of(0, 1, unserved_port)).stdout == "1\n"
    outcome = run(command, tmp_path, **variables_of(0, 2, unserved_port))
    assert "PyTorch cannot be imported" in outcome.stderr


@pytest.mark.slow
def test_a_rank_0_that_never_serves_the_store(tmp_path, unserved_port):
    outcome = run([sys.executable, "-c", OPEN], tmp_path, **variables_of(1, 2, unserved_port))
    assert outcome.returncode == 1
    assert f"SetupError: rank 0's store at {LOOPBACK}:{unserved_port}" in outcome.stderr


@pytest.mark.slow
def test_rank_0_serves_the_store_for_pipelines_and_process_groups(tmp_path, unserved_port):
    text = """
        import sys, allreduce, torch, torch.distributed as dist

        def total():
            with allreduce.Pipeline(device="cpu") as pipe:
                return pipe.allreduce(torch.ones(1)).item()

        totals = [total()]
        dist.init_process_group("gloo")
        totals.append(total())
        dist.barrier()
        dist.destroy_process_group()
        print(*totals, total(), "mpi4py" in sys.modules)
    """
    for outcome in run_two_ranks(tmp_path, text, unserved_port):
        assert (outcome.returncode, printed(outcome)) == (0, "2.0 2.0 2.0 False\n"), outcome


@pytest.mark.slow
def test_the_deadline_holds_when_the_node_that_serves_the_store_freezes(tmp_path, unserved_port):
    text = """
        import os, signal, time, allreduce, numpy
        from allreduce.comm.communicator import Communicator

        os.environ["ALLREDUCE_NODE_NAME"] = os.environ["RANK"]
        pipe = allreduce.Pipeline(device="cpu")
        server = pipe.broadcast(numpy.array([os.getpid()]))[0]
        if pipe.rank == 0:
            time.sleep(60)
        Communicator.of(pipe).monitor.set_timeout(0.5)
        os.kill(server, signal.SIGSTOP)
        try:
            pipe.barrier()
        except allreduce.PeerTimeoutError as error:
            print(error.ranks)
        finally:
            os.kill(server, signal.SIGKILL)
    """
    _, outcome = run_two_ranks(tmp_path, text, unserved_port)
    assert printed(outcome) == "[0]\n", outcome.stderr


@pytest.mark.slow
def test_torchrun_restarts_a_job_without_mpi_whose_child_programs_do_not_join(tmp_path):
    text = f"""
        import os, subprocess, sys, allreduce, numpy

        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        with allreduce.Pipeline(device="cpu") as pipe:
            total = pipe.allreduce(numpy.ones(1))
            if pipe.rank == 0:
                print("attempt", attempt, total, flush=True)
            if pipe.rank == 0 and attempt == "1":
                subprocess.run([sys.executable, "-c", {OPEN!r}])
            pipe.barrier()
            if pipe.rank == 1 and attempt == "0":
                os._exit(1)
    """
    write_script(tmp_path, "raise ImportError('there is no MPI')", "mpi4py.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    where = ["--rdzv-backend=c10d", f"--rdzv-endpoint={LOOPBACK}:0", f"--local-addr={LOOPBACK}"]
    outcome = run([*torchrun, *where, "--max-restarts=1", write_script(tmp_path, text)], tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    assert outcome.stdout == "attempt 0 [2.]\nattempt 1 [2.]\n"
    assert "a process above this one is rank 0 of torchrun's job" in outcome.stderr
