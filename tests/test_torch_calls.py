"""What programs call in `torch.distributed`, on our backend."""

import gc
import os
import socket
import time
import weakref
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from support.faults import on_nodes, open_files
from support.ranks import catch, world
from support.torch_groups import assert_same, default_group, in_group, of_all, of_rank

import allreduce
import allreduce.torch
from allreduce.pipeline import parts_of
from allreduce.torch import rendezvous

Op = dist.ReduceOp
OURS = [torch.float32, torch.bfloat16, torch.int64]
RARE = [torch.bool, torch.int8, torch.int16, torch.complex64]

pytestmark = pytest.mark.usefixtures("with_torch")
both_forms = pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])


def finish(work):
    assert work is None or work.wait() is True


def calls_so_far():
    pipe = allreduce.torch.pipeline()
    pipe.synchronize()
    return pipe.stats().calls


def reductions(place, async_op):
    rank, size = dist.get_rank(), dist.get_world_size()
    ways = {Op.SUM: torch.sum, Op.MIN: torch.amin, Op.MAX: torch.amax}
    for dtype in OURS:
        for op, reduce in ways.items():
            tensor = of_rank(rank, dtype=dtype).to(place)
            finish(dist.all_reduce(tensor, op, async_op=async_op))
            assert_same(tensor, reduce(torch.stack(of_all(dtype=dtype)), 0))
    total = sum(of_all())
    mean = of_rank(rank).to(place).requires_grad_()
    finish(dist.all_reduce(mean, Op.AVG, async_op=async_op))
    assert_same(mean.detach(), total / size)

    turned = of_rank(rank, (3, 2)).to(place).T
    finish(dist.all_reduce(turned, async_op=async_op))
    assert_same(turned, sum(of_all((3, 2))).T)

    tensor = of_rank(rank).to(place)
    finish(dist.reduce(tensor, size - 1, async_op=async_op))
    assert_same(tensor, total if rank == size - 1 else of_rank(rank))

    whole, part = of_rank(rank, (size, 4)).to(place), torch.empty(4, device=place)
    finish(dist.reduce_scatter_tensor(part, whole.flatten(), async_op=async_op))
    assert_same(part, sum(of_all((size, 4)))[rank])
    finish(dist.reduce_scatter(part, list(whole), Op.AVG, async_op=async_op))
    assert_same(part, sum(of_all((size, 4)))[rank] / size)
    assert_same(whole, of_rank(rank, (size, 4)))
    assert calls_so_far() == len(OURS) * len(ways) + 5


def movements(place, async_op):
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype in OURS + RARE:
        everyones = [(each - 2).to(dtype) for each in of_all((2, 3))]
        own = everyones[rank].to(place)
        tensor = own.clone()
        finish(dist.broadcast(tensor, 1, async_op=async_op))
        assert_same(tensor, everyones[1])

        outputs = [torch.zeros(3, 2, dtype=dtype, device=place).T for _ in range(size)]
        finish(dist.all_gather(outputs, own, async_op=async_op))
        assert_same(outputs, everyones)

        output = torch.zeros(size * 2, 3, dtype=dtype, device=place)
        finish(dist.all_gather_into_tensor(output, own, async_op=async_op))
        assert_same(output, torch.cat(everyones))
    finish(dist.barrier(async_op=async_op))
    assert calls_so_far() == 3 * len(OURS + RARE)


@both_forms
@pytest.mark.parametrize("way", ["store", "mpi"])
@pytest.mark.parametrize("calls", [reductions, movements])
def test_our_collectives(job, device, calls, way, async_op):
    job(3).run(in_group, calls, device, async_op, way=way)


def large_calls(place):
    """On a GPU each follows a gate, which is no call of its own."""
    rank, size, count = dist.get_rank(), dist.get_world_size(), 600_003
    everyones = of_all([count])
    own = everyones[rank].to(place)
    for async_op in (False, True):
        total, short, firsts = own.clone(), own[:30_000].clone(), own.clone()
        whole, part = own.new_empty(size * count), own.new_empty(count // size)
        works = [
            dist.all_reduce(total, async_op=async_op),
            dist.all_reduce(short, async_op=not async_op),
            dist.broadcast(firsts, 0, async_op=async_op and rank == 1),
            dist.all_gather_into_tensor(whole, own, async_op=async_op),
            dist.reduce_scatter_tensor(part, own, async_op=async_op),
        ]
        for work in works:
            finish(work)
        assert_same([total, short], [sum(everyones), sum(everyones)[:30_000]])
        assert_same([firsts, whole], [everyones[0], torch.cat(everyones)])
        assert_same(part, sum(everyones).chunk(size)[rank])
    assert calls_so_far() == 10


@pytest.mark.parametrize(
    ("device", "transport"),
    [
        ("cpu", "auto"),
        *(pytest.param("gpu", name, marks=pytest.mark.gpu) for name in ("peer", "pinned")),
    ],
)
def test_large_calls(job, device, transport):
    job(3).run(in_group, large_calls, device, options={"transport": transport})


def replays(place):
    tensors = [torch.ones(count, device=place) for count in (8, 1 << 20)]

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
def test_calls_can_be_captured(job):
    job(2).run(in_group, replays, "gpu")


def between_nodes(device, way, async_op):
    for calls in (reductions, movements):
        with on_nodes("aab"), default_group(device, way) as place:
            assert allreduce.torch.pipeline().explain(torch.ones(1)).path == "mpi"
            calls(place, async_op)
    with on_nodes("abc"), default_group(device, way) as place:
        # Rounded at each hop, these would give 256. There are several chunks of them.
        tensor = torch.full([3_000_001], [256, 1, 1][world().rank], dtype=torch.bfloat16)
        tensor = tensor.to(place)
        finish(dist.all_reduce(tensor, async_op=async_op))
        assert tensor.eq(258).all()


@pytest.mark.parametrize(("way", "async_op"), [("store", False), ("store", True), ("mpi", True)])
def test_between_nodes(job, device, way, async_op):
    job(3).run(between_nodes, device, way, async_op)


def objects(place):
    rank, size = dist.get_rank(), dist.get_world_size()
    everyones = [{"rank": each, "text": "é" * each} for each in range(size)]
    gathered = [None] * size
    dist.all_gather_object(gathered, everyones[rank])
    assert gathered == everyones
    told = [everyones[rank], rank]
    dist.broadcast_object_list(told, 2, device=place)
    assert told == [everyones[2], 2]
    gathered = [None] * size if rank == 1 else None
    dist.gather_object(everyones[rank], gathered, 1)
    assert gathered == (everyones if rank == 1 else None)
    own = [None]
    dist.scatter_object_list(own, everyones if rank == 0 else None)
    assert own == [everyones[rank]]


def test_the_object_collectives(job, device):
    options = {"transport": "peer"} if device == "gpu" else {}  # It must leave CPU tensors be.
    job(3).run(in_group, objects, device, options=options)


def handed_over(place, async_op):
    rank, size = dist.get_rank(), dist.get_world_size()
    tensor = of_rank(rank).to(place)
    finish(dist.all_reduce(tensor, Op.PRODUCT, async_op=async_op))
    assert_same(tensor, torch.stack(of_all()).prod(0))
    small = of_rank(rank, dtype=torch.int8).to(place)
    finish(dist.all_reduce(small, async_op=async_op))
    assert_same(small, sum(of_all(dtype=torch.int8)))
    finish(dist.reduce(small, 0, Op.MAX, async_op=async_op))
    part = torch.empty(2, dtype=torch.int8, device=place)
    finish(
        dist.reduce_scatter_tensor(
            part, of_rank(rank, dtype=torch.int8).to(place), async_op=async_op
        )
    )
    assert_same(part, sum(of_all(dtype=torch.int8)).chunk(size)[rank])

    own, expected = of_rank(rank).to(place), [each.chunk(size)[rank] for each in of_all()]
    output = torch.empty_like(own)
    finish(dist.all_to_all_single(output, own, async_op=async_op))
    assert_same(output, torch.cat(expected))
    outputs = list(torch.zeros_like(own).chunk(size))
    finish(dist.all_to_all(outputs, list(own.chunk(size)), async_op=async_op))
    assert_same(outputs, expected)

    gathered = [torch.empty_like(own) for _ in range(size)] if rank == 0 else None
    finish(dist.gather(own, gathered, async_op=async_op))
    finish(dist.scatter(output, gathered and gathered[::-1], async_op=async_op))
    assert_same(output, of_rank(size - 1 - rank))

    if rank == 0:
        dist.send(own, 2)
    elif rank == 2:
        dist.recv(output, 0)
        assert_same(output, of_rank(0))
    # Each begins with a send that is too large for any buffer.
    sent, received = (torch.full([1 << 22], rank, device=place) for _ in range(2))
    ring = [
        dist.P2POp(dist.isend, sent, (rank + 1) % size),
        dist.P2POp(dist.irecv, received, (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert received.eq((rank - 1) % size).all()
    assert calls_so_far() == 0
    dist.all_reduce(own)
    assert_same(own, sum(of_all()))


@both_forms
def test_the_rest_is_handed_to_pytorch(job, device, async_op):
    job(3).run(in_group, handed_over, device, async_op, way="mpi" if async_op else "store")


def from_anyone(place):
    tensor = of_rank(dist.get_rank())
    if dist.get_rank() == 0:
        assert dist.recv(tensor) == 2
        assert_same(tensor, of_rank(2))
    elif dist.get_rank() == 2:
        dist.send(tensor, 0)
    dist.barrier()


def test_a_receive_from_any_rank(job):
    job(3).run(in_group, from_anyone, "cpu")


def lower_interfaces(place):
    from torch.distributed import _functional_collectives as functional

    group, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    own, total = of_rank(rank).to(place), sum(of_all())
    pending = functional.all_reduce(own, "sum", group)
    dist.all_reduce(pending)
    assert_same(pending.wait(), total * size)
    assert_same(functional.all_gather_tensor(own, 0, group).wait(), torch.cat(of_all()))
    scattered = functional.reduce_scatter_tensor(own, "sum", 0, group).wait()
    assert_same(scattered, total.chunk(size)[rank])

    for device in (None, place):
        tensors = [own.clone(), own.long()]
        with dist._coalescing_manager(group, device, async_ops=True) as batch:
            for tensor in tensors:
                dist.all_reduce(tensor)
        batch.wait()
        assert_same(tensors, [total, total.long()])

    tensor = own.clone()
    group.broadcast(tensor, root=1).wait()
    group.allreduce([tensor], Op.MAX).wait()
    assert_same(group.allreduce(tensor).get_future().wait(), [of_rank(1) * size])
    group.barrier().wait()
    assert (dist.get_backend(), group.name()) == ("allreduce", "allreduce")


def test_functional_collectives_batches_and_the_groups_own_methods(job, device):
    job(3).run(in_group, lower_interfaces, device)


def subgroups(place):
    rank = dist.get_rank()
    groups = {ranks: dist.new_group(ranks) for ranks in [(0, 2), (1, 2), (1,)]}
    for ranks, group in groups.items():
        if rank not in ranks:
            with pytest.raises(ValueError, match="no member"):
                allreduce.torch.pipeline(group)
            continue
        pipe = allreduce.torch.pipeline(group)
        assert (pipe.rank, pipe.size) == (ranks.index(rank), len(ranks))
        assert pipe.device == allreduce.torch.pipeline().device
        with pytest.raises(ValueError, match="reproducible"):  # The default group's option.
            pipe.explain(torch.ones(1), path="ring")
        tensor = of_rank(rank).to(place)
        dist.all_reduce(tensor, group=group)
        assert_same(tensor, sum(map(of_rank, ranks)))
        tensor = of_rank(rank).to(place)
        dist.broadcast(tensor, ranks[-1], group)
        assert_same(tensor, of_rank(ranks[-1]))
        dist.destroy_process_group(group)
        assert "closed" in repr(pipe)
    if rank != 1:
        dist.barrier(dist.new_group([0, 2], use_local_synchronization=True))
    dist.barrier()


@pytest.mark.parametrize("way", ["store", "mpi"])
def test_new_groups(job, device, way):
    job(3).run(in_group, subgroups, device, way=way, options={"reproducible": True})


def hold_up(place):
    """Keep rank 1 from making its next call until rank 0 says so, or for some time on the GPU."""
    if place.type == "cuda" and dist.get_rank() == 1:
        torch.cuda._sleep(1_000_000_000)
    elif dist.get_rank() == 1:
        world().recv(source=0)


def let_go(place):
    if place.type == "cpu" and dist.get_rank() == 0:
        world().send(None, 1)


def in_the_background(place):
    tensor = torch.ones(1 << 18, device=place)
    for _ in range(2):  # Loading a kernel would wait for the GPU.
        dist.all_reduce(tensor.clone(), async_op=True).wait()
        torch.full_like(tensor, 7).eq(7).all().item()
    dist.barrier()
    hold_up(place)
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
    let_go(place)
    assert doubled.wait().eq(4).all()
    dist.barrier()
    assert work.is_completed()
    assert work.result()[0].eq(2).all()
    assert all(other.eq(7).all() for other in others)


def test_async_calls_run_beside_the_caller_and_keep_their_tensors(job, device):
    job(2).run(in_group, in_the_background, device)


def late_barrier(place):
    hold_up(place)
    dist.all_reduce(torch.ones(1), async_op=True)
    work = dist.barrier(async_op=True)
    assert dist.get_rank() == 1 or not work.is_completed()
    let_go(place)
    work.wait()


def test_an_async_barrier(job):
    job(2).run(in_group, late_barrier, "cpu")


def unawaited(place):
    rank, size = dist.get_rank(), dist.get_world_size()
    own, product = of_rank(rank).to(place), of_rank(rank).to(place)
    outputs = [torch.zeros_like(own) for _ in range(size)]
    if place.type == "cpu":
        hold_up(place)
    dist.all_gather(outputs, own, async_op=True)
    dist.all_reduce(product, Op.PRODUCT, async_op=True)
    let_go(place)
    dist.barrier()
    assert_same([*outputs, product], [*of_all(), torch.stack(of_all()).prod(0)])


def test_a_barrier_ends_the_calls_that_nobody_waits_for(job, device):
    job(2).run(in_group, unawaited, device)


def mixed_backends(place):
    """The ranks make their CPU calls and the others in opposite orders."""
    rank, tensor = dist.get_rank(), of_rank(dist.get_rank())
    sparse = torch.eye(2).to_sparse()
    if rank == 0:
        work = dist.all_reduce(sparse, async_op=True)
    dist.barrier()
    if rank == 1:
        work = dist.all_reduce(sparse, async_op=True)
    work.wait()
    assert_same(sparse.to_dense(), 2 * torch.eye(2))
    whole = torch.empty(12)
    dist.all_gather_into_tensor(whole, tensor)
    assert_same(whole, torch.cat(of_all()))
    tensor = tensor.to(place)
    dist.all_reduce(tensor)
    assert_same(tensor, sum(of_all()))
    assert calls_so_far() == (place.type == "cuda")


def test_a_device_keeps_the_backend_that_is_named_for_it(job, device):
    job(2).run(in_group, mixed_backends, device, backend="cuda:allreduce,cpu:gloo")


def calls_in_callbacks(place):
    def reduce_again(done):
        longer = done.value()[0].repeat(2)
        return dist.all_reduce(longer, async_op=True).get_future().wait()[0]

    futures = []
    for count in range(1, 20):
        time.sleep(0.002 * (count % 2 == dist.get_rank()))
        work = dist.all_reduce(torch.ones(count, device=place), async_op=True)
        futures.append(work.get_future().then(reduce_again))
    for count, future in enumerate(futures, 1):
        assert future.wait().tolist() == [4] * 2 * count

    time.sleep(0.05 * dist.get_rank())
    first, second = (
        dist.all_reduce(torch.ones(1, device=place), async_op=True).get_future() for _ in range(2)
    )
    assert first.then(lambda _: second.wait()[0] + 1).wait() == 3


def test_callbacks_make_their_calls_in_one_order_on_all_ranks(job, device):
    job(2).run(in_group, calls_in_callbacks, device)


def bad_calls(place):
    def ones(*shape, **keywords):
        return torch.ones(*shape, **{"device": place} | keywords)

    sparse, meta = ones(2, 2).to_sparse(), ones(2, device="meta")
    cases = [
        ("sparse", dist.all_reduce, sparse),
        ("sparse", dist.broadcast, sparse, 0),
        ("sparse", dist.all_gather, [sparse, sparse], sparse),
        ("meta", dist.all_reduce, meta),
        ("meta", dist.all_to_all_single, meta, meta),
        ("on meta", dist.all_gather, [meta, meta], ones(2)),
        ("overlap in memory", dist.all_reduce, ones(1).expand(3)),
        ("each of 2 ranks, but has 3", dist.all_gather, list(ones(3, 2)), ones(2)),
        ("each of 2 ranks, but has 1", dist.reduce_scatter, ones(2), [ones(2)]),
        ("3 inputs and 2 outputs", dist.all_to_all, list(ones(2, 2)), list(ones(3, 2))),
        ("has 3 elements, but .* has 2", dist.all_gather, list(ones(2, 3)), ones(2)),
        ("2 x 2 elements.* has 5", dist.all_gather_into_tensor, ones(5), ones(2)),
        ("2 x 2 elements.* has 5", dist.reduce_scatter_tensor, ones(2), ones(5)),
        ("int8.*uint8", dist.all_gather_into_tensor, ones(4).char(), ones(2).byte()),
    ]
    for async_op in (False, True):
        for cause, call, *arguments in cases:
            with pytest.raises(ValueError, match=cause) as caught:
                call(*arguments, async_op=async_op)
            assert isinstance(caught.value, RuntimeError), "as Gloo's users expect"
    tensor = ones(3)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [2] * 3


def test_bad_input_names_its_cause_and_the_group_goes_on(job, device):
    job(2).run(in_group, bad_calls, device)


def on_another_device(place):
    with pytest.raises(ValueError, match="is on cuda:0, but the group is on the CPU"):
        dist.all_reduce(torch.ones(1, device="cuda:0"))


def bound_to_a_device():
    place = torch.device("cuda", (world().rank + 1) % torch.cuda.device_count())
    with default_group("gpu", device_id=place):
        from torch.distributed.device_mesh import init_device_mesh

        mesh = init_device_mesh("cuda", (1, 2))
        for group in (None, mesh.get_group(1)):
            assert allreduce.torch.pipeline(group).device == place.index
            tensor = torch.ones(1, device=place)
            dist.all_reduce(tensor, group=group)
            assert tensor.item() == 2
        dist.barrier()


@pytest.mark.gpu
def test_the_choice_of_device(job):
    job(2).run(in_group, on_another_device, "cpu")
    job(2).run(bound_to_a_device)


def options_and_timeouts():
    def options(**keywords):
        with default_group("cpu", **keywords):
            return parts_of(allreduce.torch.pipeline()).options

    assert options(timeout=None).timeout == dist.default_pg_timeout.total_seconds()
    with mock.patch.dict(os.environ, ALLREDUCE_TIMEOUT="70", ALLREDUCE_PATH="ring"):
        assert (options(timeout=None).timeout, options().path) == (70, "ring")
        assert options(timeout=timedelta(seconds=80)).timeout == 80
        assert options(options={"timeout": 90, "path": "oneshot"}).timeout == 90
    with pytest.raises(TypeError, match="no option 'wire'"):
        options(options={"wire": "bf16"})
    with pytest.raises(ValueError, match="path must be one of"):
        options(options={"path": "tree"})
    with pytest.raises(TypeError, match="pg_options must be a dict"):
        dist.init_process_group("allreduce", pg_options="ring")
    with pytest.raises(ValueError, match="world_size is given as 7, but MPI has 2"):
        dist.init_process_group("allreduce", world_size=7)
    with default_group("cpu", "mpi"):
        assert allreduce.torch.pipeline().allreduce(np.ones(1)) == 2
        told = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
        assert told == [str(world().rank)] * 2 + ["2"]


def test_options_come_from_arguments_and_the_environment(job):
    job(2).run(options_and_timeouts)


def listeners():
    """The addresses on which this process listens for TCP."""
    found = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        if not descriptor.is_socket():
            continue
        with socket.fromfd(int(descriptor.name), socket.AF_INET6, socket.SOCK_STREAM) as link:
            is_tcp = link.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP
            if is_tcp and link.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                found.add(link.getsockname()[:2])
    return found


def open_and_destroy():
    def cycle():
        with default_group("cpu", "mpi"):
            dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
            return weakref.ref(allreduce.torch.pipeline()), listeners() - mpis

    def held():
        return len(open_files()), len(list(Path("/proc/self/task").iterdir()))

    gc.collect()
    mpis = listeners()
    cycle()
    gc.collect()
    before = held()
    with mock.patch.dict(os.environ):
        del os.environ["GLOO_SOCKET_IFNAME"]
        for _ in range(3):
            pipe, ports = cycle()
            assert {address for address, _ in ports} == {"127.0.0.1"}
    gc.collect()
    assert pipe() is None
    assert held() == before, (held(), before)


def test_a_group_listens_only_on_loopback_and_leaves_nothing(job):
    job(2).run(open_and_destroy)


def store_between_nodes():
    with (
        mock.patch.object(rendezvous, "_mpi_store", None),
        mock.patch.object(rendezvous, "node_name", return_value=str(world().rank)),
        mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"),
        default_group("cpu", "mpi") as place,
    ):
        assert isinstance(rendezvous._mpi_store, dist.TCPStore)
        objects(place)
        dist.barrier()


def test_mpirun_on_several_nodes_starts_a_store(job):
    job(3).run(store_between_nodes)
