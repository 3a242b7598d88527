"""Opens a pipeline among the ranks of a PyTorch process group."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.mpi import MpiBootstrap
from allreduce.bootstrap.store import StoreBootstrap, fresh_part_of
from allreduce.bootstrap.world import find_communicator
from allreduce.comm import environment
from allreduce.comm.communicator import Communicator
from allreduce.comm.options import for_cpu, make_options
from allreduce.pipeline import Pipeline, pipeline_on
from allreduce.torch.process_group import PipelineGroup
from allreduce.torch.rendezvous import came_through_mpi

_OPTIONS = tuple(inspect.signature(make_options).parameters)


class Members(NamedTuple):
    store: Any
    rank: int
    global_ranks: Sequence[int]


def open_pipeline(members: Members, given: Mapping[str, Any]) -> tuple[Pipeline, Any]:
    """Collective. `given` are arguments of `Pipeline`. Also return an empty store of the ranks'."""
    if unknown := [name for name in given if name not in _OPTIONS]:
        raise TypeError(f"there is no option {unknown[0]!r}; there are {', '.join(_OPTIONS)}")
    options = make_options(**{**given, "device": _device_index(given.get("device"))})
    options = dataclasses.replace(options, has_entry_barriers=True)
    rank, size = members.rank, len(members.global_ranks)
    prefixed = dist.PrefixStore("allreduce", members.store)
    store = fresh_part_of(prefixed, rank, size, options.timeout, lambda: _require_all(members))
    comm = _communicator_of(members.global_ranks) if came_through_mpi(members.store) else None
    bootstrap = (
        StoreBootstrap(dist.PrefixStore("group", store), rank, size, options.timeout)
        if comm is None
        else MpiBootstrap(comm, options.timeout)
    )
    if list(members.global_ranks) != list(range(size)):
        bootstrap.global_ranks = members.global_ranks
    selected = _selected_device(bootstrap)
    if options.device is None:
        options = dataclasses.replace(options, device=selected)
    if options.device != "cpu":  # PyTorch sends objects as CPU tensors.
        ways = for_cpu(options.path), for_cpu(options.transport)
        options = dataclasses.replace(options, cpu_path=ways[0], cpu_transport=ways[1])
    pipe = pipeline_on(bootstrap, options)
    if comm is not None:
        comm.Free()
    return pipe, dist.PrefixStore("spare", store)


def seconds_of(timeout: timedelta) -> float:
    """PyTorch passes its default where the program gave no timeout."""
    is_default = timeout == dist.default_pg_timeout
    return (is_default and environment.seconds("ALLREDUCE_TIMEOUT")) or timeout.total_seconds()


def _require_all(members: Members) -> None:
    """The default group, if it is ours, knows of a rank of this node that has died or left."""
    world = dist.group.WORLD
    if not isinstance(world, PipelineGroup) or not Communicator.of(world.runner.pipe).is_open:
        return
    monitor = Communicator.of(world.runner.pipe).monitor
    control = monitor.control
    local_ranks = [
        local_rank
        for local_rank in control.local_ranks
        if control.ranks[local_rank] in members.global_ranks
    ]
    if any(map(control.has_died, local_ranks)):
        monitor.look_for_deaths()
    elif left := list(filter(control.has_departed, local_ranks)):
        monitor.declare(monitor.diagnosis.departure(left, "a new group was made"))
    else:
        return
    monitor.check()


def _device_index(device: Any) -> Any:
    """Take PyTorch's spellings too."""
    if isinstance(device, str) and device.startswith("cuda"):
        device = torch.device(device)
    if not isinstance(device, torch.device):
        return device
    return device.index if device.type == "cuda" else device.type


def _communicator_of(global_ranks: Sequence[int]) -> Any:
    """It blocks, so every member must be known to have come."""
    world = find_communicator(None)
    everyone = world.Get_group()
    members = everyone.Incl(global_ranks)
    comm = world.Create_group(members)
    members.Free()
    everyone.Free()
    return comm


def _selected_device(bootstrap: Bootstrap) -> int | str | None:
    """Collective. GPU 0 is current by default, so it is a choice only if a peer made another."""
    current: int | None = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    if any(bootstrap.gather(current)):
        return current
    return None if torch.cuda.is_available() else "cpu"
