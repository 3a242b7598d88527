"""Finds out who keeps an MPI wait from ending, which MPI itself cannot tell.

A rank that gives up sends a note to every other. Any rank that is waiting sees it, and sends its
own. Those that stay silent are at fault, or else the one that came last.
Nothing is sent unless the pipeline has failed.
"""

import logging
import sys
from collections.abc import Callable
from typing import Any

from allreduce.group import notes
from allreduce.group.notes import Note
from allreduce.group.waiting import becomes_true

logger = logging.getLogger("allreduce")

# At set-up the communicator is the user's. A message of theirs must have both to pass for a note.
_TAG = 31_249
_NOTE_BYTES = 3001
_PATIENT_SECONDS = 0.02
_ANSWER_SECONDS = 0.5
_SEND_SECONDS = 0.1


class RollCall:
    def __init__(self, comm: Any, keep_for_ever: Callable[..., None]) -> None:
        self._comm = comm
        self._mpi = sys.modules["mpi4py.MPI"]
        self._keep_for_ever = keep_for_ever
        self._peers = [rank for rank in range(comm.size) if rank != comm.rank]
        self._has_answered = False

    def has_begun(self, waited_seconds: float) -> bool:
        """For a rank that is waiting. It does not look until the wait is a slow one."""
        is_slow = waited_seconds > _PATIENT_SECONDS and not self._mpi.Is_finalized()
        return is_slow and self._has_note_from(self._mpi.ANY_SOURCE)

    def answer(self, note: Note) -> None:
        """Send a note to every peer, unless this rank has sent one."""
        if self._has_answered or self._mpi.Is_finalized():
            return
        self._has_answered = True
        message, requests = notes.encode(note, _NOTE_BYTES).ljust(_NOTE_BYTES), list[Any]()
        self._keep_for_ever(message, requests)
        try:
            requests.extend(self._comm.Isend(message, peer, _TAG) for peer in self._peers)
            becomes_true(lambda: self._mpi.Request.Testall(requests), _SEND_SECONDS)
        except self._mpi.Exception as error:
            logger.warning("cannot tell all peers of a fault: %s", error)

    def hold(self, note: Note, waited_seconds: float) -> tuple[set[int], dict[int, Note]]:
        """Answer. Return the ranks at fault, and the notes of all that answer."""
        note = note | {"waited": waited_seconds}
        self.answer(note)
        heard = {self._comm.rank: note}
        receipts: dict[int, tuple[Any, bytearray]] = {}
        self._keep_for_ever(receipts)

        def listen() -> bool:
            for peer in self._peers:
                if peer not in receipts and self._has_note_from(peer):
                    buffer = bytearray(_NOTE_BYTES)
                    receipts[peer] = self._comm.Irecv(buffer, peer, _TAG), buffer
                if peer in receipts and peer not in heard and receipts[peer][0].Test():
                    heard[peer] = notes.decode(bytes(receipts[peer][1]))
            return len(heard) > len(self._peers)

        try:
            becomes_true(listen, _ANSWER_SECONDS)
        except self._mpi.Exception as error:
            logger.warning("cannot hear from all peers after a fault: %s", error)
        return set(self._peers).difference(heard) or _latecomers(heard), heard

    def _has_note_from(self, source: int) -> bool:
        status = self._mpi.Status()
        return bool(self._comm.Iprobe(source, _TAG, status) and status.count == _NOTE_BYTES)


def _latecomers(heard: dict[int, Note]) -> set[int]:
    """Those that had hardly begun to wait when the others gave up."""
    waits = {rank: note.get("waited") for rank, note in heard.items()}
    known = {rank: wait for rank, wait in waits.items() if isinstance(wait, float)}
    return {
        rank for rank, wait in known.items() if wait < min(max(known.values()) / 2, _ANSWER_SECONDS)
    }
