"""The `Work` of a call that Gloo makes, and the threads that wait for such calls.

Gloo tells that a send, a receive or a reduce-scatter has ended only by returning from a wait, and a
wait that times out closes all its connections. So threads make those waits, with no time limit.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from allreduce.bootstrap.waiting import DaemonTask, polls
from allreduce.fault.monitor import Monitor
from allreduce.torch import compat
from allreduce.torch.compat import untraced
from allreduce.torch.tensors import StagedArguments
from allreduce.torch.work import BaseWork, CpuFutures, Outputs

MAX_UNPOLLED_THREADS = 16  # For works that the program has neither polled nor awaited.
MAX_POLLED_THREADS = 256
MAX_IDLE_THREADS = 4  # Starting one takes longer than a small send.

_NO_TIMEOUT = timedelta(days=3650)
_POLL_SECONDS = 0.01  # Between two checks for a fault.
_GRACE_SECONDS = 0.5  # For what a rank sent just before it left.
_POINT_TO_POINT = "a send or a receive"


class WorkChannel(NamedTuple):
    """Names a series of works that end in the order of their calls, so one thread can await all."""

    kind: str  # "collective", "send" or "recv".
    peer: int | None = None  # None for a collective, and for a receive from any rank.
    tag: int = 0

    @property
    def is_from_any_rank(self) -> bool:
        return self.kind == "recv" and self.peer is None


COLLECTIVES = WorkChannel("collective")
_Inbox = queue.SimpleQueue[WorkChannel | None]  # What a thread serves next. None ends it.


class WorkCompletion:
    """Tells when one of Gloo's works has ended, and holds it and its tensors until then."""

    def __init__(self, finish: Callable[[], None]) -> None:
        self.is_done = False
        self.error: Exception | None = None
        self._finish = finish
        self._running = threading.Lock()  # Unlike an Event's, Ctrl-C cannot make it block `run`.
        self._running.acquire()

    def wait(self, seconds: float) -> bool:
        """Wait at most that long for the end, and return whether it has come."""
        if not self.is_done:
            self._running.acquire(timeout=seconds)
        return self.is_done

    def run(self) -> None:
        try:
            self._finish()
        except Exception as error:
            self.error = error.with_traceback(None)
        del self._finish
        self.is_done = True
        self._running.release()


class WaiterPool:
    """The threads that wait for Gloo: one for each channel with unfinished works, up to a limit."""

    def __init__(self) -> None:
        self.is_closed = False
        self.failed: set[WorkChannel] = set()
        self._lock = threading.Lock()
        self._queues: dict[WorkChannel, deque[WorkCompletion]] = {}
        self._served: set[WorkChannel] = set()
        self._idle: list[_Inbox] = []

    def add(self, channel: WorkChannel, finish: Callable[[], None]) -> WorkCompletion:
        """Have a thread call `finish`, which blocks until a work has ended."""
        completion = WorkCompletion(finish)
        with self._lock:
            self._queues.setdefault(channel, deque()).append(completion)
        self.serve(channel, None if channel == COLLECTIVES else MAX_UNPOLLED_THREADS)
        return completion

    def serve(self, channel: WorkChannel, max_threads: int | None) -> None:
        """Give a thread to a channel that needs one, unless that many are busy."""
        with self._lock:
            has_room = max_threads is None or len(self._served) < max_threads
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
        if self._queues[channel].popleft().error:
            self.failed.add(channel)
        if self._queues[channel]:
            return channel
        del self._queues[channel]
        self._served.remove(channel)
        if len(self._served) >= MAX_UNPOLLED_THREADS:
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
        start: Callable[[], dist.Work],
        staged: StagedArguments,
        channel: WorkChannel,
        has_future: bool,
        monitor: Monitor,
        waiters: WaiterPool,
    ) -> None:
        """Start the call. `has_future` says that Gloo's work has one, with the caller's tensors."""
        super().__init__(staged.outputs, monitor)
        self._channel = channel
        self._has_future = has_future
        self._waiters = waiters
        self._has_raised = False
        self._alone_since: float | None = None
        try:
            self._work = work = start()
        except RuntimeError as error:
            self._explain(error)
            raise

        def finish() -> None:
            with torch.inference_mode():  # A reduce-scatter writes its output in the wait.
                work.wait(_NO_TIMEOUT)
            staged.copy_back()

        self._completion = waiters.add(channel, finish)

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
        if self._channel == COLLECTIVES:
            monitor.wait(self._has_ended)
        elif not any(self._has_ended() for _ in polls(monitor.bootstrap.timeout)):
            monitor.time_out(self._peers(), _POINT_TO_POINT)
            monitor.check()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._monitor.fault() or self._completion.error

    def get_future(self) -> torch.futures.Future:
        return self._work.get_future() if self._has_future else CpuFutures().of(self)

    def result(self) -> Outputs:
        return self._work.result() if self._has_future else self._outputs

    def source_rank(self) -> int:
        return int(compat.source_rank(self._work))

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
        if self._channel.is_from_any_rank:
            self._require_a_sender()
        return False

    def _peers(self) -> list[int]:
        monitor, peer = self._monitor, self._channel.peer
        others = [rank for rank in range(monitor.bootstrap.size) if rank != monitor.rank]
        return others if peer is None else [peer]

    def _late_ranks(self) -> list[int]:
        return super()._late_ranks() if self._channel == COLLECTIVES else self._peers()

    def _require_a_sender(self) -> None:
        """Raise if every peer has left. Gloo would go on waiting for a send from any of them."""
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
        monitor, control, peer = self._monitor, self._monitor.control, self._channel.peer
        monitor.look_for_deaths()
        if self._channel == COLLECTIVES:
            number = control.last_call(control.local_rank)
            local_ranks, activity = control.yet_to_log(number), f"call {number}"
        else:
            local_ranks = [
                local_rank
                for local_rank in control.local_ranks
                if control.ranks[local_rank] == peer
            ]
            activity = _POINT_TO_POINT
        if left := list(filter(control.has_departed, local_ranks)):
            monitor.declare(monitor.diagnosis.departure(left, activity))
        if monitor.spans_nodes and "gloo/transport" in str(error):
            # A rank on another node that has failed says why before it closes its connections.
            monitor.wait_for_own_work(lambda: False, _GRACE_SECONDS)
            if peer is not None and peer not in control.ranks:
                monitor.declare(monitor.diagnosis.broken_link([peer], activity, str(error)))
        monitor.check()
