"""Verifies training under our backend. Each check counts the wrong tensors of all ranks."""

import zlib
from typing import Any

import torch

from allreduce.bench.data import wire_error
from allreduce.bench.torch.context import TorchContext
from allreduce.bench.torch.models import batch_of
from allreduce.bench.torch.trainer import Trainer

# Over a gradient's largest element. A GPU adds in no fixed order, in the backward pass too.
_ROUNDING = 1e-3


def count_wrong_gradients(
    context: TorchContext, ours: Trainer, peer: Trainer | None, alone: Trainer, wire: str | None
) -> int:
    """Collective. Ours must be the peer's, and the average that `alone` computes by itself."""
    average, scales = _average_without_communication(context, alone)
    references = [average, peer.gradients()] if peer else [average]
    error = _ROUNDING + (wire_error(context.size, by_ring=True) if wire else 0)
    wrong = 0
    for gradient, scale, *expected in zip(ours.gradients(), scales, *references, strict=True):
        # Asking for the near ones makes a NaN wrong.
        wrong += not all(_largest(gradient - each) <= error * scale for each in expected)
    return sum(context.gather(wrong))


def count_diverged_weights(context: TorchContext, ours: Trainer) -> int:
    """Collective. Every rank must have the bits of rank 0."""
    own = [zlib.crc32(weights.detach().cpu().numpy()) for weights in ours.model.parameters()]
    first, *others = context.gather(own)
    return sum(one != other for each in others for one, other in zip(first, each, strict=True))


def _average_without_communication(
    context: TorchContext, alone: Trainer
) -> tuple[list[Any], list[float]]:
    """Also return each gradient's largest magnitude on any rank, which bounds its rounding."""
    average = [torch.zeros_like(weights) for weights in alone.model.parameters()]
    scales = [0.0] * len(average)
    for rank in range(context.size):
        for index, gradient in enumerate(
            alone.gradients(batch_of(rank, alone.model, context.device))
        ):
            average[index] += gradient / context.size
            scales[index] = max(scales[index], _largest(gradient))
    return average, scales


def _largest(tensor: Any) -> float:
    return float(tensor.abs().max())
