"""Which device each rank gets, and a rank's pipeline on it."""

import operator
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from allreduce.devices import discovery
from allreduce.pipeline import Pipeline

Result = TypeVar("Result")


def devices(ranks: int) -> list[int | str]:
    """Return a device for each rank: the GPUs' indices in turn, or "cpu" if there is no GPU."""
    ranks = checked_ranks(ranks)
    gpus = len(discovery.visible_gpus())
    if gpus and (missing := discovery.missing_gpu_package()):
        warnings.warn(f"using the CPU although there is a GPU: {missing}", RuntimeWarning, 2)
        gpus = 0
    return [rank % gpus if gpus else "cpu" for rank in range(ranks)]


def checked_ranks(ranks: int) -> int:
    if isinstance(ranks, bool) or not hasattr(ranks, "__index__"):
        raise TypeError(f"ranks must be an integer, not {ranks!r}")
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, not {ranks}")
    return operator.index(ranks)


def call_with_pipeline(
    function: Callable[..., Result], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Result:
    """Runs on a rank. Closing synchronizes, so a fault in queued GPU work is raised here."""
    with Pipeline(**options) as pipe:
        if isinstance(pipe.device, int):
            _make_current(pipe.device)
        return function(pipe, *arguments)


def _make_current(gpu: int) -> None:
    import cupy

    cupy.cuda.Device(gpu).use()
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_available():
        torch.cuda.set_device(gpu)
