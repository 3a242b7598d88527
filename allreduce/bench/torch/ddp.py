"""Times and verifies whole steps of DistributedDataParallel. Every process runs this."""

import functools
import gc
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from allreduce.bench.sweep import SAMPLES
from allreduce.bench.torch.checks import count_diverged_weights, count_wrong_gradients
from allreduce.bench.torch.context import TorchContext
from allreduce.bench.torch.models import build_model
from allreduce.bench.torch.peers import Backend
from allreduce.bench.torch.report import Step
from allreduce.bench.torch.shapes import MODELS
from allreduce.bench.torch.trainer import Trainer

_SETTLING_STEPS = 2  # In these DDP rebuilds its buckets, and the optimizer makes its state.


@dataclass(frozen=True)
class Training:
    models: list[str]
    steps: int  # In a timing.
    warmups: int
    wire: str | None

    def describe(self, context: TorchContext) -> str:
        phrases = [
            f"DDP steps in PyTorch {torch.__version__}",
            context.describe_way(),
            self.wire and f"our wire {self.wire}",
            not context.on_gpu and f"threads a rank: {torch.get_num_threads()}",
            f"median of {SAMPLES} timings of {self.steps} on the slowest rank",
        ]
        return ", ".join(phrase for phrase in phrases if isinstance(phrase, str))


def run_training(
    context: TorchContext, training: Training, backend: Backend | None
) -> Iterator[Step]:
    for name in training.models:
        yield _measure(context, training, name, backend)
        _release_memory()


def _measure(context: TorchContext, training: Training, name: str, backend: Backend | None) -> Step:
    model = build_model(MODELS[name], context.device)
    ours = Trainer(context, model, dist.group.WORLD, training.wire)
    alone = Trainer(context, model, None)
    peer = Trainer(context, model, backend.group) if backend else None
    del model
    wrong = count_wrong_gradients(context, ours, peer, alone, training.wire)
    _release_memory()
    trainers = [ours, alone, peer] if peer else [ours, alone]
    for trainer in trainers:
        trainer.train(_SETTLING_STEPS + training.warmups)
    timers = [functools.partial(trainer.train, training.steps) for trainer in trainers]
    times = context.race(timers, SAMPLES)
    return Step(
        model=name,
        parameters=sum(weights.numel() for weights in ours.model.parameters()),
        time_ms=times[0],
        alone_time_ms=times[1],
        wrong=wrong + count_diverged_weights(context, ours),
        peer_time_ms=times[2] if peer else None,
    )


def _release_memory() -> None:
    """What one rank's allocator keeps is lost to the others on its GPU."""
    gc.collect()
    torch.cuda.empty_cache()  # It starts no CUDA context.
