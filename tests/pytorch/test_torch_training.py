"""DDP and FSDP2 on our backend, and the hook on another, against one process on the whole batch."""

import contextlib

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from support.marks import slow_except
from support.ranks import world
from support.torch_groups import assert_same, in_group
from support.torch_models import (
    SMALL_BUCKETS,
    STEPS,
    Network,
    batch,
    gradients_of,
    loss_on,
    own_batch,
    train,
    weights_of,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP  # noqa: N817

import allreduce.torch

pytestmark = pytest.mark.usefixtures("with_torch")


def assert_close(actual, expected, tolerance=2e-6):
    torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance)


def assert_same_on_all_ranks(tensor):
    assert len(set(world().allgather(tensor.cpu().numpy().tobytes()))) == 1


def with_ddp(network, device):
    return DDP(network, **SMALL_BUCKETS)


def with_hook(network, device):
    model = DDP(network, gradient_as_bucket_view=True, **SMALL_BUCKETS)
    model.register_comm_hook(None, allreduce.torch.ddp_hook)
    return model


def with_fsdp(network, device, shape=None, **keywords):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    names = shape and ("replicas", "shards")
    mesh = init_device_mesh(device.type, shape or (dist.get_world_size(),), mesh_dim_names=names)
    for module in (network.layers[0], network.layers[2], network):
        fully_shard(module, mesh=mesh, **keywords)
    return network


def with_hybrid_fsdp(network, device):
    return with_fsdp(network, device, (dist.get_world_size(), 1))


def matches_one_process(device, wrap):
    gradients, losses, weights = train(wrap(Network(device), device), device, own_batch)
    dist.all_reduce(losses)
    expected = train(Network(device), device, batch)
    assert_close(gradients, expected[0])
    assert_close(losses / dist.get_world_size(), expected[1])
    assert_close(weights, expected[2], 1e-5)
    assert losses[-10:].mean() < losses[:10].mean() * 0.8
    assert_same_on_all_ranks(weights)


@pytest.mark.parametrize(("ranks", "bootstrap"), slow_except([(2, "mpi"), (3, "store")], 2))
@pytest.mark.parametrize("wrap", [with_ddp, with_fsdp, with_hybrid_fsdp])
def test_gradients_and_losses_match_one_process(job, device, wrap, ranks, bootstrap):
    job(ranks).run(in_group, matches_one_process, device, wrap, bootstrap=bootstrap)


def hooked(device):
    matches_one_process(device, with_hook)
    allreduce.torch.pipeline().synchronize()
    assert allreduce.torch.pipeline().stats().calls > STEPS


@pytest.mark.parametrize(("ranks", "bootstrap"), slow_except([(2, "store"), (3, "mpi")], 2))
def test_the_hook_on_a_gloo_group(job, device, ranks, bootstrap):
    job(ranks).run(in_group, hooked, device, bootstrap=bootstrap, backend="gloo")


def lossy_hooks(device):
    alone = Network(device)
    loss_on(alone, *batch(0, device)).backward()
    exact = torch.cat([each.flatten() for each in gradients_of(alone)])

    def gradients(state):
        model = DDP(Network(device))
        model.register_comm_hook(state, allreduce.torch.ddp_hook)
        loss_on(model, *own_batch(0, device)).backward()
        return torch.cat([each.flatten() for each in gradients_of(model)])

    for wire in ("bf16", "q8_0"):
        lossy = gradients({"wire": wire, "group": dist.group.WORLD})
        assert 1e-4 < (lossy - exact).norm() / exact.norm() < 2e-2
        assert_same_on_all_ranks(lossy)
    assert_close(gradients(dist.group.WORLD), exact)
    with pytest.raises(ValueError, match="wire must be one of"):
        gradients({"wire": "q2"})
    with pytest.raises(TypeError, match="no option 'wires'"):
        gradients({"wires": "bf16"})
    with pytest.raises(TypeError, match="feedback must be True or False, not str"):
        gradients({"wire": "q4", "feedback": "no"})
    with pytest.raises(ValueError, match="feedback needs a lossy wire"):
        gradients({"feedback": True})
    with pytest.raises(TypeError, match="must be a process group, not str"):
        gradients("bf16")


def test_the_hooks_options(job, device):
    job(2).run(in_group, lossy_hooks, device)


def with_q4(device, **buckets):
    network = Network(device)
    weight = network.layers[2].weight
    weight.data = weight.data.t().contiguous().t()  # Its gradient lies transposed in the bucket.
    model = DDP(network, **buckets)
    model.register_comm_hook({"wire": "q4"}, allreduce.torch.ddp_hook)
    return model


def carry_feedback(device):
    """The gradients that were delivered, and the feedback, add up to the exact ones."""
    alone, model = Network(device), with_q4(device, **SMALL_BUCKETS)
    delivered = {name: 0 for name, _ in alone.named_parameters()}
    for step in range(6):  # Each model's second step has new buckets.
        if step == 3:
            saved = allreduce.torch.feedback_state_dict(model)
            model = with_q4(device, bucket_cap_mb=0.0001)
            allreduce.torch.load_feedback_state_dict(model.module, saved)
        model.zero_grad()
        loss_on(model, *own_batch(step, device)).backward()
        loss_on(alone, *batch(step, device)).backward()
        for name, parameter in model.module.named_parameters():
            delivered[name] += parameter.grad
    feedback = allreduce.torch.feedback_state_dict(model)
    for name, parameter in alone.named_parameters():
        owed = sum(world().allgather(feedback[name])).to(device) / dist.get_world_size()
        assert owed.abs().max() > 1e-4
        assert_close(delivered[name] + owed, parameter.grad)

    for bad, cause in [("layers.9.bias", "no such parameter"), ("layers.0.bias", r"shape \[35\]")]:
        with pytest.raises(ValueError, match=cause):
            allreduce.torch.load_feedback_state_dict(model, {bad: torch.zeros(3)})
    for bad in ([feedback], {name: each.numpy() for name, each in feedback.items()}):
        with pytest.raises(TypeError, match="one rank's dict of tensors"):
            allreduce.torch.load_feedback_state_dict(model, bad)
    assert_same(allreduce.torch.feedback_state_dict(model), feedback)
    assert_same(allreduce.torch.feedback_state_dict(torch.compile(model)), feedback)


def test_the_hooks_feedback_survives_new_buckets_and_a_checkpoint(job, device):
    job(2).run(in_group, carry_feedback, device)


def clear_the_feedback_of_one_layer(device, index):
    """It shares its bucket with the other layers."""
    model = with_q4(device)
    for step in range(3):
        if step == 2:
            allreduce.torch.load_feedback_state_dict(model.module.layers[index], {})
            before = allreduce.torch.feedback_state_dict(model)
        model.zero_grad()
        loss_on(model, *own_batch(step, device)).backward()
    alone, after = Network(device), allreduce.torch.feedback_state_dict(model)
    loss_on(alone, *batch(2, device)).backward()
    for name, parameter in alone.named_parameters():
        assert before[name].any() != name.startswith(f"layers.{index}.")
        repaid = sum(world().allgather(before[name] - after[name])) / dist.get_world_size()
        assert_close(model.module.get_parameter(name).grad - repaid.to(device), parameter.grad)


@pytest.mark.parametrize("index", [0, 2])
def test_the_feedback_of_a_part_of_the_model_can_be_replaced(job, device, index):
    job(2).run(in_group, clear_the_feedback_of_one_layer, device, index)


def bits_with_buckets(device, megabytes):
    model = DDP(Network(device), bucket_cap_mb=megabytes)
    weights = train(model, device, own_batch, steps=10)[2]
    allreduce.torch.pipeline().synchronize()
    return weights.cpu().numpy().tobytes(), allreduce.torch.pipeline().stats().calls


def test_reproducible_runs_have_the_same_bits_whatever_the_buckets(job, device):
    runs = [
        job(3).run(in_group, bits_with_buckets, device, megabytes, options={"reproducible": True})
        for megabytes in (25, 0.002, 0.0001)
    ]
    assert len({bits for run in runs for bits, _ in run}) == 1
    assert len({run[0][1] for run in runs}) == 3, "the buckets must differ"


def buffers(device):
    network = Network(device)
    network.layers.insert(1, nn.BatchNorm1d(35, device=device))
    network.register_buffer("flags", torch.tensor([dist.get_rank() == 0, False], device=device))
    model = DDP(network)
    assert network.flags.tolist() == [True, False]
    train(model, device, own_batch, steps=3)
    firsts = world().bcast(network.layers[1].running_mean.cpu())
    assert dist.get_rank() == 0 or not torch.equal(network.layers[1].running_mean.cpu(), firsts)
    model.eval()(own_batch(0, device)[0])
    assert_same(network.layers[1].running_mean, firsts)
    assert network.layers[1].num_batches_tracked == 3


class Branching(Network):
    def __init__(self, device):
        super().__init__(device)
        self.rare, self.never = nn.Linear(5, 5, device=device), nn.Linear(5, 5, device=device)

    def forward(self, inputs, is_rare):
        outputs = super().forward(inputs)
        return self.rare(outputs) if is_rare else outputs


def unused_parameters(device):
    size = dist.get_world_size()
    model = DDP(Branching(device), find_unused_parameters=True, **SMALL_BUCKETS)
    alone = Branching(device)
    for step in range(3):
        loss_on(model, *own_batch(step, device), dist.get_rank() == step).backward()
        for rank in range(size):
            (loss_on(alone, *batch(step, device, rank, size), rank == step) / size).backward()
        assert_close(gradients_of(model), gradients_of(alone))
    assert model.module.never.weight.grad is None


def accumulation(device):
    model, alone = DDP(Network(device)), Network(device)
    pipe = allreduce.torch.pipeline()
    for step in range(3):
        pipe.synchronize()
        before = pipe.stats().calls
        with model.no_sync() if step < 2 else contextlib.nullcontext():
            loss_on(model, *own_batch(step, device)).backward()
        loss_on(alone, *batch(step, device)).backward()
        pipe.synchronize()
        assert (pipe.stats().calls > before) == (step == 2)
    assert_close(gradients_of(model), gradients_of(alone))


def uneven_inputs(device):
    """Rank r has 2 + r batches."""
    size = dist.get_world_size()
    model, alone = DDP(Network(device), **SMALL_BUCKETS), Network(device)
    optimizer = torch.optim.SGD([*model.parameters(), *alone.parameters()], lr=0.1)
    with model.join(divide_by_initial_world_size=False):
        for step in range(2 + dist.get_rank()):
            optimizer.zero_grad()
            loss_on(model, *own_batch(step, device)).backward()
            optimizer.step()
    for step in range(1 + size):
        optimizer.zero_grad()
        active = [rank for rank in range(size) if step < 2 + rank]
        for rank in active:
            (loss_on(alone, *batch(step, device, rank, size)) / len(active)).backward()
        optimizer.step()
    assert_close(weights_of(model), weights_of(alone))


def scaled_half_precision(device):
    def train_scaled(model, draw, overflows):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        scaler = torch.amp.GradScaler(device.type, init_scale=1024)
        for step in range(5):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = loss_on(model, *draw(step, device))
            scaler.scale(loss * (1e9 if overflows and step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512, "one rank's overflow must make all skip that step"
        return weights_of(model)

    weights = train_scaled(DDP(Network(device)), own_batch, dist.get_rank() == 1)
    assert_close(weights, train_scaled(Network(device), batch, True), 2e-4)
    assert_same_on_all_ranks(weights)


def sharded_bfloat16(device):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model = with_fsdp(Network(device), device, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    gradients = train(model, device, own_batch, steps=2)[0]
    assert_close(gradients, train(Network(device), device, batch, steps=1)[0], 5e-3)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9).full_tensor()
    assert_close(norm, nn.utils.get_total_norm(gradients_of(model)))


def sharded_with_a_divide_factor(device):
    """FSDP2 then reduces with `PREMUL_SUM`."""
    model = with_fsdp(Network(device), device)
    for module in (model.layers[0], model.layers[2], model):
        module.set_gradient_divide_factor(2 * dist.get_world_size())
    gradients = train(model, device, own_batch, steps=1)[0]
    assert_close(
        [2 * each for each in gradients], train(Network(device), device, batch, steps=1)[0]
    )


def compiled_experts(device):
    """Tokens go to their experts and back, and so do their gradients."""
    from torch.distributed import _functional_collectives as functional

    rank, group = dist.get_rank(), dist.group.WORLD
    sent, taken = [1, 2, 3], [rank + 1] * 3

    def layer(tokens):
        routed = functional.all_to_all_single_autograd(tokens, taken, sent, group)
        return functional.all_to_all_single_autograd(routed * (rank + 1), sent, taken, group) + 1

    tokens = torch.full([6, 2], rank + 1.0, device=device, requires_grad=True)
    result = torch.compile(layer, backend="aot_eager", fullgraph=True)(tokens)
    result.sum().backward()
    experts = torch.tensor([1.0, 2, 2, 3, 3, 3])[:, None].expand(6, 2)
    assert_close(result.detach().cpu(), experts * (rank + 1) + 1)
    assert_close(tokens.grad.cpu(), experts)


def compiled(device):
    model = torch.compile(DDP(Network(device)), backend="eager")
    weights = train(model, device, own_batch, steps=3)[2]
    assert_close(weights, train(Network(device), device, batch, steps=3)[2])


def pytorchs_own_hooks(device):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    model = DDP(Network(device), static_graph=True, **SMALL_BUCKETS)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    weights = train(model, device, own_batch, steps=4)[2]
    assert_close(weights, train(Network(device), device, batch, steps=4)[2], 2e-4)


@pytest.mark.parametrize(
    "feature",
    [
        buffers,
        unused_parameters,
        accumulation,
        uneven_inputs,
        scaled_half_precision,
        sharded_bfloat16,
        sharded_with_a_divide_factor,
        pytest.param(compiled_experts, marks=pytest.mark.slow),
        pytest.param(compiled, marks=pytest.mark.slow),
        pytorchs_own_hooks,
    ],
)
def test_features(job, device, feature):
    job(3).run(in_group, feature, device)


def overlap(device):
    """Rank 1 begins its backward pass only when that of rank 0 has reached the first layer."""
    model = DDP(Network(device), **SMALL_BUCKETS)
    train(model, device, own_batch, steps=3)
    model.module.layers[0].weight.sum().item()  # Loading this kernel would wait for the GPU.
    dist.barrier()
    pipe, seen = allreduce.torch.pipeline(), []
    before = pipe.stats().calls

    def at_first_layer(gradient):
        gradient.sum().item()
        seen.append(pipe.stats().calls - before)
        world().send(None, 1)

    loss = loss_on(model, *own_batch(0, device))
    if dist.get_rank() == 0:
        model.module.layers[0].weight.register_hook(at_first_layer)
    else:
        world().recv(source=0)
    loss.backward()
    dist.barrier()
    assert pipe.stats().calls - before > 1, "a bucket must have been sent before the first layer's"
    assert seen == [0] * (dist.get_rank() == 0)


def test_the_backward_pass_goes_on_while_a_bucket_waits(job, device):
    job(2).run(in_group, overlap, device)
