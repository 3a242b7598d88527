"""A pipeline's one fault: how it is declared, shared on the node, explained and raised."""

import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any

from allreduce import errors
from allreduce.devices import layout
from allreduce.errors import AllreduceError, PeerLostError, PeerTimeoutError, name_ranks
from allreduce.group import signatures
from allreduce.group.control import ControlBlock
from allreduce.group.waiting import polls
from allreduce.group.worker import is_on_worker

logger = logging.getLogger("allreduce")


class Monitor:
    def __init__(self, control: ControlBlock, timeout: float) -> None:
        self.control = control
        self.timeout = timeout
        self.rank = control.ranks[control.place]
        self.was_raised = False
        self._fault: AllreduceError | None = None
        self._lock = threading.RLock()

    def fault(self) -> AllreduceError | None:
        """Return the fault, if there is one. It is logged when first seen."""
        if self._fault is None and self.control.is_aborted():
            with self._lock:
                if self._fault is None:
                    self._adopt(self._diagnose())
        return self._fault

    def check(self) -> None:
        if fault := self.fault():
            self.note_raised()
            raise type(fault)(str(fault), fault.ranks)

    def note_raised(self) -> None:
        """What is raised on one of our own threads has not reached the program yet."""
        if not is_on_worker():
            self.was_raised = True

    def declare(self, error: AllreduceError) -> None:
        """Fail the pipeline on every rank of the node, unless it has failed already."""
        with self._lock:
            if self.fault() is None:
                kind = type(error).__name__
                self.control.abort({"error": kind, "text": str(error), "ranks": error.ranks})
                self._adopt(error)

    def wait(
        self,
        is_done: Callable[[], bool],
        activity: str,
        awaited: Callable[[], Iterable[int]] | None = None,
    ) -> None:
        """Wait for peers. `awaited` returns the places not yet heard from, where that is known."""
        for _ in polls(self.timeout):
            if is_done():
                return
            self.check()
            departed = list(filter(self.control.has_departed, awaited() if awaited else ()))
            # Asked again, since a peer may deliver and then leave.
            if departed and not is_done():
                self.declare(self.departed(departed, activity))
        self.declare(self.timed_out(awaited() if awaited else (), activity))
        self.check()

    def look_for_deaths(self) -> None:
        if dead := self._dead_ranks():
            message = f"{name_ranks(dead)} died. Look for the cause in its output; restart the job."
            self.declare(PeerLostError(message, dead))

    def ends_job(self) -> bool:
        """Whether the job must be aborted at exit: a fault went unseen, or MPI could hang on it."""
        fault = self.fault()
        if fault is None:
            return False
        return (
            not self.was_raised or isinstance(fault, PeerTimeoutError) or bool(self._dead_ranks())
        )

    def timed_out(self, places: Iterable[int], activity: str) -> PeerTimeoutError:
        ranks = [self.control.ranks[place] for place in places]
        return PeerTimeoutError(
            f"{name_ranks(ranks)} did not answer in {activity} within {self.timeout:g} s. "
            "See what it was doing; if it is only slow, give the Pipeline a longer timeout.",
            ranks,
        )

    def departed(self, places: list[int], activity: str) -> PeerLostError:
        reasons = {
            self.control.ranks[place]: self.control.note(place).get("text", "") for place in places
        }
        return PeerLostError(
            f"{name_ranks(reasons)} left before {activity}\n{errors.list_by_rank(reasons)}", reasons
        )

    def _dead_ranks(self) -> list[int]:
        control = self.control
        return [rank for place, rank in enumerate(control.ranks) if control.has_died(place)]

    def _adopt(self, error: AllreduceError) -> None:
        self._fault = error
        logger.error("rank %d: %s: %s", self.rank, type(error).__name__, error)

    def _diagnose(self) -> AllreduceError:
        """Explain an abort from the control block, which tells every rank the same story."""
        if reports := self.control.reports():
            return self._explain_reports(reports)
        notes = map(self.control.note, range(len(self.control.ranks)))
        note = next(note for note in notes if "error" in note)
        kind: type[AllreduceError] = getattr(errors, note["error"], AllreduceError)
        return kind(note["text"], note["ranks"])

    def _explain_reports(self, reports: dict[int, Any]) -> AllreduceError:
        """Kernels run on one node only, so here places are ranks."""
        size = len(self.control.ranks)
        rank, report = min(reports.items())
        call = f"kernel call {report.call}"
        missing = [
            peer
            for peer in range(size)
            if any(other.missing >> peer & 1 for other in reports.values())
        ]
        match layout.Fault(report.fault).name:
            case "mismatch":
                return self._logged_mismatch() or signatures.mismatch(
                    call, {peer: bytes(report.signatures[peer]) for peer in range(size)}
                )
            case "timeout":
                # A rank that timed out itself was only passing the delay on.
                return self.timed_out([peer for peer in missing if peer not in reports], call)
            case "departed":
                return self.departed(list(filter(self.control.has_departed, missing)), call)
            case "interrupted":
                return PeerLostError(f"rank {rank} was interrupted in {call}", [rank])
        return AllreduceError(
            f"two calls ran at once on rank {rank}. Order graph replays with each other, and with "
            "eager calls, by using one stream or events.",
            [rank],
        )

    def _logged_mismatch(self) -> AllreduceError | None:
        """The logs know a call by the number that the user would count; headers do not."""
        control = self.control
        number = control.find_mismatch(1, control.common_calls(), with_gpu_kernels=True)
        return signatures.mismatch(f"call {number}", control.headers(number)) if number else None
