"""Hands file descriptors between the ranks of one node, over Unix sockets that leave no file.

Anyone can connect to such a socket. So a descriptor is only ever sent, never asked for, and only to
a socket of our own user; and one is taken only with the receiver's secret.
"""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator

from allreduce.errors import SetupError, name_ranks
from allreduce.group.base import Group
from allreduce.group.processes import user_at

_MOST_CONNECTIONS = 128
_MESSAGE_BYTES = 64


@contextlib.contextmanager
def swap_descriptors(group: Group, own: int) -> Iterator[list[int]]:
    """Collective. Yield every rank's descriptor; those of the peers are closed afterwards."""
    with contextlib.ExitStack() as stack:
        listener = group.together(lambda: _listen(stack))
        secret = secrets.token_hex(16)
        doors = group.gather((listener.getsockname().hex(), secret))
        del doors[group.rank]
        group.together(lambda: _send(own, group.rank, doors))
        yield group.together(lambda: _receive(listener, secret, group, own, stack))


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _listen(stack: contextlib.ExitStack) -> socket.socket:
    listener = stack.enter_context(_new_socket())
    listener.bind(f"\0allreduce-{secrets.token_hex(8)}")
    listener.listen(_MOST_CONNECTIONS)
    return listener


def _send(descriptor: int, rank: int, doors: list[tuple[str, str]]) -> None:
    """A door is a peer's address and secret. What is sent waits in its backlog, so none blocks."""
    for address, secret in doors:
        with _new_socket() as link:
            link.connect(bytes.fromhex(address))
            if user_at(link) != os.geteuid():
                raise SetupError("a peer's socket belongs to another user")
            socket.send_fds(link, [f"{secret} {rank}".encode()], [descriptor])


def _receive(
    listener: socket.socket, secret: str, group: Group, own: int, stack: contextlib.ExitStack
) -> list[int]:
    senders = {f"{secret} {rank}".encode(): rank for rank in range(group.size)}
    found = {group.rank: own}
    for _ in range(_MOST_CONNECTIONS):
        # The peers have all sent by now, so whatever is not ready is a stranger's.
        with contextlib.suppress(BlockingIOError, ConnectionError), listener.accept()[0] as link:
            link.setblocking(False)
            message, descriptors, _, _ = socket.recv_fds(link, _MESSAGE_BYTES, 1)
            for descriptor in descriptors:
                stack.callback(os.close, descriptor)
                if message in senders:
                    found.setdefault(senders[message], descriptor)
    if missing := set(range(group.size)).difference(found):
        raise SetupError(f"no descriptor came from {name_ranks(missing)}; check `ulimit -n`")
    return [found[rank] for rank in range(group.size)]
