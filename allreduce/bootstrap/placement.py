"""Finds out who the ranks are, gives each its GPU, and sees how those are linked."""

import logging
import os
import socket
import warnings
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.descriptors import find_nodes
from allreduce.bootstrap.processes import Process, birth_of, boot_id, pid_namespace
from allreduce.bootstrap.topology import Member, Topology
from allreduce.bootstrap.world import launcher_local_rank, launcher_local_size
from allreduce.devices import discovery, layout, links
from allreduce.errors import SetupError, list_by_rank, name_ranks

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu

logger = logging.getLogger("allreduce")


class _Introduction(NamedTuple):
    """What a rank tells the others of its process."""

    build: str
    host: str
    pid: int
    pid_namespace: str | None


class _GpuLinks(NamedTuple):
    """What a rank tells the others of its GPU's links. `Member` explains the fields."""

    nvlinked: Sequence[str] = ()
    unreachable: Sequence[str] = ()
    socket: int | None = None
    pci_path: Sequence[str] = ()


def introduce(bootstrap: Bootstrap, node_name: str) -> list[Process]:
    """Return every rank's process. Collective.

    Ranks of different builds would misread each other's memory, so they are an error. Those of
    different `node_name`s count as different nodes.
    """
    own = bootstrap.all_or_none(lambda: _introduce_self(node_name))
    told = [_Introduction(*each) for each in bootstrap.gather(own)]
    builds = {rank: f"build {each.build}" for rank, each in enumerate(told)}
    if others := [rank for rank, build in builds.items() if build != builds[0]]:
        raise SetupError(
            f"the ranks run different builds of allreduce\n{list_by_rank(builds)}\n"
            "Install the same one for all.",
            others,
        )
    nodes, namespace = find_nodes(bootstrap, node_name), own.pid_namespace

    def describe(node: str, peer: _Introduction) -> Process:
        is_seen = node == nodes[bootstrap.rank] and namespace and peer.pid_namespace == namespace
        # Read by each rank for itself, since a time namespace shifts it.
        return Process(peer.host, node, peer.pid, birth_of(peer.pid) if is_seen else None)

    return bootstrap.all_or_none(
        lambda: [describe(node, each) for node, each in zip(nodes, told, strict=True)]
    )


def _introduce_self(node_name: str) -> _Introduction:
    host = socket.gethostname()
    if node_name:
        # NCCL reads this once, when any library of the process first connects. It trusts equal
        # values to share memory, so ours includes what NCCL would go by without it.
        os.environ.setdefault("NCCL_HOSTID", f"{host}/{boot_id()}/{node_name}")
        host = f"{node_name} of {host}"
    return _Introduction(layout.build_id(), host, os.getpid(), pid_namespace())


def assign_devices(
    bootstrap: Bootstrap, device: int | str | None, nodes: Sequence[str]
) -> "tuple[Gpu | None, Topology]":
    """Return this rank's GPU, if it has one, and the topology of all ranks. Collective.

    `nodes` names each rank's node.
    """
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
        _member(node, uuid, _GpuLinks(*each))
        for node, uuid, each in zip(nodes, uuids, found, strict=True)
    )
    return gpu, Topology(tuple(members), in_one_process=bootstrap.in_one_process)


def fewest_cores(bootstrap: Bootstrap) -> float:
    """Return the smallest share that a rank has of the cores that it may run on. Collective."""

    def look() -> tuple[str, list[int], float]:
        # A pipeline of part of a job sees only some of the ranks that use these cores.
        at_most = (os.cpu_count() or 1) / launcher_local_size()
        return boot_id(), sorted(os.sched_getaffinity(0)), at_most

    told = bootstrap.gather(bootstrap.all_or_none(look))
    users = Counter((machine, core) for machine, cores, _ in told for core in cores)
    shares = (
        min(at_most, sum(Fraction(1, users[machine, core]) for core in cores))
        for machine, cores, at_most in told
    )
    return float(min(shares))


def _member(node: str, uuid: str | None, found: _GpuLinks) -> Member:
    return Member(
        node=node,
        gpu=uuid,
        nvlinked=tuple(found.nvlinked),
        unreachable=tuple(found.unreachable),
        socket=found.socket,
        pci_path=tuple(found.pci_path),
    )


def _links_of(gpu: "Gpu | None", others: Sequence[str]) -> _GpuLinks:
    """Find how a GPU is linked to the host, and to `others`, the node's other GPUs."""
    if gpu is None:
        return _GpuLinks()
    own, bus_id = discovery.visible_gpus()[gpu.index], discovery.bus_id(gpu.index)
    return _GpuLinks(
        nvlinked=links.over_nvlink(own, others),
        unreachable=links.without_peer_access(own, others),
        socket=links.socket_of(bus_id),
        pci_path=links.bridges_above(bus_id),
    )


def _warn_of_needless_sharing(sharers: list[int], uuid: str, neighbours: int) -> None:
    if len(discovery.visible_gpus()) >= neighbours:
        logger.warning(
            "%s share %s, although the node has a GPU for each; give them the same "
            "CUDA_VISIBLE_DEVICES, or pass `device`",
            name_ranks(sharers),
            uuid,
        )


def _local_rank(bootstrap: Bootstrap, neighbours: list[int]) -> int:
    """Return the local rank by which this rank chooses its GPU.

    The launcher's is preferred, or pipelines on parts of a job would all start at GPU 0.
    """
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
