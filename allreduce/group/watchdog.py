"""The thread that notices faults while the program is busy. It never calls CUDA or MPI."""

import threading
from typing import Protocol

from allreduce.errors import AllreduceError
from allreduce.group.ledger import Ledger
from allreduce.group.lookout import Lookout
from allreduce.group.monitor import Monitor
from allreduce.group.worker import OwnThread

_PERIOD_SECONDS = 0.1


class Ward(Protocol):
    """What needs watching, such as work that cannot read the abort word."""

    def inspect(self) -> None:
        """Declare a fault if the work has failed or is overdue."""

    def abort(self) -> None:
        """Begin to end the work, without blocking."""


class Watchdog:
    def __init__(self, monitor: Monitor, ledger: Ledger) -> None:
        self.wards: list[Ward] = [Lookout(monitor)]
        self._monitor = monitor
        self._ledger = ledger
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
        while not self._monitor.fault():
            if self._stopping.wait(_PERIOD_SECONDS):
                return
            try:
                self._inspect()
            except Exception as error:
                rank = self._monitor.rank
                message = f"the watchdog of rank {rank} failed: {error!r}"
                self._monitor.declare(AllreduceError(message, [rank]))
        for ward in self.wards:
            ward.abort()

    def _inspect(self) -> None:
        self._monitor.look_for_deaths()
        self._ledger.audit()
        for ward in self.wards:
            ward.inspect()
