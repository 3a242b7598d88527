"""The group of a backend string such as "cpu:gloo,cuda:allreduce".

The other device's calls have an order of their own, on which a thread may count.
"""

from collections.abc import Callable
from typing import Any

import torch

from allreduce.torch.process_group import PipelineGroup
from allreduce.torch.staging import tensors_in
from allreduce.torch.untraced import untraced


def _routed(name: str) -> Callable[..., Any]:
    def call(self: "MixedGroup", *arguments: Any, **keywords: Any) -> Any:
        tensor = next(tensors_in(arguments), None)
        if tensor is not None and tensor.device.type == self.other_device:
            return self._fallback.unlogged(self.other_group, name, *arguments, **keywords)
        return getattr(PipelineGroup, name)(self, *arguments, **keywords)

    return call


@untraced
class MixedGroup(PipelineGroup):
    """Sends and receives are PyTorch's own on either device, and `barrier` is ours."""

    def __init__(self, other_device: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.other_device = other_device
        self.other_group = torch.distributed.ProcessGroup(self.rank(), self.size())
        self._fallback.register_with(self.other_group)

    allreduce = _routed("allreduce")
    allreduce_coalesced = _routed("allreduce_coalesced")
    reduce = _routed("reduce")
    broadcast = _routed("broadcast")
    allgather = _routed("allgather")
    allgather_coalesced = _routed("allgather_coalesced")
    all_gather_single = _allgather_base = _routed("_allgather_base")
    allgather_into_tensor_coalesced = _routed("allgather_into_tensor_coalesced")
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter = _routed("reduce_scatter")
    reduce_scatter_single = _reduce_scatter_base = _routed("_reduce_scatter_base")
    reduce_scatter_tensor_coalesced = _routed("reduce_scatter_tensor_coalesced")
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    gather = _routed("gather")
    scatter = _routed("scatter")
    alltoall = _routed("alltoall")
    all_to_all_single = alltoall_base = _routed("alltoall_base")
