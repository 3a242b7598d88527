"""The feedback that `ddp_hook` keeps. It belongs to the parameters, since DDP's buckets change."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from allreduce.torch.compat.ddp import uncompiled


class _Kept(NamedTuple):
    """A parameter's feedback, and once the hook has seen it, that of its whole bucket."""

    own: torch.Tensor
    bucket: torch.Tensor | None = None
    members: tuple[int, ...] = ()  # The ids of that bucket's parameters, in their order.


_kept = WeakIdKeyDictionary()  # A `_Kept` for each parameter.


def feedback_of(bucket: dist.GradBucket) -> torch.Tensor:
    """Return a bucket's feedback. For a new bucket, that of its parameters moves there."""
    parameters = bucket.parameters()
    members, first = tuple(map(id, parameters)), _kept.get(parameters[0])
    if first and first.members == members:
        return first.bucket
    feedback, start = torch.zeros_like(bucket.buffer(), dtype=torch.float32), 0
    for parameter in parameters:
        # A gradient lies in its bucket as its parameter does in memory.
        layout = torch.empty_like(_as_real(parameter), device="meta")
        own = feedback.as_strided(layout.shape, layout.stride(), start)
        if earlier := _kept.get(parameter):
            own.copy_(earlier.own)
        _kept[parameter] = _Kept(own, feedback, members)
        start += own.numel()
    return feedback


def feedback_state_dict(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return a copy on the CPU of this rank's feedback in `ddp_hook`, by the parameters' names."""
    return {
        name: _kept[parameter].own.to("cpu", copy=True)
        for name, parameter in _named_parameters(model).items()
        if parameter in _kept
    }


def load_feedback_state_dict(model: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    """Replace this rank's feedback with one from `feedback_state_dict`. What that lacks is zero."""
    parameters = _named_parameters(model)
    if not isinstance(state, Mapping) or not all(map(torch.is_tensor, state.values())):
        raise TypeError("state must be one rank's dict of tensors, as `feedback_state_dict` gives")
    for name, saved in state.items():
        if name not in parameters:
            raise ValueError(f"the feedback is for {name!r}, but the model has no such parameter")
        if saved.shape != (shape := _as_real(parameters[name]).shape):
            raise ValueError(
                f"the feedback for {name!r} must have the shape {[*shape]}, not {[*saved.shape]}"
            )
    for name, parameter in parameters.items():
        kept = _kept.get(parameter)
        if kept and kept.members:  # In place, since its bucket may be shared with other modules.
            kept.own.copy_(state.get(name, torch.zeros(())).detach())
        elif name in state:
            _kept[parameter] = _Kept(state[name].detach().clone())
        else:
            _kept.pop(parameter, None)


def _named_parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Name them as the model does without DDP and `torch.compile`, which wrap it in any order."""
    inner = model.module if isinstance(model, DistributedDataParallel) else uncompiled(model)
    return dict(model.named_parameters()) if inner is model else _named_parameters(inner)


def _as_real(parameter: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(parameter) if parameter.is_complex() else parameter
