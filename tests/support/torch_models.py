"""A small model, its data, and its training, alone on the whole batch or on a rank's shard."""

import torch
import torch.distributed as dist
from torch import nn

ROWS = 12  # Of a whole batch, for 2 or 3 ranks.
STEPS = 50
SMALL_BUCKETS = {"bucket_cap_mb": 0.002}


class Network(nn.Module):
    """Its widths divide by neither 2 nor 3, so shards are padded."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(11, 35), nn.Tanh(), nn.Linear(35, 35), nn.LayerNorm(35), nn.Linear(35, 5)
        )
        self.to(device)

    def forward(self, inputs):
        return self.layers(inputs)


def batch(step, device, rank=0, ranks=1):
    inputs = torch.randn(ROWS, 11, generator=torch.Generator().manual_seed(step))
    inputs = inputs.chunk(ranks)[rank].to(device)
    return inputs, (inputs[:, :5] + inputs[:, 5:10]).sin()


def own_batch(step, device):
    return batch(step, device, dist.get_rank(), dist.get_world_size())


def loss_on(model, inputs, targets, *more):
    return nn.functional.mse_loss(model(inputs, *more).float(), targets)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def gradients_of(model):
    return [None if each.grad is None else whole(each.grad) for each in model.parameters()]


def weights_of(model):
    return torch.cat([whole(each).flatten() for each in model.parameters()])


def train(model, device, draw, steps=STEPS):
    """Return the first step's gradients, each step's loss, and the last weights."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_on(model, *draw(step, device))
        loss.backward()
        if step == 0:
            gradients = gradients_of(model)
        optimizer.step()
        losses.append(loss.detach())
    return gradients, torch.stack(losses), weights_of(model)
