"""A process group's pipeline: its own if the backend is ours, else one that is opened beside it."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from allreduce.pipeline import Pipeline
from allreduce.torch.joining import Members, open_pipeline, seconds_of
from allreduce.torch.process_group import PipelineGroup
from allreduce.torch.runner import Runner

_beside: dict[Any, Runner] = {}


def pipeline(group: Any = None) -> Pipeline:
    """Return the `Pipeline` of a process group, by default the world.

    For a group of another backend, the first call opens one, and is collective.
    """
    return runner_of(group, {}).pipe


def runner_of(group: Any, options: Mapping[str, Any]) -> Runner:
    """`options` count only for a pipeline that is opened now."""
    if group is None:
        group = dist.distributed_c10d._get_default_group()
    if isinstance(group, PipelineGroup):
        return group.runner
    if group not in _beside:
        _close_orphans()
        _beside[group] = Runner(_open_beside(group, options))
    return _beside[group]


def _open_beside(group: Any, options: Mapping[str, Any]) -> Pipeline:
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is no member of the group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group, not {type(group).__name__}")
    if _is_destroyed(group):
        raise ValueError("the process group has been destroyed")
    store = dist.distributed_c10d._get_process_group_store(group)
    members = Members(store, group.rank(), dist.get_process_group_ranks(group))
    defaults = {"device": group.bound_device_id}
    backend = group._get_backend(group._device_types[0])
    if hasattr(backend, "options"):
        defaults["timeout"] = seconds_of(backend.options._timeout)
    if torch.device("cpu") in group._device_types:
        dist.all_reduce(torch.zeros(1), group=group)  # Gloo notices at once a rank that is gone.
    return open_pipeline(members, {**defaults, **options})[0]


def _close_orphans() -> None:
    """PyTorch does not tell us when it destroys a group that is not ours."""
    for group in list(filter(_is_destroyed, _beside)):
        _beside.pop(group).close()


def _is_destroyed(group: Any) -> bool:
    return group not in dist.distributed_c10d._world.pg_map
