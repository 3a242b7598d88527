"""Checks the lists of tensors that PyTorch passes, and fills in its options."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from allreduce.torch.tensors import plain

Tensors = Sequence[Any]

_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


class Arguments:
    """Each method returns the tensors that it has checked."""

    def __init__(self, rank: int, size: int, refuse: Callable[[str], NoReturn]) -> None:
        self._rank = rank
        self._size = size
        self._refuse = refuse

    def only(self, tensors: Any) -> Any:
        if not isinstance(tensors, (list, tuple)):
            return plain(tensors)
        if len(tensors) != 1:
            self._refuse(f"a rank passes one tensor to this call, not {len(tensors)}")
        return plain(tensors[0])

    def some(self, tensors: Tensors) -> list[Any]:
        if not tensors:
            self._refuse("the list of tensors is empty")
        return list(map(plain, tensors))

    def pairs(self, outputs: Tensors, inputs: Tensors) -> list[tuple[Any, Any]]:
        if len(outputs) != len(inputs):
            self._refuse(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")
        pairs = list(zip(self.some(outputs), self.some(inputs), strict=True))
        for output, tensor in pairs:
            self._require_alike(output, tensor, "output")
        if len({tensor.device for tensor in inputs}) > 1:
            self._refuse("the tensors of one call must be on one device")
        return pairs

    def one_for_each_rank(self, lists: Any, model: Any, role: str) -> list[Any]:
        """They must be of the kind of `model`, and this rank's of its size."""
        is_nested = len(lists) == 1 and not isinstance(lists[0], torch.Tensor)
        tensors = list(map(plain, lists[0] if is_nested else lists))
        if len(tensors) != self._size:
            self._refuse(
                f"the {role} list must have a tensor for each of {self._size} ranks, "
                f"but has {len(tensors)}"
            )
        for tensor in tensors:
            self._require_alike(tensor, model, role)
        if (count := tensors[self._rank].numel()) != model.numel():
            self._refuse(
                f"{role} {self._rank} of the list has {count} elements, "
                f"but this rank's own tensor has {model.numel()}"
            )
        return tensors

    def _require_alike(self, tensor: Any, model: Any, role: str) -> None:
        if tensor.layout is not torch.strided or model.layout is not torch.strided:
            self._refuse("sparse tensors are not supported; pass dense ones")
        if tensor.device != model.device or tensor.dtype != model.dtype:
            self._refuse(
                f"an {role} is {tensor.dtype} on {tensor.device}, "
                f"but another tensor of the call is {model.dtype} on {model.device}"
            )


def in_full(kind: type, opts: Any, first: str, short: dict[str, Any]) -> Any:
    """A program that calls the group itself may give single options, the `first` by position."""
    if type(opts) is kind:
        return opts
    full = kind()
    for name, value in ({first: opts} | short).items():
        if name not in _FIELDS:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value is not None:
            setattr(full, _FIELDS[name], value)
    return full
