"""PyTorch's own backends, as groups beside ours in the same job."""

import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from allreduce.backends.nccl_link import nccl_version
from allreduce.bench.baselines import Peer
from allreduce.bench.timers import Timer
from allreduce.bench.torch.context import TorchContext
from allreduce.bench.trial import Trial
from allreduce.errors import SetupError


class Backend(NamedTuple):
    description: str
    group: Any


def open_backend(name: str, context: TorchContext, beside_compute: bool) -> Backend:
    """Collective. Raises SetupError if the backend cannot run."""
    description = f"the {name} backend of PyTorch {torch.__version__}"
    if name == "nccl":
        if problem := _nccl_problem(context):
            raise SetupError(f"--vs nccl cannot run: {problem}")
        if not beside_compute:
            context.first.nccl_link.fill_shared_gpus()
        blocks = f", at most {cap} blocks" if (cap := os.getenv("NCCL_MAX_CTAS")) else ""
        description += f" (NCCL {nccl_version()}{blocks})"
    return Backend(description, dist.new_group(backend=name))


def open_backend_as_peer(name: str, context: TorchContext) -> Peer:
    """Collective. In a sweep it makes our call, on our tensors."""
    description, group = open_backend(name, context, beside_compute=False)

    def timer(trial: Trial) -> Timer:
        return trial.timer(context.bind_group(group, trial.data.lists[0][0], trial.op))

    return Peer(description, timer)


def _nccl_problem(context: TorchContext) -> str | None:
    if not dist.is_nccl_available():
        return "this PyTorch was built without NCCL"
    if context.topology.ranks_without_gpu:
        return "PyTorch finds no GPU"
    return context.topology.nccl_problem
