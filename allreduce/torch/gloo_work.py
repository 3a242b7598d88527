"""The `Work` of a call that Gloo makes, and the threads that wait for such calls.

Gloo tells that a send, a receive or a reduce-scatter has ended only by returning from a wait, and a
wait that times out closes all its connections. So threads make those waits, with no time limit.
"""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch

from allreduce.bootstrap.waiting import DaemonTask, becomes_true, polls
from allreduce.fault.monitor import Monitor
from allreduce.torch.compat.dispatcher import untraced
from allreduce.torch.futures import CpuFutures
from allreduce.torch.work import BaseWork, Outputs

# These two limit the threads of sends, of which each tag needs one.
MAX_UNPOLLED_THREADS = 16  # For works that the program has neither polled nor awaited.
MAX_POLLED_THREADS = 256
MAX_IDLE_THREADS = 4  # Starting one takes longer than a small send.

_POLL_SECONDS = 0.01  # Between two checks for a fault.
_GRACE_SECONDS = 0.5  # For what a rank sent just before it left.
_POINT_TO_POINT = "a send or a receive"


class WorkChannel(NamedTuple):
    """Names a series of works that end in the order of their calls, so one thread can await all."""

    kind: str  # "collective", "send" or "recv"; or the matcher's "listen" or "deliver".
    peer: int | None = None  # None for a collective, and for a receive from any rank.
    tag: int = 0

    def peers(self, monitor: Monitor) -> list[int]:
        """Return the ranks that can answer its works."""
        if self.peer is not None:
            return [self.peer]
        return [rank for rank in range(monitor.bootstrap.size) if rank != monitor.rank]


COLLECTIVES = WorkChannel("collective")
_Inbox = queue.SimpleQueue[WorkChannel | None]  # What a thread serves next. None ends it.


class WorkCompletion:
    """Tells when one of Gloo's works has ended, and how."""

    def __init__(self) -> None:
        self.is_done = False
        self.error: Exception | None = None
        self.sender: int | None = None  # Of the message that a receive has taken.
        self._running = threading.Lock()  # Unlike an Event's, Ctrl-C cannot make it block `end`.
        self._running.acquire()

    def wait(self, seconds: float) -> bool:
        """Wait at most that long for the end, and return whether it has come."""
        if not self.is_done:
            self._running.acquire(timeout=seconds)
        return self.is_done

    def run(self, finish: Callable[[], None]) -> None:
        """Call `finish`, which blocks until the work has ended."""
        try:
            finish()
        except Exception as error:
            self.end(error)
        else:
            self.end(None)

    def end(self, error: Exception | None) -> None:
        self.error = error and error.with_traceback(None)
        self.is_done = True
        self._running.release()


class _Job(NamedTuple):
    """A work that a thread has yet to see end. `finish` holds it and its tensors until then."""

    completion: WorkCompletion
    finish: Callable[[], None]

    def run(self) -> None:
        self.completion.run(self.finish)


class WaiterPool:
    """The threads that wait for Gloo: one for each channel with unfinished works, up to a limit."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout  # The group's. A collective may have changed the monitor's.
        self.is_closed = False
        self.failed: set[WorkChannel] = set()
        self.futures = CpuFutures(orders_calls=False)
        self._lock = threading.Lock()
        self._queues: dict[WorkChannel, deque[_Job]] = {}
        self._served: set[WorkChannel] = set()
        self._idle: list[_Inbox] = []

    def add(self, channel: WorkChannel, finish: Callable[[], None]) -> WorkCompletion:
        """Have a thread call `finish`, which blocks until a work has ended."""
        completion = WorkCompletion()
        with self._lock:
            self._queues.setdefault(channel, deque()).append(_Job(completion, finish))
        self.serve(channel, MAX_UNPOLLED_THREADS if channel.kind == "send" else None)
        return completion

    def serve(self, channel: WorkChannel, max_threads: int | None) -> None:
        """Give a thread to a channel that needs one, unless that many are busy with sends."""
        with self._lock:
            has_room = max_threads is None or self._served_sends() < max_threads
            if has_room and channel in self._queues and channel not in self._served:
                inbox = self._idle.pop() if self._idle else self._start()
                try:
                    self._served.add(channel)
                finally:  # Ctrl-C must not leave a channel that only seems to have a thread.
                    inbox.put(channel if channel in self._served else None)

    def unfinished(self) -> list[WorkChannel]:
        with self._lock:
            return list(self._queues)

    def close(self) -> None:
        """Let each thread end as soon as it has no work."""
        with self._lock:
            self.is_closed = True
            while self._idle:
                self._idle.pop().put(None)

    def _served_sends(self) -> int:
        return sum(channel.kind == "send" for channel in self._served)

    def _start(self) -> _Inbox:
        inbox: _Inbox = queue.SimpleQueue()
        DaemonTask(lambda: self._run(inbox))
        return inbox

    def _run(self, inbox: _Inbox) -> None:
        while channel := inbox.get():
            self._queues[channel][0].run()
            with self._lock:
                if following := self._next_after(channel):
                    inbox.put(following)
                elif self.is_closed or len(self._idle) >= MAX_IDLE_THREADS:
                    return
                else:
                    self._idle.append(inbox)

    def _next_after(self, channel: WorkChannel) -> WorkChannel | None:
        """Drop a channel's first work, and return the channel that its thread serves next."""
        if self._queues[channel].popleft().completion.error:
            self.failed.add(channel)
        if self._queues[channel]:
            return channel
        del self._queues[channel]
        self._served.remove(channel)
        if self._served_sends() >= MAX_UNPOLLED_THREADS:
            return None
        following = next((each for each in self._queues if each not in self._served), None)
        if following:
            self._served.add(following)
        return following


@untraced
class GlooWork(BaseWork):
    """The work of a call to Gloo. A waiter thread finishes the call even if this is dropped.

    A fault of the group ends a wait for it, and explains an error of Gloo's.
    """

    def __init__(
        self,
        start: Callable[[], WorkCompletion],
        outputs: Outputs,
        channel: WorkChannel,
        monitor: Monitor,
        waiters: WaiterPool,
        has_own_timeout: bool = False,
    ) -> None:
        super().__init__(outputs, monitor)
        self._has_own_timeout = has_own_timeout
        self._channel = channel
        self._waiters = waiters
        self._has_raised = False
        self._alone_since: float | None = None
        try:
            self._completion = start()
        except RuntimeError as error:
            self._explain(error)
            raise

    def is_retired(self) -> bool:
        """Whether it has ended, and has no error that the program has yet to see."""
        return self._completion.is_done and (self._has_raised or not self._completion.error)

    def is_completed(self) -> bool:
        self._waiters.serve(self._channel, MAX_POLLED_THREADS)
        return self._has_ended(0)

    def wait(self, timeout: timedelta | None = None) -> bool:
        monitor = self._monitor
        self._waiters.serve(self._channel, None)
        self._require_end_within(timeout)
        if self._has_own_timeout:  # Gloo keeps that deadline.
            becomes_true(self._has_ended, math.inf)
        elif self._channel == COLLECTIVES:
            monitor.wait(self._has_ended)
        elif not any(self._has_ended() for _ in polls(self._waiters.timeout)):
            monitor.time_out(self._late_ranks(), _POINT_TO_POINT)
            monitor.check()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._monitor.fault() or self._completion.error

    def get_future(self) -> torch.futures.Future:
        return self._waiters.futures.of(self)

    def source_rank(self) -> int:
        if self._completion.sender is None:
            raise RuntimeError("only a receive that has ended has a source rank")
        return self._completion.sender

    _source_rank = source_rank

    def _has_ended(self, seconds: float = _POLL_SECONDS) -> bool:
        """Wait a moment for the end. Raises whatever has kept the call from ending well."""
        completion = self._completion
        is_done = completion.wait(seconds)
        if is_done and not completion.error:
            return True
        self._monitor.check()
        if self._waiters.is_closed:
            raise RuntimeError("the process group was destroyed before this call had ended")
        if is_done and completion.error:
            self._has_raised = True
            self._explain(completion.error)
            raise completion.error
        if self._channel.kind == "recv" and self._channel.peer is None:
            self._require_a_sender()
        return False

    def _late_ranks(self) -> list[int]:
        channel = self._channel
        return super()._late_ranks() if channel == COLLECTIVES else channel.peers(self._monitor)

    def _require_a_sender(self) -> None:
        """Raise if every peer has left, even if one keeps its connections for a send of its own."""
        monitor = self._monitor
        left = list(filter(monitor.control.has_departed, monitor.control.local_ranks))
        if len(left) < monitor.bootstrap.size - 1:
            return
        self._alone_since = self._alone_since or time.monotonic()
        if time.monotonic() - self._alone_since > _GRACE_SECONDS:
            monitor.declare(monitor.diagnosis.departure(left, _POINT_TO_POINT))
            monitor.check()

    def _explain(self, error: Exception) -> None:
        """Raise the fault behind an error of Gloo's, which names an address at best."""
        monitor, control = self._monitor, self._monitor.control
        peers = [] if self._channel == COLLECTIVES else self._channel.peers(monitor)
        monitor.look_for_deaths()
        if self._channel == COLLECTIVES:
            number = control.last_call(control.local_rank)
            local_ranks, activity = control.yet_to_log(number), f"call {number}"
        else:
            local_ranks = [each for each in control.local_ranks if control.ranks[each] in peers]
            activity = _POINT_TO_POINT
        if left := list(filter(control.has_departed, local_ranks)):
            monitor.declare(monitor.diagnosis.departure(left, activity))
        if monitor.spans_nodes and "gloo/transport" in str(error):
            # A rank on another node that has failed says why before it closes its connections.
            monitor.wait_for_own_work(lambda: False, _GRACE_SECONDS)
            if far := set(peers).difference(control.ranks):
                monitor.declare(monitor.diagnosis.broken_link(far, activity, str(error)))
        monitor.check()
