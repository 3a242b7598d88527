"""DDP and FSDP2 keep their buffers in symmetric memory when asked, and train to the same bits."""

import copy

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from support.faults import on_nodes
from support.torch_groups import assert_same, default_group, in_group
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP  # noqa: N817

import allreduce.torch
from allreduce.comm.communicator import Communicator
from allreduce.torch import use_symmetric_memory
from allreduce.torch.buffers import COLLECTIVE_REQUESTS

pytestmark = pytest.mark.usefixtures("with_torch")

WIDTH = 601  # Large enough for a direct kernel, and odd.


def allocations(device):
    comm = Communicator.of(allreduce.torch.pipeline())
    heap = comm.transports.heap_for(device.type == "cuda")
    return [buffer for each in heap._allocations if (buffer := each.buffer())]


def is_symmetric(tensor):
    start = tensor.data_ptr()
    return any(0 <= start - each.address < each.nbytes for each in allocations(tensor.device))


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))).to(device)


def train(model, device, steps=4):
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, WIDTH, device=device)).square().mean().backward()
        optimizer.step()


def ddp_buckets(device, keywords):
    plain, ours = (
        DDP(network(device), gradient_as_bucket_view=True, bucket_cap_mb=2, **keywords)
        for _ in range(2)
    )
    use_symmetric_memory(ours)
    for model in (plain, ours):
        train(model, device)
    assert_same(list(ours.parameters()), list(plain.parameters()))
    assert all(is_symmetric(each.grad) for each in ours.parameters())
    assert not any(is_symmetric(each.grad) for each in plain.parameters())
    assert len(allocations(device)) == 1
    assert_same(list(copy.deepcopy(ours).parameters()), list(plain.parameters()))


@pytest.mark.smoke
@pytest.mark.parametrize("keywords", [{}, {"static_graph": True, "find_unused_parameters": True}])
def test_ddps_buckets(job, device, keywords):
    job(3).run(in_group, ddp_buckets, device, keywords)


def uneven_inputs(device):
    plain, ours = DDP(network(device)), DDP(network(device))
    use_symmetric_memory(ours)
    for model in (plain, ours):
        with model.join(divide_by_initial_world_size=False):
            train(model, device, steps=1 + 2 * dist.get_rank())
    assert_same(list(ours.parameters()), list(plain.parameters()))
    assert len(allocations(device)) == 1


def test_a_rank_that_has_joined_takes_part_in_the_allocation(job, device):
    job(2).run(in_group, uneven_inputs, device)


def fsdp_buffers(device):
    plain, ours = network(device), network(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for model in (plain, ours):
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    use_symmetric_memory(ours)
    train(plain, device)

    wholes, run = [], dist.group.WORLD._run_if_warm

    def note_whole(opts, call, tensors, *others):
        wholes.append(is_symmetric(tensors[-1]))
        return run(opts, call, tensors, *others)

    dist.group.WORLD._run_if_warm = note_whole
    train(ours, device)
    assert wholes == [True] * 4 * 12  # A step has two allgathers and a reduce-scatter a layer.
    assert len(allocations(device)) <= 3 * COLLECTIVE_REQUESTS
    for one, other in zip(ours.parameters(), plain.parameters(), strict=True):
        assert_same(one.to_local(), other.to_local())


@pytest.mark.smoke
def test_fsdp2s_buffers(job, device):
    job(3).run(in_group, fsdp_buffers, device)


def ranks_that_keep_buffers(device):
    backend, kept = dist.group.WORLD._get_backend(device), []
    assert backend.supports_tensor_alloc(device)
    for step in range(2 * COLLECTIVE_REQUESTS):
        tensor = backend.allocate_tensor(1 << 18, dtype=torch.float32, device=device)
        assert is_symmetric(tensor) == (step < COLLECTIVE_REQUESTS or dist.get_rank() > 0)
        dist.all_reduce(tensor.fill_(step))
        if dist.get_rank() == 0:
            kept.append(tensor[-1:])
        del tensor
    assert [each.item() for each in kept] == [2 * step for step in range(len(kept))]


def test_a_buffer_is_not_lent_again_while_a_view_of_it_lives(job, device):
    job(2).run(in_group, ranks_that_keep_buffers, device)


def refusals(device):
    with pytest.raises(ValueError, match="neither DistributedDataParallel nor fully_shard"):
        use_symmetric_memory(network(device))
    with pytest.raises(ValueError, match="never with find_unused_parameters"):
        use_symmetric_memory(DDP(network(device), find_unused_parameters=True))
    train(model := DDP(network(device)), device)
    with pytest.raises(ValueError, match="only before its second step"):
        use_symmetric_memory(model)


def test_a_model_whose_buffers_cannot_move_is_refused(job):
    job(2).run(in_group, refusals, "cpu")


def between_nodes():
    with on_nodes("ab"), default_group("cpu") as device:
        assert not dist.group.WORLD._get_backend(device).supports_tensor_alloc(device)
        use_symmetric_memory(model := DDP(network(device)))
        train(model, device)


def test_between_nodes_the_buffers_stay_where_they_are(job):
    job(2).run(between_nodes)
