"""Connects PyTorch's Gloo among a group's ranks."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from allreduce.group.base import Group
from allreduce.group.waiting import Errand

_GRACE_SECONDS = 2.0  # Our deadline comes before Gloo's, because our error names the rank.


def connect_gloo(group: Group, store: Any) -> Any:
    """Collective. The store must hold no keys yet."""
    is_on_one_node = group.is_on_one_node()
    options = dist.ProcessGroupGloo._Options()
    options._timeout = timedelta(seconds=group.timeout + _GRACE_SECONDS)
    options._devices = group.together(lambda: _devices(is_on_one_node))
    connecting = Errand(lambda: dist.ProcessGroupGloo(store, group.rank, group.size, options))
    group.wait(connecting.is_done, "Gloo's set-up")
    return group.together(connecting.result)


def _devices(is_on_one_node: bool) -> list[Any]:
    gloo = dist.ProcessGroupGloo
    if is_on_one_node:  # So that its port is closed to other machines.
        return [gloo.create_device(hostname="127.0.0.1")]
    if interfaces := os.getenv("GLOO_SOCKET_IFNAME"):
        return [gloo.create_device(interface=name) for name in interfaces.split(",")]
    return [gloo.create_default_device()]
