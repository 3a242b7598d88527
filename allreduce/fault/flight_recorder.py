"""The flight recorder: a log of each rank's eager calls, by which hosts find that they disagree."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from allreduce._native import Exchange
from allreduce.devices import layout
from allreduce.errors import SetupError
from allreduce.fault import signatures
from allreduce.fault.disputes import CallId
from allreduce.fault.monitor import Monitor
from allreduce.fault.signatures import CLOSE, LEFT, REFUSED, SIGNATURE_BYTES

_MAX_UNRECONCILED = 256  # Well within the length of a log.


class LoggedCall(NamedTuple):
    """A call's sequence number, and what is known of the other ranks' headers for it."""

    number: int = 0  # In the log; 0 for a call that is being captured.
    is_alike: bool = False  # Every rank is known to have this very header.


class FlightRecorder(ABC):
    """Logs the header of each of a rank's eager calls, under a sequence number.

    `log` adds a call to the node's logs, and does not wait. `barrier` also waits until every rank
    has come to it, and compares their headers. A difference is declared to the monitor.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._control = monitor.control
        self.argument_errors: list[int] = []  # The sequence numbers of those not yet reconciled.
        self.log = monitor.control.log
        self.notices_stalls = True  # Whether watchdogs can find out why a hierarchical call stalls.
        self._doubted: CallId | None = None

    def meet(self, header: bytes) -> LoggedCall:
        """Make a call that is nothing but its `barrier`."""
        try:
            return self.barrier(header)
        finally:
            self._control.end_calls()

    def barrier(self, header: bytes) -> LoggedCall:
        """Log a call, and wait until every rank has logged the same. The caller ends the call."""
        self.reconcile()
        number = self._post(header)
        return LoggedCall(number, self._require_agreement(number, self._collect(number)))

    def barrier_of_exchange(self, header: bytes, exchange: Exchange) -> LoggedCall:
        """The same, and find out from the headers' balances whether all pairs agree."""
        self.reconcile()
        number, monitor = self._post(header), self._monitor
        headers = self._collect(number)
        self._require_agreement(number, headers)
        total = sum(layout.Header.from_bytes(each).hint.balance for each in headers.values())
        if total * (monitor.bootstrap.size // len(headers)) % (1 << 64):
            counts = monitor.bootstrap.gather((exchange.sent_bytes, exchange.received_bytes))
            monitor.declare(
                signatures.counts_mismatch(f"call {number}", header, dict(enumerate(counts)))
            )
            monitor.check()
        return LoggedCall(number)

    def pass_unchecked(self, header: bytes) -> int:
        """Log a call of `nccl` or `mpi` that goes ahead now. The next barrier checks it."""
        return self.log(header)

    def log_argument_error(self, reason: Exception) -> None:
        """Log an argument error in place of a call. The next call must `reconcile` first."""
        if len(self.argument_errors) >= _MAX_UNRECONCILED:
            self.reconcile()
        if not self.argument_errors:
            note = {
                "number": self._control.last_call(self._control.local_rank) + 1,
                "text": f"{type(reason).__name__}: {reason}",
                "is_shortage": isinstance(reason, SetupError)
                and reason.ranks == [self._monitor.rank],
            }
            self._control.write_note("argument_error", note)
        self.argument_errors.append(self._post(REFUSED))
        self._control.end_calls()

    def reconcile(self) -> None:
        """Check that all ranks had argument errors where we did: else we are a call apart."""
        while self.argument_errors:
            number = self.argument_errors.pop(0)
            self._require_agreement(number, self._collect(number))

    @abstractmethod
    def close(self) -> None:
        """Pass the last barrier."""

    def audit(self) -> None:
        """Declare a fault if a peer has left before a call that we have made.

        The watchdog calls this. Kernels notice a departed peer, but MPI and NCCL would wait for it.
        So would a hierarchical call for a rank of another group that makes a different one.
        """
        control, monitor = self._control, self._monitor
        for local_rank in filter(self._has_left, control.local_ranks):
            number = control.last_call(local_rank)
            number += control.header(local_rank, number) != LEFT
            if control.header(control.local_rank, number) not in (None, CLOSE, LEFT, REFUSED):
                monitor.declare(monitor.diagnosis.departure([local_rank], f"call {number}"))
        stalled = monitor.stalled_call()
        doubted = stalled.id if stalled and monitor.diagnosis.dispute(stalled.id) else None
        if doubted and doubted == self._doubted:  # One look may catch a GPU as it writes its call.
            monitor.dispute(doubted)
        self._doubted = doubted

    @abstractmethod
    def leave(self, seconds: float) -> None:
        """Let peers know of a rank that goes without `close`, within `seconds`."""

    def _has_left(self, local_rank: int) -> bool:
        """Between nodes a rank logs that, which may be seconds before it has closed NCCL."""
        control = self._control
        last = control.header(local_rank, control.last_call(local_rank))
        return last == LEFT or control.has_departed(local_rank)

    def _post(self, header: bytes) -> int:
        """Log a call that will be collected."""
        return self.log(header)

    @abstractmethod
    def _collect(self, number: int) -> dict[int, bytes]:
        """Wait for every rank's header of a call. Where all are equal, one may stand for them."""

    def _require_agreement(self, number: int, headers: dict[int, bytes]) -> bool:
        """Raise if the signatures differ. Return whether the whole headers are equal too."""
        if len({header[:SIGNATURE_BYTES] for header in headers.values()}) > 1:
            self._monitor.declare(self._monitor.diagnosis.mismatch(number, headers))
            self._monitor.check()
        return len(set(headers.values())) == 1


class NodeFlightRecorder(FlightRecorder):
    """The flight recorder of ranks on one node, which read each other's logs in the control block.

    `checks` tells whether nccl and mpi calls are compared before they start.
    """

    def __init__(self, monitor: Monitor, checks: bool) -> None:
        super().__init__(monitor)
        self._checks = checks
        self._audited = 0

    def close(self) -> None:
        self.reconcile()
        number = self._post(CLOSE)

        def awaited() -> list[int]:
            # A rank that has left already is as good as one that closes.
            late = self._control.yet_to_log(number)
            return [local_rank for local_rank in late if not self._control.has_departed(local_rank)]

        self._monitor.wait(lambda: not awaited(), "close()", awaited)
        self._audit_now()
        self._require_agreement(number, self._control.headers(number))

    def audit(self) -> None:
        """Also compare the calls that nobody waits to compare."""
        control, monitor = self._control, self._monitor
        # Two threads may do this at once. At worst they compare some calls twice.
        last = control.common_calls()
        if number := control.find_mismatch(self._audited + 1, last, with_gpu_kernels=False):
            headers, in_time = control.headers(number), self._checks
            monitor.declare(monitor.diagnosis.mismatch(number, headers, in_time=in_time))
        self._audited = last
        super().audit()

    def leave(self, seconds: float) -> None:
        """Do nothing, since peers see a departure in the control block."""

    def _collect(self, number: int) -> dict[int, bytes]:
        self._monitor.wait(
            lambda: self._control.common_calls() >= number,
            f"call {number}",
            lambda: self._control.yet_to_log(number),
        )
        self._audit_now()
        return self._control.headers(number)

    def _audit_now(self) -> None:
        """Compare the unchecked calls before a barrier, which vouches for them."""
        if not self._checks:
            self.audit()
            self._monitor.check()
