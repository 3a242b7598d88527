"""Our private copies of MPI communicators, and how they are freed after a fault.

MPI cannot cancel a collective. One that only some ranks have begun may write into its buffers at
any later time, and its messages would reach the next communicator that is given the same context.
So after a fault a copy is kept until its ranks set up again, and can finish what was begun.
"""

import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.liveness import NOTE_BYTES, LivenessProbe
from allreduce.bootstrap.waiting import becomes_true

# At set-up the communicator is the user's. A message of theirs must have this tag and a note's
# length to pass for one.
_NOTE_TAG = 31_249
_SEND_SECONDS = 0.1
_CATCH_UP_SECONDS = 1.0
_REMEMBERED_COLLECTIVES = 8  # Only the root of a broadcast can be more than one ahead.

Report = dict[str, Any]  # What a rank tells of one of its copies.

_comms: list["PrivateComm"] = []  # All that have not been freed.
_comms_lock = threading.Lock()
Bootstrap.keep_for_ever(_comms)


def mpi() -> Any:
    return sys.modules["mpi4py.MPI"]


class Collective(NamedTuple):
    """All that a rank must know to take part in a collective."""

    name: str  # "alltoall", or "allgather" or "broadcast", which work in place.
    nbytes: int  # Of a whole buffer.
    root: int = 0


class MpiLivenessProbe(LivenessProbe):
    def __init__(self, comm: Any) -> None:
        super().__init__(comm.rank, comm.size, mpi().Exception)
        self.is_closed = False
        self._comm = comm
        self.sends: list[Any] = []
        self._receipts: dict[int, tuple[Any, bytearray]] = {}

    def has_drained(self, senders: Sequence[int]) -> bool:
        """Whether our notes have left, and those of these peers have come."""
        has_all = all([self._receive(peer) for peer in senders if peer != self._rank])  # noqa: C419
        return bool(mpi().Request.Testall(self.sends)) and has_all

    def _has_any_note(self) -> bool:
        return not mpi().Is_finalized() and self._has_note_from(mpi().ANY_SOURCE)

    def _send(self, note: bytes) -> None:
        if self.is_closed or mpi().Is_finalized():
            return
        messages = [(note.ljust(NOTE_BYTES), peer, _NOTE_TAG) for peer in self._peers]
        self.sends.extend(itertools.starmap(self._comm.Isend, messages))
        becomes_true(lambda: mpi().Request.Testall(self.sends), _SEND_SECONDS)

    def _receive(self, peer: int) -> bytes | None:
        if peer not in self._receipts:
            if not self._has_note_from(peer):
                return None
            buffer = bytearray(NOTE_BYTES)
            request = map(self._comm.Irecv, [buffer], [peer], [_NOTE_TAG])
            self._receipts.update(zip([peer], zip(request, [buffer], strict=True), strict=True))
        request, buffer = self._receipts[peer]
        return bytes(buffer) if request.Test() else None

    def _has_note_from(self, source: int) -> bool:
        status = mpi().Status()
        return bool(self._comm.Iprobe(source, _NOTE_TAG, status) and status.count == NOTE_BYTES)


class PrivateComm:
    """A copy of a communicator, which keeps its requests, and through them their buffers."""

    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.name: str | None = None  # The same on all its ranks, once they have agreed on one.
        self.liveness_probe = MpiLivenessProbe(comm)
        self._posted: deque[tuple[int, Collective, Any]] = deque()  # With number and request.
        self._senders: list[int] | None = None  # Of notes; known once the ranks have caught up.
        with _comms_lock:
            _comms.append(self)

    def post(self, collective: Collective, *buffers: Any) -> Callable[[], bool]:
        """Begin a collective, and return a test of whether it has ended."""
        posted = self._posted
        while len(posted) > _REMEMBERED_COLLECTIVES and not posted[0][2]:
            posted.popleft()
        match collective.name:
            case "alltoall":
                request = map(self.comm.Ialltoall, buffers[:1], buffers[1:])
            case "allgather":
                request = map(self.comm.Iallgather, [mpi().IN_PLACE], buffers)
            case _:
                request = map(self.comm.Ibcast, buffers, [collective.root])
        # MPI is called only now, so that no interrupt can come between that and the record of it.
        posted.extend(zip([self._count() + 1], [collective], request, strict=True))
        test: Callable[[], bool] = posted[-1][2].Test
        return test

    def close(self, is_in_step: bool) -> None:
        self.liveness_probe.is_closed = True
        if mpi().Is_finalized():
            return
        if self._has_ended() and is_in_step and not self.liveness_probe.has_answered:
            with _comms_lock:
                self._free()

    def _count(self) -> int:
        return self._posted[-1][0] if self._posted else 0

    def _has_ended(self) -> bool:
        return bool(mpi().Request.Testall([request for _, _, request in self._posted]))

    def _report(self) -> Report:
        is_closed = self.liveness_probe.is_closed
        posted = self._posted if is_closed else ()
        return {
            "rank": self.comm.rank,
            "is_closed": is_closed,
            "has_sent_notes": bool(self.liveness_probe.sends),
            "posted": [(number, collective) for number, collective, _ in posted],
        }

    def _catch_up(self, reports: Sequence[Report]) -> None:
        """Begin what others have begun. A rank with no report had ended all, and freed its copy."""
        senders = [report["rank"] for report in reports if report["has_sent_notes"]]
        begun = {(number, Collective(*each)) for one in reports for number, each in one["posted"]}
        by_number = dict(begun)
        missing = range(self._count() + 1, max(by_number, default=0) + 1)
        can_match = len(by_number) == len(begun) and all(map(by_number.__contains__, missing))
        has_stray_notes = senders and len(reports) < self.comm.size
        if can_match and not has_stray_notes and all(report["is_closed"] for report in reports):
            for collective in map(by_number.__getitem__, missing):
                count = 2 if collective.name == "alltoall" else 1
                self.post(collective, *(bytearray(collective.nbytes) for _ in range(count)))
            self._senders = senders

    def _is_quiet(self) -> bool:
        senders = self._senders
        return (
            senders is not None and self.liveness_probe.has_drained(senders) and self._has_ended()
        )

    def _lies_within(self, comm: Any) -> bool:
        own, other = self.comm.Get_group(), comm.Get_group()
        outsiders = own.Translate_ranks(None, other).count(mpi().UNDEFINED)
        own.Free()
        other.Free()
        return not outsiders

    def _free(self) -> None:
        _comms.remove(self)
        self._posted.clear()
        self.comm.Free()


def free_leftovers(comm: Any, gather: Callable[[Any], list[Any]]) -> None:
    """Collective. Free the copies that faults have left, if all their ranks are among `comm`'s."""
    with _comms_lock:
        own = {each.name: each for each in _comms if each.name and each._lies_within(comm)}
        reports = {name: each._report() for name, each in own.items()}
    told = gather(reports)
    with _comms_lock:
        behind = {name: each for name, each in own.items() if each._senders is None}
        for name, each in behind.items():
            each._catch_up([report[name] for report in told if name in report])
        ending = [each for each in behind.values() if each._senders is not None]
        becomes_true(lambda: all(each._is_quiet() for each in ending), _CATCH_UP_SECONDS)
        for each in _comms.copy():
            if each._is_quiet():
                each._free()
