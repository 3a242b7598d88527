"""How a test job's caller and its ranks talk: messages over a Unix socket for each rank.

A message is one short line. A request or an answer goes with it as its payload: the descriptor of
sealed memory, which has no name and which nobody can change. So neither a stopped rank nor one that
dies while it answers can block the caller in a send or a receive.
"""

import array
import contextlib
import itertools
import mmap
import os
import re
import select
import signal
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from allreduce.bootstrap.processes import user_at
from allreduce.devices import host_memory
from allreduce.launcher import supervisor
from allreduce.testing import asserts, measuring
from allreduce.testing.blame import Failure
from allreduce.testing.warned import RankWarning

# To a rank.
CALL = "call"  # With a `Request`.
QUIT = "quit"
# MPI libraries have their own uses for SIGUSR1 and SIGUSR2.
STACK_SIGNAL = signal.SIGRTMIN + 5  # Asks for its stacks, which needs no GIL.
ANSWER_SIGNAL = signal.SIGRTMIN + 6  # Asks for its stacks and an answer, in the middle of a call.

# From a rank.
READY = "ready"  # With its rank and its process id.
ANSWER = "answer"  # With an `Answer`.
EXITED = supervisor.RANK_EXITED  # With its status. Sent by its supervisor.

GONE = ""  # What is received once the other end is closed.

# How many numbers and payloads each kind has.
_SHAPES = {
    CALL: (0, 1),
    QUIT: (0, 0),
    READY: (2, 0),
    ANSWER: (0, 1),
    EXITED: (1, 0),
    GONE: (0, 0),
}
_NUMBER = re.compile(r"-?[0-9]{1,9}")
_MAX_BYTES = 256
_SEALS = host_memory.SEAL_WRITE | host_memory.SEAL_SHRINK | host_memory.SEAL_GROW


class JobFolder:
    """The paths of a job's socket and files, in a folder that only its user can enter."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.socket = self.path / "socket"
        self.output = self.path / "output"
        self._stores = itertools.count()

    def stacks(self, rank: int) -> Path:
        """Return the file to which a rank dumps its stacks, on a crash or when it is asked."""
        return self.path / f"stacks-{rank}"

    def new_store(self) -> Path:
        """Return an unused path for the store of a process group."""
        return self.path / f"store-{next(self._stores)}"


class Message(NamedTuple):
    kind: str
    numbers: tuple[int, ...] = ()
    payload: bytes = b""


class Request(NamedTuple):
    """A packed call, and the settings of the test tools that the caller runs under."""

    call: bytes
    asserts: asserts.Settings | None
    coverage: measuring.Settings | None


class Answer(NamedTuple):
    """What came of a call on one rank."""

    outcome: bytes | Failure  # The bytes are its packed result.
    warnings: list[RankWarning]
    coverage: measuring.Measured


def require_own_user(link: socket.socket) -> None:
    """Raise ValueError unless our user is at the other end: a pickle can run any code."""
    if (user := user_at(link)) != os.geteuid():
        raise ValueError(f"a connection with another user ({user})")


def send(links: Iterable[socket.socket], message: Message) -> None:
    text = " ".join([message.kind, *map(str, message.numbers)]).encode()
    with contextlib.ExitStack() as stack:
        rights = []
        if message.payload:
            descriptors = array.array("i", [stack.enter_context(_sealed(message.payload))])
            rights.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors))
        for link in links:
            with contextlib.suppress(ConnectionError):  # Reading the link will tell of its end.
                link.sendmsg([text], rights, socket.MSG_NOSIGNAL)


def receive(link: socket.socket) -> Message:
    """Return the next message. Raises ValueError, which names what came, if it is malformed."""
    try:
        text, descriptors, _, _ = socket.recv_fds(link, _MAX_BYTES, 1)
    except ConnectionResetError:
        return Message(GONE)
    try:
        kind, *words = text.decode(errors="replace").split(" ")
        has_shape = _SHAPES.get(kind) == (len(words), len(descriptors))
        if not has_shape or not all(map(_NUMBER.fullmatch, words)):
            raise ValueError(f"a malformed message: {text!r}")
        return Message(kind, tuple(map(int, words)), _unseal(*descriptors) if descriptors else b"")
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def readable(links: list[socket.socket], seconds: float) -> list[socket.socket]:
    """Wait until some of the links can be read, but no longer than this, and return those."""
    poller = select.poll()  # select() fails in a process with over 1024 open files.
    for link in links:
        poller.register(link, select.POLLIN)
    # An hour at most, because poll() counts milliseconds in an int.
    ready = dict(poller.poll(1000 * min(max(seconds, 0), 3600)))
    return [link for link in links if link.fileno() in ready]


@contextlib.contextmanager
def _sealed(content: bytes) -> Iterator[int]:
    with os.fdopen(host_memory.create_memfd("allreduce-payload"), "wb") as memory:
        memory.write(content)
        memory.flush()
        host_memory.add_seals(memory.fileno(), _SEALS)
        yield memory.fileno()


def _unseal(descriptor: int) -> bytes:
    try:
        if host_memory.get_seals(descriptor) & _SEALS != _SEALS:
            raise ValueError("a payload that is not sealed")
        # Mapped, because all the ranks share one file position.
        with mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE, mmap.PROT_READ) as memory:
            return memory.read()
    except OSError as error:
        raise ValueError(f"a payload that is no sealed memory ({error.strerror})") from None
