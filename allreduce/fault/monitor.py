"""The monitor, which keeps a rank's fault: it declares it, waits for it, and raises it."""

import logging
import threading
from collections.abc import Callable, Collection

import numpy as np

from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.liveness import (
    Note,
    error_in_note,
    note_of_error,
)
from allreduce.bootstrap.processes import own_pid
from allreduce.bootstrap.waiting import is_on_own_thread, polls
from allreduce.errors import AllreduceError, MismatchError, PeerTimeoutError, describe_exception
from allreduce.fault import diagnosis
from allreduce.fault.control_block import ControlBlock
from allreduce.fault.diagnosis import Diagnosis
from allreduce.interrupts import deliver_interrupt, uninterrupted

logger = logging.getLogger("allreduce")


class Monitor:
    """Keeps the one fault that a pipeline can have, for one rank. A fault is final.

    Any thread may `declare` one, which sets the node's abort word and so ends every rank's waits.
    `check` raises it. After set-up, the host waits for its peers through `wait`.
    """

    def __init__(self, control: ControlBlock, bootstrap: Bootstrap) -> None:
        self.control = control
        self.bootstrap = bootstrap
        self.rank = bootstrap.rank
        self.diagnosis = Diagnosis(control, bootstrap)
        self.spans_nodes = len(control.ranks) < bootstrap.size
        self.was_raised = False  # The program has been given the fault.
        self.waited_seconds = np.zeros(bootstrap.size)  # By this host, for each rank.
        self._pid = own_pid()
        self._liveness_probe = bootstrap.liveness_probe
        self._heard: dict[int, Note] = {}  # In the liveness probe, by rank.
        self._verdict: Note = {}  # The fault as it is told to peers, without the evidence.
        self._fault: AllreduceError | None = None
        self._lock = threading.RLock()
        self.set_timeout(bootstrap.timeout)

    def set_timeout(self, seconds: float) -> None:
        """Change how long this rank's host and kernels wait for a peer."""
        self.bootstrap.set_timeout(seconds)
        self.control.status(self.control.local_rank).timeout_ns = int(min(seconds * 1e9, 2**62))

    def fault(self) -> AllreduceError | None:
        """Return the fault, if there is one. It is logged when first seen."""
        if self._fault is None and self.control.is_aborted():
            uninterrupted(self._adopt, None)
        return self._fault

    def check(self) -> None:
        """Raise the fault, if there is one."""
        if not self.control.is_aborted() and own_pid() == self._pid:  # Each poll of a wait asks.
            return
        self.require_own_process()
        if fault := self.fault():
            self.note_raised()
            raise type(fault)(str(fault), fault.ranks)

    def require_own_process(self) -> None:
        if own_pid() != self._pid:
            raise RuntimeError("a forked child is no rank, and cannot use its parent's pipeline")

    def note_raised(self) -> None:
        """Record that the fault has reached the program, which it has not on our own threads."""
        if not is_on_own_thread():
            self.was_raised = True
            self.tell_other_nodes()

    def tell_other_nodes(self) -> None:
        """Send the fault to other nodes, so that they need not wait for their deadline."""
        # They see a mismatch by themselves.
        is_news = self._fault and not isinstance(self._fault, MismatchError)
        if self._liveness_probe and self.spans_nodes and is_news:
            self._liveness_probe.answer(self._verdict | diagnosis.for_other_nodes(self.control))

    def declare(self, error: AllreduceError) -> None:
        """Fail the pipeline on every rank of the node, unless it has failed already."""
        if self._fault is None:
            uninterrupted(self._adopt, error)

    def fail_because(self, reason: str, activity: str | None = None) -> None:
        """Fail the pipeline for a reason of this rank's own, such as "raised KeyError"."""
        self.declare(self.diagnosis.breakdown(self.rank, reason, activity))

    def fail_with(self, error: BaseException) -> None:
        """Fail the pipeline because `error` broke off a call. Raises a fault that caused it."""
        if isinstance(error, AllreduceError):
            self.declare(error)
        elif isinstance(error, RuntimeError):
            # A peer's death, or a mismatch, may first show as an error of MPI or NCCL.
            self.look_for_deaths()
            fault = self.fault()
            if fault and (isinstance(fault, MismatchError) or fault.ranks != [self.rank]):
                self.check()
        self.fail_because(describe_exception(error))
        self.note_raised()

    def wait(
        self,
        is_done: Callable[[], bool],
        activity: str | None = None,
        awaited: Callable[[], Collection[int]] | None = None,
    ) -> None:
        """Wait for peers until `is_done`, or raise a fault, at the latest at the deadline.

        `activity` names the wait, if it is not just this rank's last call. `awaited` returns the
        local ranks not yet heard from. Without it, a liveness probe finds out who is late.
        """
        control, timed = self.control, 0.0
        for elapsed in polls(self.bootstrap.timeout):
            if is_done():
                return
            self.check()
            deliver_interrupt(elapsed)
            if awaited is None:
                if self._is_probed(elapsed):
                    break
                continue
            late = awaited()
            for local_rank in late:
                self.waited_seconds[control.ranks[local_rank]] += elapsed - timed
            timed = elapsed
            # Asked again, since a peer may deliver and then leave.
            departed = [each for each in late if control.has_departed(each) and each in awaited()]
            if departed:
                self.declare(self.diagnosis.departure(departed, self._name(activity)))
        if awaited is None:
            self._probe_liveness(activity, elapsed)
        else:
            self.time_out([control.ranks[local_rank] for local_rank in awaited()], activity)
        self.check()

    def wait_for_own_work(self, is_done: Callable[[], bool], seconds: float) -> bool:
        """Wait for queued calls, each of which has its own deadline, or for a fault."""
        for elapsed in polls(seconds):
            if self.fault() or is_done():
                return True
            deliver_interrupt(elapsed)
            if self.spans_nodes and self._is_probed(elapsed):
                self._probe_liveness(None, elapsed)
        return False

    def time_out(self, silent: Collection[int], activity: str | None, hint: str = "") -> None:
        """Declare that a deadline has passed, or a death if that explains it."""
        self.look_for_deaths()
        late = self.diagnosis.likeliest_at_fault(silent)
        self.declare(self.diagnosis.timeout(late, self._name(activity), hint))

    def look_for_deaths(self) -> None:
        if error := self.diagnosis.deaths():
            self.declare(error)

    def ends_job(self) -> bool:
        """Whether the job must be aborted at exit: a fault went unseen, or MPI could hang on it."""
        fault = self.fault()
        if fault is None:
            return False
        is_peer_stuck = isinstance(fault, PeerTimeoutError) or bool(self.diagnosis.deaths())
        return is_peer_stuck or not self.was_raised

    def _name(self, activity: str | None) -> str:
        return activity or f"call {self.control.last_call(self.control.local_rank)}"

    def _is_probed(self, elapsed: float) -> bool:
        return self._liveness_probe is not None and self._liveness_probe.has_begun(elapsed)

    def _probe_liveness(self, activity: str | None, waited_seconds: float) -> None:
        """Run the liveness probe, and declare the best explanation that it gives."""
        size = self.bootstrap.size
        absent = set(range(size)) - {self.rank}
        if self._liveness_probe:
            note = diagnosis.for_other_nodes(self.control)
            absent, self._heard = self._liveness_probe.run(note, waited_seconds)
        for note in self._heard.values():
            verdict = error_in_note(note, size)
            # A timeout that names nobody can be bettered.
            if verdict and (verdict.ranks or not isinstance(verdict, PeerTimeoutError)):
                self.declare(verdict)
        self.look_for_deaths()
        for note in self._heard.values():
            if cause := note.get("broken_link"):
                self.declare(self.diagnosis.broken_link(absent, self._name(activity), str(cause)))
        self.time_out(absent, activity)

    def _adopt(self, error: AllreduceError | None) -> None:
        """Make an error this rank's fault, and abort the node. An earlier abort's comes first."""
        with self._lock:
            if self._fault is not None:
                return
            if error is None or self.control.is_aborted():
                error = self.diagnosis.of_abort()
            self._verdict = note_of_error(error)
            self.control.abort(self._verdict)
            self._fault = diagnosis.with_evidence(
                error, self.control, self._heard, self.bootstrap.global_ranks
            )
        logger.error("rank %d: %s: %s", self.rank, type(error).__name__, self._fault)
