"""Stages the views of the one functional collective that passes by a process group in Python."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from allreduce.torch.process_group import PipelineGroup
from allreduce.torch.staging import Staging

_OPERATOR = torch.ops._c10d_functional.all_gather_into_tensor_out.default
# PyTorch's own kernel. Unlike `torch.library.get_kernel`'s, this call releases the GIL, which a
# thread of Gloo's may be waiting for while it holds Gloo's queue.
_kernel = functools.partial(_OPERATOR._op_dk, torch.DispatchKey.CompositeExplicitAutograd)


@functools.cache
def install() -> Any:
    """Wrap the operator's kernel. It stays wrapped while the library that this returns lives."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        library.impl(_OPERATOR, _all_gather, device)
    return library


def _all_gather(tensor: Any, size: int, group: Any, *, out: Any) -> Any:
    if (tensor.is_contiguous() and out.is_contiguous()) or not _is_ours(group):
        return _kernel(tensor, size, group, out=out)
    staging = Staging([out, tensor], writes=True)
    whole, part = staging.arguments
    _kernel(part, size, group, out=whole)
    if staging.must_deliver:
        torch.ops._c10d_functional.wait_tensor(whole)
        staging.deliver()
    return out


def _is_ours(group: Any) -> bool:
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    return isinstance(group, PipelineGroup)
