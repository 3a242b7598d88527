"""Finds out who the ranks are, gives each its GPU, and sees how those are linked."""

import logging
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from allreduce.devices import discovery, layout, links
from allreduce.errors import SetupError, list_by_rank, name_ranks
from allreduce.group.base import Group
from allreduce.group.processes import Process, birth_of
from allreduce.group.topology import Member, Topology, node_name
from allreduce.group.world import launcher_local_rank

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu

logger = logging.getLogger("allreduce")


def introduce(group: Group) -> list[Process]:
    """Collective. Ranks of different builds would misread each other's memory, and are refused."""
    own = group.together(lambda: (layout.build_id(), node_name(), os.getpid()))
    told = group.gather((*own, birth_of(os.getpid())))
    builds = {rank: f"build {build}" for rank, (build, *_) in enumerate(told)}
    if others := [rank for rank, build in builds.items() if build != builds[0]]:
        raise SetupError(
            f"the ranks run different builds of allreduce\n{list_by_rank(builds)}\n"
            "Install the same one for all.",
            others,
        )
    return [Process(*process) for _, *process in told]


def place(
    group: Group, device: int | str | None, nodes: Sequence[str]
) -> "tuple[Gpu | None, Topology]":
    """Collective. `nodes` names each rank's."""
    neighbours = [rank for rank, node in enumerate(nodes) if node == nodes[group.rank]]
    local_rank = _local_rank(group, neighbours)
    gpu = group.together(lambda: _open_gpu(device, local_rank))
    uuids = group.gather(gpu and discovery.visible_gpus()[gpu.index])
    own = uuids[group.rank]
    sharers = [rank for rank in neighbours if uuids[rank] == own]
    if own and device is None and sharers[1:2] == [group.rank]:
        _warn_of_needless_sharing(sharers, own, len(neighbours))
    others = sorted({uuids[rank] for rank in neighbours} - {own, None}) if own else []
    found = group.gather((links.over_nvlink(own, others), links.without_peer_access(own, others)))
    members = (
        Member(node, uuid, tuple(nvlinked), tuple(unreachable))
        for node, uuid, (nvlinked, unreachable) in zip(nodes, uuids, found, strict=True)
    )
    return gpu, Topology(tuple(members), in_one_process=group.in_one_process)


def _warn_of_needless_sharing(sharers: list[int], uuid: str, neighbours: int) -> None:
    if len(discovery.visible_gpus()) >= neighbours:
        logger.warning(
            "%s share %s, although the node has a GPU for each; give them the same "
            "CUDA_VISIBLE_DEVICES, or pass `device`",
            name_ranks(sharers),
            uuid,
        )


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
