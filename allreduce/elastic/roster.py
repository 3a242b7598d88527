"""The rules by which an elastic job regroups, as plain data and pure functions.

A job is a row of *generations*. Each has a *roster* of members, and a communicator of its own.

A member answers the program only when a *vote* has passed: a barrier at which all say yes. One
opens each generation, and ends the constructor or the commit that returns False. Every later one is
a commit that returns True. A fault can hide from some members that a vote has passed. So at the
*roll call* that ends a generation each reports how many it has seen pass. Whoever is one behind has
said yes to that vote, and now gives the answer that the others gave.

`tests/elastic/test_protocol.py` explores every interleaving of this.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple


class Member(NamedTuple):
    """A process that has come to the job."""

    id: int  # It never changes, and no other process gets it.
    form: str = ""  # A digest of all in which members must be alike.
    place: str = ""  # Those with the same can see each other's processes.
    pid: int = 0
    birth: str | None = None


class Roster(NamedTuple):
    """Who is in a generation. The first that is proposed for it holds."""

    generation: int
    members: tuple[Member, ...]  # In rank order.
    newcomers: tuple[int, ...]  # The ids of those that lack the state.
    passed: int  # The job's votes that have passed before it.
    next_id: int  # All lower ones have been admitted or turned away.
    form: str

    @property
    def ids(self) -> list[int]:
        return [member.id for member in self.members]


def first_roster(founders: Sequence[Member], seats: int) -> Roster:
    """Return that of the founders which have the commonest form."""
    ((form, _),) = Counter(each.form for each in founders).most_common(1)
    return Roster(0, tuple(each for each in founders if each.form == form), (), 0, seats, form)


def next_roster(
    old: Roster, passed: Mapping[int, int], gone: Collection[int], joiners: Sequence[Member]
) -> Roster:
    """Return the outcome of a roll call. It has no members if none is left that has the state.

    `passed` has the count of each member that has reported or left. `joiners` have the ids from
    `old.next_id` on.
    """
    most = max(old.passed, *passed.values())
    lacking = [*(old.newcomers if most == old.passed else ()), *(each.id for each in joiners)]
    present = [*(each for each in old.members if each.id in passed), *joiners]
    members = tuple(each for each in present if each.id not in gone)
    newcomers = tuple(each.id for each in members if each.id in lacking)
    if len(newcomers) == len(members):
        members, newcomers = (), ()
    next_id = old.next_id + len(joiners)
    return Roster(old.generation + 1, members, newcomers, most, next_id, old.form)
