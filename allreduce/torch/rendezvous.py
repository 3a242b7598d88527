"""Lets `init_process_group` find its ranks under mpirun, where nothing serves a store."""

import functools
import itertools
import os
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from allreduce.bootstrap.descriptors import broadcast_descriptor, is_on_one_node
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.mpi import MpiBootstrap
from allreduce.bootstrap.torch_variables import can_meet_through_mpi
from allreduce.bootstrap.world import find_communicator, launcher_local_rank, started_by_mpi
from allreduce.devices import host_memory
from allreduce.torch.compat import groups

Rendezvous = tuple[dist.Store, int, int]  # As PyTorch unpacks it: store, rank and world size.

_prefixes = itertools.count()
_mpi_store: dist.Store | None = None
_has_mpi_ranks = False  # Whether the global ranks are still those of MPI's world.


def install() -> None:
    """Wrap PyTorch's `env://` handler, to step in where its variables are missing or are ours."""
    handlers = groups.rendezvous_handlers
    handlers["env"] = functools.partial(_rendezvous, handlers["env"])
    # Scripts written for torchrun read it before they make a group.
    if started_by_mpi() and (local_rank := launcher_local_rank()) is not None:
        os.environ.setdefault("LOCAL_RANK", str(local_rank))


def came_through_mpi(store: dist.Store) -> bool:
    """Whether the global ranks of a group with this store are those of MPI's world."""
    return _has_mpi_ranks and groups.root_store(store) is _mpi_store


def forget_mpi_ranks() -> None:
    """Have later groups meet in their store alone, since the global ranks are renumbered."""
    global _has_mpi_ranks
    _has_mpi_ranks = False


def _rendezvous(
    pytorch_handler: Callable[..., Iterator[Rendezvous]],
    url: str,
    timeout: timedelta = dist.default_pg_timeout,
    **keywords: Any,
) -> Iterator[Rendezvous]:
    given = dict(parse_qsl(urlparse(url).query))
    rank = given.get("rank") or os.getenv("RANK")
    size = given.get("world_size") or os.getenv("WORLD_SIZE")
    address = os.getenv("MASTER_ADDR")
    is_complete = rank and size and address and os.getenv("MASTER_PORT")
    if can_meet_through_mpi(rank, size) if is_complete else started_by_mpi():
        yield _rendezvous_through_mpi(rank, size, timeout)
    elif rank or size or address:
        yield from pytorch_handler(url, timeout=timeout, **keywords)
    else:
        yield dist.HashStore(), 0, 1


def _rendezvous_through_mpi(rank: str | None, size: str | None, timeout: timedelta) -> Rendezvous:
    global _mpi_store, _has_mpi_ranks
    exit_policy.install()
    world = find_communicator(None)
    for name, given, true in (("rank", rank, world.rank), ("world_size", size, world.size)):
        if given not in (None, str(true)):
            raise ValueError(f"{name} is given as {given}, but MPI has {true}; leave it out")
    if _mpi_store is None:
        bootstrap = MpiBootstrap(world, timeout.total_seconds())
        _mpi_store = (
            _open_memory_store(bootstrap)
            if is_on_one_node(bootstrap)
            else _open_tcp_store(bootstrap)
        )
        bootstrap.close()
    _has_mpi_ranks = True
    os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size))
    return dist.PrefixStore(str(next(_prefixes)), _mpi_store), world.rank, world.size


def _open_memory_store(bootstrap: MpiBootstrap) -> dist.Store:
    """Open a store in a nameless file, so that no port is open and nothing can be left behind.

    The store opens it anew for each request, so the descriptor is never closed.
    """
    created = bootstrap.all_or_none(
        lambda: None if bootstrap.rank else host_memory.create_memfd("allreduce-store")
    )
    with broadcast_descriptor(bootstrap, created, range(bootstrap.size)) as offered:
        own = bootstrap.all_or_none(lambda: created or os.dup(offered))
    return bootstrap.all_or_none(lambda: dist.FileStore(f"/proc/self/fd/{own}"))


def _open_tcp_store(bootstrap: MpiBootstrap) -> dist.Store:
    host = os.getenv("MASTER_ADDR") or socket.gethostname()
    timeout = timedelta(seconds=bootstrap.timeout)
    connect = functools.partial(dist.TCPStore, timeout=timeout, wait_for_workers=False)
    server = bootstrap.all_or_none(
        lambda: None if bootstrap.rank else connect(host, 0, is_master=True)
    )
    address = bootstrap.gather(server and (host, server.port))[0]
    return bootstrap.all_or_none(lambda: server or connect(*address))
