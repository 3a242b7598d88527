"""Finds out who keeps a wait from ending, where MPI, Gloo or a store cannot tell.

A rank that gives up sends a note to every other. Any rank that is waiting sees it, and sends its
own. Those that stay silent are at fault, or else the one that came last.
Nothing is sent unless the pipeline has failed.
"""

import logging
from abc import ABC, abstractmethod

from allreduce.bootstrap import notes
from allreduce.bootstrap.notes import Note
from allreduce.bootstrap.waiting import becomes_true

logger = logging.getLogger("allreduce")

NOTE_BYTES = 3001
_PATIENT_SECONDS = 0.02
_ANSWER_SECONDS = 0.5


class LivenessProbe(ABC):
    def __init__(self, rank: int, size: int, failure: type[Exception]) -> None:
        """`failure` is what the carrier of the notes raises."""
        self.broken_link: str | None = None  # What a library has said of one.
        self._rank = rank
        self._peers = [peer for peer in range(size) if peer != rank]
        self._failure = failure
        self.has_answered = False

    def has_begun(self, waited_seconds: float) -> bool:
        """For a rank that is waiting. It does not look until the wait is a slow one."""
        is_slow = waited_seconds > _PATIENT_SECONDS
        return self.broken_link is not None or (is_slow and self._has_any_note())

    def answer(self, note: Note) -> None:
        """Send a note to every peer, unless this rank has sent one."""
        if self.has_answered:
            return
        self.has_answered = True
        try:
            self._send(notes.encode(note, NOTE_BYTES))
        except self._failure as error:
            logger.warning("cannot tell all peers of a fault: %s", error)

    def hold(self, note: Note, waited_seconds: float) -> tuple[set[int], dict[int, Note]]:
        """Answer. Return the ranks at fault, and the notes of all that answer."""
        note = note | {"waited": waited_seconds, "broken_link": self.broken_link}
        self.answer(note)
        heard = {self._rank: note}

        def listen() -> bool:
            for peer in self._peers:
                if peer not in heard and (text := self._receive(peer)):
                    heard[peer] = notes.decode(text)
            return len(heard) > len(self._peers)

        try:
            becomes_true(listen, _ANSWER_SECONDS)
        except self._failure as error:
            logger.warning("cannot hear from all peers after a fault: %s", error)
        return set(self._peers).difference(heard) or _latecomers(heard), heard

    @abstractmethod
    def _has_any_note(self) -> bool: ...

    @abstractmethod
    def _send(self, note: bytes) -> None: ...

    @abstractmethod
    def _receive(self, peer: int) -> bytes | None:
        """Return a peer's note, if it has come. This never blocks."""


def _latecomers(heard: dict[int, Note]) -> set[int]:
    """Those that had hardly begun to wait when the others gave up."""
    waits = {rank: note.get("waited") for rank, note in heard.items()}
    known = {rank: wait for rank, wait in waits.items() if isinstance(wait, float)}
    return {
        rank for rank, wait in known.items() if wait < min(max(known.values()) / 2, _ANSWER_SECONDS)
    }
