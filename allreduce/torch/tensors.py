"""Adapts PyTorch's tensors and reductions to what a pipeline, Gloo and NCCL take."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from allreduce import arrays
from allreduce.dtypes import DTYPES, OPS
from allreduce.torch import compat
from allreduce.torch.compat import unwrap_async

Tensors = Sequence[torch.Tensor]

_DTYPES = {getattr(torch, name): row for name, row in DTYPES.items() if hasattr(torch, name)}
# For each size, the dtype that carries the bits of those that we lack.
# One that NCCL has is best, and then an integer.
_CARRIERS = {
    size: min(
        (dtype for dtype, row in _DTYPES.items() if row.itemsize == size),
        key=lambda dtype: (_DTYPES[dtype].nccl_name is None, _DTYPES[dtype].is_float),
    )
    for size in {row.itemsize for row in _DTYPES.values()}
}
# By hash, which is an op's number: comparing two of them takes longer than a small call's launch.
PIPELINE_OPS = {
    hash(dist.ReduceOp(getattr(dist.ReduceOp, row.torch_name))): op
    for op, row in OPS.items()
    if row.torch_name
}
_REDUCTIONS = {(op, dtype) for dtype, row in _DTYPES.items() for op in row.ops}


def has_op(tensor: torch.Tensor, op: str | None) -> bool:
    """Whether a pipeline has one of `PIPELINE_OPS` for the tensor's dtype."""
    return (op, tensor.dtype) in _REDUCTIONS


def pipeline_op(reduce_op: dist.ReduceOp, tensor: torch.Tensor) -> str | None:
    """Return a pipeline's name of a reduction, or None if it lacks that for the tensor's dtype."""
    op = PIPELINE_OPS.get(hash(reduce_op))
    return op if has_op(tensor, op) else None


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of a tensor in a dtype that a pipeline has, for a call that only moves it."""
    tensor = unwrap_async(tensor)
    if tensor.dtype in _DTYPES or tensor.layout is not torch.strided:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.view(_CARRIERS[tensor.element_size()])


def flatten(tensors: Tensors) -> torch.Tensor:
    """Return a new flat tensor with the elements of all."""
    return torch.cat([unwrap_async(tensor).detach().reshape(-1) for tensor in tensors])


def unflatten_into(outputs: Tensors, whole: torch.Tensor) -> None:
    """Copy the parts of a flat tensor into `outputs`, which undoes `flatten`."""
    parts = whole.split([output.numel() for output in outputs])
    with torch.inference_mode():  # It can write any tensor, whichever thread this runs on.
        for output, part in zip(outputs, parts, strict=True):
            output.copy_(part.view(output.shape))


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Yield the tensors in an argument, however its lists are nested."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


class StagedArguments:
    """The arguments of a call to Gloo or NCCL, with a contiguous copy in place of each view.

    Gloo and NCCL take a tensor's memory as it lies, whatever its strides and its lazy conjugation
    or negation. In every call of theirs, only the first argument holds tensors that are written.
    """

    def __init__(self, arguments: Sequence[Any], writes: bool, on_host: bool = False) -> None:
        """Copy the views. With `on_host`, copy GPU tensors too, and put all copies on the CPU.

        Raises ValueError if the call `writes` an output that overlaps itself.
        """
        self._on_host = on_host
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._given = arguments
        self.outputs = list(tensors_in(arguments[0]))
        self.arguments = [
            self._staged(each, writes and index == 0) for index, each in enumerate(arguments)
        ]

    @property
    def needs_copy_back(self) -> bool:
        return bool(self._copies)

    def copy_back(self) -> None:
        """Copy the results into the caller's views, once the call has written them."""
        with torch.inference_mode():  # It can write any tensor, whichever thread this runs on.
            for view, copy in self._copies:
                view.copy_(copy)

    def memory(self) -> list[torch.Tensor]:
        """Return tensors over all the memory that the call and `copy_back` use."""
        return [_as_stored(each) for each in tensors_in([self._given, self.arguments])]

    def _staged(self, value: Any, is_written: bool) -> Any:
        if isinstance(value, list | tuple):
            return [self._staged(each, is_written) for each in value]
        if not isinstance(value, torch.Tensor):
            return value
        tensor = unwrap_async(value)
        if tensor.layout is not torch.strided or tensor.is_nested:
            return tensor
        is_view = not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg()
        if not is_view and not (self._on_host and tensor.is_cuda):
            return tensor
        view = tensor.data  # Autograd sees no write, as for a tensor that is passed as it is.
        copy = view.new_empty(view.shape, device="cpu" if self._on_host else view.device)
        if is_written:
            _require_no_overlap(view)
            self._copies.append((view, copy))
        return copy.copy_(view)  # An output's too, since a call may write only a part of it.


def _as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor without its lazy conjugation and negation."""
    tensor = unwrap_async(tensor)
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return compat.neg_view(tensor) if tensor.is_neg() else tensor


def _require_no_overlap(view: torch.Tensor) -> None:
    _, meta = arrays.PYTORCH.inspect(as_bits(_as_stored(view)))
    arrays.describe(meta)  # It raises ValueError for an overlap.
