"""Which tensors and reductions a pipeline takes, and in which guise."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from allreduce.dtypes import FLOATS, ITEMSIZES, OPS

_DTYPES = {getattr(torch, name): name for name in ITEMSIZES}
_OF_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}
# By hash, which is an op's number: comparing two of them takes longer than a small call's launch.
_REDUCTIONS = {
    (hash(dist.ReduceOp(getattr(dist.ReduceOp, op.upper()))), dtype): op
    for op in OPS
    for dtype, name in _DTYPES.items()
    if op != "avg" or name in FLOATS
}


def our_op(reduce_op: Any, tensor: Any) -> str | None:
    """Return our name of a reduction, or None if we do not have it for this dtype."""
    return _REDUCTIONS.get((hash(reduce_op), tensor.dtype))


def plain(tensor: Any) -> Any:
    """The result of a functional collective only wraps the tensor that has the memory."""
    if type(tensor) is torch.Tensor or not hasattr(tensor, "trigger_wait"):
        return tensor
    return tensor.trigger_wait()


def as_bits(tensor: Any) -> Any:
    """For a call that only moves it: the tensor in a dtype that we have."""
    tensor = plain(tensor)
    if tensor.dtype in _DTYPES or tensor.layout is not torch.strided:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.view(_OF_SIZE[tensor.element_size()])


def joined(tensors: Sequence[Any]) -> Any:
    return torch.cat([plain(tensor).detach().reshape(-1) for tensor in tensors])


def fill(outputs: Sequence[Any], whole: Any) -> None:
    """Undo `joined`."""
    parts = whole.split([output.numel() for output in outputs])
    with torch.inference_mode():  # It can write any tensor, whichever thread this runs on.
        for output, part in zip(outputs, parts, strict=True):
            output.copy_(part.view(output.shape))
