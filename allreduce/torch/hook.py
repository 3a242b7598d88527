"""A communication hook for DistributedDataParallel."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from allreduce.comm.operands import CollectiveCall
from allreduce.torch.pipelines import runner_of


def ddp_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket of gradients through a pipeline, whichever backend the group has.

        model.register_comm_hook({"wire": "bf16"}, allreduce.torch.ddp_hook)

    `state` is None, the model's process group, or a dict with any of these keys:
        group: The model's process group; by default the world.
        wire: "bf16" or "q8_0", to send fewer bytes and lose precision.
        path: In place of the pipeline's.
    """
    options = dict(state) if isinstance(state, Mapping) else {"group": state}
    group, wire, path = (options.pop(name, None) for name in ("group", "wire", "path"))
    if options:
        raise TypeError(f"ddp_hook has no option {next(iter(options))!r}; it has group, wire, path")
    gradients = bucket.buffer()
    runner = runner_of(group, {"device": gradients.device})
    calls = [(CollectiveCall("allreduce", "avg", path, wire), (gradients,))]
    return runner.run(calls, gradients, is_async=True).get_future()
