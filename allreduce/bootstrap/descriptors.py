"""Hands file descriptors between the ranks of one node, over Unix sockets that leave no file.

Anyone can connect to such a socket. So a descriptor is only ever sent, never asked for, and only to
a socket of our own user; and one is taken only with the receiver's secret.
"""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator, Sequence

from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.processes import boot_id, user_at
from allreduce.errors import SetupError, name_ranks

_MAX_CONNECTIONS = 4096
_MESSAGE_BYTES = 64


def find_nodes(bootstrap: Bootstrap, node_name: str = "") -> list[str]:
    """Return each rank's node, as in `Member`. Collective.

    A node is the ranks of a machine that have one `node_name`, and can hand each other a
    descriptor. That is found by trying, so it holds whatever namespaces and users the ranks have.
    """
    machine = bootstrap.all_or_none(boot_id)
    if bootstrap.in_one_process or bootstrap.size == 1:
        return [machine] * bootstrap.size
    with contextlib.ExitStack() as stack:
        listener = bootstrap.all_or_none(lambda: _listen(stack))
        own = f"{machine}/{node_name}"
        told = bootstrap.gather((own, listener.getsockname().hex()))[: bootstrap.rank]
        near = [(rank, address) for rank, (name, address) in enumerate(told) if name == own]
        reached = (rank for rank, address in near if _can_reach(address))
        first = bootstrap.all_or_none(lambda: next(reached, bootstrap.rank))
        return bootstrap.gather(f"{machine}/{first}")


def is_on_one_node(bootstrap: Bootstrap) -> bool:
    """Whether all ranks share a node, and so also a loopback interface. Collective.

    Simulated nodes count as one here, so that they open no port to the network.
    """
    return len(set(find_nodes(bootstrap))) == 1


@contextlib.contextmanager
def exchange_descriptors(
    bootstrap: Bootstrap, own: int, members: Sequence[int]
) -> Iterator[list[int]]:
    """Yield the descriptors of this rank's group, and close the peers' afterwards. Collective."""
    with contextlib.ExitStack() as stack:
        yield _exchange(bootstrap, own, members, members, stack)


@contextlib.contextmanager
def broadcast_descriptor(
    bootstrap: Bootstrap, own: int | None, node: Sequence[int]
) -> Iterator[int]:
    """Yield the descriptor of the first rank of this `node`, which alone gives one. Collective."""
    with contextlib.ExitStack() as stack:
        if bootstrap.in_one_process or bootstrap.size == 1:
            yield bootstrap.gather(own)[0]
        else:
            yield _exchange(bootstrap, own, node[:1], node, stack)[0]


def _exchange(
    bootstrap: Bootstrap,
    own: int | None,
    senders: Sequence[int],
    receivers: Sequence[int],
    stack: contextlib.ExitStack,
) -> list[int]:
    listener = bootstrap.all_or_none(lambda: _listen(stack))
    secret = secrets.token_hex(16)
    told = bootstrap.gather((listener.getsockname().hex(), secret))
    destinations = [told[rank] for rank in receivers if rank != bootstrap.rank]
    bootstrap.all_or_none(lambda: None if own is None else _send(own, bootstrap.rank, destinations))
    peers = [rank for rank in senders if rank != bootstrap.rank]
    found = bootstrap.all_or_none(lambda: _receive(listener, secret, peers, stack))
    if own is not None:
        found[bootstrap.rank] = own
    return [found[rank] for rank in senders]


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _listen(stack: contextlib.ExitStack) -> socket.socket:
    listener = stack.enter_context(_new_socket())
    listener.bind(f"\0allreduce-{secrets.token_hex(8)}")
    listener.listen(_MAX_CONNECTIONS)
    return listener


def _can_reach(address: str) -> bool:
    with _new_socket() as link:
        return link.connect_ex(bytes.fromhex(address)) == 0 and user_at(link) == os.geteuid()


def _send(descriptor: int, rank: int, destinations: list[tuple[str, str]]) -> None:
    """Send to each address, with its secret. It waits in their backlogs, so this never blocks."""
    for address, secret in destinations:
        with _new_socket() as link:
            link.connect(bytes.fromhex(address))
            if user_at(link) != os.geteuid():
                raise SetupError("a peer's socket belongs to another user")
            socket.send_fds(link, [f"{secret} {rank}".encode()], [descriptor])


def _receive(
    listener: socket.socket, secret: str, peers: Sequence[int], stack: contextlib.ExitStack
) -> dict[int, int]:
    senders = {f"{secret} {rank}".encode(): rank for rank in peers}
    found: dict[int, int] = {}
    for _ in range(_MAX_CONNECTIONS):
        if len(found) == len(peers):
            return found
        # The peers have all sent by now, so whatever is not ready is a stranger's.
        with contextlib.suppress(BlockingIOError, ConnectionError), listener.accept()[0] as link:
            link.setblocking(False)
            message, descriptors, _, _ = socket.recv_fds(link, _MESSAGE_BYTES, 1)
            for descriptor in descriptors:
                stack.callback(os.close, descriptor)
                if message in senders:
                    found.setdefault(senders[message], descriptor)
    missing = set(peers).difference(found)
    raise SetupError(f"no descriptor came from {name_ranks(missing)}; check `ulimit -n`")
