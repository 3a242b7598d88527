"""DDP's `join`, and the allocation of its buckets."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from allreduce.torch.compat.checks import require
from allreduce.torch.compat.dispatcher import Intercepting, never_trace

_JOIN = require("torch.distributed.algorithms.join:Join")
require("torch.distributed.algorithms.join:Join.notify_join_context")
require("torch.distributed:Reducer._rebuild_buckets")

# It takes a count, a dtype and a device. It returns None to leave a tensor to PyTorch.
Allocate = Callable[[int, torch.dtype, torch.device], torch.Tensor | None]
_bucket_allocators = weakref.WeakKeyDictionary[Any, Allocate]()  # By reducer.


def keep_counts_of_joiners() -> None:
    """Keep alive the work by which `join` counts the ranks that still train.

    DDP holds only its C++ half, whose `wait` alone would never return.
    """
    notify, works = _JOIN.notify_join_context, weakref.WeakKeyDictionary[Any, Any]()

    @functools.wraps(notify)
    def notify_and_keep(joinable: Any) -> torch.distributed.Work | None:
        if (work := notify(joinable)) is not None:
            works[joinable.join_process_group] = work
        return work

    _JOIN.notify_join_context = staticmethod(notify_and_keep)


def will_rebuild_buckets(model: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Whether DDP has yet to allocate its buckets anew, as it does after the first step."""
    rebuilds = model.static_graph or not model.find_unused_parameters
    return bool(rebuilds and not model._has_rebuilt_buckets)


def rebuild_buckets_with(
    model: torch.nn.parallel.DistributedDataParallel, allocate: Allocate
) -> None:
    _wrap_rebuild_buckets()
    _bucket_allocators[model.reducer] = allocate


@functools.cache
def _wrap_rebuild_buckets() -> None:
    rebuild = torch.distributed.Reducer._rebuild_buckets

    def rebuild_buckets(reducer: Any) -> bool:
        if (allocate := _bucket_allocators.get(reducer)) is None:
            return bool(rebuild(reducer))

        def call(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
            tensor = None
            if op is torch.ops.aten.empty.memory_format and len(arguments[0]) == 1:
                tensor = allocate(arguments[0][0], keywords.get("dtype"), keywords.get("device"))
            return op(*arguments, **keywords) if tensor is None else tensor

        with Intercepting(call):
            has_rebuilt = bool(rebuild(reducer))
        if has_rebuilt:
            del _bucket_allocators[reducer]
        return has_rebuilt

    never_trace(rebuild_buckets)
    torch.distributed.Reducer._rebuild_buckets = rebuild_buckets


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """Return what `torch.compile` has wrapped, or else the model itself."""
    return getattr(model, "_orig_mod", model)
