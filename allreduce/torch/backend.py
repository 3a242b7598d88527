"""Registers the backend with PyTorch, and sets up each process group and its pipeline."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from allreduce.arrays import DeviceLike
from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.mpi import MpiBootstrap
from allreduce.bootstrap.store import StoreBootstrap, fresh_part_of
from allreduce.bootstrap.world import find_communicator
from allreduce.comm import environment
from allreduce.comm.communicator import Communicator
from allreduce.comm.options import Options, for_cpu, make_options
from allreduce.errors import describe_exception
from allreduce.pipeline import Pipeline, pipeline_on
from allreduce.torch import operators
from allreduce.torch.compat import ddp, dispatcher, groups
from allreduce.torch.fallback import FallbackBackend
from allreduce.torch.mixed_group import MixedGroup
from allreduce.torch.process_group import NAME, GroupSettings, PipelineGroup
from allreduce.torch.rendezvous import came_through_mpi
from allreduce.torch.runner import Runner

if TYPE_CHECKING:
    from mpi4py import MPI

_OPTIONS = tuple(inspect.signature(make_options).parameters)
_request = ContextVar[groups.GroupRequest]("request")  # For the group that is being created.


class GroupMembers(NamedTuple):
    """The ranks of a process group, the store that they share, and this one's rank among them."""

    store: dist.Store
    rank: int
    global_ranks: Sequence[int]


@functools.cache
def register() -> None:
    dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu", "cuda"])
    groups.wrap_new_group(_note_request)
    ddp.keep_counts_of_joiners()
    operators.install()


def _note_request(create: groups.CreateGroup, request: groups.GroupRequest) -> dist.ProcessGroup:
    _request.set(request)
    return create(request)


def _create_group(group: groups.BackendOptions, pg_options: object) -> PipelineGroup:
    """Create the process group that PyTorch describes. Collective."""
    dispatcher.override_all_gather_out(_all_gather_out)
    request = _request.get()
    options = _inherited_options() | {"timeout": seconds_of(group.timeout)}
    if request.device_id:
        options.setdefault("device", request.device_id)
    settings = GroupSettings(options, None, _other_device(groups.backends_in(request.backend)))
    ranks = group.global_ranks_in_group or range(group.group_size)
    members = GroupMembers(group.store, group.group_rank, ranks)
    return open_group(members, group.group_id, with_pg_options(settings, pg_options))


def open_group(members: GroupMembers, name: str, settings: GroupSettings) -> PipelineGroup:
    """Set up a process group, which PyTorch's tables do not hold yet. Collective."""
    pipe, store = open_pipeline(members, settings.options)
    fallback = None
    try:
        runner = Runner(pipe)
        fallback = FallbackBackend(runner, store, name, members.global_ranks, settings.nccl_options)
        pipe.barrier()  # The rank that serves the store may end as soon as it returns.
    except BaseException as error:
        exit_policy.leave_for(error, Communicator.of(pipe).leave)
        if fallback:
            fallback.leave(describe_exception(error), True)
        raise
    kind = MixedGroup if settings.other_device else PipelineGroup
    settings = settings._replace(options={**settings.options, "device": pipe.device})
    return kind(runner, fallback, members.store, store, settings)


def with_pg_options(settings: GroupSettings, pg_options: object) -> GroupSettings:
    """Return the settings, overridden by what a program gave as `pg_options`."""
    if dist.is_nccl_available() and isinstance(pg_options, dist.ProcessGroupNCCL.Options):
        return settings._replace(nccl_options=pg_options)
    if not isinstance(pg_options, Mapping | None):
        raise TypeError(
            "pg_options must be a dict of Pipeline's arguments, such as {'reproducible': True}, "
            f"not {type(pg_options).__name__}"
        )
    return settings._replace(options={**settings.options, **(pg_options or {})})


def _inherited_options() -> dict[str, Any]:
    """Return the default group's device and options, from which a new one starts."""
    world = dist.group.WORLD
    return dict(world.settings.options) if isinstance(world, PipelineGroup) else {}


def _other_device(backends: Mapping[str, str]) -> str | None:
    """Return the kind of device for which the program has named PyTorch's own backend."""
    others = {device: name for device, name in backends.items() if name != NAME}
    if others not in ({}, {"cpu": "gloo"}, {"cuda": "nccl"}):
        raise ValueError(f"'{NAME}' can be mixed with cpu:gloo or cuda:nccl, not with {others}")
    return next(iter(others), None)


def open_pipeline(members: GroupMembers, given: Mapping[str, Any]) -> tuple[Pipeline, dist.Store]:
    """Open a pipeline among a group's ranks, and return it with an empty store that they share.

    Collective. `given` are arguments of `Pipeline`.
    """
    options = checked_options(given)
    rank, size = members.rank, len(members.global_ranks)
    prefixed = dist.PrefixStore("allreduce", members.store)
    store = fresh_part_of(prefixed, rank, size, options.timeout, lambda: _require_all(members))
    mpi_comm = _mpi_comm_of(members.global_ranks) if came_through_mpi(members.store) else None
    bootstrap = (
        StoreBootstrap(dist.PrefixStore("group", store), rank, size, options.timeout)
        if mpi_comm is None
        else MpiBootstrap(mpi_comm, options.timeout)
    )
    if list(members.global_ranks) != list(range(size)):
        bootstrap.global_ranks = members.global_ranks
    selected = _selected_device(bootstrap)
    if options.device is None:
        options = dataclasses.replace(options, device=selected)
    if options.device != "cpu":  # PyTorch sends objects as CPU tensors.
        path, transport = for_cpu(options.path), for_cpu(options.transport)
        options = dataclasses.replace(options, cpu_path=path, cpu_transport=transport)
    pipe = pipeline_on(bootstrap, options)
    if mpi_comm is not None:
        mpi_comm.Free()
    return pipe, dist.PrefixStore("spare", store)


def checked_options(given: Mapping[str, Any]) -> Options:
    """Return the options of a group's pipeline, given arguments of `Pipeline`."""
    if unknown := [name for name in given if name not in _OPTIONS]:
        raise TypeError(f"there is no option {unknown[0]!r}; there are {', '.join(_OPTIONS)}")
    options = make_options(**{**given, "device": _device_index(given.get("device"))})
    return dataclasses.replace(options, has_entry_barriers=True)


def seconds_of(timeout: timedelta) -> float:
    """Return a group's timeout in seconds. ALLREDUCE_TIMEOUT replaces only PyTorch's default."""
    is_default = timeout == dist.default_pg_timeout
    return (is_default and environment.seconds("ALLREDUCE_TIMEOUT")) or timeout.total_seconds()


def _require_all(members: GroupMembers) -> None:
    """Raise if a member on this node has died or left, which a default group of ours knows."""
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


def _device_index(device: DeviceLike) -> DeviceLike:
    """Return a device as `Pipeline` names it, given PyTorch's spellings too."""
    if isinstance(device, str) and device.startswith("cuda"):
        device = torch.device(device)
    if not isinstance(device, torch.device):
        return device
    return device.index if device.type == "cuda" else device.type


def _mpi_comm_of(global_ranks: Sequence[int]) -> "MPI.Intracomm":
    """Create the members' MPI communicator. It blocks, so all must be known to have come."""
    world = find_communicator(None)
    everyone = world.Get_group()
    members = everyone.Incl(global_ranks)
    comm: MPI.Intracomm = world.Create_group(members)
    members.Free()
    everyone.Free()
    return comm


def _selected_device(bootstrap: Bootstrap) -> int | str | None:
    """Return the device that the program has selected, or None if it has not. Collective.

    GPU 0 is current by default, so it counts as a choice only if a peer has selected another.
    """
    current: int | None = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    if any(bootstrap.gather(current)):
        return current
    return None if torch.cuda.is_available() else "cpu"


def _all_gather_out(
    tensor: torch.Tensor, size: int, group: dist.ProcessGroup | str, *, out: torch.Tensor
) -> torch.Tensor:
    """Make the one functional collective whose own kernel bypasses a process group in Python."""
    found = groups.group_named(group) if isinstance(group, str) else group
    if not isinstance(found, PipelineGroup):
        return dispatcher.all_gather_out(tensor, size, group, out=out)
    dispatcher.register_work(out, found.all_gather_single(out, tensor))
    return out
