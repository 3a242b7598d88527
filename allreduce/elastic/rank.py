"""`ElasticRank`: one rank of an elastic pipeline, whose communicator each regrouping replaces."""

import dataclasses
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from allreduce.arrays import Array
from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.waiting import becomes_true
from allreduce.comm.communicator import Communicator
from allreduce.comm.lifecycle import Lifecycle, PipelineBase
from allreduce.comm.options import Options
from allreduce.elastic.job import ElasticJob
from allreduce.elastic.membership import Membership
from allreduce.elastic.registry import Registry
from allreduce.elastic.state import form_of, hand_over
from allreduce.errors import (
    AllreduceError,
    PeerTimeoutError,
    SetupError,
    describe_exception,
)
from allreduce.fault.history import CALLS_IN_HISTORY, CallRecord
from allreduce.fault.monitor import Monitor
from allreduce.interrupts import uninterrupted
from allreduce.tracing_state import refuse_while_tracing
from allreduce.transport.symmetric import SymmetricHeap

logger = logging.getLogger("allreduce")

# If set-up keeps failing with nobody lost, a member gives up after so many tries. One failure shows
# little, since a death can break a step of any rank. Those likeliest to be the cause go first.
_TRIES_OF_NEWCOMER, _TRIES_IF_BLAMED, _TRIES = 2, 3, 5

_in_job = threading.Lock()  # A process has one seat.


class _Group(NamedTuple):
    """The communicator of the pipeline or of a part, and what is needed of it once it closes."""

    comm: Communicator
    ids: Sequence[int]  # Of its ranks.
    monitor: Monitor
    heaps: Sequence[SymmetricHeap]


class ElasticRank(Lifecycle):
    """Makes commits, and regroups. `elastic/roster.py` has the rules."""

    comm: Communicator

    def __init__(
        self,
        job: ElasticJob,
        options: Options,
        state: Sequence[Array],
        open_pipeline: Callable[[Bootstrap, Options], PipelineBase],
    ) -> None:
        """Found the job with the other ranks, or join it at their next commit."""
        super().__init__(uninterrupted)
        self._job, self._state, self._open_pipeline = job, state, open_pipeline
        self._options = options
        self._membership = Membership(Registry(job.store), options.timeout, options.node_name)
        self._generation = -1  # That of `comm`. The membership's is later if this rank was behind.
        self._groups: list[_Group] = []  # The whole comes first.
        self._members = weakref.WeakKeyDictionary[Communicator, Sequence[int]]()
        # The calls of earlier generations, and those of the latest. Any thread reads the pair.
        self._history: tuple[list[CallRecord], Callable[[], list[CallRecord]]] = [], list
        if not _in_job.acquire(blocking=False):
            raise SetupError("this process has an elastic pipeline already; `split` that one")
        try:
            self._membership.enter(job.seat, job.seats, form_of(state, options))
            self._open_generation()
        except BaseException as error:
            self._leave(describe_exception(error), True)
            raise

    @property
    def has_regrouped(self) -> bool:
        return self._generation > 0

    def members_of(self, comm: Communicator) -> list[int]:
        return list(self._members[comm])

    def history(self) -> list[CallRecord]:
        earlier, latest = self._history
        self.require_open()
        return [*earlier, *latest()][-CALLS_IN_HISTORY:]

    def add_part(self, part: Communicator) -> None:
        """Have the commits answer for a part's calls too. The next regrouping closes it."""
        ids = self._groups[0].ids
        self._add_group(
            part, [ids[rank] for rank in part.bootstrap.global_ranks or range(part.size)]
        )

    def commit(self) -> bool:
        refuse_while_tracing()
        comm, membership = self.comm, self._membership
        try:
            is_whole = len(self._groups) < 2 or self._finish_parts()
            if is_whole and comm.attempt(comm.vote, not membership.heartbeat.has_joiner):
                membership.passed += 1
                return True
            return self._run_locked(uninterrupted, self._regroup)
        except AllreduceError:
            raise
        except BaseException as error:  # The program would not know what the others have done.
            self.leave(describe_exception(error), True)
            raise

    def is_unused(self) -> bool:
        return self._is_own_and_open() and all(each.comm.is_unused() for each in self._groups)

    def break_off(self, reason: str) -> None:
        self._membership.break_off(reason)

    def _finish_parts(self) -> bool:
        """Wait for the calls of the parts, and return whether they have all ended whole."""
        whole, *parts = self._groups
        for part in parts:
            if part.comm.is_open:
                part.comm.attempt(part.comm.synchronize)
        if any(part.monitor.fault() for part in parts):
            return False
        self._groups = [whole, *(part for part in parts if part.comm.is_open)]
        return True

    # Regrouping.

    def _regroup(self) -> bool:
        """End a commit whose vote this rank has not seen pass, and return its answer."""
        self.require_open()
        before, cause = self._groups[0].ids, self._first_fault()
        try:
            has_next_roster = self._membership.roster.generation > self._generation
            if not has_next_roster and self._call_roll():
                return True
            self._open_generation()
        except BaseException as error:
            self._leave(describe_exception(error), True)
            raise
        if self.comm.rank == 0:
            _log_change(before, self._groups[0].ids, cause)
        return False

    def _open_generation(self) -> None:
        """Replace the communicator by one whose opening vote has passed."""
        tries = 0
        while True:
            self._retire_groups()
            roster, began = self._membership.roster, time.monotonic()
            try:
                return self._try_to_open()
            except AllreduceError as error:
                if self._call_roll(error.ranks, time.monotonic() - began > self._options.timeout):
                    return None
                tries = tries + 1 if set(roster.ids) <= set(self._membership.roster.ids) else 0
                own = self._membership.id
                patience = _TRIES_IF_BLAMED if roster.ids.index(own) in error.ranks else _TRIES
                if tries >= (_TRIES_OF_NEWCOMER if own in roster.newcomers else patience):
                    raise

    def _try_to_open(self) -> None:
        membership = self._membership
        roster, heartbeat = membership.roster, membership.heartbeat
        options = dataclasses.replace(self._options, generation=roster.generation)
        ids = roster.ids
        place = roster.generation, ids.index(membership.id), len(ids)
        bootstrap = self._job.bootstrap_for(*place, options.timeout)
        bootstrap.known_loss = heartbeat.known_loss
        if roster.generation:  # The others are waiting to go on.
            options = dataclasses.replace(options, calibrate=False)
        self._pipeline = self._open_pipeline(bootstrap, options)
        self.comm = comm = Communicator.of(self._pipeline)
        self._options = dataclasses.replace(self._options, device=comm.device)
        self._generation, heartbeat.is_opening = roster.generation, False
        self._add_group(comm, ids)
        self._history = self.history(), comm.monitor.control.history
        hand_over(comm, self._state, [ids.index(each) for each in roster.newcomers])
        comm.call(comm.vote, True)
        membership.passed += 1

    def _add_group(self, comm: Communicator, ids: Sequence[int]) -> None:
        self._members[comm] = ids
        self._groups.append(_Group(comm, ids, comm.monitor, list(comm.transports.heaps.values())))

    def _first_fault(self) -> str:
        faults = filter(None, (group.monitor.fault() for group in self._groups))
        return str(next(faults, "")).partition("\n")[0]

    def _call_roll(self, blamed_ranks: Sequence[int] = (), is_overdue: bool = False) -> bool:
        """Take the next roster, and return whether the last vote has passed on other ranks.

        The arguments tell of a set-up that has failed.
        """
        membership = self._membership
        dead, late, silent = set[int](), set[int](), set[int]()
        (late if is_overdue else silent).update(
            membership.roster.ids[each] for each in blamed_ranks
        )
        for _, ids, monitor, _ in self._groups:
            if fault := monitor.fault():
                blamed = late if isinstance(fault, PeerTimeoutError) else silent
                blamed.update(ids[rank] for rank in fault.ranks)
                deaths = monitor.diagnosis.deaths()
                dead.update(ids[rank] for rank in (deaths.ranks if deaths else ()))
        return membership.call_roll(dead, late, silent)

    def _retire_groups(self) -> None:
        """Close the communicators, so that no call and no peer of theirs can write any more."""
        while self._groups:
            comm, ids, monitor, heaps = self._groups[-1]
            if comm.is_open:
                monitor.fail_because("regrouped")  # Then closing waits for no peer.
                becomes_true(comm.executor.idleness(), self._options.timeout)
                comm.leave("regrouped", True)
            if not set(ids) <= set(self._membership.roster.ids):
                for heap in heaps:
                    heap.fence()
            self._groups.pop()

    # The end.

    def _close(self) -> None:
        if not self.is_open:
            return
        whole, has_finished = self._groups[0], False
        try:
            whole.comm.close()
            fault = whole.monitor.fault()
            is_latest = self._membership.roster.generation == self._generation
            if isinstance(fault, PeerTimeoutError) and is_latest:
                self._call_roll()  # It drops the late ranks, for which a launcher would wait.
            elif fault:
                self._membership.require_not_dropped()
            has_finished = True
        finally:
            self._leave("closed its pipeline", False, has_finished)

    def _leave(self, reason: str, hurry: bool, has_finished: bool = False) -> None:
        self._mark_closed()
        try:
            for group in reversed(self._groups):
                group.comm.leave(reason, hurry)
        finally:
            self._groups, self._state, self._history = [], (), ([], list)
            _in_job.release()
            self._membership.leave(has_finished)


def _log_change(before: Sequence[int], after: Sequence[int], cause: str) -> None:
    lost, joined = sorted(set(before).difference(after)), sorted(set(after).difference(before))
    changes = [
        f"{'members' if ids[1:] else 'member'} {', '.join(map(str, ids))} {what}"
        for ids, what in ((lost, "lost"), (joined, "joined"))
        if ids
    ]
    is_join = joined and not lost
    logger.log(
        logging.INFO if is_join else logging.WARNING,
        "regrouped with %s, and the size is now %d%s",
        " and ".join(changes) or "the same members",
        len(after),
        f" ({cause})" if cause and not is_join else "",
    )
