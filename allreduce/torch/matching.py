"""Sends and receives through Gloo, each checked before its data arrives.

Gloo compares nothing: a short message leaves stale elements, and a long one aborts the process. So,
as in MPI, an envelope goes ahead of each message, and the receiver matches it to a receive.
"""

import functools
import itertools
import struct
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from allreduce.bootstrap.gloo import NO_TIMEOUT
from allreduce.errors import MismatchError
from allreduce.fault.monitor import Monitor
from allreduce.torch.gloo_work import WaiterPool, WorkChannel, WorkCompletion
from allreduce.torch.tensors import StagedArguments

# Gloo's tags, which are apart from the small ones that it uses itself. Each message has its own.
_DATA_TAGS = range(1 << 29, 1 << 30)
_ENVELOPE_TAG = _DATA_TAGS.stop
_ENVELOPE = struct.Struct("qqq48p")


class Envelope(NamedTuple):
    """Announces a message."""

    sender: int
    tag: int  # The program's.
    data_tag: int
    contents: bytes  # Such as b"float32[4]".


@dataclass(eq=False)
class _Receive:
    """A receive that no message has matched yet."""

    senders: set[int]  # Those that it takes a message from, and that may still send one.
    tag: int
    staged: StagedArguments
    completion: WorkCompletion = field(default_factory=WorkCompletion)

    def takes(self, envelope: Envelope) -> bool:
        return envelope.tag == self.tag and envelope.sender in self.senders


class MessageMatcher:
    """Matches a rank's receives to its peers' sends, by sender and tag, and in their order.

    While a receive could take a peer's message, a thread listens for that peer's envelopes.
    """

    def __init__(self, gloo: dist.ProcessGroupGloo, monitor: Monitor, waiters: WaiterPool) -> None:
        self._gloo = gloo
        self._monitor = monitor
        self._waiters = waiters
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._receives: list[_Receive] = []
        self._unmatched: list[Envelope] = []
        self._heeded: set[int] = set()  # The peers for which a thread listens.

    def send(self, channel: WorkChannel, staged: StagedArguments) -> WorkCompletion:
        (tensor,) = staged.arguments
        data_tag = _DATA_TAGS[next(self._numbers) % len(_DATA_TAGS)]
        packed = _ENVELOPE.pack(self._monitor.rank, channel.tag, data_tag, _contents(tensor))
        # The data is offered first, so that no envelope announces what never comes.
        data = self._gloo.send([tensor], channel.peer, data_tag)
        envelope = self._gloo.send([_as_tensor(bytearray(packed))], channel.peer, _ENVELOPE_TAG)

        def finish() -> None:
            envelope.wait(NO_TIMEOUT)
            data.wait(NO_TIMEOUT)
            staged.copy_back()

        return self._waiters.add(channel, finish)

    def receive(self, channel: WorkChannel, staged: StagedArguments) -> WorkCompletion:
        receive = _Receive(set(channel.peers(self._monitor)), channel.tag, staged)
        with self._lock:
            if envelope := next(filter(receive.takes, self._unmatched), None):
                deliver = functools.partial(self._deliver, envelope, receive)
                self._waiters.add(WorkChannel("deliver", envelope.sender), deliver)
                self._unmatched.remove(envelope)
                return receive.completion
            for peer in receive.senders - self._heeded:
                listen = functools.partial(self._listen, peer)
                self._waiters.add(WorkChannel("listen", peer), listen)
                self._heeded.add(peer)
            self._receives.append(receive)
        return receive.completion

    def _listen(self, peer: int) -> None:
        while self._goes_on_listening(peer):
            packed = bytearray(_ENVELOPE.size)
            try:
                self._gloo.recv([_as_tensor(packed)], peer, _ENVELOPE_TAG).wait(NO_TIMEOUT)
            except RuntimeError as error:
                self._give_up(peer, error)
            else:
                self._match(Envelope(*_ENVELOPE.unpack(packed)))

    def _goes_on_listening(self, peer: int) -> bool:
        with self._lock:
            if any(peer in receive.senders for receive in self._receives):
                return True
            self._heeded.discard(peer)
            return False

    def _match(self, envelope: Envelope) -> None:
        with self._lock:
            receive = next((each for each in self._receives if each.takes(envelope)), None)
            if receive is None:
                self._unmatched.append(envelope)
                return
            self._receives.remove(receive)
        self._deliver(envelope, receive)

    def _deliver(self, envelope: Envelope, receive: _Receive) -> None:
        def take_data() -> None:
            (tensor,) = receive.staged.arguments
            if envelope.contents != _contents(tensor):
                self._monitor.declare(_mismatch(envelope, self._monitor.rank, tensor))
                self._monitor.check()
            self._gloo.recv([tensor], envelope.sender, envelope.data_tag).wait(NO_TIMEOUT)
            receive.staged.copy_back()

        receive.completion.sender = envelope.sender
        receive.completion.run(take_data)

    def _give_up(self, peer: int, error: Exception) -> None:
        """Fail the receives that only a peer whose connection is closed could have answered."""
        with self._lock:
            for receive in self._receives:
                receive.senders.discard(peer)
                if not receive.senders:
                    receive.completion.end(error)
            self._receives = [receive for receive in self._receives if receive.senders]


def _as_tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _contents(tensor: torch.Tensor) -> bytes:
    return f"{str(tensor.dtype).removeprefix('torch.')}[{tensor.numel()}]".encode()


def _mismatch(envelope: Envelope, rank: int, tensor: torch.Tensor) -> MismatchError:
    return MismatchError(
        f"ranks disagree on a message with tag {envelope.tag}\n"
        f"  rank {envelope.sender} sends {envelope.contents.decode()} to rank {rank}, "
        f"which expects {_contents(tensor).decode()}\n"
        "A receive must have the count and dtype of its send. No array was changed.",
        [envelope.sender, rank],
    )
