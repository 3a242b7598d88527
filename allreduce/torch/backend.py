"""Creates our process groups for PyTorch."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.comm.communicator import Communicator
from allreduce.errors import describe_exception
from allreduce.torch import callers, functional
from allreduce.torch.fallback import FallbackBackend
from allreduce.torch.joining import Members, open_pipeline, seconds_of
from allreduce.torch.mixed import MixedGroup
from allreduce.torch.process_group import NAME, PipelineGroup
from allreduce.torch.runner import Runner


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(order: Any, pg_options: Any) -> PipelineGroup:
    """Collective. `order` is what PyTorch says of the group."""
    functional.install()
    other_device = _other_device()
    nccl_options = pg_options if _is_for_nccl(pg_options) else None
    given = _inherited() | _given(None if nccl_options else pg_options)
    options = {"timeout": seconds_of(order.timeout), **given}
    if device := callers.bound_device():
        options.setdefault("device", device)
    ranks = order.global_ranks_in_group or range(order.group_size)
    pipe, store = open_pipeline(Members(order.store, order.group_rank, ranks), options)
    fallback = None
    try:
        runner = Runner(pipe)
        fallback = FallbackBackend(runner, store, order.group_id, ranks, nccl_options)
        pipe.barrier()  # The rank that serves the store may end as soon as it returns.
    except BaseException as error:
        exit_policy.leave_for(error, Communicator.of(pipe).leave)
        if fallback:
            fallback.leave(describe_exception(error), True)
        raise
    parts = runner, fallback, order.store, given | {"device": pipe.device}
    return MixedGroup(other_device, *parts) if other_device else PipelineGroup(*parts)


def _is_for_nccl(pg_options: Any) -> bool:
    return dist.is_nccl_available() and isinstance(pg_options, dist.ProcessGroupNCCL.Options)


def _given(pg_options: Any) -> dict[str, Any]:
    if not isinstance(pg_options, Mapping | None):
        raise TypeError(
            "pg_options must be a dict of Pipeline's arguments, such as {'reproducible': True}, "
            f"not {type(pg_options).__name__}"
        )
    return dict(pg_options or {})


def _inherited() -> dict[str, Any]:
    """A new group has the device and the options of the default one, but a timeout of its own."""
    if not isinstance(dist.group.WORLD, PipelineGroup):
        return {}
    options = dist.group.WORLD.pipeline_options
    return {name: value for name, value in options.items() if name != "timeout"}


def _other_device() -> str | None:
    """Return the kind of device for which the program has named PyTorch's own backend."""
    others = {device: name for device, name in callers.backends().items() if name != NAME}
    if others not in ({}, {"cpu": "gloo"}, {"cuda": "nccl"}):
        raise ValueError(f"'{NAME}' can be mixed with cpu:gloo or cuda:nccl, not with {others}")
    return next(iter(others), None)
