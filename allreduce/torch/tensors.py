"""Adapts PyTorch's tensors to what a pipeline, Gloo and NCCL take."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from allreduce import arrays
from allreduce.comm.overlap import overlaps
from allreduce.dtypes import DTYPES
from allreduce.torch.compat import runtime

Tensors = Sequence[torch.Tensor]

_NCCL_DTYPES = {
    getattr(torch, name)
    for name, row in DTYPES.items()
    # PyTorch's NCCL backend lacks the wider unsigned integers.
    if hasattr(torch, name) and row.nccl_name and (row.kind != "unsigned" or row.itemsize == 1)
}


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether it is lazily conjugated or negated, so that its memory does not hold its values."""
    return bool(tensor.is_conj() or tensor.is_neg())


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, or a copy of it if it `is_lazy`."""
    return tensor.detach().resolve_conj().resolve_neg() if is_lazy(tensor) else tensor


def flatten(tensors: Tensors) -> torch.Tensor:
    """Return a new flat tensor with the elements of all."""
    whole = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))
    # With `out`, autocast leaves it alone.
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors], out=whole)


def unflatten_into(outputs: Tensors, whole: torch.Tensor) -> None:
    """Copy the parts of a flat tensor into `outputs`, which undoes `flatten`."""
    parts = whole.split([output.numel() for output in outputs])
    for output, part in zip(outputs, parts, strict=True):
        output.copy_(part.view(output.shape))


def for_nccl(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous tensor as it is, or its bytes if NCCL cannot send its dtype."""
    if tensor.dtype in _NCCL_DTYPES:
        return tensor
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def sharing_memory(tensors: Tensors) -> set[int]:
    """Return the indices of the tensors that share memory with an earlier one."""
    addresses, described = zip(*(_describe(each, writes=False) for each in tensors), strict=True)
    return {second for _, second in overlaps(described, addresses)}


def require_writable(tensor: torch.Tensor) -> None:
    """Raise ValueError if its elements overlap, as after `expand`."""
    if not tensor.is_contiguous():
        _describe(tensor, writes=True)


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the tensor without its lazy conjugation and negation."""
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return runtime.neg_view(tensor) if tensor.is_neg() else tensor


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
        """Copy the views. With `on_host`, also GPU and sparse tensors, and all to the CPU.

        Raises ValueError if the call `writes` an output that overlaps itself.
        """
        self.then: Callable[[], None] | None = None  # Follows `copy_back`.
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
        for view, copy in self._copies:
            # Inference mode can write any tensor, but would make a sparse one's values read-only.
            with torch.no_grad() if view.is_sparse else torch.inference_mode():
                view.copy_(copy)
        if self.then:
            self.then()

    def memory(self) -> list[torch.Tensor]:
        """Return tensors over all the memory that the call and `copy_back` use."""
        return [as_stored(each) for each in tensors_in([self._given, self.arguments])]

    def _staged(self, value: Any, is_written: bool) -> Any:
        if isinstance(value, list | tuple):
            return [self._staged(each, is_written) for each in value]
        return self._staged_tensor(value, is_written) if isinstance(value, torch.Tensor) else value

    def _staged_tensor(self, tensor: torch.Tensor, is_written: bool) -> torch.Tensor:
        if tensor.is_sparse and self._on_host:
            self._copies.append((tensor, copy := tensor.detach().to("cpu", copy=True)))
            return copy
        if tensor.layout is not torch.strided or tensor.is_nested:
            return tensor
        is_view = not tensor.is_contiguous() or is_lazy(tensor)
        if not is_view and not (self._on_host and tensor.is_cuda):
            return tensor
        view = tensor.data  # Autograd sees no write, as for a tensor that is passed as it is.
        copy = view.new_empty(view.shape, device="cpu" if self._on_host else view.device)
        if is_written:
            require_writable(view)
            self._copies.append((view, copy))
        return copy.copy_(view)  # An output's too, since a call may write only a part of it.


def _describe(tensor: torch.Tensor, writes: bool) -> tuple[int, arrays.ArrayInfo]:
    address, meta = arrays.PYTORCH.inspect(as_stored(tensor))
    return address, arrays.describe(meta, writes, only_moves=True)
