"""Our private copies of MPI communicators, and how they are freed after a fault.

MPI cannot cancel a collective. One that only some ranks have begun may write into its buffers at
any later time. Its messages, or any others that were not received, would reach the next
communicator that is given the same context, which may be the program's own.
So after a fault a copy is kept until its ranks set up again, and can finish what was begun.
"""

import functools
import itertools
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypedDict, assert_never

from allreduce.arrays import HostArray
from allreduce.bootstrap.base import Bootstrap, Transfers
from allreduce.bootstrap.liveness import NOTE_BYTES, LivenessProbe, Note, encode_note, valid_ranks
from allreduce.bootstrap.waiting import becomes_true

if TYPE_CHECKING:
    from mpi4py import MPI

MpiBuffer: TypeAlias = memoryview | bytearray | HostArray | tuple[Any, ...]
_Method: TypeAlias = Literal["Isend", "Irecv"]
_Way: TypeAlias = tuple[_Method, int]  # With the peer's rank.

# At set-up the communicator is the user's. A message of theirs must have this tag and a note's
# length to pass for one.
_NOTE_TAG = 31_249
_DATA_TAG, _BULLETIN_TAG = 0, 1
_SEND_SECONDS = 0.1
_CATCH_UP_SECONDS = 1.0
_REMEMBERED_COLLECTIVES = 8  # Only the root of a broadcast can be more than one ahead.

_comms: list["PrivateComm"] = []  # All that have not been freed.
_comms_lock = threading.Lock()
Bootstrap.keep_for_ever(_comms)


def mpi() -> ModuleType:
    """Return mpi4py's `MPI`, which whoever holds a communicator has imported."""
    return sys.modules["mpi4py.MPI"]


class MpiCollective(NamedTuple):
    """All that a rank must know to take part in a collective of MPI."""

    name: Literal["alltoall", "alltoallv", "allgather", "broadcast"]  # The last two work in place.
    nbytes: int  # Of a whole buffer.
    root: int = 0


class _Posted(NamedTuple):
    """A collective that a rank has begun on a copy."""

    number: int  # Counted from 1 on each copy.
    collective: MpiCollective
    request: "MPI.Request"  # False once it has ended.


class _CommState(TypedDict):
    """What a rank tells its peers of one of its copies, as JSON."""

    rank: int
    is_closed: bool
    has_sent_notes: bool
    bulletin_peers: list[int]
    posted: list[tuple[int, MpiCollective]]
    sends: list[int]  # How many it has begun to each rank.
    receives: list[int]
    longest_send: int


class MpiLivenessProbe(LivenessProbe):
    """A liveness probe whose notes are MPI messages with a tag of their own."""

    def __init__(self, comm: "MPI.Intracomm") -> None:
        super().__init__(comm.rank, comm.size, mpi().Exception)
        self.is_closed = False
        self._comm = comm
        self.sends: list[MPI.Request] = []
        self._receipts: dict[int, tuple[MPI.Request, bytearray]] = {}

    def has_drained(self, senders: Sequence[int]) -> bool:
        """Whether our notes have left, and those of these peers have come."""
        has_all = all([self._receive(peer) for peer in senders if peer != self._rank])  # noqa: C419
        return bool(mpi().Request.Testall(self.sends)) and has_all

    def has_any_note(self) -> bool:
        return not mpi().Is_finalized() and self._has_note_from(mpi().ANY_SOURCE)

    def _send(self, note: Note) -> None:
        if self.is_closed or mpi().Is_finalized():
            return
        # Over TCP, an MPI may crash or hang in a send to a process that has died.
        # Our note may overtake the one that told us of a death, so it passes that on.
        told = [each.get("dead") for each in (note, *self.listen(0).values())]
        named = [rank for ranks in told if isinstance(ranks, list) for rank in ranks]
        dead = set(valid_ranks(named, self._comm.size))
        text = encode_note(note | {"dead": sorted(dead)}, NOTE_BYTES).ljust(NOTE_BYTES)
        messages = [(text, peer, _NOTE_TAG) for peer in self._peers if peer not in dead]
        self.sends.extend(itertools.starmap(self._comm.Isend, messages))
        becomes_true(lambda: mpi().Request.Testall(self.sends), _SEND_SECONDS)

    def _receive(self, peer: int) -> bytes | None:
        if peer not in self._receipts:
            if not self._has_note_from(peer):
                return None
            buffer = bytearray(NOTE_BYTES)
            # In one step, so that no interrupt can come between the call and the record of it.
            begun = map(self._comm.Irecv, [buffer], [peer], [_NOTE_TAG])
            self._receipts.update(zip([peer], zip(begun, [buffer], strict=True), strict=True))
        request, buffer = self._receipts[peer]
        return bytes(buffer) if request.Test() else None

    def _has_note_from(self, source: int) -> bool:
        status = mpi().Status()
        return bool(self._comm.Iprobe(source, _NOTE_TAG, status) and status.count == NOTE_BYTES)


class MpiBulletins:
    """Bulletins as messages. An empty one is a rank's last, so its peers can tell that all came."""

    def __init__(self, comm: "MPI.Intracomm") -> None:
        self.peers: set[int] = set()
        self._comm = comm
        self._sends: list[MPI.Request] = []  # Those that may not have ended.
        self._sent: dict[int, bytes] = {}
        self._latest: dict[int, bytes] = {}
        # A peer that is always the late one never reads, and they must not pile up there.
        self._unanswered: set[int] = set()
        self._closed_peers: set[int] = set()

    def put_up(self, bulletin: bytes, is_urgent: bool) -> None:
        self.read()
        for peer in self.peers:
            if self._sent.get(peer) != bulletin and (is_urgent or peer not in self._unanswered):
                self._sends.append(self._comm.Isend(bulletin, peer, _BULLETIN_TAG))
                self._sent[peer] = bulletin
                self._unanswered.add(peer)
        if becomes_true(lambda: mpi().Request.Testall(self._sends), _SEND_SECONDS):
            self._sends.clear()

    def read(self) -> dict[int, bytes]:
        status = mpi().Status()
        while self.peers and (found := self._comm.Improbe(tag=_BULLETIN_TAG, status=status)):
            found.Recv(bulletin := bytearray(status.count))
            if bulletin:
                self._latest[status.source] = bytes(bulletin)
                self._unanswered.discard(status.source)
            else:
                self._closed_peers.add(status.source)
        return self._latest

    def close(self) -> None:
        self.put_up(b"", is_urgent=True)

    def has_drained(self) -> bool:
        self.read()
        return self._closed_peers == self.peers and bool(mpi().Request.Testall(self._sends))


class PrivateComm:
    """A copy of a communicator, which keeps its requests, and through them their buffers."""

    def __init__(self, comm: "MPI.Intracomm") -> None:
        self.comm = comm
        self.name: str | None = None  # The same on all its ranks, once they have agreed on one.
        self.exit_seconds = 0.0  # How long `finish_leftovers` waits for its collectives.
        self.liveness_probe = MpiLivenessProbe(comm)
        self.bulletins = MpiBulletins(comm)
        self._posted: deque[_Posted] = deque()
        self._messages: list[tuple[_Way, MPI.Request]] = []  # Those that may not have ended.
        self._ended = Counter[_Way]()
        self._longest_send = 0
        self._senders: list[int] | None = None  # Of notes; known once the ranks have caught up.
        with _comms_lock:
            _comms.append(self)

    def post(self, collective: MpiCollective, *buffers: MpiBuffer) -> Callable[[], bool]:
        """Begin a collective, and return a test of whether it has ended."""
        posted = self._posted
        while len(posted) > _REMEMBERED_COLLECTIVES and not posted[0].request:
            posted.popleft()
        match collective.name:
            case "alltoall":
                request = map(self.comm.Ialltoall, buffers[:1], buffers[1:])
            case "alltoallv":
                request = map(self.comm.Ialltoallv, buffers[:1], buffers[1:])
            case "allgather":
                request = map(self.comm.Iallgather, [mpi().IN_PLACE], buffers)
            case "broadcast":
                request = map(self.comm.Ibcast, buffers, [collective.root])
            case unknown:
                assert_never(unknown)
        fields = zip([self._count() + 1], [collective], request, strict=True)
        # MPI is called only now, so that no interrupt can come between that and the record of it.
        # A named tuple's own constructor would run Python there.
        posted.extend(map(tuple.__new__, [_Posted], fields))
        return posted[-1].request.Test

    def transfer(self, sends: Transfers, receives: Transfers) -> Callable[[], bool]:
        """Begin sends and receives, once the last have ended. Return a test of their end."""
        self._ended, self._messages = self._count_messages(), []
        self._longest_send = max([self._longest_send, *(each.nbytes for _, each in sends)])
        self._begin("Irecv", receives)
        self._begin("Isend", sends)
        return functools.partial(mpi().Request.Testall, [request for _, request in self._messages])

    def close(self, is_in_step: bool) -> None:
        """Free the copy if no message can be on its way, and else leave it to `free_leftovers`."""
        probe = self.liveness_probe
        probe.is_closed = True
        if mpi().Is_finalized():
            return
        if self._has_ended() and is_in_step and not (probe.has_answered or probe.has_any_note()):
            with _comms_lock:
                self._free()

    def _count(self) -> int:
        return self._posted[-1].number if self._posted else 0

    def _begin(self, method: _Method, transfers: Transfers) -> None:
        arguments = [(buffer, peer, _DATA_TAG) for peer, buffer in transfers]
        requests = itertools.starmap(getattr(self.comm, method), arguments)
        # As in `post`, each call and its record are one step.
        self._messages.extend(zip([(method, peer) for peer, _ in transfers], requests, strict=True))

    def _count_messages(self) -> Counter[_Way]:
        return self._ended + Counter(way for way, _ in self._messages)

    def _has_ended(self) -> bool:
        return self.bulletins.has_drained() and self._have_requests_ended()

    def _have_requests_ended(self) -> bool:
        collectives = [each.request for each in self._posted]
        return bool(mpi().Request.Testall(collectives + [each for _, each in self._messages]))

    def _state(self) -> _CommState:
        is_closed = self.liveness_probe.is_closed
        posted = self._posted if is_closed else ()
        counts, peers = self._count_messages(), range(self.comm.size if is_closed else 0)
        return {
            "rank": self.comm.rank,
            "is_closed": is_closed,
            "has_sent_notes": bool(self.liveness_probe.sends),
            "bulletin_peers": sorted(self.bulletins.peers),
            "posted": [(each.number, each.collective) for each in posted],
            "sends": [counts["Isend", peer] for peer in peers],
            "receives": [counts["Irecv", peer] for peer in peers],
            "longest_send": self._longest_send,
        }

    def _catch_up(self, states: Sequence[_CommState]) -> None:
        """Begin what others have begun. A rank with no state had ended all, and freed its copy."""
        senders = [state["rank"] for state in states if state["has_sent_notes"]]
        begun = {(number, MpiCollective(*each)) for one in states for number, each in one["posted"]}
        by_number = dict(begun)
        missing = range(self._count() + 1, max(by_number, default=0) + 1)
        can_match = len(by_number) == len(begun) and all(map(by_number.__contains__, missing))
        # The counts of an alltoallv are not remembered, so a copy that stopped in one is kept.
        can_match = can_match and all(by_number[each].name != "alltoallv" for each in missing)
        has_stray_notes = senders and len(states) < self.comm.size
        if can_match and not has_stray_notes and all(state["is_closed"] for state in states):
            for collective in map(by_number.__getitem__, missing):
                count = 2 if collective.name == "alltoall" else 1
                self.post(collective, *(bytearray(collective.nbytes) for _ in range(count)))
            for state in states:
                self._answer_messages(state)
                if self.comm.rank in state["bulletin_peers"]:  # Our set-up may have broken off.
                    self.bulletins.peers.add(state["rank"])
            self.bulletins.close()
            self._senders = senders

    def _answer_messages(self, state: _CommState) -> None:
        """Receive what a peer has sent in vain, and end its receives with empty messages."""
        peer, rank, counts = state["rank"], self.comm.rank, self._count_messages()
        for _ in range(counts["Irecv", peer], state["sends"][rank]):
            self._begin("Irecv", [(peer, memoryview(bytearray(state["longest_send"])))])
        for _ in range(counts["Isend", peer], state["receives"][rank]):
            self._begin("Isend", [(peer, memoryview(b""))])

    def _is_quiet(self) -> bool:
        senders = self._senders
        return (
            senders is not None and self.liveness_probe.has_drained(senders) and self._has_ended()
        )

    def _lies_within(self, comm: "MPI.Intracomm") -> bool:
        own, other = self.comm.Get_group(), comm.Get_group()
        outsiders = own.Translate_ranks(None, other).count(mpi().UNDEFINED)
        own.Free()
        other.Free()
        return not outsiders

    def _free(self) -> None:
        _comms.remove(self)
        self._posted.clear()
        self._messages.clear()
        self.comm.Free()


def free_leftovers(comm: "MPI.Intracomm", gather: Callable[[Any], list[Any]]) -> None:
    """Collective. Free the copies that faults have left, if all their ranks are among `comm`'s."""
    with _comms_lock:
        own = {each.name: each for each in _comms if each.name and each._lies_within(comm)}
        states = {name: each._state() for name, each in own.items()}
    told = gather(states)
    with _comms_lock:
        behind = {name: each for name, each in own.items() if each._senders is None}
        for name, each in behind.items():
            each._catch_up([state[name] for state in told if name in state])
        ending = [each for each in behind.values() if each._senders is not None]
        becomes_true(lambda: all(each._is_quiet() for each in ending), _CATCH_UP_SECONDS)
        for each in _comms.copy():
            if each._is_quiet():
                each._free()


def finish_leftovers() -> None:
    """Before MPI is finalised, move on the collectives that later ranks have yet to join.

    `MPI_Finalize` waits for those ranks too, but does nothing for them. A note ends the wait: its
    sender has failed, and will not join.
    """
    left = [each for each in _comms if each.exit_seconds]

    def is_over(has_ended: Callable[[PrivateComm], bool]) -> bool:
        return all(map(has_ended, left)) or any(each.liveness_probe.has_any_note() for each in left)

    seconds = max((each.exit_seconds for each in left), default=0)
    if becomes_true(lambda: is_over(PrivateComm._have_requests_ended), seconds):
        becomes_true(lambda: is_over(PrivateComm._has_ended), _CATCH_UP_SECONDS)
