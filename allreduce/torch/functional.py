"""Stages the views of the one functional collective that passes by a process group in Python."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from allreduce.torch.process_group import PipelineGroup
from allreduce.torch.staging import Staging

_NAME = "all_gather_into_tensor_out"


@functools.cache
def install() -> Any:
    """Wrap the operator's kernels. They stay wrapped while the library that this returns lives."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        kernel = torch.library.get_kernel(f"_c10d_functional::{_NAME}", device)
        library.impl(_NAME, functools.partial(_all_gather, kernel), device, with_keyset=True)
    return library


def _all_gather(kernel: Any, keys: Any, tensor: Any, size: int, group: Any, *, out: Any) -> Any:
    if (tensor.is_contiguous() and out.is_contiguous()) or not _is_ours(group):
        return kernel.call_boxed(keys, tensor, size, group, out=out)
    staging = Staging([out, tensor], writes=True)
    whole, part = staging.arguments
    kernel.call_boxed(keys, part, size, group, out=whole)
    if staging.must_deliver:
        torch.ops._c10d_functional.wait_tensor(whole)
        staging.deliver()
    return out


def _is_ours(group: Any) -> bool:
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    return isinstance(group, PipelineGroup)
