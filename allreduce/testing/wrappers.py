"""Calls a function on a rank, with a pipeline or a process group that lasts for the call."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from allreduce.pipeline import Pipeline

Result = TypeVar("Result")


def call_with_pipeline(
    function: Callable[..., Result], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Result:
    """Call a function with a new pipeline. Closing that raises any fault of queued work."""
    with Pipeline(**options) as pipe:
        _make_current(pipe.device)
        return function(pipe, *arguments)


def call_in_process_group(
    function: Callable[..., Result],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    store: Path,
) -> Result:
    """Call a function in a new default group. Destroying that raises any fault of queued work."""
    from unittest import mock

    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    import allreduce.torch

    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    if options.get("device") is None and torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())  # An earlier call's would count.
    # With a store of its own, the group does not depend on MASTER_ADDR and its like.
    members = {"store": dist.FileStore(str(store)), "rank": rank, "world_size": size}
    dist.init_process_group("allreduce", pg_options=options, **members)
    try:
        device = allreduce.torch.pipeline().device
        _make_current(device)
        torch_device = torch.device("cpu" if device == "cpu" else f"cuda:{device}")
        variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
        with mock.patch.dict(os.environ, variables):
            return function(torch_device, *arguments)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _make_current(device: int | str) -> None:
    if device == "cpu":
        return
    import cupy

    cupy.cuda.Device(device).use()
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_available():
        torch.cuda.set_device(device)
