"""Keeps a rank's part of the trace up to date, so that it is there however the job ends."""

import logging
import threading
import time

from allreduce import _native
from allreduce.bootstrap.waiting import OwnThread
from allreduce.errors import AllreduceError
from allreduce.fault.control_block import ControlBlock
from allreduce.fault.identity import Identity
from allreduce.fault.timeline import Timeline
from allreduce.fault.trace_file import open_trace_file

logger = logging.getLogger("allreduce")

_PERIOD_SECONDS = 0.05
# A launcher may kill every rank at any moment, so a call is written as it ends. But beyond a first
# allowance that may take only a share of the time, and quick calls are written in batches.
_ALLOWANCE_SECONDS, _SHARE = 0.05, 0.05
_MAX_BATCH = _native.LOG_ENTRIES // 4
_MAX_UNWRITTEN = 1 << 15  # Events, while another process holds the file's lock.
_LOCK_SECONDS, _LAST_LOCK_SECONDS = 0.01, 1.0


class TraceWriter:
    """Moves a rank's calls from its log to the trace: as they end, and from a thread of its own.

    The first of a node's ranks that is left also writes the last calls of those that have died.
    """

    def __init__(self, path: str, control: ControlBlock, identity: Identity) -> None:
        self._file, self._control, self._identity = open_trace_file(path), control, identity
        self._timeline = self._timeline_of(control.local_rank)
        opened = time.strftime("%H:%M:%S", time.localtime(identity.opened))
        title = f"{opened}.{int(identity.opened % 1 * 1000):03} pipeline of {identity.size}, id"
        self._events = list(self._timeline.names(title))
        self._lost = 0
        self._is_broken = False
        self._dead: set[int] = set()
        self._rested = 0.0  # When the time that writing has taken is made up for.
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._write(_LOCK_SECONDS)
        self._thread = OwnThread("trace", self._run)
        control.set_after_call(self._after_call)

    def close(self, fault: AllreduceError | None) -> None:
        """Write all that is left. The rank's calls must have ended."""
        self._control.set_after_call(None)
        self._stopping.set()
        self._thread.join()
        self._events += self._timeline.new_events(is_last=True)
        if fault:
            self._events.append(self._timeline.mark(type(fault).__name__, str(fault)))
        self._draw_the_dead()
        self._write(_LAST_LOCK_SECONDS)
        if lost := self._lost + len(self._events):
            message = "rank %d: the trace lacks %d events, since another process kept %s locked"
            logger.warning(message, self._identity.rank, lost, self._file.path)

    def _after_call(self, unwritten: int) -> None:
        start = time.monotonic()
        rested = max(self._rested, start - _ALLOWANCE_SECONDS / _SHARE)
        if rested <= start:
            self._flush()
            self._rested = rested + (time.monotonic() - start) / _SHARE
        elif unwritten >= _MAX_BATCH:
            self._flush()

    def _run(self) -> None:
        while not self._stopping.wait(_PERIOD_SECONDS):
            with self._lock:
                if self._control.is_aborted():
                    self._draw_the_dead()
                self._flush()

    def _flush(self) -> None:
        with self._lock:
            self._events += self._timeline.new_events(is_last=False)
            self._write(_LOCK_SECONDS)

    def _draw_the_dead(self) -> None:
        control = self._control
        dead = set(filter(control.has_died, control.local_ranks))
        earlier = set(range(control.local_rank)) - dead
        if not all(map(control.has_departed, earlier)):
            return
        for local_rank in dead - self._dead:
            if control.last_traced(local_rank) <= (last := control.last_call(local_rank)):
                timeline = self._timeline_of(local_rank)
                self._events += timeline.new_events(is_last=True)
                self._events.append(timeline.mark("died", f"in or after call {last}"))
                control.set_last_traced(local_rank, last + 1)  # So no other peer draws it again.
        self._dead |= dead

    def _write(self, seconds: float) -> None:
        try:
            if self._is_broken or not self._events or self._file.add(self._events, seconds):
                self._events.clear()
        except OSError as error:
            self._is_broken = True
            self._events.clear()
            message = "rank %d: the trace ends here, since %s cannot be written: %s"
            logger.warning(message, self._identity.rank, self._file.path, error.strerror)
        self._lost += len(self._events[_MAX_UNWRITTEN:])
        del self._events[_MAX_UNWRITTEN:]

    def _timeline_of(self, local_rank: int) -> Timeline:
        return Timeline(self._control, local_rank, self._identity.pipeline, self._file.origin_ns)
