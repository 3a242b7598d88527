"""The process group whose calls on one kind of device are left to PyTorch's own backend."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from allreduce.torch.compat import dispatcher, groups
from allreduce.torch.compat.dispatcher import untraced
from allreduce.torch.process_group import PipelineGroup
from allreduce.torch.tensors import tensors_in


def _routed(name: str) -> Callable[..., dist.Work]:
    """Return a method of `MixedGroup` that chooses the backend by its first tensor's device."""

    def call(self: "MixedGroup", *arguments: Any, **keywords: Any) -> dist.Work:
        tensor = next(tensors_in(arguments), None)
        if tensor is None or tensor.device.type != self.settings.other_device:
            return getattr(PipelineGroup, name)(self, *arguments, **keywords)
        self.runner.sequence_number += 1
        is_intercepted = dispatcher.is_intercepted([tensor])
        with dispatcher.naming_group(self) if is_intercepted else contextlib.nullcontext():
            return self._fallback.unlogged(self._twin, name, *arguments, **keywords)

    return call


@untraced
class MixedGroup(PipelineGroup):
    """The group of a backend string such as "cpu:gloo,cuda:allreduce".

    The other device's calls go to PyTorch's backend in an order of their own, on which a thread may
    count. Sends and receives are PyTorch's on either device, and `barrier` is ours.
    """

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return device.type != self.settings.other_device and super().supports_tensor_alloc(device)

    allreduce = _routed("allreduce")
    allreduce_coalesced = _routed("allreduce_coalesced")
    reduce = _routed("reduce")
    broadcast = _routed("broadcast")
    allgather = _routed("allgather")
    allgather_coalesced = _routed("allgather_coalesced")
    all_gather_single = _allgather_base = _routed(groups.ALLGATHER_BASE)
    allgather_into_tensor_coalesced = _routed("allgather_into_tensor_coalesced")
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter = _routed("reduce_scatter")
    reduce_scatter_single = _reduce_scatter_base = _routed(groups.REDUCE_SCATTER_BASE)
    reduce_scatter_tensor_coalesced = _routed("reduce_scatter_tensor_coalesced")
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    gather = _routed("gather")
    gather_single = gather_into_tensor = _routed("gather_single")
    scatter = _routed("scatter")
    alltoall = _routed("alltoall")
    all_to_all_single = alltoall_base = _routed("alltoall_base")
