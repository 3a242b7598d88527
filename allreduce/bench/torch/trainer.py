"""One copy of a model with its optimizer: a contender of `--ddp`."""

import copy
import time
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from allreduce.bench.torch.context import TorchContext
from allreduce.bench.torch.models import Batch, Model, batch_of
from allreduce.torch import ddp_hook


class Trainer:
    def __init__(
        self, context: TorchContext, model: Model, group: Any, wire: str | None = None
    ) -> None:
        """Collective. With no `group`, the copy trains alone, as under DDP's `no_sync`."""
        self.model = copy.deepcopy(model)
        self._context = context
        self._batch = batch_of(context.rank, model, context.device)
        self._optimizer = self.model.make_optimizer()
        self._autocasts = context.on_gpu and model.autocasts
        self._forward: Any = self.model
        if group is not None:
            self._forward = DistributedDataParallel(
                self.model, process_group=group, gradient_as_bucket_view=True
            )
        if wire:
            self._forward.register_comm_hook({"group": group, "wire": wire}, ddp_hook)
        context.synchronize()

    def gradients(self, batch: Batch | None = None) -> list[Any]:
        """Return those of a batch, by default this rank's, and leave the weights as they are.

        It does not autocast: two runs on a GPU would then differ by enough to hide a fault.
        """
        self._optimizer.zero_grad()
        self._forward(*(batch or self._batch)).backward()
        self._context.synchronize()
        return [parameter.grad for parameter in self.model.parameters()]

    def train(self, steps: int) -> float:
        """Return the milliseconds of a step. The device is idle at the end."""
        start = time.perf_counter()
        for _ in range(steps):
            self._optimizer.zero_grad()
            with torch.autocast(self._context.device.type, torch.bfloat16, enabled=self._autocasts):
                loss = self._forward(*self._batch)
            loss.backward()
            self._optimizer.step()
        self._context.synchronize()
        return (time.perf_counter() - start) * 1e3 / steps
