"""What programs call in `torch.distributed`, on our backend."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from support.faults import on_nodes
from support.ranks import world
from support.torch_groups import (
    assert_same,
    calls_so_far,
    default_group,
    finish,
    in_group,
    of_all,
    of_rank,
    premul,
)

import allreduce
import allreduce.torch

Op = dist.ReduceOp
OURS = [torch.float32, torch.bfloat16, torch.int64]
# The last is one that a pipeline can only move.
RARE = [torch.bool, torch.int8, torch.int16, torch.complex64, torch.float8_e5m2fnuz]

pytestmark = pytest.mark.usefixtures("with_torch")
both_forms = pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])


def reductions(device, async_op):
    rank, size = dist.get_rank(), dist.get_world_size()
    ways = {Op.SUM: torch.sum, Op.MIN: torch.amin, Op.MAX: torch.amax}
    for dtype in OURS:
        for op, reduce in ways.items():
            tensor = of_rank(rank, dtype=dtype).to(device)
            finish(dist.all_reduce(tensor, op, async_op=async_op))
            assert_same(tensor, reduce(torch.stack(of_all(dtype=dtype)), 0))
    total = sum(of_all())
    mean = of_rank(rank).to(device).requires_grad_()
    finish(dist.all_reduce(mean, Op.AVG, async_op=async_op))
    assert_same(mean.detach(), total / size)

    turned = of_rank(rank, (3, 2)).to(device).T
    finish(dist.all_reduce(turned, async_op=async_op))
    assert_same(turned, sum(of_all((3, 2))).T)

    tensor = of_rank(rank).to(device)
    finish(dist.reduce(tensor, size - 1, async_op=async_op))
    assert_same(tensor, total if rank == size - 1 else of_rank(rank))

    whole, part = of_rank(rank, (size, 4)).to(device), torch.empty(4, device=device)
    finish(dist.reduce_scatter_tensor(part, whole.flatten(), async_op=async_op))
    assert_same(part, sum(of_all((size, 4)))[rank])
    finish(dist.reduce_scatter(part, list(whole), Op.AVG, async_op=async_op))
    assert_same(part, sum(of_all((size, 4)))[rank] / size)
    assert_same(whole, of_rank(rank, (size, 4)))
    assert calls_so_far() == len(OURS) * len(ways) + 5


def movements(device, async_op):
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype in OURS + RARE:
        everyones = [(each - 2).to(dtype) for each in of_all((2, 3))]
        own = everyones[rank].to(device)
        tensor = own.clone()
        finish(dist.broadcast(tensor, 1, async_op=async_op))
        assert_same(tensor, everyones[1])

        outputs = [torch.zeros(3, 2, dtype=dtype, device=device).T for _ in range(size)]
        finish(dist.all_gather(outputs, own, async_op=async_op))
        assert_same(outputs, everyones)

        output = torch.zeros(size * 2, 3, dtype=dtype, device=device)
        finish(dist.all_gather_into_tensor(output, own, async_op=async_op))
        assert_same(output, torch.cat(everyones))

        gathered = [torch.zeros_like(own) for _ in range(size)] if rank == 1 else None
        finish(dist.gather(own, gathered, 1, async_op=async_op))
        assert_same(gathered, everyones if rank == 1 else None)
        finish(dist.scatter(tensor, gathered and gathered[::-1], 1, async_op=async_op))
        assert_same(tensor, everyones[size - 1 - rank])

        sent = torch.cat(everyones[rank:] + everyones[:rank]).to(device)
        expected = everyones[rank:] + everyones[:rank]  # Rank i sends j the tensor of i + j.
        finish(dist.all_to_all_single(output, sent, async_op=async_op))
        assert_same(output, torch.cat(expected))
        finish(dist.all_to_all(outputs, list(sent.chunk(size)), async_op=async_op))
        assert_same(outputs, expected)
    finish(dist.barrier(async_op=async_op))
    assert calls_so_far() == 7 * len(OURS + RARE)


def unequal_parts(device, async_op):
    rank, counts = dist.get_rank(), [2, 0, 3]
    parts = list(of_rank(0, (5, 2)).split(counts))
    own, outputs = parts[rank].to(device), [torch.zeros_like(each, device=device) for each in parts]
    finish(dist.all_gather(outputs, own, async_op=async_op))
    assert_same(outputs, parts)

    lists = [[torch.zeros_like(each), torch.zeros(1, device=device)] for each in outputs]
    future = dist.all_gather_coalesced(lists, [own, own.new_full([1], rank)], async_op=async_op)
    assert future is None or len(future.wait()) == 6
    assert_same(lists, [[each, torch.tensor([index * 1.0])] for index, each in enumerate(parts)])

    gathered = [torch.zeros_like(each) for each in outputs] if rank == 2 else None
    finish(dist.gather(own, gathered, 2, async_op=async_op))
    finish(dist.scatter(output := torch.zeros_like(own), gathered, 2, async_op=async_op))
    assert_same(output, parts[rank])

    inputs = list(of_rank(rank, (5, 2)).to(device).split(counts))
    finish(dist.reduce_scatter(output, inputs, async_op=async_op))
    assert_same(output, sum(of_all((5, 2))).split(counts)[rank])

    expected = [each.split(counts)[rank] for each in of_all((5, 2))]
    outputs = [torch.zeros_like(own) for _ in counts]
    finish(dist.all_to_all(outputs, inputs, async_op=async_op))
    assert_same(outputs, expected)
    # PyTorch's own backends take any sequence of integers for the splits.
    for kind in (list, tuple, np.array, torch.tensor):
        output, splits = own.new_zeros(3 * len(own), 2), (kind([len(own)] * 3), kind(counts))
        finish(dist.all_to_all_single(output, torch.cat(inputs), *splits, async_op=async_op))
        assert_same(output, torch.cat(expected))
    assert calls_so_far() == 10


def shared_memory(device, async_op):
    rank, size = dist.get_rank(), dist.get_world_size()
    expected = torch.cat([each.chunk(size)[rank] for each in of_all()])
    for _ in range(2):
        tensor = of_rank(rank).to(device)
        finish(dist.all_to_all_single(tensor, tensor, async_op=async_op))
        assert_same(tensor, expected)
        parts = list((tensor := of_rank(rank).to(device)).chunk(size))
        finish(dist.all_to_all(parts, parts, async_op=async_op))
        assert_same(tensor, expected)

        tensor = of_rank(rank).to(device)
        again = tensor if rank else tensor.clone()
        future = dist.all_reduce_coalesced([tensor, again, tensor[1:3]], async_op=async_op)
        assert future is None or len(future.wait()) == 3
        assert_same([tensor, again], [sum(of_all())] * 2)


@both_forms
@pytest.mark.parametrize("bootstrap", ["store", "mpi"])
@pytest.mark.parametrize("calls", [reductions, movements, unequal_parts, shared_memory])
@pytest.mark.smoke
def test_our_collectives(job, device, calls, bootstrap, async_op):
    job(3).run(in_group, calls, device, async_op, bootstrap=bootstrap)


def large_calls(device):
    """On a GPU each follows an entry barrier, which is no call of its own."""
    rank, size, count = dist.get_rank(), dist.get_world_size(), 600_003
    everyones = of_all([count])
    own = everyones[rank].to(device)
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


def between_nodes(device, bootstrap, async_op):
    for calls in (reductions, movements, unequal_parts):
        with on_nodes("aab"), default_group(device, bootstrap) as torch_device:
            assert allreduce.torch.pipeline().explain(torch.ones(1)).path == "hierarchical"
            calls(torch_device, async_op)
    with on_nodes("abc"), default_group(device, bootstrap) as torch_device:
        # Rounded at each hop, these would give 256. There are several chunks of them.
        tensor = torch.full([3_000_001], [256, 1, 1][world().rank], dtype=torch.bfloat16)
        tensor = tensor.to(torch_device)
        finish(dist.all_reduce(tensor, async_op=async_op))
        assert tensor.eq(258).all()


@pytest.mark.parametrize(
    ("bootstrap", "async_op"), [("store", False), ("store", True), ("mpi", True)]
)
def test_between_nodes(job, device, bootstrap, async_op):
    job(3).run(between_nodes, device, bootstrap, async_op)


def objects(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    everyones = [{"rank": each, "text": "é" * each} for each in range(size)]
    gathered = [None] * size
    dist.all_gather_object(gathered, everyones[rank])
    assert gathered == everyones
    told = [everyones[rank], rank]
    dist.broadcast_object_list(told, 2, device=device)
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


def sends(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    own, output = of_rank(rank).to(device), torch.empty(6, device=device)
    if rank == 0:
        dist.send(own, 2)
    elif rank == 2:
        dist.recv(output, 0)
        assert_same(output, of_rank(0))
    # Each begins with a send that is too large for any buffer.
    sent, received = (torch.full([1 << 22], rank, device=device) for _ in range(2))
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


@pytest.mark.parametrize("bootstrap", ["store", "mpi"])
def test_sends_go_to_the_fallback_backend(job, device, bootstrap):
    job(3).run(in_group, sends, device, bootstrap=bootstrap)


def from_anyone(device):
    tensor = of_rank(dist.get_rank())
    if dist.get_rank() == 0:
        assert dist.recv(tensor) == 2
        assert_same(tensor, of_rank(2))
    elif dist.get_rank() == 2:
        dist.send(tensor, 0)
    dist.barrier()


def test_a_receive_from_any_rank(job):
    job(3).run(in_group, from_anyone, "cpu")


def lower_interfaces(torch_device):
    from torch.distributed import _functional_collectives as functional

    group, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    own, total = of_rank(rank).to(torch_device), sum(of_all())
    pending = functional.all_reduce(own, "sum", group)
    dist.all_reduce(pending)
    assert_same(pending.wait(), total * size)
    assert_same(functional.all_gather_tensor(own, 0, group).wait(), torch.cat(of_all()))
    scattered = functional.reduce_scatter_tensor(own, "sum", 0, group).wait()
    assert_same(scattered, total.chunk(size)[rank])
    before, splits = calls_so_far(), ([rank + 1] * size, [1, 2, 3])
    exchanged = functional.all_to_all_single(own, *splits, group).wait()
    assert_same(exchanged, torch.cat([each.split([1, 2, 3])[rank] for each in of_all()]))
    assert_same(functional.all_reduce(own.long(), "avg", group).wait(), total.long() // size)
    ops, whole = torch.ops._c10d_functional, own.new_empty(size * 6)
    ops.all_gather_into_tensor_out(own, size, group.group_name, out=whole)  # Inductor emits it.
    assert_same(ops.wait_tensor(whole), torch.cat(of_all()))
    assert calls_so_far() == before + 3

    for device in (None, torch_device):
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
    gathered = list(own.new_zeros(size, 6))
    group.gather(gathered if rank == 1 else [], own, root=1).wait()
    group.scatter(tensor, gathered[::-1] if rank == 1 else [], 1).wait()
    group.alltoall_base(tensor, tensor, [], []).wait()
    assert_same(tensor, torch.cat([each.chunk(size)[rank] for each in of_all()[::-1]]))
    group.barrier().wait()
    assert (dist.get_backend(), group.name()) == ("allreduce", "allreduce")


def test_functional_collectives_batches_and_the_groups_own_methods(job, device):
    job(3).run(in_group, lower_interfaces, device)


def bad_calls(device):
    def ones(*shape, **keywords):
        return torch.ones(*shape, **{"device": device} | keywords)

    sparse, meta = ones(2, 2).to_sparse(), ones(2, device="meta")
    cases = [
        ("sparse", dist.all_reduce, sparse, Op.MAX),
        ("sparse", dist.reduce, sparse, 0),
        ("sparse", dist.all_reduce_coalesced, [sparse]),
        ("sparse", dist.all_to_all_single, sparse, sparse),
        ("sparse", dist.broadcast, sparse, 0),
        ("sparse", dist.all_gather, [sparse, sparse], sparse),
        ("on meta", dist.all_gather, [meta, meta], ones(2)),
        ("overlap in memory", dist.all_reduce, ones(1).expand(3)),
        ("each of 2 ranks, but has 3", dist.all_gather, list(ones(3, 2)), ones(2)),
        ("each of 2 ranks, but has 1", dist.reduce_scatter, ones(2), [ones(2)]),
        ("3 inputs and 2 outputs", dist.all_to_all, list(ones(2, 2)), list(ones(3, 2))),
        ("has 3 elements, but .* has 2", dist.all_gather, list(ones(2, 3)), ones(2)),
        ("2 x 2 elements.* has 5", dist.all_gather_into_tensor, ones(5), ones(2)),
        ("2 x 2 elements.* has 5", dist.reduce_scatter_tensor, ones(2), ones(5)),
        ("int8.*uint8", dist.all_gather_into_tensor, ones(4).char(), ones(2).byte()),
        (
            "2 x 2 elements.* has 5",
            dist.reduce_scatter_tensor,
            ones(2).int(),
            ones(5).int(),
            Op.AVG,
        ),
        ("'avg' needs .* not bool", dist.all_reduce, ones(2).bool(), Op.AVG),
        ("'xor' needs .* not float32", dist.all_reduce, ones(2), Op.BXOR),
        ("'min' needs .* not complex64", dist.reduce, ones(2).cfloat(), 0, Op.MIN),
        ("PREMUL_SUM needs .*int32", dist.all_reduce, ones(2).int(), premul(0.5)),
        ("overlap in memory", dist.all_gather, [ones(1).expand(2)] * 2, ones(2)),
        ("overlap in memory", dist.all_reduce, ones(1).int().expand(2), Op.AVG),
        ("negative", dist.all_to_all_single, ones(2), ones(2), [1, 1], [3, -1]),
        ("add up", dist.all_to_all_single, ones(2), ones(2), [1, 1], [2, 2]),
        ("integer", dist.all_to_all_single, ones(2), ones(2), [1, 1], [1.0, 1.0]),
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
