"""Waits for every rank's answer to one call."""

import socket
import time
from collections.abc import Collection
from typing import Any

from allreduce.bootstrap.waiting import AwakeClock
from allreduce.testing import notices, shipping
from allreduce.testing.failures import Blame, Failure, describe_exit
from allreduce.testing.processes import Processes

# How long the others get after a failure, since they may be waiting for the failed rank. Longer if
# the cause has yet to be heard of.
_GRACE_SECONDS = {Blame.OWN: 1.0, Blame.PEER: 4.0}
_STACK_SECONDS = 0.3
_NAP_SECONDS = 0.1


class Answers:
    """Each rank ends up in `results` or in `failures`, unless it may die and did."""

    def __init__(self, processes: Processes, deadline: float, may_die: Collection[int]) -> None:
        self.results: dict[int, Any] = {}
        self.failures: dict[int, Failure] = {}
        self._processes, self._files, self._may_die = processes, processes.files, may_die
        waiting = {link: rank for rank, link in processes.links.items()}
        clock, end = AwakeClock(), deadline
        while waiting and (left := end - clock.read()) > 0:
            for link in notices.readable(list(waiting), min(left, _NAP_SECONDS)):
                rank = waiting.pop(link)
                if failure := self._take(rank, link):
                    self.failures[rank] = failure
                    end = min(end, clock.read() + _GRACE_SECONDS[failure.blame])
        if waiting:
            how = f"gave no answer within {deadline:g} s" if end == deadline else "had not finished"
            self._record_silence(waiting.values(), how)

    def _take(self, rank: int, link: socket.socket) -> Failure | None:
        try:
            kind, numbers, parcel = notices.receive(link)
        except ValueError as error:
            return Failure(Blame.OWN, f"sent {error}")
        if kind == notices.RETURNED:
            return self._take_result(rank, parcel)
        if kind in (notices.FAILED, notices.FAILED_BY_PEER):
            blame = Blame.OWN if kind == notices.FAILED else Blame.PEER
            return Failure(blame, parcel.decode(errors="replace"))
        if kind not in (notices.EXITED, notices.GONE):
            return Failure(Blame.OWN, f"sent {kind!r} in place of an answer")
        if rank in self._may_die:
            return None
        if kind == notices.EXITED:
            return Failure(Blame.OWN, f"{describe_exit(numbers[0])}\n{self._stacks(rank)}")
        return Failure(Blame.PEER, "died with the whole job, as after an MPI abort")

    def _take_result(self, rank: int, parcel: bytes) -> Failure | None:
        try:
            self.results[rank] = shipping.unpack_result(parcel)
        except Exception as error:
            return Failure(Blame.OWN, f"returned a result that cannot be unpickled\n{error!r}")
        return None

    def _record_silence(self, ranks: Collection[int], how: str) -> None:
        for rank in ranks:
            self._processes.send_signal(rank, notices.STACK_SIGNAL)
        time.sleep(_STACK_SECONDS)
        for rank in ranks:
            self.failures[rank] = Failure(Blame.SILENT, f"{how}\n{self._stacks(rank)}")

    def _stacks(self, rank: int) -> str:
        return self._files.stacks(rank).read_text(encoding="utf-8", errors="replace")
