"""Sends, receives, and the other calls that Gloo ends only in a wait."""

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
from support.torch_groups import default_group, in_group

import allreduce.torch
from allreduce import PeerLostError, PeerTimeoutError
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

    part, whole = (torch.ones(count, dtype=torch.int8, device=device) for count in (1, 2))
    work = dist.reduce_scatter_tensor(part, whole, async_op=True)
    assert becomes_true(work.is_completed, DEADLINE)
    assert part.item() == 2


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

    part = torch.zeros(1, dtype=torch.int8)
    dist.reduce_scatter_tensor(part, part.new_ones(2), async_op=True)
    dist.barrier()
    assert part.item() == 2
    dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND, async_op=True)
    with pytest.raises(RuntimeError, match="BAND"):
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


def many_at_once(device):
    count, before = 2 * MAX_POLLED_THREADS, threading.active_count()
    tensors = torch.arange(count) * dist.get_rank()
    if dist.get_rank() == 1:
        dist.send(tensors[-1], 0, tag=count - 1)
        sleeping_barrier()
        for tag in reversed(range(count - 1)):
            dist.send(tensors[tag], 0, tag=tag)
        return
    works = [dist.irecv(tensor, 1, tag=tag) for tag, tensor in enumerate(tensors)]
    assert threading.active_count() <= before + MAX_UNPOLLED_THREADS
    assert becomes_true(works[-1].is_completed, DEADLINE), "it passes those before it"
    assert not any(work.is_completed() for work in works[:-1])
    assert threading.active_count() <= before + MAX_POLLED_THREADS + 1
    sleeping_barrier()
    assert becomes_true(lambda: all(work.is_completed() for work in works), DEADLINE)
    assert tensors.equal(torch.arange(count))
    assert becomes_true(lambda: threading.active_count() <= before + MAX_IDLE_THREADS, DEADLINE)


def test_many_receives_end_in_any_order_on_few_threads(job):
    job(2).run(in_group, many_at_once, "cpu")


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
