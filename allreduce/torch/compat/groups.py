"""How PyTorch creates, destroys and describes process groups."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from allreduce.torch.compat.checks import (
    C10D,
    VERSION,
    require,
    require_function,
    require_members,
    unsupported,
)

_MAX_FRAMES = 8  # From a probe up to the function of PyTorch's that it looks for.

# The creation of groups.

_c10d = require(C10D)
_NCCL_TIMEOUT = require("torch.distributed.constants:default_pg_nccl_timeout")
_NEW_GROUP = "_new_process_group_helper"
require(f"{C10D}:BackendConfig.get_device_backend_map")
require(f"{C10D}:_world.pg_backend_config")


class GroupRequest(NamedTuple):
    """What a program asks of a new group, beyond what PyTorch passes to its backend."""

    backend: str  # Such as "nccl", or "cpu:gloo,cuda:nccl".
    backend_options: object
    timeout: timedelta
    device_id: torch.device | None


CreateGroup = Callable[[GroupRequest], torch.distributed.ProcessGroup]
_NEW_GROUP_SIGNATURE = inspect.signature(require(f"{C10D}:{_NEW_GROUP}"))
if _missing := set(GroupRequest._fields).difference(_NEW_GROUP_SIGNATURE.parameters):
    raise ImportError(unsupported(f"the argument `{min(_missing)}` of `{C10D}.{_NEW_GROUP}`"))


def wrap_new_group(
    wrapper: Callable[[CreateGroup, GroupRequest], torch.distributed.ProcessGroup],
) -> None:
    """Have each new group created by `wrapper`, which is given the function that did so before."""
    helper = getattr(_c10d, _NEW_GROUP)

    @functools.wraps(helper)
    def new_group(*arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        given: Any = _NEW_GROUP_SIGNATURE.bind(*arguments, **keywords).arguments
        store = None

        def create(request: GroupRequest) -> torch.distributed.ProcessGroup:
            nonlocal store
            group, store = helper(**given | request._asdict())
            return group

        group = wrapper(create, GroupRequest(*map(given.get, GroupRequest._fields)))
        return group, store

    setattr(_c10d, _NEW_GROUP, new_group)


def backends_in(backend: str) -> dict[str, str]:
    """Return the name of the backend for each type of device."""
    return dict(_c10d.BackendConfig(backend).get_device_backend_map())


def default_timeout(backend: str) -> timedelta:
    """Return the timeout that PyTorch gives a group for which the program names none."""
    is_nccl = backend == torch.distributed.Backend.NCCL
    timeout: timedelta = (is_nccl and _NCCL_TIMEOUT) or torch.distributed.default_pg_timeout
    return timeout


def rename_backend(group: torch.distributed.ProcessGroup, backend: str) -> None:
    """Change what `get_backend` and `get_backend_config` say of a group."""
    _c10d._world.pg_map[group] = backend, store_of(group)
    _c10d._world.pg_backend_config[group] = str(_c10d.BackendConfig(backend))


# What PyTorch has no way to tell a group in Python, which must read it from its callers' frames.

_DESTROY_GROUP = require_function(C10D, "destroy_process_group", "group")
_BATCH = None  # Since 2.14 PyTorch tells of a batch.
if VERSION < [2, 14]:
    _BATCH = require_function(C10D, "batch_isend_irecv", "p2p_op_list", "reqs")


def finish_destroying() -> None:
    """Repeat the `destroy_process_group` in progress, if there is one.

    A `shutdown` that raises would otherwise leave the groups in PyTorch's tables.
    """
    if variables := _locals_of(_DESTROY_GROUP):
        torch.distributed.destroy_process_group(variables["group"])


def unsent_batch() -> Sequence[torch.distributed.P2POp] | None:
    """Return the list of the `batch_isend_irecv` in progress, if we must batch it, or else None.

    The list is empty once one of its calls has returned a work.
    """
    variables = _BATCH and _locals_of(_BATCH)
    if not variables:
        return None
    return [] if variables["reqs"] else list(variables["p2p_op_list"])


def _locals_of(function: str) -> dict[str, Any] | None:
    """Return the local variables of a function of PyTorch's, if it is among the nearest callers."""
    frame = sys._getframe()
    for _ in range(_MAX_FRAMES):
        if frame.f_code.co_name == function and frame.f_globals["__name__"].startswith("torch."):
            return frame.f_locals
        if frame.f_back is None:
            break
        frame = frame.f_back
    return None


# Process groups, their stores and their backends.

AllgatherOptions = require("torch:_C._distributed_c10d.AllgatherOptions")
BackendOptions = require("torch:_C._distributed_c10d._DistributedBackendOptions")
default_group = require(f"{C10D}:_get_default_group")
group_named = require(f"{C10D}:_resolve_process_group")
store_of = require(f"{C10D}:_get_process_group_store")
rendezvous_handlers = require("torch.distributed.rendezvous:_rendezvous_handlers")
require(f"{C10D}:_world.pg_map")
require("torch.distributed:PrefixStore._underlying_non_prefix_store")
require("torch.distributed:Work._source_rank")  # Our works override it.
require_members(
    "torch.distributed:ProcessGroup",
    "_device_types",
    "_get_backend",
    "_register_backend",
    "_set_default_backend",
)

# The methods of groups that take one tensor for all ranks.
ALLGATHER_BASE, REDUCE_SCATTER_BASE = "_allgather_base", "_reduce_scatter_base"
require_members("torch.distributed:ProcessGroup", ALLGATHER_BASE, REDUCE_SCATTER_BASE)

# `bootstrap/gloo.py` uses these itself, since it lies below this package.
require_members("torch.distributed:ProcessGroupGloo._Options", "_devices", "_timeout")

if torch.distributed.is_nccl_available():
    require_members(
        "torch.distributed:ProcessGroupNCCL",
        "Options._timeout",
        "_start_coalescing",
        "_end_coalescing",
    )

start_coalescing = operator.methodcaller("_start_coalescing")
end_coalescing = operator.methodcaller("_end_coalescing")


def premul_factor(reduce_op: torch.distributed.ReduceOp) -> float | torch.Tensor:
    """Return the factor of a `PREMUL_SUM`. Older versions tell it only to `pickle`."""
    return reduce_op.__getstate__()[1]


def is_destroyed(group: torch.distributed.ProcessGroup) -> bool:
    return group not in torch.distributed.distributed_c10d._world.pg_map


def devices_of(group: torch.distributed.ProcessGroup) -> Sequence[torch.device]:
    """Return the types of device for which a group has a backend."""
    return list(group._device_types)


def timeout_of(group: torch.distributed.ProcessGroup) -> timedelta | None:
    """Return the timeout of a group's first backend, or None if that has no options."""
    backend = group._get_backend(group._device_types[0])
    return backend.options._timeout if hasattr(backend, "options") else None


def put_timeout_in(
    options: "torch.distributed.ProcessGroupNCCL.Options", timeout: timedelta
) -> None:
    options._timeout = timeout


def options_with(timeout: timedelta) -> object:
    options = torch.distributed.ProcessGroupGloo._Options()
    options._timeout = timeout
    return options


def register_backends(
    group: torch.distributed.ProcessGroup,
    gloo: "torch.distributed.ProcessGroupGloo",
    nccl: "torch.distributed.ProcessGroupNCCL | None",
) -> None:
    """Give a group the backends to which PyTorch dispatches the calls that it does not override."""
    kinds = torch.distributed.ProcessGroup.BackendType
    group._set_default_backend(kinds.GLOO)
    group._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
    if nccl:
        group._register_backend(torch.device("cuda"), kinds.NCCL, nccl)


def root_store(store: torch.distributed.PrefixStore) -> torch.distributed.Store:
    """Return the store beneath all prefixes."""
    return store._underlying_non_prefix_store
