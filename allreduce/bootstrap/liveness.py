"""The liveness probe, and the notes in which ranks tell each other of a fault.

A note is JSON of a bounded length, and is checked when it is read. Between nodes the probe carries
notes; within a node, the control block does.
"""

import json
import logging
from abc import ABC, abstractmethod
from typing import Any

from allreduce.bootstrap.waiting import becomes_true
from allreduce.errors import (
    AllreduceError,
    MismatchError,
    PeerLostError,
    PeerTimeoutError,
    SetupError,
)

logger = logging.getLogger("allreduce")

Note = dict[str, Any]

NOTE_BYTES = 3001  # Of a probe's note.
_SLOW_WAIT_SECONDS = 0.02
_ANSWER_SECONDS = 0.5
_ERRORS_BY_NAME = {
    kind.__name__: kind for kind in (MismatchError, PeerTimeoutError, PeerLostError, SetupError)
}


def encode_note(note: Note, max_bytes: int) -> bytes:
    """Return a note as JSON, with its longest text or list halved until it fits."""
    while len(text := json.dumps(note).encode()) > max_bytes:
        longest = max(note, key=lambda key: len(str(note[key])))
        note = {**note, longest: note[longest][: len(note[longest]) // 2]}
    return text


def decode_note(text: bytes) -> Note:
    """Return the note in a text, or an empty one if it is damaged or is being rewritten."""
    try:
        note = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return note if isinstance(note, dict) else {}


def note_of_error(error: AllreduceError) -> Note:
    return {"error": type(error).__name__, "text": str(error), "ranks": error.ranks}


def error_in_note(note: Note, size: int) -> AllreduceError | None:
    """Return the error that a note tells of, if any. `size` is the number of ranks."""
    match note:
        case {"error": str(kind), "text": str(text), "ranks": list(ranks)}:
            return _ERRORS_BY_NAME.get(kind, AllreduceError)(text, valid_ranks(ranks, size))
    return None


def valid_ranks(ranks: list[Any], size: int) -> list[int]:
    """Return the entries of a peer's list that are ranks."""
    return [rank for rank in ranks if isinstance(rank, int) and 0 <= rank < size]


class LivenessProbe(ABC):
    """Finds out which ranks keep a wait from ending, where MPI, Gloo or a store cannot tell.

    A rank that gives up sends a note to every other. Any rank that is waiting sees it, and sends
    its own. Those that stay silent are at fault, or else the one that came last. Nothing is sent
    unless the pipeline has failed.

    A subclass carries the notes. `failure` is the exception that its library raises.
    """

    def __init__(self, rank: int, size: int, failure: type[Exception]) -> None:
        self.broken_link: str | None = None  # A library's message about a connection that broke.
        self.has_answered = False
        self._rank = rank
        self._peers = [peer for peer in range(size) if peer != rank]
        self._failure = failure
        self._heard: dict[int, Note] = {}

    def has_begun(self, waited_seconds: float) -> bool:
        """Whether a waiting rank must join a probe. Only a slow wait looks for peers' notes."""
        is_slow = waited_seconds > _SLOW_WAIT_SECONDS
        return self.broken_link is not None or (is_slow and self.has_any_note())

    def answer(self, note: Note) -> None:
        """Send a note to every peer, unless this rank has sent one."""
        if self.has_answered:
            return
        self.has_answered = True
        try:
            self._send(note)
        except self._failure as error:
            logger.warning("cannot tell all peers of a fault: %s", error)

    def run(self, note: Note, waited_seconds: float) -> tuple[set[int], dict[int, Note]]:
        """Send our note and listen. Return the ranks at fault, and the notes of all that answer."""
        note = note | {"waited": waited_seconds, "broken_link": self.broken_link}
        self.answer(note)
        heard = self.listen(_ANSWER_SECONDS) | {self._rank: note}
        return set(self._peers).difference(heard) or _latecomers(heard), heard

    def listen(self, seconds: float) -> dict[int, Note]:
        """Return the peers' notes, once all have come or the time is up."""
        heard = self._heard

        def has_heard_all() -> bool:
            for peer in self._peers:
                if peer not in heard and (text := self._receive(peer)):
                    heard[peer] = decode_note(text)
            return len(heard) == len(self._peers)

        try:
            becomes_true(has_heard_all, seconds)
        except self._failure as error:
            logger.warning("cannot hear from all peers after a fault: %s", error)
        return dict(heard)

    @abstractmethod
    def has_any_note(self) -> bool:
        """Whether any peer has sent a note. This never blocks."""

    @abstractmethod
    def _send(self, note: Note) -> None:
        """Send a note to every peer, in at most `NOTE_BYTES`."""

    @abstractmethod
    def _receive(self, peer: int) -> bytes | None:
        """Return a peer's note, if it has come. This never blocks."""


def _latecomers(heard: dict[int, Note]) -> set[int]:
    """Return the ranks that had hardly begun to wait when the others gave up."""
    waits = {rank: note.get("waited") for rank, note in heard.items()}
    known = {rank: wait for rank, wait in waits.items() if isinstance(wait, float)}
    return {
        rank for rank, wait in known.items() if wait < min(max(known.values()) / 2, _ANSWER_SECONDS)
    }
