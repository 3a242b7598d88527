"""Connects PyTorch's Gloo among a bootstrap's ranks, and disconnects it."""

import contextlib
import ipaddress
import itertools
import os
import socket
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.bounded_store import Store
from allreduce.bootstrap.descriptors import is_on_one_node
from allreduce.bootstrap.waiting import DaemonTask
from allreduce.errors import SetupError

NO_TIMEOUT = timedelta(days=3650)

_GRACE_SECONDS = 2.0  # Our deadline comes before Gloo's, because our error names the rank.
_LOOPBACK = "127.0.0.1"
_UNUSED_TAG = 0x7A11_0000
_ADVICE = "set GLOO_SOCKET_IFNAME to a network interface by which all nodes reach each other"


def connect_gloo(
    bootstrap: Bootstrap, store: dist.Store, beside: Store | None = None
) -> dist.ProcessGroupGloo:
    """Return a Gloo backend of all ranks. Collective. The store must hold no keys yet.

    While Gloo waits for a peer, it holds up its connection to the store. `beside` is a second one.
    """
    options = dist.ProcessGroupGloo._Options()
    options._timeout = gloo_timeout(bootstrap.timeout)
    if not is_on_one_node(bootstrap):
        return _connect_nodes(bootstrap, store, beside or store, options)
    # On loopback it is closed to other machines.
    options._devices = bootstrap.all_or_none(lambda: _devices(_LOOPBACK))
    connecting = DaemonTask(
        lambda: dist.ProcessGroupGloo(store, bootstrap.rank, bootstrap.size, options)
    )
    bootstrap.wait(connecting.is_done, "Gloo's set-up")
    return bootstrap.all_or_none(connecting.result)


def gloo_timeout(seconds: float) -> timedelta:
    """Return the timeout for a Gloo whose calls we wait for so long."""
    return timedelta(seconds=seconds + _GRACE_SECONDS)


def disconnect_gloo(gloo: dist.ProcessGroupGloo) -> None:
    """Close the connections, which fails the calls that wait on them, here and on the peers.

    Gloo has no call for that, but does it when a wait times out. A tag chooses one of its devices.
    """
    peers = [peer for peer in range(gloo.size()) if peer != gloo.rank()]
    for device, peer in itertools.product(range(len(gloo.options._devices)), peers):
        with contextlib.suppress(RuntimeError):  # The timeout, or a connection that is closed.
            nothing = torch.empty(0, device="cpu")
            gloo.recv([nothing], peer, _UNUSED_TAG + device).wait(timedelta(milliseconds=1))


def _connect_nodes(
    bootstrap: Bootstrap, store: dist.Store, beside: Store, options: Any
) -> dist.ProcessGroupGloo:
    interfaces = os.getenv("GLOO_SOCKET_IFNAME")
    own = bootstrap.all_or_none(
        lambda: None if interfaces else _host_address() or _towards_store(store)
    )
    known = list(filter(None, bootstrap.gather(own)))
    # The store's own node may reach it by loopback. If all do, they share that.
    address = own or _address_towards(known) or _LOOPBACK
    origin = f"interface {interfaces}" if interfaces else f"address {address}"

    def open_devices() -> list[Any]:
        try:
            return _devices(address, interfaces)
        except RuntimeError as error:
            raise SetupError(f"Gloo cannot listen on {origin}; {_ADVICE}: {error}") from None

    def outcome() -> Any:
        try:
            return connecting.result() if connecting.is_done() else None
        except RuntimeError as error:
            beside.set("failed", "yes")  # Or its peers would wait for it until their deadline.
            raise SetupError(f"Gloo cannot connect from {origin}; {_ADVICE}: {error}") from None

    options._devices = bootstrap.all_or_none(open_devices)
    connecting = DaemonTask(
        lambda: dist.ProcessGroupGloo(store, bootstrap.rank, bootstrap.size, options)
    )
    activity = f"Gloo's set-up (on {origin}; GLOO_SOCKET_IFNAME chooses another)"
    bootstrap.wait(lambda: connecting.is_done() or beside.check(["failed"]), activity)
    return bootstrap.all_or_none(outcome)


def _devices(address: str, interfaces: str | None = None) -> list[Any]:
    create = dist.ProcessGroupGloo.create_device
    if interfaces:
        return [create(interface=name) for name in interfaces.split(",")]
    return [create(hostname=address)]


def _host_address() -> str | None:
    """Return the address that Gloo would choose by the host's name, if other nodes can reach it."""
    for family, address in _resolve(socket.gethostname()):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))  # It fails if the address is not this node's.
            if not _is_loopback(address):
                return address
    return None


def _towards_store(store: dist.Store) -> str | None:
    server = store._underlying_non_prefix_store
    return _address_towards([server.host]) if isinstance(server, dist.TCPStore) else None


def _address_towards(hosts: Iterable[str]) -> str | None:
    """Return this node's address on the first route to one of the hosts that is not loopback."""
    for family, address in itertools.chain.from_iterable(map(_resolve, hosts)):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))  # It sends nothing, and fails if there is no route.
            if not _is_loopback(own := probe.getsockname()[0]):
                return str(own)
    return None


def _resolve(host: str) -> list[tuple[int, str]]:
    """Return each family and address of a host, and none for a name that is not known."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    except socket.gaierror:
        return []
    return [(family, str(address[0])) for family, _, _, _, address in found]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
