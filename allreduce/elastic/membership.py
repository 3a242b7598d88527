"""One process's membership of an elastic job: how it comes in, answers roll calls, and leaves."""

import functools
import hashlib
import itertools
import logging
import math
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence, Set
from pathlib import Path

from allreduce.bootstrap.processes import Process, birth_of, boot_id, pid_namespace
from allreduce.bootstrap.waiting import OwnThread, Stopwatch, polls
from allreduce.elastic.registry import Departure, Registry, Report
from allreduce.elastic.roster import Member, Roster, first_roster, next_roster
from allreduce.errors import PeerLostError, SetupError, in_one_line, name_ranks
from allreduce.interrupts import deliver_interrupt

logger = logging.getLogger("allreduce")

# A member that is said to be late gets this long to report, in case it only passed a delay on.
GRACE_SECONDS = 1.0
# One that is said to be silent is taken for dead once its pulse has stood still for this long.
SILENCE_SECONDS = 5.0
# All members share one store, so beyond so many, each looks into it less often.
_QUICK_MEMBERS = 32
_ROLL_CALL_SECONDS, _HEARTBEAT_SECONDS = 0.002, 0.1

_ENDED = "the job has ended, so this process cannot join it"


class Membership:
    """This process's place in a job, from the first roster that has it until it leaves."""

    def __init__(self, registry: Registry, timeout: float, node_name: str) -> None:
        self._registry = registry
        self._timeout = timeout
        self._own = Member(-1, "", _place(node_name), os.getpid(), birth_of(os.getpid()))
        self.passed = 0  # The job's votes that this member knows to have passed.
        self.roster: Roster
        self.heartbeat = Heartbeat()
        self._reason_to_stop = ""

    @property
    def id(self) -> int:
        return self._own.id

    def enter(self, seat: int, seats: int, form: Sequence[str]) -> None:
        """Found the job with the processes of the other seats, or else join it at a commit."""
        digest = hashlib.sha256(repr(form).encode()).hexdigest()[:16]
        self._registry.describe_form(digest, form)
        self._own = self._own._replace(form=digest)
        if seat < seats:
            self._enrol(seat)
        roster = self._found(seats)
        if self.id not in roster.ids:
            if digest != roster.form:
                ours, theirs = _difference(form, self._registry.form(roster.form))
                raise SetupError(
                    f"this process cannot join the job: it has {ours}, and the job {theirs}"
                )
            roster = self._join(self._registry.latest_roster(roster))
        self._adopt(roster)

    def call_roll(self, dead: Set[int], late: Set[int], silent: Set[int]) -> bool:
        """Report, and take the next roster. Return whether this member was a vote behind."""
        own = Report(self.id, self.passed, sorted(dead), sorted(late), sorted(silent))
        self._registry.report(self.roster.generation, own)
        roster = self._await_reports(own)
        if self.id not in roster.ids:
            raise self._exclusion(roster)
        self._adopt(roster)
        return own.passed < roster.passed

    def break_off(self, reason: str) -> None:
        """End the wait of another thread."""
        self._reason_to_stop = reason

    def require_not_dropped(self) -> None:
        later = self._registry.roster(self.roster.generation + 1)
        if later and self.id not in later.ids:
            raise self._exclusion(later)

    def leave(self, has_finished: bool) -> None:
        self.heartbeat.stop()
        try:
            if self.id >= 0:
                self._registry.depart(Departure(self.id, self.passed, has_finished))
        except PeerLostError as error:  # Nobody can regroup then, and so nobody needs to know.
            logger.info("member %d leaves unannounced: %s", self.id, in_one_line(error))

    def dead_among(self, members: Sequence[Member]) -> set[int]:
        """Return the ids of those that this process can see to have died."""
        near = (each for each in members if each.place and each.place == self._own.place)
        return {each.id for each in near if not Process("", "", each.pid, each.birth).is_alive()}

    def _enrol(self, number: int) -> bool:
        if is_ours := self._registry.enrol(member := self._own._replace(id=number)):
            self._own = member
        return is_ours

    def _found(self, seats: int) -> Roster:
        """Return the first roster. It is made once all seats are taken, or at the deadline."""
        registry, taken = self._registry, 0
        for _ in self._polls(seats, self._timeout):
            if roster := registry.roster(0):
                return roster
            taken += len(list(itertools.islice(registry.members_from(taken), seats - taken)))
            if taken == seats:
                break
        came, gone = list(filter(None, map(registry.member, range(seats)))), registry.departures()
        forms = Counter(each.form for each in came if each.form)  # The launcher gives none.
        founders = [each for each in came if each.form and each.id not in gone]
        absent = set(range(seats)).difference(each.id for each in came)
        problem = f"{name_ranks(absent)} of {seats} did not come within {self._timeout:g} s"
        # A minority may be what is left of a job that has ended, and must not begin it again.
        if 2 * len(came) <= seats:
            raise SetupError(f"{problem}. An elastic job begins only if most ranks do.", absent)
        if forms and 2 * max(forms.values()) <= forms.total():
            own, other = self._own.form, next(each for each in forms if each != self._own.form)
            ours, theirs = _difference(registry.form(own), registry.form(other))
            raise SetupError(f"the ranks cannot begin a job: this has {ours}, and another {theirs}")
        if not founders:
            raise SetupError(_ENDED)
        if absent:
            logger.warning("%s, so the job begins without them", problem)
        return registry.propose(first_roster(founders, seats))

    def _join(self, roster: Roster) -> Roster:
        """Take a new id, and return the roster that admits it.

        A step may take any time, so the deadline is for a sign of life, and not for the commit.
        """
        registry, stopwatch = self._registry, Stopwatch()
        for number in itertools.count(roster.next_id):
            if self._enrol(number):
                break
        for _ in self._polls(len(roster.members), math.inf):
            while self.id >= roster.next_id and (later := registry.roster(roster.generation + 1)):
                roster = later
            if self.id in roster.ids:
                return roster
            gone = registry.departures().keys() | self.dead_among(roster.members)
            # Members leave after their last roster, so that is looked for once more.
            if gone.issuperset(roster.ids) and not registry.roster(roster.generation + 1):
                break
            if stopwatch.seconds_at(1 + sum(map(registry.beats, roster.ids))) > self._timeout:
                raise SetupError(f"no member of the job has answered for {self._timeout:g} s")
        raise SetupError(_ENDED)

    def _await_reports(self, own: Report) -> Roster:
        registry, old = self._registry, self.roster
        stopwatches = defaultdict[tuple[int, bool], Stopwatch](Stopwatch)

        def is_given_up(number: int, reports: Collection[Report]) -> bool:
            if any(number in each.late for each in reports):
                return stopwatches[number, True].seconds_at(1) > GRACE_SECONDS
            if any(number in each.silent for each in reports):
                beats = 1 + registry.beats(number)
                return stopwatches[number, False].seconds_at(beats) > SILENCE_SECONDS
            return False

        for _ in self._polls(len(old.members), self._timeout):
            if roster := registry.roster(old.generation + 1):
                return roster
            if found := self.dead_among(old.members).difference(own.dead):
                registry.report(old.generation, own := own._replace(dead=[*own.dead, *found]))
            reports, departures = registry.reports(old.generation), registry.departures()
            gone = set(departures).union(*(each.dead for each in reports.values()))
            awaited = set(old.ids) - reports.keys() - gone
            if awaited == {each for each in awaited if is_given_up(each, reports.values())}:
                break
        told = {number: each.passed for number, each in (reports | departures).items()}
        passed = {number: told[number] for number in old.ids if number in told}
        joiners = list(registry.members_from(old.next_id))
        return registry.propose(next_roster(old, passed, gone | self.dead_among(joiners), joiners))

    def _polls(self, members: int, seconds: float) -> Iterator[None]:
        for elapsed in polls(seconds):
            yield
            deliver_interrupt(elapsed)
            if self._reason_to_stop:
                raise PeerLostError(f"member {self.id} {self._reason_to_stop} while it regrouped")
            time.sleep(_ROLL_CALL_SECONDS * _slowdown(members))

    def _exclusion(self, roster: Roster) -> PeerLostError:
        if not roster.members:
            return PeerLostError("the job has ended: no member is left that has its state")
        return PeerLostError(
            f"member {self.id} was dropped for being late, and the job has gone on without it\n"
            "A new Pipeline can join it again. If the rank was only slow, give a longer timeout.",
            [self.roster.ids.index(self.id)],
        )

    def _adopt(self, roster: Roster) -> None:
        self.heartbeat.stop()
        self.roster, self.passed = roster, roster.passed
        self.heartbeat = Heartbeat()
        self.heartbeat.start(self, self._registry)


class Heartbeat:
    """A member's thread that follows the registry during one generation, so that calls need not.

    While others may be waiting for this member, it shows them that it still lives.
    """

    def __init__(self) -> None:
        self.has_joiner = False
        self.is_opening = True  # Until then there may be no control block to tell of a death.
        self._loss: PeerLostError | None = None
        self._stopping = threading.Event()
        self._thread: OwnThread | None = None

    def start(self, membership: Membership, registry: Registry) -> None:
        run = functools.partial(self._run, membership, registry, membership.roster)
        self._thread = OwnThread("heartbeat", run)

    def known_loss(self) -> PeerLostError | None:
        return self._loss

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()

    def _run(self, membership: Membership, registry: Registry, roster: Roster) -> None:
        try:
            while not self._stopping.wait(_HEARTBEAT_SECONDS * _slowdown(len(roster.members))):
                if self._loss or self.has_joiner:
                    registry.beat(membership.id)
                if self._loss:
                    continue
                ended = registry.reports(roster.generation).keys() | registry.departures().keys()
                if self.is_opening:
                    ended |= membership.dead_among(roster.members)
                if ranks := [rank for rank, number in enumerate(roster.ids) if number in ended]:
                    self._loss = PeerLostError(f"{name_ranks(ranks)} left the group", ranks)
                self.has_joiner = registry.member(roster.next_id) is not None
        except (OSError, PeerLostError) as error:
            if not self._stopping.is_set():
                logger.warning("the job can no longer regroup: %s", in_one_line(error))


def _slowdown(members: int) -> float:
    return max(1, members / _QUICK_MEMBERS)


def _place(node_name: str) -> str:
    """Name the processes whose numbers and start times this one reads as they do themselves."""
    clocks = [link.readlink() for link in Path("/proc/self/ns").glob("time")]
    numbers = pid_namespace()
    return f"{boot_id()}/{numbers}/{clocks}/{node_name}" if numbers else ""


def _difference(form: Sequence[str], other: Sequence[str]) -> tuple[str, str]:
    """Return the first lines in which two forms differ."""
    return next(pair for pair in zip(form, other, strict=False) if pair[0] != pair[1])
