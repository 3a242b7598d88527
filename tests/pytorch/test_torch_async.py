"""Calls of our backend that run beside the caller: works, futures and graphs."""

import threading
import time
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from support.frames import frames_of
from support.ranks import catch, sleeping_barrier, world
from support.torch_groups import (
    assert_same,
    finish,
    in_group,
    of_all,
    of_rank,
)

import allreduce
import allreduce.torch
from allreduce.torch.futures import MAX_THREADS

pytestmark = pytest.mark.usefixtures("with_torch")


def wait_event(device):
    """Keep rank 1 from making its next call until rank 0 says so, or for some time on the GPU."""
    if device.type == "cuda" and dist.get_rank() == 1:
        torch.cuda._sleep(1_000_000_000)
    elif dist.get_rank() == 1:
        world().recv(source=0)


def let_go(device):
    if device.type == "cpu" and dist.get_rank() == 0:
        world().send(None, 1)


def in_the_background(device):
    tensor = torch.ones(1 << 18, device=device)
    for _ in range(2):  # Loading a kernel would wait for the GPU.
        dist.all_reduce(tensor.clone(), async_op=True).wait()
        torch.full_like(tensor, 7).eq(7).all().item()
    dist.barrier()
    wait_event(device)
    work = dist.all_reduce(tensor, async_op=True)
    future = work.get_future()
    dist.all_reduce(torch.ones_like(tensor), async_op=True)  # Both it and its work are dropped.
    others = [torch.full_like(tensor, 7) for _ in range(4)]
    if dist.get_rank() == 0:
        assert all(other.eq(7).all() for other in others), "the caller's stream goes on"
        assert not work.is_completed()
        error, _ = catch(allreduce.PeerTimeoutError, work.wait, timedelta(milliseconds=20))
        assert error.ranks == [1]
    doubled = future.then(lambda done: done.value()[0] * 2)
    let_go(device)
    assert doubled.wait().eq(4).all()
    dist.barrier()
    assert work.is_completed()
    assert work.result()[0].eq(2).all()
    assert all(other.eq(7).all() for other in others)


def test_async_calls_run_beside_the_caller_and_keep_their_tensors(job, device):
    job(2).run(in_group, in_the_background, device)


def late_barrier(device):
    wait_event(device)
    dist.all_reduce(torch.ones(1), async_op=True)
    work = dist.barrier(async_op=True)
    assert dist.get_rank() == 1 or not work.is_completed()
    let_go(device)
    work.wait()


def test_an_async_barrier(job):
    job(2).run(in_group, late_barrier, "cpu")


def unawaited(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    own, product = of_rank(rank).to(device), of_rank(rank).to(device)
    outputs = [torch.zeros_like(own) for _ in range(size)]
    if device.type == "cpu":
        wait_event(device)
    dist.all_gather(outputs, own, async_op=True)
    dist.all_reduce(product, dist.ReduceOp.PRODUCT, async_op=True)
    let_go(device)
    dist.barrier()
    assert_same([*outputs, product], [*of_all(), torch.stack(of_all()).prod(0)])


def test_a_barrier_ends_the_calls_that_nobody_waits_for(job, device):
    job(2).run(in_group, unawaited, device)


def calls_in_callbacks(device):
    def reduce_again(done):
        longer = done.value()[0].repeat(2)
        return dist.all_reduce(longer, async_op=True).get_future().wait()[0]

    futures = []
    for count in range(1, 20):
        time.sleep(0.002 * (count % 2 == dist.get_rank()))
        work = dist.all_reduce(torch.ones(count, device=device), async_op=True)
        futures.append(work.get_future().then(reduce_again))
    for count, future in enumerate(futures, 1):
        assert future.wait().tolist() == [4] * 2 * count

    time.sleep(0.05 * dist.get_rank())
    first, second = (
        dist.all_reduce(torch.ones(1, device=device), async_op=True).get_future() for _ in range(2)
    )
    assert first.then(lambda _: second.wait()[0] + 1).wait() == 3


def test_callbacks_make_their_calls_in_one_order_on_all_ranks(job, device):
    job(2).run(in_group, calls_in_callbacks, device)


def replays(device):
    tensors = [torch.ones(count, device=device) for count in (8, 1 << 20)]

    def calls():
        for tensor in tensors:
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, async_op=True).wait()
            dist.all_reduce(tensor, async_op=True).get_future().wait()

    def kernels_in_a_call(tensor):
        from cuda.bindings import driver

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
            dist.all_reduce(tensor)
        return driver.cuGraphGetNodes(graph.raw_cuda_graph())[-1]

    calls()
    assert list(map(kernels_in_a_call, tensors)) == [1, 2], "the large one follows a gate"
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        calls()
    for replay in range(3):
        for tensor in tensors:
            tensor.fill_(replay + dist.get_rank())
        graph.replay()
        assert all(tensor.eq(4 * (2 * replay + 1)).all() for tensor in tensors)


@pytest.mark.gpu
@pytest.mark.smoke
def test_calls_can_be_captured(job):
    job(2).run(in_group, replays, "gpu")


def replayed_copies(device):
    """These calls unpack a buffer, on the caller's stream or on the group's."""
    rank = dist.get_rank()
    steps, sent = torch.zeros(3, dtype=torch.int64, device=device), torch.zeros(3, device=device)
    received = [torch.zeros(rank + 1, device=device) for _ in range(2)]

    def calls():
        for async_op in (False, True):
            finish(dist.all_reduce(steps, dist.ReduceOp.AVG, async_op=async_op))
            finish(dist.all_to_all(received, list(sent.split([1, 2])), async_op=async_op))

    calls()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        calls()
    for replay in range(3):
        steps.fill_(replay + 3 * rank)
        sent.fill_(replay + rank)
        graph.replay()
        assert steps.eq(replay + 1).all()
        assert all(part.eq(replay + peer).all() for peer, part in enumerate(received))


@pytest.mark.gpu
def test_calls_that_unpack_can_be_captured(job):
    job(2).run(in_group, replayed_copies, "gpu")


def repeat_a_call(device):
    tensor, works = torch.ones(5, device=device), []
    for is_warm in (False, True, True):
        frames = frames_of(lambda: works.append(dist.all_reduce(tensor, async_op=True)))
        assert ("Runner.run" not in frames) == is_warm
        (result,) = works.pop().get_future().wait()
        assert result is tensor
    assert tensor.tolist() == [8] * 5
    assert "PipelineGroup.allreduce" not in frames_of(lambda: dist.all_reduce(tensor))
    assert "PipelineGroup.allreduce" in frames_of(lambda: dist.all_reduce(tensor[1:]))


def test_a_repeated_call_skips_the_checks(job, device):
    job(2).run(in_group, repeat_a_call, device)


def route_tokens(device, async_op):
    """As in a mixture of experts, the splits and both tensors' rows change at every step."""
    rank, size, works = dist.get_rank(), dist.get_world_size(), []
    generator = torch.Generator().manual_seed(0)
    for step in range(12):
        splits = torch.randint(int(step == 0), 5, (size, size), generator=generator)
        tokens = [of_rank(step + each, (int(splits[each].sum()), 8)) for each in range(size)]
        expected = torch.cat([tokens[i].split(splits[i].tolist())[rank] for i in range(size)])
        output = torch.zeros_like(expected, device=device)
        arguments = output, tokens[rank].to(device), splits[:, rank].tolist(), splits[rank].tolist()
        frames = frames_of(
            lambda given=arguments: works.append(dist.all_to_all_single(*given, async_op=async_op))
        )
        finish(works.pop())
        assert ("Runner.run" in frames) == (step == 0)
        assert_same(output, expected)


@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
def test_an_all_to_all_stays_warm_as_its_splits_change(job, device, async_op):
    job(3).run(in_group, route_tokens, device, async_op)


def many_futures(device):
    rank, count = dist.get_rank(), 1000
    tensors = [torch.full([2], float(index)) for index in range(count)]
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    before = threading.active_count()
    if rank == 1:
        sleeping_barrier()
    futures = [dist.all_reduce(each, async_op=True).get_future() for each in tensors]
    if rank == 0:
        assert not any(future.done() for future in futures)
        assert threading.active_count() <= before + MAX_THREADS + 1
        sleeping_barrier()
    chained = [future.then(lambda done: done.value()[0][0].item()) for future in futures]
    assert torch.futures.wait_all(chained) == [2 * index for index in range(count)]

    # Receives end in any order, and the later ones' futures have no thread of their own.
    tags = range(2 * MAX_THREADS + 2)
    if rank == 0:
        futures = [dist.irecv(torch.zeros(1), 1, tag=tag).get_future() for tag in tags]
    for tag in reversed(tags):
        if rank == 0:
            assert futures[tag].then(lambda done: done.value()[0].item()).wait() == tag
        else:
            dist.send(torch.full([1], float(tag)), 0, tag=tag)
        sleeping_barrier()


def test_pending_futures_share_a_few_threads(job):
    job(2).run(in_group, many_futures, "cpu")
