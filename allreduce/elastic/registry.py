"""The registry: what an elastic job keeps in its store. Its ranks and its launcher use it."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from allreduce.bootstrap.liveness import Note, decode_note
from allreduce.elastic.roster import Member, Roster


class RegistryStore(Protocol):
    """Keys and values that all members share. These methods are as in PyTorch's store."""

    def check(self, keys: Sequence[str], /) -> bool: ...

    def get(self, key: str, /) -> bytes: ...

    def append(self, key: str, value: str, /) -> None: ...

    def compare_set(self, key: str, expected: Literal[""], value: str, /) -> bytes:
        """Give a key a value unless it has one, and return the one that it has then."""


class Report(NamedTuple):
    """What a member says at a roll call. It names other members by their ids."""

    id: int
    passed: int  # The job's votes that it knows to have passed.
    dead: Sequence[int] = ()
    late: Sequence[int] = ()  # They have missed a deadline.
    silent: Sequence[int] = ()  # They were blamed for another fault, and may only be busy.


class Departure(NamedTuple):
    """That a member has left the job, or has been seen to die by the launcher."""

    id: int
    passed: int = 0
    has_finished: bool = False  # Whether it left by `close()`.


class Registry:
    """An elastic job's members, rosters and roll calls. A key is written once, or only grows."""

    def __init__(self, store: RegistryStore) -> None:
        self._store = store

    def enrol(self, member: Member) -> bool:
        """Give a process its id, unless another has that."""
        key, text = f"member/{member.id}", json.dumps(member)
        is_free = not self._store.check([key])  # This very process may have had it before.
        return is_free and self._store.compare_set(key, "", text) == text.encode()

    def member(self, number: int) -> Member | None:
        fields = self._read(f"member/{number}")
        return fields and Member(*fields)

    def members_from(self, number: int) -> Iterator[Member]:
        """Yield members by rising id, up to the first id that nobody has."""
        return itertools.takewhile(bool, map(self.member, itertools.count(number)))  # type: ignore[arg-type]

    def describe_form(self, digest: str, lines: Sequence[str]) -> None:
        self._store.compare_set(f"form/{digest}", "", json.dumps(lines))

    def form(self, digest: str) -> list[str]:
        return list(self._read(f"form/{digest}"))

    def propose(self, roster: Roster) -> Roster:
        """Return the roster that holds for this one's generation."""
        key = f"roster/{roster.generation}"
        return _as_roster(json.loads(self._store.compare_set(key, "", json.dumps(roster))))

    def roster(self, generation: int) -> Roster | None:
        fields = self._read(f"roster/{generation}")
        return fields and _as_roster(fields)

    def latest_roster(self, known: Roster) -> Roster:
        while later := self.roster(known.generation + 1):
            known = later
        return known

    def report(self, generation: int, report: Report) -> None:
        """Answer a generation's roll call, or begin it. This replaces an earlier report."""
        self._append(f"reports/{generation}", report._asdict())

    def reports(self, generation: int) -> dict[int, Report]:
        return {note["id"]: Report(**note) for note in self._notes(f"reports/{generation}")}

    def depart(self, departure: Departure) -> None:
        self._append("departures", departure._asdict())

    def departures(self) -> dict[int, Departure]:
        """Return each member's first, since the launcher knows less than it did itself."""
        return {note["id"]: Departure(**note) for note in reversed(self._notes("departures"))}

    def beat(self, number: int) -> None:
        """Give a sign of a member's life."""
        self._store.append(f"pulse/{number}", ".")

    def beats(self, number: int) -> int:
        return len(self._get(f"pulse/{number}"))

    def _get(self, key: str) -> bytes:
        return self._store.get(key) if self._store.check([key]) else b""

    def _read(self, key: str) -> Any:
        return json.loads(self._get(key) or "null")

    def _append(self, key: str, note: Note) -> None:
        """A writer that is killed may leave half a line, which must not spoil the next."""
        self._store.append(key, f"\n{json.dumps(note)}")

    def _notes(self, key: str) -> list[Note]:
        return list(filter(None, map(decode_note, self._get(key).splitlines())))


def _as_roster(fields: list[Any]) -> Roster:
    roster = Roster(*fields)
    members = tuple(Member(*each) for each in roster.members)
    return roster._replace(members=members, newcomers=tuple(roster.newcomers))
