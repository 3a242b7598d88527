"""What a backend in Python can learn only from the frames of PyTorch that call it."""

import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

_MAX_DEPTH = 8


def bound_device() -> Any:
    """For the creation of a group: its `device_id`, or None."""
    return _variables_of("_new_process_group_helper").get("device_id")


def backends() -> dict[str, str]:
    """For the creation of a group: the backend that the program has named for each device."""
    config = _variables_of("_new_process_group_helper").get("backend_config")
    return config.get_device_backend_map() if config else {}


def finish_destroying() -> None:
    """For a shutdown that raises, after which PyTorch would still hold its groups."""
    if variables := _variables_of("destroy_process_group"):
        dist.destroy_process_group(variables["group"])


def unsent_batch() -> Sequence[Any] | None:
    """For a send or a receive of `batch_isend_irecv`: its whole list, until one returns a work."""
    variables = _variables_of("batch_isend_irecv")
    if not variables:
        return None
    return [] if variables["reqs"] else list(variables["p2p_op_list"])


def is_counting_joiners() -> bool:
    """For an allreduce: whether it is the one by which `join` counts the ranks that still train."""
    return bool(_variables_of("notify_join_context"))


def _variables_of(function: str) -> Any:
    frame = sys._getframe()
    for _ in range(_MAX_DEPTH):
        if frame.f_code.co_name == function and frame.f_globals["__name__"].startswith("torch."):
            return frame.f_locals
        if frame.f_back is None:
            break
        frame = frame.f_back
    return {}
