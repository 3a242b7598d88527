"""The launcher of `allreduce run --elastic`, which starts ranks so that one death ends no other.

It follows the job in its registry: it tells the members of each death, and replaces lost ranks.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from allreduce.bootstrap.folder import FolderStore
from allreduce.bootstrap.processes import birth_of
from allreduce.bootstrap.waiting import becomes_true
from allreduce.bootstrap.world import SEAT_VARIABLE, Seat
from allreduce.elastic.job import keys_of
from allreduce.elastic.registry import Departure, Registry
from allreduce.elastic.roster import Member, Roster
from allreduce.launcher.supervisor import shell_exit_code

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 2  # Between asking a rank to end, and killing it.

Variables = Mapping[str, str]


def launcher_command(own: Sequence[Variables], command: Sequence[str], respawns: int) -> list[str]:
    """Return a command that runs `command` for each rank, with that rank's `own` variables."""
    request = {"own_variables": own, "command": command, "respawns": respawns}
    return [sys.executable, "-P", "-m", __name__, json.dumps(request)]


@dataclass(eq=False)
class _Rank:
    """A process that the launcher has started."""

    seat: int
    process: subprocess.Popen[bytes]
    # Whether the job lasts as long as it does. Not if it has yet to join, or was dropped.
    is_member: bool
    id: int | None = None  # Once it has come to the job.
    is_replaced: bool = False


class _Launcher:
    """Runs an elastic job until its members have exited."""

    def __init__(
        self, folder: str, own_variables: Sequence[Variables], command: Sequence[str], respawns: int
    ) -> None:
        self._folder, self._own_variables, self._command = folder, own_variables, command
        self._seats, self._respawns = len(own_variables), respawns
        self._store = FolderStore(folder)
        self._registry = Registry(self._store)
        self._unseen_ids, self._next_id = set(range(self._seats)), self._seats
        self._generation = 0  # The first whose roster has not been seen.
        self._running: list[_Rank] = []
        self._survivors_codes: list[int] = []
        self._last_code = 1

    def run(self) -> int:
        """Return the first failure among the survivors, or with none, the last member's code."""
        try:
            for seat in range(self._seats):
                self._start(seat, is_founder=True)
            while self._has_members():
                time.sleep(_POLL_SECONDS)
                # First, so that the registry has all that these have written.
                ended = [rank for rank in self._running if rank.process.poll() is not None]
                self._running = [rank for rank in self._running if rank not in ended]
                self._follow_registry([*self._running, *ended])
                for rank in ended:
                    self._note_exit(rank)
        finally:
            self._end_the_rest()
        codes = self._survivors_codes
        return next(filter(None, codes), 0) if codes else self._last_code

    def _has_members(self) -> bool:
        return any(rank.is_member for rank in self._running)

    def _start(self, seat: int, is_founder: bool) -> None:
        variables = {
            **self._own_variables[seat],
            SEAT_VARIABLE: json.dumps(Seat(seat, self._seats, self._folder, os.getpid())),
            "LOCAL_RANK": str(seat),
            "LOCAL_WORLD_SIZE": str(self._seats),
        }
        stdin = None if is_founder and seat == 0 else subprocess.DEVNULL
        process = subprocess.Popen(self._command, env=os.environ | variables, stdin=stdin)
        self._running.append(_Rank(seat, process, is_member=is_founder))

    def _follow_registry(self, ranks: Sequence[_Rank]) -> None:
        registry, rosters = self._registry, list[Roster]()
        while roster := registry.roster(self._generation):
            # The members may still be closing the one before, but none earlier.
            self._store.part(keys_of(self._generation - 2)).remove()
            self._generation += 1
            rosters.append(roster)
        self._identify(ranks)
        for roster, rank in itertools.product(rosters, ranks):
            if rank.id in roster.ids:
                rank.is_member = True
            elif rank in self._running and self._was_dropped(rank, roster):
                rank.is_member = False
                if roster.generation:  # A founder that is only slow to come will still join.
                    self._replace(rank, "was dropped")

    def _identify(self, ranks: Sequence[_Rank]) -> None:
        founders = list(filter(None, map(self._registry.member, self._unseen_ids)))
        joiners = list(self._registry.members_from(self._next_id))
        self._unseen_ids -= {member.id for member in founders}
        self._next_id += len(joiners)
        for member, rank in itertools.product(founders + joiners, ranks):
            if member.pid == rank.process.pid:
                rank.id = member.id

    def _was_dropped(self, rank: _Rank, roster: Roster) -> bool:
        """Whether a member that a roster lacks has not left, come back, or begun to die."""
        has_left = rank.id in self._registry.departures() or not birth_of(rank.process.pid)
        return rank.is_member and not has_left and (rank.id or 0) < roster.next_id

    def _note_exit(self, rank: _Rank) -> None:
        registry, status = self._registry, rank.process.returncode
        if rank.id is None and registry.enrol(Member(rank.seat)):
            rank.id = rank.seat  # So that the others do not wait for it to take its seat.
        if rank.id is not None:
            registry.depart(Departure(rank.id))
        has_finished = rank.id is not None and registry.departures()[rank.id].has_finished
        if rank.is_member:
            self._last_code = shell_exit_code(status)
        if rank.is_member and has_finished:
            self._survivors_codes.append(self._last_code)
        elif status:
            how = f"exited with code {status}" if status > 0 else f"was killed by signal {-status}"
            self._replace(rank, how)

    def _replace(self, rank: _Rank, what_happened: str) -> None:
        if rank.is_replaced:
            return
        is_ending = any(each.has_finished for each in self._registry.departures().values())
        rank.is_replaced = self._respawns > 0 and self._has_members() and not is_ending
        member = "" if rank.id is None else f" (member {rank.id})"
        outcome = "; starting another" if rank.is_replaced else ""
        sys.stderr.write(
            f"allreduce: process {rank.process.pid}{member} {what_happened}{outcome}\n"
        )
        if rank.is_replaced:
            self._respawns -= 1
            self._start(rank.seat, is_founder=False)

    def _end_the_rest(self) -> None:
        processes = [rank.process for rank in self._running]
        for process, number in itertools.product(processes, (signal.SIGTERM, signal.SIGCONT)):
            process.send_signal(number)
        becomes_true(lambda: all(each.poll() is not None for each in processes), _GRACE_SECONDS)
        for process in processes:
            process.kill()


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    sys.exit(_Launcher(sys.argv[2], **json.loads(sys.argv[1])).run())
