"""Contiguous copies of the views in a call that Gloo or NCCL makes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from allreduce import arrays
from allreduce.torch.tensors import as_bits, plain


class Staging:
    """A call's arguments, with a contiguous copy in place of each view.

    Gloo and NCCL take a tensor's memory as it lies, whatever its strides and its lazy conjugation
    or negation. In every call of theirs, only the first argument holds tensors that are written.
    """

    def __init__(self, arguments: Sequence[Any], writes: bool, on_host: bool = False) -> None:
        """`on_host` also copies GPU tensors. Raises ValueError if an output overlaps itself."""
        self._on_host = on_host
        self._deliveries: list[tuple[Any, Any]] = []
        self._given = arguments
        self.outputs = list(tensors_in(arguments[0]))
        self.arguments = [
            self._staged(each, writes and index == 0) for index, each in enumerate(arguments)
        ]

    @property
    def must_deliver(self) -> bool:
        return bool(self._deliveries)

    def deliver(self) -> None:
        """Copy the results into the caller's views, once the call has written them."""
        with torch.inference_mode():  # It can write any tensor, whichever thread this runs on.
            for view, copy in self._deliveries:
                view.copy_(copy)

    def memory(self) -> list[Any]:
        """Return tensors over all the memory that the call and the delivery use."""
        return [_as_stored(each) for each in tensors_in([self._given, self.arguments])]

    def _staged(self, value: Any, is_written: bool) -> Any:
        if isinstance(value, list | tuple):
            return [self._staged(each, is_written) for each in value]
        if not isinstance(value, torch.Tensor):
            return value
        tensor = plain(value)
        if tensor.layout is not torch.strided or tensor.is_nested:
            return tensor
        is_view = not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg()
        if not is_view and not (self._on_host and tensor.is_cuda):
            return tensor
        view = tensor.data  # Autograd sees no write, as for a tensor that is handed over itself.
        copy = view.new_empty(view.shape, device="cpu" if self._on_host else view.device)
        if is_written:
            _require_no_overlap(view)
            self._deliveries.append((view, copy))
        return copy.copy_(view)  # An output's too, since a call may write only a part of it.


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _as_stored(tensor: Any) -> Any:
    """Return the tensor without its lazy conjugation and negation."""
    tensor = plain(tensor)
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return torch._neg_view(tensor) if tensor.is_neg() else tensor


def _require_no_overlap(view: Any) -> None:
    _, meta = arrays.PYTORCH.inspect(as_bits(_as_stored(view)))
    arrays.describe(meta)
