"""The last step of `shrink_group`, and PyTorch's tables of groups, which that step changes.

PyTorch's own step can wrap only a backend in C++, and does not renumber the global ranks.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from allreduce.torch.compat.checks import C10D, require, require_function, require_members

_c10d = require(C10D)
_FINALIZE = "_finalize_shrunk_group"
_CAN_SHRINK = hasattr(_c10d, "shrink_group")  # Since 2.10.

if _CAN_SHRINK:
    require_function(C10D, _FINALIZE, "new_backend")
    for _name in (
        _FINALIZE,
        "SHRINK_ABORT",
        "_abort_process_group",
        "_register_process_group",
        "_update_default_pg",
    ):
        require(f"{C10D}:{_name}")
    require_members(
        f"{C10D}:_world", "group_count", "pg_group_ranks", "pg_names", "pg_to_tag", "tags_to_pg"
    )
    require_members("torch.distributed:ProcessGroup", "_set_group_desc", "_set_group_name")


class ShrinkRequest(NamedTuple):
    """The arguments of a `shrink_group` of a group of ours, which PyTorch has checked."""

    group: dist.ProcessGroup
    excluded: list[int]  # Ranks of the group, in order.
    flags: int
    pg_options: object

    @property
    def aborts(self) -> bool:
        return bool(self.flags == _c10d.SHRINK_ABORT)


def serve_requests(shrink: Callable[[ShrinkRequest], dist.ProcessGroup]) -> None:
    """Have `shrink` finish each `shrink_group` whose backend returns a request."""
    if not _CAN_SHRINK:
        return
    pytorch_step = getattr(_c10d, _FINALIZE)

    @functools.wraps(pytorch_step)
    def finalize(group_info: Any, excluded: Any, new_backend: Any) -> dist.ProcessGroup:
        if isinstance(new_backend, ShrinkRequest):
            return shrink(new_backend)
        return pytorch_step(group_info, excluded, new_backend)

    setattr(_c10d, _FINALIZE, finalize)


def all_groups() -> list[dist.ProcessGroup]:
    """Return the groups that this rank is a member of."""
    return list(_c10d._world.pg_map)


def abort_group(group: dist.ProcessGroup) -> None:
    _c10d._abort_process_group(group)


def replace_group(
    old: dist.ProcessGroup,
    new: dist.ProcessGroup,
    name: str,
    store: dist.Store,
    global_ranks: Sequence[int],
) -> None:
    """Destroy a group, and enter another in its stead, under the same name of a backend."""
    world, is_default = _c10d._world, old is dist.group.WORLD
    (backend, _), config = world.pg_map[old], world.pg_backend_config[old]
    new._set_group_name(name)
    new._set_group_desc(old.group_desc)
    dist.destroy_process_group(old)
    world.pg_map[new] = backend, store
    world.pg_backend_config[new] = config
    world.pg_names[new] = name
    world.pg_group_ranks[new] = {each: rank for rank, each in enumerate(global_ranks)}
    world.pg_to_tag[new] = tag = f"ptd:{name}"
    for each in ("", tag):
        world.tags_to_pg.setdefault(each, []).append(new)
    _c10d._register_process_group(name, new)
    if is_default:
        _c10d._update_default_pg(new)
        world.group_count = 1  # Or a subgroup would be "0", by which old graphs mean the world.
