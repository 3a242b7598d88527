"""The flight recorder of ranks on several nodes, which cannot read each other's logs."""

import math
import struct
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from allreduce.arrays import HostArray
from allreduce.bootstrap.base import NetworkBootstrap
from allreduce.bootstrap.waiting import becomes_true
from allreduce.errors import MismatchError, PeerLostError, name_ranks
from allreduce.fault import disputes, signatures
from allreduce.fault.disputes import CallId
from allreduce.fault.flight_recorder import FlightRecorder
from allreduce.fault.monitor import STALL_SECONDS, Monitor
from allreduce.fault.signatures import CLOSE, HEADER_BYTES, LEFT, SIGNATURE_BYTES

# A header, its sequence number, the digest, a stalled call's kernel call, and the last wait.
_POST = struct.Struct(f"{HEADER_BYTES}sQQQd")
_COMPARED_BYTES = HEADER_BYTES + 16
_UNTIMED_SECONDS = 50e-6
_RELAY_SECONDS = 1.0


class _Post(NamedTuple):
    """What a rank tells all others of a call."""

    header: bytes
    number: int
    digest: int  # Of its unchecked calls so far.
    kernel_call: int
    waited_seconds: float  # At the last barrier. NaN marks the post of a stall.


class _Round(NamedTuple):
    """An allgather of posts that has begun."""

    has_ended: Callable[[], bool]
    own: bytes
    rows: HostArray  # Every rank's post, once it has ended.
    is_for_stall: bool

    def is_unanimous(self) -> bool:
        """Much quicker than reading `posts`, with a thousand ranks."""
        compared = self.own[:_COMPARED_BYTES]
        return self.rows[:, :_COMPARED_BYTES].tobytes() == compared * len(self.rows)

    def posts(self) -> list[_Post]:
        return [_Post(*each) for each in _POST.iter_unpack(self.rows.tobytes())]


class NetworkFlightRecorder(FlightRecorder):
    """Ranks post their headers in *rounds* of an allgather. Creating it is collective.

    A barrier waits for a round in which all post that call. A hierarchical call is posted only if
    it stalls, since its peers may be at a barrier, where its envelopes do not reach them. Other
    ranks may then answer that round much later, so a barrier posts until it has its own.

    A post also tells how long its rank waited at the last barrier. Whoever waited less came that
    much later, which needs no common clock.
    """

    def __init__(self, monitor: Monitor, bootstrap: NetworkBootstrap) -> None:
        super().__init__(monitor)
        self._bootstrap = bootstrap
        self._start_allgather = bootstrap.open_async_allgather()
        self._waited_seconds = 0.0
        self._digest = 0
        self._rounds: deque[_Round] = deque()
        self._lock = threading.Lock()  # Of the rounds.
        self._unanswered: dict[int, bytes] = {}  # The posts that are yet to be collected.
        self._next_stall_post = 0.0
        self._is_closed = False
        if not bootstrap.allows_threads():
            monitor.while_waiting = self._report_stall

    def pass_unchecked(self, header: bytes) -> int:
        self._digest = zlib.crc32(header[:SIGNATURE_BYTES], self._digest)
        return self.log(header)

    def close(self) -> None:
        if self._bootstrap.is_running():
            self.barrier(CLOSE)
        self._is_closed = True

    def audit(self) -> None:
        super().audit()
        self._report_stall()

    def leave(self, seconds: float) -> None:
        self._monitor.while_waiting = None
        if not self._is_closed and self._bootstrap.is_running() and not self._monitor.fault():
            self._post(LEFT)
        # Nobody need answer the post of a stall.
        tests = [each.has_ended for each in self._rounds if not each.is_for_stall]
        if self._bootstrap.is_running() and not self._monitor.has_probed:
            becomes_true(lambda: all(has_ended() for has_ended in tests), seconds)

    def _post(self, header: bytes) -> int:
        number = self.log(header)
        self._unanswered[number] = post = _POST.pack(
            header, number, self._digest, 0, self._waited_seconds
        )
        with self._lock:
            self._begin_round(post)
        return number

    def _begin_round(self, post: bytes, is_for_stall: bool = False) -> None:
        rows = np.empty((self._bootstrap.size, len(post)), np.uint8)
        self._rounds.append(_Round(self._start_allgather(post, rows), post, rows, is_for_stall))

    def _collect(self, number: int) -> dict[int, bytes]:
        monitor, post, start = self._monitor, self._unanswered.pop(number), time.monotonic()
        with self._lock:
            try:
                monitor.wait(lambda: self._has_answer(number, post), f"call {number}")
            except (MismatchError, PeerLostError):
                # A neighbour got the result first. Other nodes may get theirs only through us.
                if self._rounds and not monitor.has_probed:
                    becomes_true(self._rounds[0].has_ended, _RELAY_SECONDS)
                raise
            answer = self._rounds.popleft()
        if self._waited_seconds > _UNTIMED_SECONDS:
            waits = answer.rows.view(np.float64)[:, -1]
            monitor.waited_seconds += np.fmax(waits[self._bootstrap.rank] - waits, 0)
        self._waited_seconds = time.monotonic() - start
        if answer.is_unanimous():
            return {self._bootstrap.rank: post[:HEADER_BYTES]}
        posts = answer.posts()
        if not post.startswith(CLOSE):
            self._require_no_leaver(posts, number)
        stayed = {
            rank: each
            for rank, each in enumerate(posts)
            if each.header != LEFT and each.number == number
        }
        digests = {rank: str(each.digest).encode() for rank, each in stayed.items()}
        if len(set(digests.values())) > 1:
            monitor.declare(signatures.unchecked_mismatch(number, digests))
        monitor.check()
        return {rank: each.header for rank, each in stayed.items()}

    def _has_answer(self, number: int, post: bytes) -> bool:
        """Whether the first round is the one for a call. Those before it are dropped."""
        while self._rounds and (first := self._rounds[0]).has_ended():
            if first.own == post and first.is_unanimous():
                return True
            posts = first.posts()
            is_answer = all(each.number == number for each in posts)
            if not is_answer or any(math.isnan(each.waited_seconds) for each in posts):
                self._compare_with_log(posts)
            if is_answer or any(each.header == LEFT for each in posts):
                return True
            self._rounds.popleft()
        if not self._rounds:
            self._begin_round(post)
        return False

    def _report_stall(self) -> None:
        """Post a hierarchical call that has stalled, and read what the other ranks are doing."""
        monitor = self._monitor
        stalled = monitor.stalled_call()
        if not (stalled and monitor.may_use_bootstrap() and self._lock.acquire(blocking=False)):
            return
        try:
            while self._rounds and (first := self._rounds[0]).has_ended():
                posts = first.posts()
                self._compare_with_log(posts)
                if leavers := [each.number for each in posts if each.header == LEFT]:
                    if not 0 < stalled.id.number < min(leavers):
                        self._require_no_leaver(posts, min(leavers))
                    break
                if not first.is_for_stall:
                    break  # It is an argument error's, and `reconcile` will want it.
                self._rounds.popleft()
            if not self._rounds and time.monotonic() > self._next_stall_post:
                self._next_stall_post = time.monotonic() + 2 * STALL_SECONDS
                number, kernel_call = stalled.id
                post = _POST.pack(stalled.signature, number, self._digest, kernel_call, math.nan)
                self._begin_round(post, is_for_stall=True)
        finally:
            self._lock.release()
        monitor.join_liveness_probe()

    def _compare_with_log(self, posts: list[_Post]) -> None:
        control = self._control
        told = {
            (CallId(each.number, each.kernel_call), each.header)
            for each in posts
            if each.header != LEFT
        }
        for call, header in sorted(told):
            own = disputes.signature_of(control, control.local_rank, call)
            if own and not header.startswith(own):
                return self._monitor.dispute(call)
        return None

    def _require_no_leaver(self, posts: list[_Post], number: int) -> None:
        if left := [rank for rank, each in enumerate(posts) if each.header == LEFT]:
            message = f"{name_ranks(left)} left before call {number}. Look for why in its output."
            self._monitor.declare(PeerLostError(message, left))
