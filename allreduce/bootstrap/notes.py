"""What ranks tell each other of a fault: JSON of a bounded length, checked when it is read."""

import json
from typing import Any

from allreduce import errors
from allreduce.errors import AllreduceError

Note = dict[str, Any]

_KINDS = {
    kind.__name__: kind
    for kind in (
        errors.MismatchError,
        errors.PeerTimeoutError,
        errors.PeerLostError,
        errors.SetupError,
    )
}


def encode(note: Note, most_bytes: int) -> bytes:
    """Its longest text or list is halved until it fits."""
    while len(text := json.dumps(note).encode()) > most_bytes:
        longest = max(note, key=lambda key: len(str(note[key])))
        note = {**note, longest: note[longest][: len(note[longest]) // 2]}
    return text


def decode(text: bytes) -> Note:
    """What is no note, such as one that is being rewritten, says nothing."""
    try:
        note = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return note if isinstance(note, dict) else {}


def of_error(error: AllreduceError) -> Note:
    return {"error": type(error).__name__, "text": str(error), "ranks": error.ranks}


def error_in(note: Note, size: int) -> AllreduceError | None:
    """`size` is the number of ranks."""
    match note:
        case {"error": str(kind), "text": str(text), "ranks": list(ranks)}:
            return _KINDS.get(kind, AllreduceError)(text, valid_ranks(ranks, size))
    return None


def valid_ranks(ranks: list[Any], size: int) -> list[int]:
    return [rank for rank in ranks if isinstance(rank, int) and 0 <= rank < size]
