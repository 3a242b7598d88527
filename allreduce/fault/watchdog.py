"""The watchdog, which notices faults while the program is busy, and its health checks."""

import logging
import threading
from typing import Protocol

from allreduce.bootstrap.waiting import AwakeClock, OwnThread
from allreduce.errors import AllreduceError, name_ranks
from allreduce.fault.flight_recorder import FlightRecorder
from allreduce.fault.monitor import Monitor

logger = logging.getLogger("allreduce")

WARNING_SECONDS = 60.0
_PERIOD_SECONDS = 0.1


class HealthCheck(Protocol):
    """Something that the watchdog looks after, such as work that cannot read the abort word."""

    def inspect(self) -> None:
        """Declare a fault if the work has failed or is overdue."""

    def abort(self) -> None:
        """Begin to end the work, without blocking."""


class StragglerWarning:
    """A health check that warns of a rank that others have long been waiting for.

    It reads the node's logs, so graph replays escape it.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._number = 0  # The first call that some rank has logged, and another has not.
        self._due: float | None = None
        self._clock = AwakeClock()

    def inspect(self) -> None:
        control, now = self._monitor.control, self._clock.read()
        number = control.common_calls() + 1
        late = control.yet_to_log(number)
        # Of the ranks that wait, the first speaks for all.
        waiting = (local_rank for local_rank in control.local_ranks if local_rank not in late)
        if control.local_rank != next(waiting, None):
            return
        if number != self._number:
            self._number, self._due = number, now + WARNING_SECONDS
        elif self._due is not None and now > self._due:
            self._due = None
            logger.warning(
                "rank %d has waited %g s for %s to make call %d; the deadline is %g s",
                self._monitor.rank,
                WARNING_SECONDS,
                name_ranks(control.ranks[local_rank] for local_rank in late),
                number,
                self._monitor.bootstrap.timeout,
            )

    def abort(self) -> None:
        """Do nothing, since there is no work to end."""


class Watchdog:
    """A rank's thread that looks for deaths, audits the logs, and runs the health checks.

    It holds the rank's lifeline, and never calls CUDA. Other nodes it calls only about a
    hierarchical call that has stalled, and without blocking. After a fault it aborts the health
    checks' work, and ends.
    """

    def __init__(self, monitor: Monitor, flight_recorder: FlightRecorder) -> None:
        self.health_checks: list[HealthCheck] = [StragglerWarning(monitor)]
        self._monitor = monitor
        self._flight_recorder = flight_recorder
        self._stopping = threading.Event()
        self._thread: OwnThread | None = None

    def start(self) -> None:
        self._thread = OwnThread("watchdog", self._run)

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        with self._monitor.control.lifeline():
            self._watch()

    def _watch(self) -> None:
        while not self._monitor.control.is_aborted():
            if self._stopping.wait(_PERIOD_SECONDS):
                return
            try:
                self._inspect()
            except Exception as error:
                rank = self._monitor.rank
                message = f"the watchdog of rank {rank} failed: {error!r}"
                self._monitor.declare(AllreduceError(message, [rank]))
        try:
            self._monitor.notice_abort()
        finally:
            for health_check in self.health_checks:
                health_check.abort()

    def _inspect(self) -> None:
        self._monitor.look_for_deaths()
        self._flight_recorder.audit()
        for health_check in self.health_checks:
            health_check.inspect()
