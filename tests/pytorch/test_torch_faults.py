"""Faults reach a PyTorch program as our exceptions, and name the rank."""

import os
import signal
import time
import warnings
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from support.faults import NOTICE_SECONDS, on_nodes, set_timeout
from support.job import DIED
from support.ranks import catch, sleeping_barrier, world
from support.torch_groups import default_group, finish, in_group, premul
from support.torch_models import Network, loss_on, own_batch, train
from torch.nn.parallel import DistributedDataParallel as DDP  # noqa: N817

import allreduce.torch
from allreduce import MismatchError, PeerLostError, PeerTimeoutError, SetupError
from allreduce.bootstrap.exit_policy import exit_policy

Op = dist.ReduceOp

pytestmark = pytest.mark.usefixtures("with_torch")


def train_on(model, device):
    train(model, device, own_batch, steps=3)
    dist.barrier()


def other_buckets(device):
    train_on(DDP(Network(device)), device)  # So that no import or compiler is timed.
    megabytes = 0.002 if dist.get_rank() == 2 else 25
    model = DDP(Network(device), bucket_cap_mb=megabytes, find_unused_parameters=True)
    world().Barrier()
    error, seconds = catch(MismatchError, train_on, model, device)
    assert seconds < NOTICE_SECONDS
    assert error.ranks == [2]
    assert "allreduce sum float32" in str(error)


def test_a_rank_with_other_buckets_is_named(job, device):
    job(3).run(in_group, other_buckets, device)


def disagree(device, how):
    tensor, is_odd = torch.ones(6, device=device), dist.get_rank() == 1
    dist.all_reduce(tensor, dist.ReduceOp.MAX)

    def call():
        if is_odd and how == "fallback":
            dist.all_reduce(torch.ones(6).to_sparse())
        elif is_odd and how == "argument error":
            catch(ValueError, dist.all_gather, [tensor], tensor)
        if how == "large":
            dist.all_reduce(torch.ones(1 << 20, device=device) if is_odd else tensor)
        elif how == "future":
            dist.all_reduce(tensor[is_odd:], async_op=True).get_future().wait()
        else:
            dist.all_reduce(tensor)
        dist.barrier()

    error, _ = catch(MismatchError, call)
    assert error.ranks == [1]
    assert tensor.eq(1).all()
    return str(error)


@pytest.mark.parametrize(
    ("how", "told"),
    [
        ("fallback", "by PyTorch's own backend"),
        ("argument error", "must have a tensor for each of 3 ranks"),
        ("future", "float32[5]"),
        ("large", "float32[1048576]"),
    ],
)
def test_other_disagreements(job, device, how, told):
    assert all(told in message for message in job(3).run(in_group, disagree, device, how))


# Each makes a call in which rank 1 differs. `new` makes a tensor that the call must not change.


def other_splits(new, is_odd, **how):
    return dist.all_to_all_single(
        new(6), new(6), [2, 2, 2], [1, 2, 3] if is_odd else [2] * 3, **how
    )


def other_dtype(new, is_odd, **how):
    dtype = torch.int32 if is_odd else torch.float32
    return dist.all_to_all_single(new(6, dtype), new(6, dtype), **how)


def other_lists(new, is_odd, **how):
    return dist.all_to_all([new(2), new(2), new(2)], [new(2 - is_odd), new(2), new(2)], **how)


def other_part(new, is_odd, **how):
    return dist.gather(new(2 + is_odd), None if dist.get_rank() else [new(2) for _ in "abc"], **how)


def other_scattered_part(new, is_odd, **how):
    return dist.scatter(
        new(2 + is_odd), None if dist.get_rank() else [new(2) for _ in "abc"], **how
    )


def other_sizes(new, is_odd, **how):
    return dist.all_gather(
        [new(1), new(2 + is_odd), new(3)], new(1 + dist.get_rank() + is_odd), **how
    )


def other_root(new, is_odd, **how):
    return dist.reduce(new(2), int(is_odd), premul(0.5), **how)


def other_scaled_count(new, is_odd, **how):
    return dist.all_reduce(new(2 + is_odd), premul(0.5), **how)


def sum_for_average(new, is_odd, **how):
    """An average of integers sends one element more than it has."""
    return dist.all_reduce(new(2 + is_odd, torch.int64), Op.SUM if is_odd else Op.AVG, **how)


def other_coalesced_sizes(new, is_odd, **how):
    sizes = (3, 1) if is_odd else (1, 3)
    outputs = [list(map(new, sizes)) for _ in "abc"]
    with warnings.catch_warnings(action="ignore"):  # It is deprecated.
        future = dist.all_gather_coalesced(outputs, list(map(new, sizes)), **how)
    if future is not None:  # Unlike the other calls, it returns no work.
        future.wait()


def other_averaged_count(new, is_odd, **how):
    part, whole = (new(count * (2 + is_odd), torch.int8) for count in (1, 3))
    return dist.reduce_scatter_tensor(part, whole, Op.AVG, **how)


def other_lazy_count(new, is_odd, **how):
    return dist.all_reduce(torch._neg_view(new(2 + is_odd)), **how)


DISAGREEMENTS = {
    other_splits: "rank 1 sends 1 element to rank 0, which expects 2",
    other_dtype: "int32",
    other_lists: "rank 1 sends 1 element to rank 0, which expects 2",
    other_part: "rank 1 sends 3 elements to rank 0, which expects 2",
    other_scattered_part: "rank 0 sends 2 elements to rank 1, which expects 3",
    other_sizes: "rank 1 sends 3 elements to rank 0, which expects 2",
    other_root: "rank 1",
    other_scaled_count: "float32[3]",
    sum_for_average: "int64[3] (scaled",
    other_coalesced_sizes: "with digest",
    other_averaged_count: "int8",
    other_lazy_count: "float32[3]",
}


def in_every_call(device, async_op):
    made = []

    def new(count, dtype=torch.float32):
        made.append(torch.full([count], 7 + len(made), dtype=dtype, device=torch_device))
        return made[-1]

    def disagree_in(call):
        if device == "gpu":  # So that what follows the call is queued before the ranks meet.
            torch.cuda._sleep(100_000_000)
        finish(call(new, dist.get_rank() == 1, async_op=async_op))
        dist.barrier()

    for call, told in DISAGREEMENTS.items():
        made.clear()
        with default_group(device) as torch_device:
            error, _ = catch(MismatchError, disagree_in, call)
            assert told in str(error), call.__name__
            if device == "gpu":
                torch.cuda.synchronize()
            assert all(each.eq(7 + index).all() for index, each in enumerate(made)), call.__name__


@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
def test_a_mismatch_is_raised_on_all_ranks_and_changes_no_tensor(job, device, async_op):
    job(3).run(in_every_call, device, async_op)


def unseen_fault(device):
    work = dist.all_reduce(torch.ones(1 + dist.get_rank(), device=device), async_op=True)
    catch(MismatchError, dist.destroy_process_group)
    assert isinstance(work.exception(), MismatchError)
    assert not dist.is_initialized()


def test_destroying_the_group_raises_a_fault_that_nothing_has(job, device):
    job(2).run(in_group, unseen_fault, device)


def absent_ranks():
    """These faults would abort MPI at exit, though it is not used."""
    status = exit_policy.abort_status
    for names in ("aaa", "aab"):
        with on_nodes(names), default_group("cpu"):
            set_timeout(allreduce.torch.pipeline())
            if world().rank != 2:
                assert catch(PeerTimeoutError, dist.all_reduce, torch.ones(1))[0].ranks == [2]
            sleeping_barrier()
            if world().rank == 2 and names == "aaa":
                assert catch(PeerTimeoutError, dist.barrier)[0].ranks == [2]
    with default_group("cpu"):
        if world().rank != 2:
            error, _ = catch(SetupError, dist.new_group, timeout=timedelta(seconds=0.5))
            assert error.ranks == [2]
        sleeping_barrier()
    for call, *arguments in [(dist.all_reduce, torch.ones(1)), (dist.new_group,)]:
        with default_group("cpu"):
            if world().rank != 2:
                error, _ = catch(PeerLostError, call, *arguments)
                assert "rank 2: destroyed its process group" in str(error)
    exit_policy.abort_status = status


def test_a_rank_that_stays_away_or_leaves_is_named(job):
    job(3).run(absent_ranks)


def die_in_a_step(device):
    """Rank 2 dies in the middle of a backward pass. Each of its groups then names it."""
    with default_group(device) as torch_device:
        with on_nodes("abc"):
            between_nodes = dist.new_group(pg_options={"device": "cpu"})
        for_fallback = dist.new_group(pg_options={"device": "cpu"})
        last_two = dist.new_group([1, 2], pg_options={"device": "cpu"})
        dist.new_group(pg_options={"device": "cpu"})  # Destroying it must not raise the death anew.
        model = DDP(Network(torch_device), bucket_cap_mb=0.002)
        train_on(model, torch_device)
        if dist.get_rank() == 2:
            model.module.layers[0].weight.register_hook(
                lambda _: (time.sleep(0.1), os.kill(os.getpid(), signal.SIGKILL))
            )

        def step():
            loss_on(model, *own_batch(0, torch_device)).backward()
            dist.barrier()

        world().Barrier()
        faults = [
            catch(PeerLostError, step),
            catch(PeerLostError, dist.recv, torch.ones(1), 2, for_fallback),
            catch(PeerLostError, dist.all_reduce, torch.ones(1), group=between_nodes),
        ]
        if dist.get_rank() == 1:
            error, _ = catch(PeerLostError, dist.barrier, last_two)
            assert "rank 1: global rank 2, process" in str(error)
        time.sleep(0.3)  # For the idle group's watchdog.
        return [(error.ranks, seconds < NOTICE_SECONDS) for error, seconds in faults]


def test_a_rank_that_dies_in_a_step_is_named(doomed_job, device):
    named = [([2], True)] * 3
    assert doomed_job(3).run(die_in_a_step, device, may_die=[2]) == [named, named, DIED]
