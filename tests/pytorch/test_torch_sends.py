"""Sends, receives and sparse sums, which Gloo and NCCL make for us."""

import gc
import os
import signal
import sys
import threading
import time
import weakref
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from support.commands import run, write_script
from support.faults import NOTICE_SECONDS, on_nodes, set_timeout
from support.job import DEADLINE, DIED
from support.ranks import catch, sleeping_barrier, world
from support.torch_groups import assert_same, default_group, finish, in_group, of_all, of_rank
from torch.nn.parallel import DistributedDataParallel

import allreduce.torch
from allreduce import MismatchError, PeerLostError, PeerTimeoutError
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.waiting import becomes_true
from allreduce.torch.gloo_work import MAX_IDLE_THREADS, MAX_POLLED_THREADS, MAX_UNPOLLED_THREADS

pytestmark = pytest.mark.usefixtures("with_torch")


def polled(device):
    rank = dist.get_rank()
    for first in (0, 1):
        tensor = torch.full([3], rank, device=device)
        if device.type == "cpu" and rank != first:
            sleeping_barrier()
        work = dist.isend(tensor, 0) if rank else dist.irecv(tensor, 1)
        if device.type == "cpu" and rank == first:
            assert not becomes_true(work.is_completed, 0.05)
            sleeping_barrier()
        assert becomes_true(work.is_completed, DEADLINE)
        assert tensor.tolist() == [1] * 3
        assert work.wait()
        assert work.wait(), "Gloo's own second wait would be for a second message"

    sparse = torch.ones(1, device=device).to_sparse()
    work = dist.all_reduce(sparse, async_op=True)
    assert becomes_true(work.is_completed, DEADLINE)
    assert sparse.to_dense().item() == 2


def test_polling_sees_the_end(job, device):
    job(2).run(in_group, polled, device)


def from_any_rank(device):
    tensor = torch.full([1], dist.get_rank())
    if dist.get_rank() == 0:
        work = dist.irecv(tensor)
        assert becomes_true(work.is_completed, DEADLINE)
        assert (tensor.item(), work._source_rank()) == (2, 2)
    elif dist.get_rank() == 2:
        dist.isend(tensor, 0).get_future().wait()


def test_polling_a_receive_from_any_rank(job):
    job(3).run(in_group, from_any_rank, "cpu")


def through_the_host(device):
    matrix = torch.full([2, 2], dist.get_rank(), device="cuda")
    dist.send(matrix[0], 0) if dist.get_rank() else dist.recv(matrix[:, 1], 1)
    assert matrix.tolist() == [[dist.get_rank(), 1]] * 2


@pytest.mark.gpu
def test_a_group_without_nccl_sends_gpu_tensors_through_the_host(job):
    job(2).run(in_group, through_the_host, "cpu")


def dropped(device):
    rank = dist.get_rank()
    for dropper in (0, 1):
        tensor = torch.full([1 << 18], rank)
        if rank == dropper:
            dist.isend(tensor.clone(), 0) if rank else dist.irecv(tensor, 1)
            gc.collect()
        sleeping_barrier()
        if rank != dropper:
            dist.send(tensor, 0) if rank else dist.recv(tensor, 1)
        assert becomes_true(lambda tensor=tensor: tensor.eq(1).all(), DEADLINE)

    sparse = torch.ones(1).to_sparse()
    dist.all_reduce(sparse, async_op=True)
    dist.barrier()
    assert sparse.to_dense().item() == 2
    dist.all_reduce(torch.ones(1 + rank).to_sparse(), async_op=True)
    with pytest.raises(RuntimeError, match="dimensions do not match"):
        dist.barrier()

    if rank == 1:
        sent = weakref.ref(tensor := torch.tensor([5]))
        dist.isend(tensor, 0)
        del tensor
        assert becomes_true(lambda: sent() is None, DEADLINE), "it is freed once it is sent"
        dist.isend(torch.tensor([6]), 0)  # Destroying the group finishes it.
    else:
        for expected in (5, 6):
            time.sleep(0.1)
            dist.recv(tensor := torch.tensor([0]), 1)
            assert tensor.item() == expected


def test_a_dropped_work_does_its_job(job):
    job(2).run(in_group, dropped, "cpu")


def many_at_once(device, poster):
    """Rank 1 sends. One rank posts all its calls at once, and the other takes them last first."""
    count, before = 2 * MAX_POLLED_THREADS, threading.active_count()
    rank, tensors = dist.get_rank(), torch.arange(count) * dist.get_rank()
    post = dist.isend if rank else dist.irecv
    if rank != poster:
        for tag in reversed(range(count)):
            post(tensors[tag], 1 - rank, tag=tag).wait()
            if tag == count - 1:
                sleeping_barrier()
        assert tensors.equal(torch.arange(count))
        return
    works = [post(tensor, 1 - rank, tag=tag) for tag, tensor in enumerate(tensors)]
    assert threading.active_count() <= before + (MAX_UNPOLLED_THREADS if rank else 2)
    assert becomes_true(works[-1].is_completed, DEADLINE), "it passes those before it"
    assert not any(work.is_completed() for work in works[:-1])
    assert threading.active_count() <= before + (MAX_POLLED_THREADS + 1 if rank else 2)
    sleeping_barrier()
    assert becomes_true(lambda: all(work.is_completed() for work in works), DEADLINE)
    assert tensors.equal(torch.arange(count))
    assert becomes_true(lambda: threading.active_count() <= before + MAX_IDLE_THREADS, DEADLINE)


@pytest.mark.parametrize("poster", [0, 1], ids=["receives", "sends"])
def test_many_calls_end_in_any_order_on_few_threads(job, poster):
    job(2).run(in_group, many_at_once, "cpu", poster)


def matched_in_order(device):
    rank, before = dist.get_rank(), threading.active_count()
    messages = [(5, 1), (6, 2), (5, 3), (6, 0), (5, 2)]  # Each has a tag and a count.
    if rank:
        for tag, count in messages:
            dist.isend(torch.full([count], 10 * rank + count), 0, tag=tag)
    else:
        named = [(1, 6, 2), (1, 6, 0), (2, 5, 1), (2, 5, 3), (2, 5, 2)]
        the_rest = [(2, 6, 2), (2, 6, 0), (1, 5, 1), (1, 5, 3), (1, 5, 2)]
        for sender, tag, count in named + the_rest:
            tensor, source = torch.arange(count), sender if (sender, tag, count) in named else None
            assert dist.recv(tensor, source, tag=tag) == sender
            assert tensor.tolist() == [10 * sender + count] * count
        dist.irecv(torch.ones(1), tag=7)  # Though nobody answers it, it leaves no thread.
        dist.destroy_process_group()
        assert becomes_true(lambda: threading.active_count() < before, NOTICE_SECONDS)
    sleeping_barrier()


def test_messages_are_matched_by_sender_and_tag_in_their_order(job):
    job(3).run(in_group, matched_in_order, "cpu")


def unlike_messages():
    rank = world().rank
    cases = [
        (torch.ones(2), 1, "float32[2]"),
        (torch.ones(8), 1, "float32[8]"),
        (torch.ones(0), None, "float32[0]"),
        (torch.ones(4, dtype=torch.int32), None, "int32[4]"),
    ]
    for sent, sender, told in cases:
        with default_group("cpu"):
            received = torch.full([4], 7.0)
            calls = [(dist.recv, received, sender), (dist.send, sent, 0), (dist.barrier,)]
            error, seconds = catch(MismatchError, *calls[rank])
            assert f"rank 1 sends {told} to rank 0, which expects float32[4]" in str(error)
            assert (error.ranks, seconds < NOTICE_SECONDS) == ([0, 1], True)
            assert received.eq(7).all()
            sleeping_barrier()


def test_a_receive_that_is_unlike_its_send_is_a_mismatch_on_all_ranks(job):
    job(3).run(unlike_messages)


def unlike_between_nodes():
    status = exit_policy.abort_status
    with on_nodes("ab"), default_group("cpu"):
        if world().rank == 0:
            error, _ = catch(MismatchError, dist.recv, torch.ones(4), 1)
            assert "rank 1 sends float32[8] to rank 0" in str(error)
        else:
            assert catch(PeerLostError, dist.send, torch.ones(8), 0)[0].ranks == [0]
    exit_policy.abort_status = status


def test_between_nodes_the_receiver_sees_the_mismatch(job):
    job(2).run(unlike_between_nodes)


def bad_messages(device):
    rank, group = dist.get_rank(), dist.group.WORLD
    cases = [
        ("must be another", torch.ones(1), rank),
        ("must be another", torch.ones(1), 2),
        ("sparse", torch.ones(1).to_sparse(), 1 - rank),
    ]
    for cause, tensor, peer in cases:
        for call in (group.send, group.recv):
            with pytest.raises(ValueError, match=cause):
                call([tensor], peer, 0)
    for dtype in (torch.int16, torch.uint32, torch.bool, torch.complex64, torch.float8_e5m2):
        sent, received = (each.to(device, dtype) for each in (of_rank(rank), torch.zeros(6)))
        calls = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        assert received.tolist() == of_rank(1 - rank, dtype=dtype).tolist()


def test_bad_messages_name_their_cause_and_any_dtype_is_sent(job, device):
    job(2).run(in_group, bad_messages, device)


def sparse_sums(device):
    rank, everyones = dist.get_rank(), [each * (each > 2) for each in of_all((5, 3))]
    for async_op, sparse_axes in [(False, 1), (True, 2)]:
        tensor = everyones[rank].to(device).to_sparse(sparse_axes)
        finish(dist.all_reduce(tensor, async_op=async_op))
        assert (tensor.is_sparse, tensor.device) == (True, device)
        assert_same(tensor.to_dense(), sum(everyones))
        tensor.values().zero_()  # As when gradients are clipped.
    with pytest.raises(ValueError, match=r"only be reduced with ReduceOp\.SUM"):
        dist.all_reduce(tensor, dist.ReduceOp.MAX)

    model = DistributedDataParallel(torch.nn.Embedding(4, 2, sparse=True, device=device))
    for _ in range(2):
        model.zero_grad()
        model(torch.tensor([rank, 3], device=device)).sum().backward()
        assert model.module.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0, 1]


def test_sparse_tensors_and_gradients_are_summed(job, device):
    job(2).run(in_group, sparse_sums, device)


def unanswered():
    status, peer = exit_policy.abort_status, 1 - world().rank
    before = threading.active_count()
    with default_group("cpu"):
        works = [dist.irecv(torch.ones(1), peer, tag=tag) for tag in range(40)]
        works += [dist.irecv(torch.ones(1), tag=40), dist.isend(torch.ones(1), peer, tag=41)]
        sleeping_barrier()
    assert becomes_true(lambda: threading.active_count() <= before, NOTICE_SECONDS)
    for work in works:
        with pytest.raises(RuntimeError, match="destroyed before this call had ended"):
            work.wait()

    with default_group("cpu", timeout=timedelta(seconds=60)):
        set_timeout(allreduce.torch.pipeline(), 0.2)
        work = dist.irecv(torch.ones(1), peer)
        error, _ = catch(PeerTimeoutError, work.wait, timedelta(milliseconds=300))
        assert error.ranks == [peer]
        sleeping_barrier()
        sending = dist.isend(torch.ones(1), peer)
        assert becomes_true(lambda: work.is_completed() and sending.is_completed(), DEADLINE)
        if peer == 1:
            assert catch(PeerTimeoutError, dist.recv, torch.ones(1), 1)[0].ranks == [1]
        sleeping_barrier()
        catch(PeerTimeoutError, dist.barrier)
    exit_policy.abort_status = status  # The timeout would abort MPI at exit.


def test_unanswered_calls_time_out_and_end_with_the_group(job):
    job(2).run(unanswered)


def after_all_peers_left(nodes):
    status = exit_policy.abort_status
    with on_nodes(nodes), default_group("cpu"):
        if world().rank == 0:
            error, seconds = catch(PeerLostError, dist.recv, torch.ones(1))
            assert (error.ranks, seconds < NOTICE_SECONDS) == (list(range(1, len(nodes))), True)
    exit_policy.abort_status = status


@pytest.mark.parametrize("nodes", ["aa", "ab", "aaa"])
def test_a_receive_from_any_rank_after_all_have_left(job, nodes):
    job(len(nodes)).run(after_all_peers_left, nodes)


def after_a_death():
    with default_group("cpu"):
        pair = dist.new_group([0, 2])
        with on_nodes("abc"):
            far_pair = dist.new_group([0, 2])
        sleeping_barrier()
        if dist.get_rank() == 2:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        groups = [None] if dist.get_rank() else [pair, far_pair, None]
        faults = [catch(PeerLostError, dist.recv, torch.ones(1), None, each) for each in groups]
        return [(error.ranks, seconds < NOTICE_SECONDS) for error, seconds in faults]


def test_a_receive_from_any_rank_after_a_death(doomed_job):
    in_pair, in_world = ([1], True), ([2], True)
    outcomes = doomed_job(3).run(after_a_death, may_die=[2])
    assert outcomes == [[in_pair, in_pair, in_world], [in_world], DIED]


@pytest.mark.slow
def test_ranks_exit_cleanly_with_calls_that_nobody_answers(tmp_path):
    text = """
        import os, sys, time, torch, torch.distributed as dist, allreduce.torch

        rank = next((rank for rank in (1, 2) if not os.fork()), 0)  # They exit as programs do.
        dist.init_process_group(
            "allreduce", f"file://{__file__}.store", world_size=3, rank=rank,
            pg_options={"device": "cpu"},
        )
        dist.irecv(torch.ones(1), tag=1)
        dist.irecv(torch.ones(1), (rank + 1) % 3, tag=2)
        dist.isend(torch.ones(1), (rank + 1) % 3, tag=3)
        dist.barrier()
        if rank == 1:
            dist.isend(torch.tensor([7]), 0)
        elif rank == 0:
            time.sleep(0.2)
            dist.recv(tensor := torch.tensor([0]), 1)
            dist.destroy_process_group()
            print(tensor.item(), os.wait()[1], os.wait()[1])
    """
    outcome = run([sys.executable, write_script(tmp_path, text)], tmp_path)
    assert (outcome.stdout.splitlines()[-1:], outcome.returncode) == (["7 0 0"], 0), outcome.stderr
    assert "rank 2: its sends to rank 0 were not received" in outcome.stderr


def batch_of_some(device):
    """With `nccl` this works once the group has made a collective."""
    rank, received = dist.get_rank(), torch.zeros(2, 6, device=device)
    dist.all_reduce(torch.ones(1, device=device))
    own = of_rank(rank).to(device)
    peers = {0: [0, 2], 2: [0]} if device.type == "cuda" else {0: [2], 2: [0]}
    batch = [
        dist.P2POp(op, tensor, peer)
        for peer in peers.get(rank, [])
        for op, tensor in [(dist.isend, own), (dist.irecv, received[peer // 2])]
    ]
    for work in dist.batch_isend_irecv(batch) if batch else ():
        work.wait()
    for peer in peers.get(rank, []):
        assert_same(received[peer // 2], of_rank(peer))
    dist.barrier()


@pytest.mark.smoke
def test_a_first_batch_needs_only_its_own_ranks(job, device):
    job(3).run(in_group, batch_of_some, device)
