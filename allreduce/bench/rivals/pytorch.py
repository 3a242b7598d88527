"""The collectives of PyTorch's symmetric memory."""

import functools
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory as symmetric_memory

import allreduce.torch  # noqa: F401  # It lets `init_process_group` find the ranks under mpirun.
from allreduce.arrays import CUPY, Array, Buffer, round_up
from allreduce.bench.context import BenchContext
from allreduce.bench.patterns import ALIGNMENT
from allreduce.bench.rivals.base import RivalCall
from allreduce.bench.rivals.limits import TORCH_UNROLLED_RANKS
from allreduce.bench.torch.tensors import can_use_gpu, current_cupy_stream
from allreduce.bench.trial import Trial
from allreduce.errors import SetupError


class TorchSymmetric:
    """The `Rival` that is a symmetric tensor. Its second half takes results that are out of place.

    The ops run on PyTorch's current stream, so from `calls` to `close` that is the clock's.
    """

    def __init__(self, context: BenchContext, room: int) -> None:
        """Collective."""
        bootstrap, gpu = context.first.bootstrap, context.first.gpu
        if gpu is None or not all(context.gather(can_use_gpu())):
            raise SetupError("PyTorch finds no GPU; is it a CPU build?")
        self.description = f"the symmetric memory of PyTorch {torch.__version__}"
        self._gpu = gpu.index
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
        half = round_up(max(1, room), ALIGNMENT)
        device = torch.device("cuda", gpu.index)
        self._tensor = bootstrap.all_or_none(
            lambda: symmetric_memory.empty(2 * half, dtype=torch.uint8, device=device)
        )
        self._group = bootstrap.all_or_none(lambda: start_group(bootstrap.timeout))
        handle = bootstrap.all_or_none(
            lambda: symmetric_memory.rendezvous(self._tensor, self._group)
        )
        self._has_multicast = all(context.gather(bool(handle.multicast_ptr)))
        buffer = Buffer(self._tensor.data_ptr(), 2 * half, gpu.index, self._tensor)
        whole = CUPY.wrap(buffer, (2 * half,), "uint8")
        self.memory, self._spare = whole[:half], whole[half:]

    def calls(self, trial: Trial, source: Array, target: Array) -> list[RivalCall]:
        torch.cuda.set_stream(current_cupy_stream(self._gpu))
        spare = self._spare[: target.nbytes]
        x, y, out = (self._view(array, trial.dtype) for array in (source, target, spare))
        if trial.row.movement.name == "reduce_scatter":
            split_last_dim = False
            return [_bind("reduce_scatter_out", x, self._group, split_last_dim, y)]
        if trial.row.movement.name == "allgather":
            if not self._has_multicast:
                raise SetupError("its allgather needs multicast, which these GPUs lack")
            return [_bind("multimem_all_gather_out", x, self._group, y)]
        in_place, out_of_place = ["two_shot_all_reduce_"], ["one_shot_all_reduce_out"]
        if trial.context.size in TORCH_UNROLLED_RANKS:
            out_of_place.append("two_shot_all_reduce_out")
        if self._has_multicast:
            in_place.append("multimem_all_reduce_")
            out_of_place.append("multimem_one_shot_all_reduce_out")
        return [
            *(_bind(op, x, "sum", self._group) for op in in_place),
            *(_bind(op, x, "sum", self._group, out, result=spare) for op in out_of_place),
        ]

    def close(self) -> None:
        torch.cuda.set_stream(torch.cuda.default_stream(self._gpu))
        dist.destroy_process_group()

    def _view(self, array: Array, dtype: str) -> torch.Tensor:
        """Return an array as a view of the symmetric tensor, whose storage the ops look up."""
        start = array.data.ptr - self._tensor.data_ptr()
        return self._tensor[start : start + array.nbytes].view(getattr(torch, dtype))


def start_group(timeout: float) -> str:
    """Start the default process group among the ranks of one node, and return its name.

    Symmetric memory uses only its store, so Gloo on loopback will do.
    """
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    return str(dist.group.WORLD.group_name)


def _bind(op: str, *arguments: Any, result: Array | None = None) -> RivalCall:
    overload = getattr(torch.ops.symm_mem, op).default  # Or each call would choose it again.
    return RivalCall(f"torch-symmetric:{op}", functools.partial(overload, *arguments), result)
