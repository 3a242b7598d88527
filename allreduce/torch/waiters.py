"""Threads that wait for Gloo's works.

Gloo tells that a send, a receive or a reduce-scatter has ended only by returning from a wait, and a
wait that times out closes all its connections. So threads make those waits, with no time limit.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from allreduce.bootstrap.waiting import DaemonTask

MAX_UNASKED_THREADS = 16  # For works that the program has neither polled nor awaited.
MAX_POLLED_THREADS = 256
MAX_IDLE_THREADS = 4  # Starting one takes longer than a small send.


class Channel(NamedTuple):
    """Works that end in the order of their calls, so that one thread can wait for them all."""

    kind: str  # "collective", "send" or "recv".
    peer: int | None = None  # None for a collective, and for a receive from any rank.
    tag: int = 0

    @property
    def is_from_any_rank(self) -> bool:
        return self.kind == "recv" and self.peer is None


COLLECTIVES = Channel("collective")
_Inbox = queue.SimpleQueue[Channel | None]  # What a thread serves next. None ends it.


class Completion:
    """The end of one work. It holds the work and its tensors until then."""

    def __init__(self, finish: Callable[[], None]) -> None:
        self.is_done = False
        self.error: Exception | None = None
        self._finish = finish
        self._running = threading.Lock()  # Unlike an Event's, Ctrl-C cannot make it block `run`.
        self._running.acquire()

    def wait(self, seconds: float) -> bool:
        """Return whether it is done, as soon as it is."""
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


class Waiters:
    """A thread for each channel that has unfinished works, up to a limit."""

    def __init__(self) -> None:
        self.is_closed = False
        self.failed: set[Channel] = set()
        self._lock = threading.Lock()
        self._queues: dict[Channel, deque[Completion]] = {}
        self._served: set[Channel] = set()
        self._idle: list[_Inbox] = []

    def add(self, channel: Channel, finish: Callable[[], None]) -> Completion:
        """Have a thread call `finish`, which blocks until a work has ended."""
        completion = Completion(finish)
        with self._lock:
            self._queues.setdefault(channel, deque()).append(completion)
        self.serve(channel, None if channel == COLLECTIVES else MAX_UNASKED_THREADS)
        return completion

    def serve(self, channel: Channel, max_threads: int | None) -> None:
        """Give a thread to a channel that needs one, unless that many are busy."""
        with self._lock:
            has_room = max_threads is None or len(self._served) < max_threads
            if has_room and channel in self._queues and channel not in self._served:
                inbox = self._idle.pop() if self._idle else self._start()
                try:
                    self._served.add(channel)
                finally:  # Ctrl-C must not leave a channel that only seems to have a thread.
                    inbox.put(channel if channel in self._served else None)

    def unfinished(self) -> list[Channel]:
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

    def _next_after(self, channel: Channel) -> Channel | None:
        """Drop a channel's first work, and return the channel that its thread serves next."""
        if self._queues[channel].popleft().error:
            self.failed.add(channel)
        if self._queues[channel]:
            return channel
        del self._queues[channel]
        self._served.remove(channel)
        if len(self._served) >= MAX_UNASKED_THREADS:
            return None
        following = next((each for each in self._queues if each not in self._served), None)
        if following:
            self._served.add(following)
        return following
