"""The benchmark of whole training steps under DistributedDataParallel. Every process runs this."""

import copy
import functools
import gc
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from allreduce.bench.context import BenchContext, describe_hardware
from allreduce.bench.cores import require_own_cores
from allreduce.bench.patterns import wire_error
from allreduce.bench.report import (
    SPREAD_NOTE,
    BenchReport,
    Column,
    Show,
    TextTable,
    baseline_cells,
    baseline_columns,
    spread_cells,
    spread_columns,
)
from allreduce.bench.samples import SAMPLES
from allreduce.bench.torch.context import BaselineGroup, TorchContext, open_baseline_group
from allreduce.bench.torch.models import DdpBatch, DdpModel, batch_of, build_model
from allreduce.bench.torch.shapes import MODELS
from allreduce.torch import ddp_hook

_SETTLING_STEPS = 2  # In these DDP rebuilds its buckets, and the optimizer makes its state.
# Over a gradient's largest element. A GPU adds in no fixed order, in the backward pass too.
_ROUNDING = 1e-3

_COLUMNS = (
    Column("model", 8),
    Column("parameters", 12),
    Column("step", 10, "ms"),
    Column("alone", 10, "ms"),
    Column("#wrong", 7),
)
_ALONE_NOTE = "alone: the same step with no communication"


@dataclass(frozen=True)
class Training:
    """What the benchmark is to train."""

    models: list[str]
    steps: int  # In a timing.
    warmups: int
    wire: str | None
    baseline: str | None  # A backend of PyTorch.
    one_core: bool  # Whether each rank has been held to one.

    def describe(self, context: TorchContext) -> str:
        phrases = [
            f"DDP steps in PyTorch {torch.__version__}",
            context.describe_path(),
            self.wire and f"our wire {self.wire}",
            self.one_core and "one core a rank",
            not context.on_gpu and f"threads a rank: {torch.get_num_threads()}",
            f"median of {SAMPLES} timings of {self.steps} on the slowest rank",
        ]
        return ", ".join(phrase for phrase in phrases if isinstance(phrase, str))


@dataclass(frozen=True)
class DdpRow:
    """The result for one model."""

    model: str
    parameters: int
    time_ms: float
    alone_time_ms: float  # With no communication.
    wrong: int  # Tensors, over all ranks.
    baseline_time_ms: float | None = field(metadata={"key": "peer_time_ms"})
    spread: float  # As in `Timing`.
    alone_spread: float
    baseline_spread: float | None = field(metadata={"key": "peer_spread"})

    def cells(self) -> Sequence[object]:
        ours = self.model, self.parameters, self.time_ms, self.alone_time_ms, self.wrong
        spreads = spread_cells(self.spread, self.alone_spread, self.baseline_spread)
        return *ours, *baseline_cells(self.baseline_time_ms, self.time_ms), *spreads


def run_training(context: BenchContext, training: Training, show: Show) -> BenchReport[DdpRow]:
    """Verify and time each model's steps, and show the table. Collective."""
    assert isinstance(context, TorchContext)
    if training.one_core:
        require_own_cores(context)
    baseline = None
    if training.baseline:
        baseline = open_baseline_group(training.baseline, context, beside_compute=True)
    report = BenchReport[DdpRow](
        "ddp",
        context.size,
        describe_hardware(context),
        training.describe(context),
        baseline.description if baseline else None,
    )
    table = TextTable(
        *_COLUMNS,
        *baseline_columns(training.baseline, "ms"),
        *spread_columns("step", "alone", training.baseline),
    )
    show(
        table.heading(report.title(), report.method, _ALONE_NOTE, report.ratio_note(), SPREAD_NOTE)
    )
    for name in training.models:
        row = _measure(context, training, name, baseline)
        report.rows.append(row)
        show(table.line(row.cells()))
        _release_memory()
    show(report.verdict("tensors"))
    return report


def _measure(
    context: TorchContext, training: Training, name: str, baseline: BaselineGroup | None
) -> DdpRow:
    model = build_model(MODELS[name], context.device)
    ours = Trainer(context, model, dist.group.WORLD, training.wire)
    alone = Trainer(context, model, None)
    theirs = Trainer(context, model, baseline.group) if baseline else None
    del model
    wrong = _count_wrong_gradients(context, ours, theirs, alone, training.wire)
    _release_memory()
    trainers = [ours, alone, theirs] if theirs else [ours, alone]
    for trainer in trainers:
        trainer.train(_SETTLING_STEPS + training.warmups)
    timers = [functools.partial(trainer.train, training.steps) for trainer in trainers]
    times = context.timings(timers, SAMPLES)
    return DdpRow(
        model=name,
        parameters=sum(weights.numel() for weights in ours.model.parameters()),
        time_ms=times[0].median,
        alone_time_ms=times[1].median,
        wrong=wrong + _count_diverged_weights(context, ours),
        baseline_time_ms=times[2].median if theirs else None,
        spread=times[0].spread,
        alone_spread=times[1].spread,
        baseline_spread=times[2].spread if theirs else None,
    )


def _release_memory() -> None:
    """Empty PyTorch's cache: what one rank keeps is lost to the others on its GPU."""
    gc.collect()
    torch.cuda.empty_cache()  # It starts no CUDA context.


class Trainer:
    """One copy of a model with its optimizer, which trains in one process group."""

    def __init__(
        self,
        context: TorchContext,
        model: DdpModel,
        group: dist.ProcessGroup | None,
        wire: str | None = None,
    ) -> None:
        """Copy the model. Collective. With no `group` it trains alone, as under `no_sync`."""
        self.model = copy.deepcopy(model)
        self._context = context
        self._batch = batch_of(context.rank, model, context.device)
        self._optimizer = self.model.make_optimizer()
        self._autocasts = context.on_gpu and model.autocasts
        self._forward: torch.nn.Module = self.model
        if group is not None:
            self._forward = DistributedDataParallel(
                self.model, process_group=group, gradient_as_bucket_view=True
            )
        if wire:
            self._forward.register_comm_hook({"group": group, "wire": wire}, ddp_hook)
        context.synchronize()

    def gradients(self, batch: DdpBatch | None = None) -> list[torch.Tensor]:
        """Return the gradients of a batch, by default this rank's, without changing the weights.

        It does not autocast: two runs on a GPU would then differ by enough to hide a fault.
        """
        self._optimizer.zero_grad()
        self._forward(*(batch or self._batch)).backward()
        self._context.synchronize()
        return [parameter.grad for parameter in self.model.parameters()]

    def train(self, steps: int) -> float:
        """Take some steps, and return the milliseconds of one. The device is idle at the end."""
        start = time.perf_counter()
        for _ in range(steps):
            self._optimizer.zero_grad()
            with torch.autocast(self._context.device.type, torch.bfloat16, enabled=self._autocasts):
                loss = self._forward(*self._batch)
            loss.backward()
            self._optimizer.step()
        self._context.synchronize()
        return (time.perf_counter() - start) * 1e3 / steps


def _count_wrong_gradients(
    context: TorchContext, ours: Trainer, theirs: Trainer | None, alone: Trainer, wire: str | None
) -> int:
    """Count the gradients, of all ranks, that are wrong. Collective.

    Ours must be the baseline's, and the average that `alone` computes by itself.
    """
    average, scales = _average_without_communication(context, alone)
    references = [average, theirs.gradients()] if theirs else [average]
    error = _ROUNDING + (wire_error(context.size, by_ring=True) if wire else 0)
    wrong = 0
    for gradient, scale, *expected in zip(ours.gradients(), scales, *references, strict=True):
        # Asking for the near ones makes a NaN wrong.
        wrong += not all(_largest(gradient - each) <= error * scale for each in expected)
    return sum(context.gather(wrong))


def _count_diverged_weights(context: TorchContext, ours: Trainer) -> int:
    """Count the tensors, of all ranks, whose bits are not those of rank 0. Collective."""
    own = [zlib.crc32(weights.detach().cpu().numpy()) for weights in ours.model.parameters()]
    first, *others = context.gather(own)
    return sum(one != other for each in others for one, other in zip(first, each, strict=True))


def _average_without_communication(
    context: TorchContext, alone: Trainer
) -> tuple[list[torch.Tensor], list[float]]:
    """Return the gradients' average over every rank's batch.

    Also return each gradient's largest magnitude on any rank, which bounds its rounding.
    """
    average = [torch.zeros_like(weights) for weights in alone.model.parameters()]
    scales = [0.0] * len(average)
    for rank in range(context.size):
        batch = batch_of(rank, alone.model, context.device)
        for index, gradient in enumerate(alone.gradients(batch)):
            average[index] += gradient / context.size
            scales[index] = max(scales[index], _largest(gradient))
    return average, scales


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.abs().max())
