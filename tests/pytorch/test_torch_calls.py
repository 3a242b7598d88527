"""What programs call in `torch.distributed`, on our backend."""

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
)

import allreduce
import allreduce.torch

Op = dist.ReduceOp
OURS = [torch.float32, torch.bfloat16, torch.int64]
RARE = [torch.bool, torch.int8, torch.int16, torch.complex64]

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
    finish(dist.barrier(async_op=async_op))
    assert calls_so_far() == 3 * len(OURS + RARE)


@both_forms
@pytest.mark.parametrize("bootstrap", ["store", "mpi"])
@pytest.mark.parametrize("calls", [reductions, movements])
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
    for calls in (reductions, movements):
        with on_nodes("aab"), default_group(device, bootstrap) as torch_device:
            assert allreduce.torch.pipeline().explain(torch.ones(1)).path == "mpi"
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


def fallback(device, async_op):
    rank, size = dist.get_rank(), dist.get_world_size()
    tensor = of_rank(rank).to(device)
    finish(dist.all_reduce(tensor, Op.PRODUCT, async_op=async_op))
    assert_same(tensor, torch.stack(of_all()).prod(0))
    small = of_rank(rank, dtype=torch.int8).to(device)
    finish(dist.all_reduce(small, async_op=async_op))
    assert_same(small, sum(of_all(dtype=torch.int8)))
    finish(dist.reduce(small, 0, Op.MAX, async_op=async_op))
    part = torch.empty(2, dtype=torch.int8, device=device)
    finish(
        dist.reduce_scatter_tensor(
            part, of_rank(rank, dtype=torch.int8).to(device), async_op=async_op
        )
    )
    assert_same(part, sum(of_all(dtype=torch.int8)).chunk(size)[rank])

    own, expected = of_rank(rank).to(device), [each.chunk(size)[rank] for each in of_all()]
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


@both_forms
def test_the_rest_goes_to_the_fallback_backend(job, device, async_op):
    job(3).run(in_group, fallback, device, async_op, bootstrap="mpi" if async_op else "store")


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
    group.barrier().wait()
    assert (dist.get_backend(), group.name()) == ("allreduce", "allreduce")


def test_functional_collectives_batches_and_the_groups_own_methods(job, device):
    job(3).run(in_group, lower_interfaces, device)


def bad_calls(device):
    def ones(*shape, **keywords):
        return torch.ones(*shape, **{"device": device} | keywords)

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
