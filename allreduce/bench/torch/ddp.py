"""The benchmark of whole training steps, however parallelised. Every process runs this."""

import functools
import gc
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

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
from allreduce.bench.torch.context import BaselineGroup, TorchContext, open_baseline_group
from allreduce.bench.torch.models import Model, build_model
from allreduce.bench.torch.shapes import MODELS
from allreduce.bench.torch.trainers import TRAINERS, Tensors, Trainer
from allreduce.comm.samples import SAMPLES

_SETTLING_STEPS = 2  # In these DDP rebuilds its buckets, and the optimizer makes its state.

_COLUMNS = (
    Column("model", 10),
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
    left_out: list[str]  # A note for each model of "all" that cannot run.
    steps: int  # In a timing.
    warmups: int
    wire: str | None
    symmetric: bool  # Whether both backends are asked for their own buffers.
    baseline: str | None  # A backend of PyTorch.
    one_core: bool  # Whether each rank has been held to one.

    def describe(self, context: TorchContext) -> str:
        phrases = [
            f"training steps in PyTorch {torch.__version__}",
            context.describe_path(),
            self.wire and f"our wire {self.wire}",
            self.symmetric and "symmetric buffers",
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
    notes = *training.left_out, _ALONE_NOTE, report.ratio_note(), SPREAD_NOTE
    show(table.heading(report.title(), report.method, *notes))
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
    model = build_model(MODELS[name].shape, context.device)
    parameters = sum(weights.numel() for weights in model.parameters())
    make_trainer = TRAINERS[MODELS[name].parallelism]
    ours = make_trainer(context, model, dist.group.WORLD)
    if training.wire:
        ours.use_wire(training.wire)
    alone = make_trainer(context, model, None)
    theirs = make_trainer(context, model, baseline.group) if baseline else None
    if training.symmetric:
        for trainer in filter(None, (ours, theirs)):
            trainer.use_symmetric_memory()
    average, scales = _average_without_communication(context, ours, model)
    del model
    _release_memory()
    references = [average, theirs.gradients()] if theirs else [average]
    wrong = _count_wrong_gradients(context, ours, references, scales, training.wire)
    del average, references
    _release_memory()
    trainers = [ours, alone, theirs] if theirs else [ours, alone]
    for trainer in trainers:
        trainer.train(_SETTLING_STEPS + training.warmups)
    timers = [functools.partial(trainer.train, training.steps) for trainer in trainers]
    times = context.timings(timers, SAMPLES)
    return DdpRow(
        model=name,
        parameters=parameters,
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


def _average_without_communication(
    context: TorchContext, trainer: Trainer, model: Model
) -> tuple[Tensors, dict[str, float]]:
    """Return this rank's part of the gradients' average over every rank's batch.

    Also return each gradient's largest magnitude on any rank, which bounds its rounding.
    """
    average: Tensors = {}
    scales: dict[str, float] = {}
    for rank in range(context.size):
        for name, gradient in trainer.plain_gradients(model, rank).items():
            part = trainer.own_part(name, gradient).float() / context.size
            average[name] = average.get(name, 0) + part
            scales[name] = max(scales.get(name, 0), float(gradient.abs().max()))
    return average, scales


def _count_wrong_gradients(
    context: TorchContext,
    ours: Trainer,
    references: list[Tensors],
    scales: dict[str, float],
    wire: str | None,
) -> int:
    """Count our gradients, of all ranks, that are not those of every reference. Collective."""
    error = ours.rounding + (wire_error(wire, context.size, by_ring=True) if wire else 0)
    wrong = 0
    for name, gradient in ours.gradients().items():
        # Asking for the near ones makes a NaN wrong.
        near = ((gradient - each[name]).abs() <= error * scales[name] for each in references)
        wrong += not all(elements.all() for elements in near)
    return sum(context.gather(wrong))


def _count_diverged_weights(context: TorchContext, ours: Trainer) -> int:
    """Count the shared tensors, of all ranks, whose bits are not those of rank 0. Collective."""
    own = [
        zlib.crc32(weights.detach().cpu().view(torch.uint8).numpy())
        for weights in ours.shared_weights()
    ]
    first, *others = context.gather(own)
    return sum(one != other for each in others for one, other in zip(first, each, strict=True))
