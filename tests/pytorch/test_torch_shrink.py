"""`shrink_group`: the survivors carry on, whatever has become of the excluded ranks."""

import gc
import sys
from pathlib import Path
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from support.commands import ALLREDUCE, ON_LOOPBACK, printed, run, without_mpi
from support.faults import assert_no_more_held, held_resources, on_nodes
from support.ranks import catch, sleeping_barrier, world
from support.torch_groups import assert_same, default_group, in_group, of_rank
from torch.distributed import _functional_collectives as functional
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

import allreduce.torch
from allreduce import PeerLostError, SetupError
from allreduce.bootstrap.waiting import becomes_true
from allreduce.comm.communicator import Communicator
from allreduce.torch.mixed_group import MixedGroup

pytestmark = [
    pytest.mark.usefixtures("with_torch"),
    pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="PyTorch has no shrink_group"),
]

SCRIPT = Path(__file__).parent / "scripts" / "shrinking.py"


def options_of(group=None):
    return Communicator.of(allreduce.torch.pipeline(group)).options


def assert_sums(device, first_ranks, group=None):
    tensor = of_rank(world().rank).to(device)
    dist.all_reduce(tensor, group=group)
    assert_same(tensor, sum(map(of_rank, first_ranks)))


def use_the_world_of_ranks_1_and_2(device):
    rank = dist.get_rank()
    assert (rank, dist.get_world_size()) == (world().rank - 1, 2)
    assert dist.get_process_group_ranks(dist.group.WORLD) == [0, 1]
    assert_sums(device, [1, 2])
    assert_sums(device, [1, 2], dist.new_group())
    assert_sums("cpu", [1, 2], dist.new_group(backend="gloo"))
    summed = functional.all_reduce(torch.ones(1, device=device), "sum", dist.group.WORLD)
    assert functional.wait_tensor(summed).item() == 2
    message = torch.tensor([rank])
    (dist.send if rank else dist.recv)(message, 1 - rank)
    assert message == 1
    model = DistributedDataParallel(torch.nn.Linear(1, 1, device=device))
    model(torch.full([1], 2.0 * rank, device=device)).backward()
    assert model.module.weight.grad.item() == 1
    dist.barrier()


def shrink_the_world_twice(device):
    old, subgroup = dist.group.WORLD, dist.new_group()
    dist.new_group([0], backend="gloo")
    own_gpu, tensor = allreduce.torch.pipeline().device, torch.ones(1, device=device)
    work = dist.all_reduce(tensor, async_op=True)
    if world().rank == 0:
        work.wait()
        sleeping_barrier()
        return
    assert dist.shrink_group([0]) is dist.group.WORLD is not old
    assert work.wait()
    assert tensor.item() == 3
    assert allreduce.torch.pipeline().device == own_gpu
    assert (options_of().reproducible, options_of().timeout) == (True, 60)
    assert "closed" in repr(allreduce.torch.pipeline(subgroup))
    assert "shrunk already" in str(catch(ValueError, dist.shrink_group, [0], old)[0])
    use_the_world_of_ranks_1_and_2(device)
    if world().rank == 2:
        dist.shrink_group([0], pg_options={"reproducible": False, "timeout": 50})
        assert (options_of().reproducible, options_of().timeout) == (False, 50)
        assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
        assert_sums(device, [2])
    sleeping_barrier()


@pytest.mark.parametrize("bootstrap", ["store", "mpi"])
def test_the_default_group_is_replaced(job, device, bootstrap):
    options = {"reproducible": True}
    job(3).run(in_group, shrink_the_world_twice, device, bootstrap=bootstrap, options=options)


def shrink_a_subgroup_twice(device):
    """The second time, ranks of the group differ from global ones."""
    group = dist.new_group()
    if world().rank:
        group = dist.shrink_group([0], group)
        assert dist.get_process_group_ranks(group) == [1, 2]
        assert dist.get_rank(group) == world().rank - 1
        assert_sums(device, [1, 2], group)
        dist.barrier(group)
    if world().rank == 1:
        group = dist.shrink_group([1], group)
        assert dist.get_process_group_ranks(group) == [1]
        assert_sums(device, [1], group)
        dist.destroy_process_group(group)
    sleeping_barrier()
    assert_sums(device, [0, 1, 2])
    assert_sums(device, [0, 1, 2], dist.new_group())


@pytest.mark.parametrize("bootstrap", ["store", "mpi"])
def test_a_subgroup_keeps_its_global_ranks(job, device, bootstrap):
    job(3).run(in_group, shrink_a_subgroup_twice, device, bootstrap=bootstrap)


def shrink_a_mixed_group(device):
    config = dist.get_backend_config()
    if world().rank != 1:
        has_nccl = device.type == "cuda" and dist.is_nccl_available()
        options = dist.ProcessGroupNCCL.Options() if has_nccl else None
        group = dist.shrink_group([1], pg_options=options)
        assert isinstance(group, MixedGroup)
        assert group.settings.nccl_options is options
        assert dist.get_backend_config() == config
        assert_sums("cpu", [0, 2])
        assert_sums(device, [0, 2])
    sleeping_barrier()


def test_a_mixed_group_stays_mixed(job, device):
    job(3).run(in_group, shrink_a_mixed_group, device, backend="cpu:gloo,cuda:allreduce")


def break_off_and_shrink(device, bootstrap="store"):
    """Rank 2 is idle. Its group fails too, which is no error when it destroys that."""
    with default_group(device, bootstrap) as torch_device:
        assert_sums(torch_device, [0, 1, 2])
        dist.barrier()
        sleeping_barrier()
        if world().rank != 2:
            work = dist.all_reduce(of_rank(0).to(torch_device), async_op=True)
            with mock.patch("allreduce.torch.shrink.HURRY_SECONDS", 0.05):
                dist.shrink_group([2], shrink_flags=distributed_c10d.SHRINK_ABORT)
            assert "shrank its process group" in str(catch(PeerLostError, work.wait)[0])
            assert_sums(torch_device, [0, 1])
        sleeping_barrier()


def leave_nothing(device):
    def threads():
        return len(list(Path("/proc/self/task").iterdir()))

    break_off_and_shrink(device)
    gc.collect()
    sleeping_barrier()
    before, threads_before = held_resources(device), threads()
    break_off_and_shrink(device)
    gc.collect()
    assert becomes_true(lambda: threads() <= threads_before, 5), (threads(), threads_before)
    sleeping_barrier()
    assert_no_more_held(before, held_resources(device))


def test_a_group_whose_calls_were_broken_off_leaves_nothing(job, device):
    job(3).run(leave_nothing, device)


def between_nodes(bootstrap):
    with on_nodes("abb"):
        break_off_and_shrink("cpu", bootstrap)


@pytest.mark.parametrize("bootstrap", ["store", "mpi"])
def test_calls_are_broken_off_between_nodes(job, bootstrap):
    job(3).run(between_nodes, bootstrap)


def fail_and_try_again(device):
    rank, soon = world().rank, {"timeout": 0.5}
    catch(TypeError, dist.shrink_group, [(rank + 1) % 3], pg_options="ring")
    catch(ValueError, dist.shrink_group, [(rank + 1) % 3], pg_options={"path": "tree"})
    assert_sums(device, [0, 1, 2])
    if rank == 1:
        error, _ = catch(SetupError, dist.shrink_group, [0], pg_options=soon)
        assert "rank 2: did not call shrink_group" in str(error)
        assert error.ranks == [2]
    sleeping_barrier()
    if rank == 2:
        error, _ = catch(SetupError, dist.shrink_group, [1], pg_options=soon)
        assert error.ranks == [0]
    sleeping_barrier()
    if rank == 1:
        error, _ = catch(SetupError, dist.shrink_group, [0], pg_options=soon)
        assert "rank 1: excluded rank 0\n  rank 2: excluded rank 1" in str(error)
    sleeping_barrier()
    if rank:
        no_such_gpu = {"device": 99} if rank == 2 else None
        error, _ = catch(SetupError, dist.shrink_group, [0], pg_options=no_such_gpu)
        assert error.ranks == [2]
        dist.shrink_group([0])
        assert_sums(device, [1, 2])
    sleeping_barrier()


def test_a_shrink_that_fails_says_why_and_can_be_repeated(job):
    job(3).run(in_group, fail_and_try_again, "cpu")


def run_script(launcher, folder, device, *scenarios, **variables):
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    outcome = run([*launcher, SCRIPT, device, *scenarios], folder, **variables)
    assert outcome.returncode == 0, outcome.stderr
    return outcome


def test_ranks_that_are_killed_or_stopped(tmp_path, device):
    exit_codes = ["killed 0 -9 0 -9", "killed_in_a_subgroup 0 0 -9 0", "stopped 0 0 0"]
    if device == "cpu":
        exit_codes += ["store_killed -9 0", "store_stopped -9 0"]
    scenarios = [line.split()[0] for line in exit_codes]
    outcome = run_script([sys.executable], tmp_path, device, *scenarios, **without_mpi(tmp_path))
    assert printed(outcome).splitlines() == exit_codes, outcome.stderr


@pytest.mark.slow
def test_all_ranks_end_well_under_mpirun(tmp_path):
    outcome = run_script([*ALLREDUCE, "run", "-n", 3, "--no-mps"], tmp_path, "cpu", "launched")
    assert outcome.stdout.count("carried on") == 2


@pytest.mark.slow
def test_a_group_that_was_taken_over_shrinks_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 3, *ON_LOOPBACK]
    variables = without_mpi(tmp_path) | {"ALLREDUCE_TORCH": "1"}
    outcome = run_script(torchrun, tmp_path, "cpu", "launched", **variables)
    assert outcome.stdout.count("carried on") == 2
