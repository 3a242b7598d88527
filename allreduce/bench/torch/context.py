"""Runs a benchmark through our PyTorch backend, with PyTorch's own backends as baselines."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from allreduce.arrays import Array
from allreduce.backends.nccl_link import nccl_version
from allreduce.bench.baselines import Baseline
from allreduce.bench.collectives import ASYNC_OP
from allreduce.bench.context import BenchContext
from allreduce.bench.timers import BoundCall, Loop, in_turn
from allreduce.bench.torch.tensors import TensorContext, tensor_over
from allreduce.bench.trial import Trial
from allreduce.comm.samples import Timer
from allreduce.dtypes import OPS
from allreduce.errors import SetupError
from allreduce.pipeline import Pipeline
from allreduce.torch import pipeline
from allreduce.torch.process_group import NAME, PipelineGroup


class TorchContext(TensorContext):
    """A context whose pipeline is that of the default process group, and is called through it."""

    def __init__(self, pipe: Pipeline) -> None:
        super().__init__(pipe)
        self.rank = pipe.rank
        self.device = torch.device("cuda", pipe.device) if self.on_gpu else torch.device("cpu")

    def bind(
        self, method: str, operands: Sequence[Sequence[Array]], *arguments: Any, **keywords: Any
    ) -> BoundCall:
        assert not any(keywords.values()), "PyTorch's call has no wire, path or stream"
        ((tensor,),), (op,) = operands, arguments
        return _bind_all_reduce(dist.group.WORLD, method, tensor, op)

    def awaiting(self, start: BoundCall) -> Loop:
        """Return a loop that waits for each call through its future, as DDP does."""

        def loop(repeats: int) -> None:
            for call in itertools.repeat(start, repeats):
                call().get_future().wait()

        return loop

    def synchronize(self) -> None:
        """Wait for every stream of the device."""
        if self.on_gpu:
            torch.cuda.synchronize(self.device)


def _bind_all_reduce(
    group: dist.ProcessGroup, collective: str, tensor: torch.Tensor, op: str
) -> BoundCall:
    reduce_op, async_op = getattr(dist.ReduceOp, str(OPS[op].torch_name)), ASYNC_OP[collective]
    return functools.partial(dist.all_reduce, tensor, reduce_op, group, async_op)


@contextlib.contextmanager
def open_torch_context(options: Mapping[str, Any]) -> Iterator[TorchContext]:
    """Start our backend, with these arguments of `Pipeline`. Collective."""
    dist.init_process_group(NAME, pg_options=options)
    with pipeline() as pipe:
        context = TorchContext(pipe)
        if context.on_gpu:
            torch.cuda.set_device(context.device)
        machines = [member.machine for member in context.topology.members]
        _share_cores(machines.count(machines[context.rank]))
        yield context
        # Not after an error: PyTorch's own backends could then wait for a rank that has gone.
        pipe.barrier()
        dist.destroy_process_group()


def _share_cores(ranks: int) -> None:
    """Divide the cores among a machine's ranks, which would each start a thread for each."""
    share = max(1, len(os.sched_getaffinity(0)) // ranks)
    torch.set_num_threads(min(share, torch.get_num_threads()))


class BaselineGroup(NamedTuple):
    """A process group of one of PyTorch's own backends, beside ours in the same job."""

    description: str
    group: dist.ProcessGroup


def open_baseline_group(name: str, context: TorchContext, beside_compute: bool) -> BaselineGroup:
    """Start the backend of this name, or raise SetupError if it cannot run. Collective."""
    description = f"the {name} backend of PyTorch {torch.__version__}"
    if name == "nccl":
        if problem := _nccl_problem(context):
            raise SetupError(f"--vs nccl cannot run: {problem}")
        if not beside_compute:
            context.first.nccl_link.fill_shared_gpus()
        blocks = f", at most {cap} blocks" if (cap := os.getenv("NCCL_MAX_CTAS")) else ""
        description += f" (NCCL {nccl_version()}{blocks})"
    if isinstance(group := dist.new_group(backend=name), PipelineGroup):
        raise SetupError(f"--vs {name} cannot run: ALLREDUCE_TORCH has replaced that backend")
    return BaselineGroup(description, group)


def open_sweep_baseline(name: str, context: BenchContext) -> Baseline:
    """Return a baseline that makes our call, on our tensors, with another backend. Collective."""
    assert isinstance(context, TorchContext)
    baseline = open_baseline_group(name, context, beside_compute=False)

    def timer(trial: Trial) -> Timer:
        tensor = tensor_over(trial.arrays.lists[0][0])
        call = _bind_all_reduce(baseline.group, trial.row.name, tensor, trial.op)
        return trial.timer(context.awaiting(call) if trial.row.is_async else in_turn([call]))

    return Baseline.single(baseline.description, timer)


def _nccl_problem(context: TorchContext) -> str | None:
    if not dist.is_nccl_available():
        return "this PyTorch was built without NCCL"
    if context.topology.ranks_without_gpu:
        return "PyTorch finds no GPU"
    return context.topology.nccl_problem
