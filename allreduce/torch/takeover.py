"""Gives our backend to a program that asks for PyTorch's own, and leaves it the name it asked for.

Frameworks refuse a name that they do not know, and choose devices by those that they do.
"""

import functools
import sys
from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from allreduce.comm import environment
from allreduce.torch.backend import register
from allreduce.torch.compat import groups
from allreduce.torch.process_group import NAME, PipelineGroup

_REPLACED = {dist.Backend.GLOO, dist.Backend.NCCL}
# A thread may count on its CPU calls having an order of their own, as that of `async_save` does.
_MIXED = f"cpu:gloo,cuda:{NAME}"


@functools.cache
def install() -> None:
    """Make every later group ours, if it asks for Gloo, NCCL or the default."""
    register()  # First, and `import allreduce.torch` may not have come so far.
    groups.wrap_new_group(_replace)


def _replace(create: groups.CreateGroup, request: groups.GroupRequest) -> dist.ProcessGroup:
    backends = groups.backends_in(request.backend)
    if not _REPLACED.issuperset(backends.values()):
        return create(request)
    is_mixed = len(set(backends.values())) > 1 and torch.cuda.is_available()
    ours = request._replace(backend=_MIXED if is_mixed else NAME)
    is_default_timeout = request.timeout == groups.default_timeout(request.backend)
    if is_default_timeout and (seconds := environment.seconds("ALLREDUCE_TIMEOUT")):
        ours = ours._replace(timeout=timedelta(seconds=seconds))
    if dist.Backend.NCCL not in backends.values() and not isinstance(ours.backend_options, Mapping):
        ours = ours._replace(backend_options=None)  # PyTorch ignores Gloo's too.
    group = create(ours)
    if isinstance(group, PipelineGroup):  # Else this rank is no member.
        groups.rename_backend(group, request.backend)
        group.backend_name = backends.get("cuda") or backends["cpu"]
        if not dist.is_initialized() and group.rank() == 0:
            sys.stderr.write(
                f"allreduce: serving torch.distributed in place of {group.backend_name}, "
                f"on {group.size()} rank{'s' * (group.size() > 1)}\n"
            )
    return group
