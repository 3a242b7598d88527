"""The monitor, which keeps a rank's fault: it declares it, waits for it, and raises it."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping

import numpy as np

from allreduce.bootstrap.base import Bootstrap, NetworkBootstrap
from allreduce.bootstrap.liveness import (
    Note,
    error_in_note,
    note_of_error,
)
from allreduce.bootstrap.processes import own_pid
from allreduce.bootstrap.waiting import Stopwatch, is_on_own_thread, polls
from allreduce.errors import (
    AllreduceError,
    MismatchError,
    PeerLostError,
    PeerTimeoutError,
    describe_exception,
)
from allreduce.fault import diagnosis, disputes, reporting
from allreduce.fault.control_block import ControlBlock
from allreduce.fault.diagnosis import Diagnosis
from allreduce.fault.disputes import CallId, RunningCall
from allreduce.interrupts import deliver_interrupt, uninterrupted

logger = logging.getLogger("allreduce")

# A hierarchical call that has run for so long has *stalled*, and the hosts look into it.
STALL_SECONDS = 0.25
_UNLOGGED_SECONDS = 16e-6  # As in the kernels: a shorter wait is nobody's delay.


class BrokenLinkError(RuntimeError):
    """A library has lost its connection to a peer, and cannot say to which."""


class Monitor:
    """Keeps the one fault that a pipeline can have, for one rank. A fault is final.

    Any thread may `declare` one, which sets the node's abort word and so ends every rank's waits.
    `check` raises it. After set-up, the host waits for its peers through `wait`.

    Between nodes an error that names no rank is only a *guess*. It aborts the node too, but a
    liveness probe then looks for the true fault.

    An elastic pipeline *defers* a lost or late peer: that ends its calls too, but raises nothing.
    """

    def __init__(
        self,
        control: ControlBlock,
        bootstrap: Bootstrap,
        is_quiet: bool,
        is_elastic: bool = False,
    ) -> None:
        self.control = control
        self.bootstrap = bootstrap
        self.rank = bootstrap.rank
        self.diagnosis = Diagnosis(control, bootstrap)
        self.spans_nodes = len(control.ranks) < bootstrap.size
        self.was_raised = False  # The program has been given the fault.
        self.waited_seconds = np.zeros(bootstrap.size)  # By this host, for each rank.
        self._is_quiet = is_quiet  # Whether its fault is no news to the user, as in calibration.
        self._is_elastic = is_elastic
        self._pid = own_pid()
        self._liveness_probe = bootstrap.liveness_probe
        self._heard: dict[int, Note] = {}  # In the liveness probe, by rank.
        self._verdict: Note = {}  # The fault as it is told to peers, without the evidence.
        self._fault: AllreduceError | None = None
        self._lock = threading.RLock()
        self._probing = threading.Lock()
        self._disputed: CallId | None = None  # A call on which this rank has seen another differ.
        self._told: Mapping[int, bytes] = {}  # What it knows of other nodes' signatures for that.
        self._stopwatch, self._stalled_seconds = Stopwatch(), 0.0
        self.set_timeout(bootstrap.timeout)

    def set_timeout(self, seconds: float) -> None:
        """Change how long this rank's host and kernels wait for a peer."""
        self.bootstrap.set_timeout(seconds)
        self.control.status(self.control.local_rank).timeout_ns = int(min(seconds * 1e9, 2**62))

    def fault(self) -> AllreduceError | None:
        """Return the fault, if there is one. It is logged when first seen."""
        if self._fault is None and self.control.is_aborted():
            if self._may_use_bootstrap() and self._guess():
                self._probe_liveness(None, self._stalled_seconds)
            else:
                uninterrupted(self._adopt, None)
        return self._fault

    def notice_abort(self) -> None:
        """Do for the program what it cannot, since it may be waiting for its GPU.

        The watchdog calls this. It does not speak for a rank that is in no call: that may be the
        late one, which is known by its silence.
        """
        if (
            disputes.running_call(self.control, self.control.local_rank)
            and self._may_use_bootstrap()
        ):
            self.fault()
            self.tell_other_nodes()
        elif not self._guess():
            self.fault()

    def _may_use_bootstrap(self) -> bool:
        """Whether this thread may talk to other nodes now."""
        bootstrap, control = self.bootstrap, self.control
        return (
            self.spans_nodes
            and isinstance(bootstrap, NetworkBootstrap)
            and bootstrap.is_running()
            and not control.has_departed(control.local_rank)
            and (not is_on_own_thread() or bootstrap.allows_threads())
        )

    def stalled_call(self) -> RunningCall | None:
        """Return this rank's hierarchical call, if those who keep asking have long seen it run."""
        running = disputes.running_call(self.control, self.control.local_rank)
        self._stalled_seconds = self._stopwatch.seconds_at(running.since_ns if running else 0)
        return running if self._stalled_seconds > STALL_SECONDS else None

    def join_liveness_probe(self) -> None:
        """Answer for a stalled call, if another rank has begun one."""
        if self._is_probed(self._stalled_seconds):
            self._probe_liveness(None, self._stalled_seconds)

    @property
    def has_probed(self) -> bool:
        return bool(self._heard)

    def check(self) -> None:
        """Raise the fault, if there is one."""
        if not self.control.is_aborted() and own_pid() == self._pid:  # Each poll of a wait asks.
            return
        self.require_own_process()
        if fault := self.fault():
            self.note_raised()
            raise type(fault)(str(fault), fault.ranks)

    def defers(self, error: BaseException) -> bool:
        """Whether an error is kept from the program, whose next commit then returns False."""
        return self._is_elastic and isinstance(error, PeerLostError | PeerTimeoutError)

    def check_unless_deferred(self) -> None:
        try:
            self.check()
        except AllreduceError as fault:
            if not self.defers(fault):
                raise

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
            note = self._verdict | diagnosis.for_other_nodes(self.control)
            self._liveness_probe.answer(note | {"is_reported": True})

    def declare(self, error: AllreduceError) -> None:
        """Fail the pipeline on every rank of the node, unless it has failed already."""
        if self._fault is None:
            uninterrupted(self._adopt, error)

    def suspect(self, guess: AllreduceError) -> None:
        """Declare a fault that names no rank. Between nodes, that is only a guess."""
        if not self.spans_nodes:
            self.declare(guess)
        elif not self.control.is_aborted():
            uninterrupted(self.control.abort, note_of_error(guess))

    def dispute(self, call: CallId, told: Mapping[int, bytes] | None = None) -> None:
        """Fail the pipeline, since ranks have been seen to differ on a call."""
        self._disputed, self._told = call, told or {}
        error = None if self.spans_nodes else self.diagnosis.dispute(call)
        self.suspect(error or diagnosis.unexplained_mismatch(call))

    def fail_because(self, reason: str, activity: str | None = None) -> None:
        """Fail the pipeline for a reason of this rank's own, such as "raised KeyError"."""
        self.declare(self.diagnosis.breakdown(self.rank, reason, activity))

    def lose_link(self, error: BrokenLinkError) -> None:
        """Fail the pipeline for a broken link, or for the death that explains it."""
        self.look_for_deaths()
        self.suspect(PeerLostError(str(error)))

    def fail_with(self, error: BaseException) -> None:
        """Fail the pipeline because `error` broke off a call. Raises a fault that caused it."""
        if isinstance(error, AllreduceError):
            self.declare(error)
        elif isinstance(error, BrokenLinkError):
            self.lose_link(error)
            self.check()
        elif isinstance(error, RuntimeError):
            # A peer's death, or a mismatch, may first show as an error of MPI or NCCL.
            self.look_for_deaths()
            fault = self.fault()
            if fault and (isinstance(fault, MismatchError) or fault.ranks != [self.rank]):
                self.check()
        self.fail_because(describe_exception(error))
        self.note_raised()

    def fail_and_defer(self, error: BaseException) -> bool:
        """Do the same, and return whether the error, or the fault that caused it, is deferred."""
        try:
            self.fail_with(error)
        except AllreduceError as fault:
            if self.defers(fault):
                return True
            raise
        return self.defers(error)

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
            if late and elapsed > _UNLOGGED_SECONDS:
                number = control.last_call(control.local_rank)
                control.log_wait(number, control.ranks[max(late)], elapsed)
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
        if error := self.diagnosis.deaths() or self.bootstrap.known_loss():
            self.declare(error)

    def ends_job(self) -> bool:
        """Whether the job must be aborted at exit: a fault went unseen, or MPI could hang on it."""
        fault = self.fault()
        if fault is None or self.defers(fault):
            return False
        is_peer_stuck = isinstance(fault, PeerTimeoutError) or bool(self.diagnosis.deaths())
        return is_peer_stuck or not self.was_raised

    def _name(self, activity: str | None) -> str:
        control = self.control
        running = disputes.running_call(control, control.local_rank)
        return activity or (
            str(running.id) if running else f"call {control.last_call(control.local_rank)}"
        )

    def _guess(self) -> AllreduceError | None:
        """Return why the node was aborted, if that is only a guess."""
        error = (
            self.diagnosis.of_abort() if self.spans_nodes and self.control.is_aborted() else None
        )
        is_of_peer = isinstance(error, MismatchError | PeerLostError | PeerTimeoutError)
        return error if error and is_of_peer and not error.ranks else None

    def _is_probed(self, elapsed: float) -> bool:
        return self._liveness_probe is not None and self._liveness_probe.has_begun(elapsed)

    def _probe_liveness(self, activity: str | None, waited_seconds: float) -> None:
        """Run the liveness probe, and declare the best explanation that it gives."""
        with self._probing:
            if self._fault is not None:
                return
            absent = set(range(self.bootstrap.size)) - {self.rank}
            if probe := self._liveness_probe:
                note = diagnosis.for_other_nodes(self.control)
                if guess := self._guess():
                    note |= note_of_error(guess)
                if call := self._call_in_doubt(probe.listen(0)):
                    told = self._told if call == self._disputed else {}
                    note |= disputes.note_of_signatures(self.control, call, told)
                absent, self._heard = probe.run(note, waited_seconds)
            if error := self._explanation(absent, self._name(activity)):
                self.declare(error)
            else:
                self.time_out(absent, activity)

    def _call_in_doubt(self, heard: dict[int, Note]) -> CallId | None:
        calls = self._disputed, disputes.earliest_in_doubt(self.control, heard.values())
        return min(filter(None, calls), default=None)

    def _explanation(self, absent: set[int], activity: str) -> AllreduceError | None:
        """Return what the probe's notes show, unless that is just that some ranks are late."""
        notes, call = self._heard.values(), self._call_in_doubt(self._heard)
        told = list(filter(None, (error_in_note(note, self.bootstrap.size) for note in notes)))
        verdict = next((error for error in told if error.ranks), None)
        mismatch = call and self.diagnosis.dispute(call, notes)
        if error := verdict or mismatch or self.diagnosis.deaths():
            return error
        # A rank that timed out withholds its vote and aborts NCCL, which others take for a loss.
        has_timeout = any(isinstance(each, PeerTimeoutError) for each in told)
        losses = [each for each in told if isinstance(each, PeerLostError) and not has_timeout]
        breaks = [str(cause) for note in notes if (cause := note.get("broken_link"))]
        if absent - self._heard.keys():
            breaks += [str(each).partition("\n")[0] for each in losses]
        if breaks:
            return self.diagnosis.broken_link(absent, activity, breaks[0])
        unexplained = [each for each in told if isinstance(each, MismatchError)]
        return next(iter(unexplained + losses), None)

    def _adopt(self, error: AllreduceError | None) -> None:
        """Make an error this rank's fault, and abort the node. An earlier abort's comes first."""
        with self._lock:
            if self._fault is not None:
                return
            if error is None or (self.control.is_aborted() and not self._guess()):
                error = self.diagnosis.of_abort()
            self._verdict = note_of_error(error)
            is_first = reporting.is_log_seen() and self.control.claim_report()
            self.control.abort(self._verdict)
            self._fault = diagnosis.with_evidence(
                error, self.control, self._heard, self.bootstrap.global_ranks
            )
        if self._is_quiet or self.defers(error):
            logger.debug("rank %d: %s: %s", self.rank, type(error).__name__, self._fault)
        else:
            reporting.report(self._fault, self.rank, is_first and self._node_reports(error))

    def _node_reports(self, error: AllreduceError) -> bool:
        """Whether this node reports a fault for the job: the first that is known to have it."""
        if any(note.get("is_reported") for note in self._heard.values()):
            return False
        # Without a probe, all nodes have seen a mismatch, and no other has yet seen another fault.
        first = 0 if isinstance(error, MismatchError) and error.ranks else self.rank
        return min(self._heard, default=first) in self.control.ranks
