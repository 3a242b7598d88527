"""Finds out who the ranks are, gives each its GPU, and sees how those are linked."""

import logging
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.descriptors import find_nodes
from allreduce.bootstrap.processes import Process, birth_of, pid_namespace
from allreduce.bootstrap.topology import Member, Topology, node_name
from allreduce.bootstrap.world import launcher_local_rank
from allreduce.devices import discovery, layout, links
from allreduce.errors import SetupError, list_by_rank, name_ranks

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu

logger = logging.getLogger("allreduce")


def introduce(bootstrap: Bootstrap) -> list[Process]:
    """Collective. Ranks of different builds would misread each other's memory, and are refused."""
    build, name, namespace = bootstrap.all_or_none(
        lambda: (layout.build_id(), node_name(), pid_namespace())
    )
    told = bootstrap.gather((build, name.partition("/")[0], os.getpid(), namespace))
    builds = {rank: f"build {build}" for rank, (build, *_) in enumerate(told)}
    if others := [rank for rank, build in builds.items() if build != builds[0]]:
        raise SetupError(
            f"the ranks run different builds of allreduce\n{list_by_rank(builds)}\n"
            "Install the same one for all.",
            others,
        )
    nodes = find_nodes(bootstrap, name)

    def describe(node: str, host: str, pid: int, its_namespace: str | None) -> Process:
        is_seen = node == nodes[bootstrap.rank] and namespace and its_namespace == namespace
        # Read by each rank for itself, since a time namespace shifts it.
        return Process(host, node, pid, birth_of(pid) if is_seen else None)

    return bootstrap.all_or_none(
        lambda: [describe(node, *each[1:]) for node, each in zip(nodes, told, strict=True)]
    )


def assign_devices(
    bootstrap: Bootstrap, device: int | str | None, nodes: Sequence[str]
) -> "tuple[Gpu | None, Topology]":
    """Collective. `nodes` names each rank's."""
    neighbours = [rank for rank, node in enumerate(nodes) if node == nodes[bootstrap.rank]]
    local_rank = _local_rank(bootstrap, neighbours)
    gpu = bootstrap.all_or_none(lambda: _open_gpu(device, local_rank))
    uuids = bootstrap.gather(gpu and discovery.visible_gpus()[gpu.index])
    own = uuids[bootstrap.rank]
    sharers = [rank for rank in neighbours if uuids[rank] == own]
    if own and device is None and sharers[1:2] == [bootstrap.rank]:
        _warn_of_needless_sharing(sharers, own, len(neighbours))
    others = sorted({uuids[rank] for rank in neighbours} - {own, None}) if own else []
    found = bootstrap.gather(bootstrap.all_or_none(lambda: _links_of(gpu, others)))
    members = (
        Member(node, uuid, tuple(nvlinked), tuple(unreachable), socket, tuple(path))
        for node, uuid, (nvlinked, unreachable, socket, path) in zip(
            nodes, uuids, found, strict=True
        )
    )
    return gpu, Topology(tuple(members), in_one_process=bootstrap.in_one_process)


def _links_of(gpu: "Gpu | None", others: Sequence[str]) -> tuple[Any, ...]:
    """Return the last fields of a `Member`. `others` are the node's other GPUs."""
    if gpu is None:
        return (), (), None, ()
    own, bus_id = discovery.visible_gpus()[gpu.index], discovery.bus_id(gpu.index)
    found = links.over_nvlink(own, others), links.without_peer_access(own, others)
    return *found, links.socket_of(bus_id), links.bridges_above(bus_id)


def _warn_of_needless_sharing(sharers: list[int], uuid: str, neighbours: int) -> None:
    if len(discovery.visible_gpus()) >= neighbours:
        logger.warning(
            "%s share %s, although the node has a GPU for each; give them the same "
            "CUDA_VISIBLE_DEVICES, or pass `device`",
            name_ranks(sharers),
            uuid,
        )


def _local_rank(bootstrap: Bootstrap, neighbours: list[int]) -> int:
    """The launcher's count keeps pipelines on parts of a job from all starting at GPU 0."""
    told: list[int] = bootstrap.gather(launcher_local_rank())
    is_credible = len({told[rank] for rank in neighbours} - {None}) == len(neighbours)
    return told[bootstrap.rank] if is_credible else neighbours.index(bootstrap.rank)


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
