"""Gives each rank its GPU, and finds out how the ranks' GPUs are linked."""

import warnings
from typing import TYPE_CHECKING

from allreduce.devices import discovery, links
from allreduce.errors import SetupError
from allreduce.group.base import Group
from allreduce.group.topology import Member, Topology, node_name
from allreduce.group.world import launcher_local_rank

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu


def place(group: Group, device: int | str | None) -> "tuple[Gpu | None, Topology]":
    """Collective."""
    nodes = group.gather(node_name())
    neighbours = [rank for rank, node in enumerate(nodes) if node == nodes[group.rank]]
    local_rank = _local_rank(group, neighbours)
    gpu = group.together(lambda: _open_gpu(device, local_rank))
    uuids = group.gather(gpu and discovery.visible_gpus()[gpu.index])
    own = uuids[group.rank]
    others = sorted({uuids[rank] for rank in neighbours} - {own, None}) if own else []
    found = group.gather((links.over_nvlink(own, others), links.without_peer_access(own, others)))
    members = (
        Member(node, uuid, tuple(nvlinked), tuple(unreachable))
        for node, uuid, (nvlinked, unreachable) in zip(nodes, uuids, found, strict=True)
    )
    return gpu, Topology(tuple(members))


def _local_rank(group: Group, neighbours: list[int]) -> int:
    """The launcher's count keeps pipelines on parts of a job from all starting at GPU 0."""
    told: list[int] = group.gather(launcher_local_rank())
    is_credible = len({told[rank] for rank in neighbours} - {None}) == len(neighbours)
    return told[group.rank] if is_credible else neighbours.index(group.rank)


def _open_gpu(device: int | str | None, local_rank: int) -> "Gpu | None":
    if device == "cpu":
        return None
    count = len(discovery.visible_gpus())
    if device is None and count == 0:
        return None
    if missing := discovery.missing_gpu_package():
        if device is not None:
            raise SetupError(f"device {device} cannot be used: {missing}")
        warnings.warn(f"using the CPU although there is a GPU: {missing}", RuntimeWarning, 2)
        return None
    index = local_rank % count if device is None else int(device)
    if index >= count:
        raise SetupError(f"there is no GPU {index}: this process sees {count}")
    from allreduce.devices.cuda import Gpu

    return Gpu(index)
