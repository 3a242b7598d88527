"""The public functions, which reach a pipeline from a process group of any backend.

A group of ours has its own. For any other, one is opened on first use and attached to it.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from allreduce.pipeline import Pipeline
from allreduce.torch.backend import GroupMembers, open_pipeline, seconds_of
from allreduce.torch.buffers import BucketArena
from allreduce.torch.compat import ddp, groups
from allreduce.torch.feedback import feedback_of
from allreduce.torch.process_group import PipelineGroup
from allreduce.torch.runner import Runner

_attached: dict[dist.ProcessGroup, Runner] = {}  # For the groups of other backends.


def ddp_hook(
    state: dist.ProcessGroup | Mapping[str, Any] | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket of gradients through a pipeline, whichever backend the group has.

        model.register_comm_hook({"wire": "bf16"}, allreduce.torch.ddp_hook)

    `state` is None, the model's process group, or a dict with any of these keys:
        group: The model's process group; by default the world.
        wire: "bf16", "q8_0" or "q4", to send fewer bytes and lose precision.
        feedback: Whether to carry what the wire drops into the next step. By default only for "q4".
        path: In place of the pipeline's.
    """
    options = dict(state) if isinstance(state, Mapping) else {"group": state}
    group, wire, path = (options.pop(name, None) for name in ("group", "wire", "path"))
    has_feedback = options.pop("feedback", wire == "q4")
    if options:
        raise TypeError(
            f"ddp_hook has no option {next(iter(options))!r}; it has group, wire, feedback, path"
        )
    if not isinstance(has_feedback, bool):
        raise TypeError(f"feedback must be True or False, not {type(has_feedback).__name__}")
    gradients = bucket.buffer()
    if wire == "bf16" and gradients.dtype == torch.bfloat16:  # Other buckets may be F32.
        has_feedback = False
    runner = _runner_of(group, {"device": gradients.device})
    tensors = (None, gradients, feedback_of(bucket)) if has_feedback else (gradients,)
    calls = [(("allreduce", "avg", path, wire), tensors)]
    return runner.run(calls, gradients, is_async=True).get_future()


def pipeline(group: dist.ProcessGroup | None = None) -> Pipeline:
    """Return the `Pipeline` of a process group, by default the world.

    For a group of another backend, the first call opens one, and is collective.
    """
    return _runner_of(group, {}).pipe


def use_symmetric_memory(model: torch.nn.Module) -> None:
    """Have DDP and FSDP2 keep a model's communication buffers where collectives need no staging.

    Every rank calls it, once the model is wrapped or sharded and before it trains. The buffers stay
    where they are if the ranks cannot address each other's memory.
    """
    from torch.distributed.fsdp import FSDPModule

    kinds = FSDPModule, DistributedDataParallel
    if not (parallel := [each for each in model.modules() if isinstance(each, kinds)]):
        raise ValueError("the model is under neither DistributedDataParallel nor fully_shard")
    for module in parallel:
        if isinstance(module, FSDPModule):
            module.set_allocate_memory_from_process_group_for_comm(True)
        elif not ddp.will_rebuild_buckets(module):
            raise ValueError(
                "DDP allocates its buckets anew only before its second step, and never with "
                "find_unused_parameters unless static_graph is set too"
            )
        elif isinstance(group := module.process_group, PipelineGroup) and (
            group.supports_tensor_alloc(module.device)
        ):
            ddp.rebuild_buckets_with(module, BucketArena(group.runner.pipe, module).allocate)


def _runner_of(group: dist.ProcessGroup | None, options: Mapping[str, Any]) -> Runner:
    """Return a group's runner. `options` count only if its pipeline is opened now."""
    if group is None:
        group = groups.default_group()
    if isinstance(group, PipelineGroup):
        return group.runner
    if group not in _attached:
        _close_orphans()
        _attached[group] = Runner(_open_attached(group, options))
    return _attached[group]


def _open_attached(group: dist.ProcessGroup, options: Mapping[str, Any]) -> Pipeline:
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is no member of the group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group, not {type(group).__name__}")
    if groups.is_destroyed(group):
        raise ValueError("the process group has been destroyed")
    members = GroupMembers(
        groups.store_of(group), group.rank(), dist.get_process_group_ranks(group)
    )
    defaults = {"device": group.bound_device_id}
    if (timeout := groups.timeout_of(group)) is not None:
        defaults["timeout"] = seconds_of(timeout)
    if torch.device("cpu") in groups.devices_of(group):
        dist.all_reduce(torch.zeros(1), group=group)  # Gloo notices at once a rank that is gone.
    pipe, _ = open_pipeline(members, {**defaults, **options})
    return pipe


def _close_orphans() -> None:
    """Close the pipelines of destroyed groups. PyTorch does not tell us when it destroys one."""
    for group in list(filter(groups.is_destroyed, _attached)):
        _attached.pop(group).close()
