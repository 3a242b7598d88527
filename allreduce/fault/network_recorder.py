"""The flight recorder of ranks on several nodes, which cannot read each other's logs."""

import struct
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from allreduce.arrays import HostArray
from allreduce.bootstrap.base import NetworkBootstrap
from allreduce.bootstrap.waiting import Stopwatch, becomes_true
from allreduce.errors import MismatchError, PeerLostError, name_ranks
from allreduce.fault import disputes, signatures
from allreduce.fault.disputes import CallId
from allreduce.fault.flight_recorder import FlightRecorder
from allreduce.fault.history import printable
from allreduce.fault.monitor import STALL_SECONDS, Monitor
from allreduce.fault.signatures import CLOSE, HEADER_BYTES, LEFT, REFUSED, SIGNATURE_BYTES

_LINE_BYTES = 40
# A header, its number and the digest, which are compared; then its line, and the last wait.
_POST = struct.Struct(f"{HEADER_BYTES}sQQ{_LINE_BYTES}sd")
_COMPARED_BYTES = _POST.size - _LINE_BYTES - 8
_BULLETIN = struct.Struct(f"{SIGNATURE_BYTES}sQQQ?")
_UNTIMED_SECONDS = 50e-6
_RELAY_SECONDS = 1.0


class _PendingPost(NamedTuple):
    """An allgather of posts that has begun."""

    has_ended: Callable[[], bool]
    own: bytes
    rows: HostArray  # Every rank's post, once it has ended.


class _Bulletin(NamedTuple):
    """Some calls in a row that have one signature, and whether their rank has left after them."""

    signature: bytes
    number: int  # With the next, the `CallId` of the first.
    kernel_call: int = 0
    calls: int = 1
    has_left: bool = False


class NetworkFlightRecorder(FlightRecorder):
    """Ranks post their headers by an allgather, which only a barrier waits for. It is collective.

    A post also has a digest of the unchecked calls so far, and tells how long its rank waited at
    the last barrier. Whoever waited less came that much later, which needs no common clock.

    A hierarchical call posts nothing, so it and a barrier would wait for each other. Therefore the
    first rank of each node puts up a *bulletin* of a call in which it has long been waiting, and
    reads those of the other nodes.
    """

    def __init__(self, monitor: Monitor, bootstrap: NetworkBootstrap) -> None:
        super().__init__(monitor)
        self._bootstrap = bootstrap
        self._start_allgather = bootstrap.open_async_allgather()
        self._waited_seconds, self._waited_in = 0.0, 0  # At the last barrier, and its number.
        self._digest = 0
        self._pending: dict[int, _PendingPost] = {}
        self._is_closed = False
        self._collected, self._stopwatch = 0, Stopwatch()  # The barrier that the host waits at.
        self.notices_stalls = all(bootstrap.gather(bootstrap.allows_threads()))
        processes = reversed(list(enumerate(monitor.control.processes)))
        firsts = set({process.node: rank for rank, process in processes}.values())
        speaks = self.notices_stalls and bootstrap.rank in firsts
        self._bulletins = bootstrap.open_bulletins(
            sorted(firsts - {bootstrap.rank}) if speaks else ()
        )

    def pass_unchecked(self, header: bytes) -> int:
        self._digest = zlib.crc32(header[:SIGNATURE_BYTES], self._digest)
        return self.log(header)

    def close(self) -> None:
        if self._bootstrap.is_running():
            self.barrier(CLOSE)
        self._is_closed = True

    def audit(self) -> None:
        super().audit()
        monitor = self._monitor
        stalled, collected = monitor.stalled_call(), self._collected
        is_held_up = self._stopwatch.seconds_at(collected) > STALL_SECONDS
        if not (self.notices_stalls and self._bootstrap.is_running()):
            return
        if stalled:
            monitor.join_liveness_probe()
        if self._control.is_aborted():  # Some MPIs crash in a send to a rank that has died.
            return
        if stalled:
            self._compare_bulletins(stalled.id, stalled.signature)
        elif is_held_up and (header := self._control.header(self._control.local_rank, collected)):
            self._compare_bulletins(CallId(collected), header[:SIGNATURE_BYTES])
        elif refused := self.argument_errors.copy():  # The program may never call again.
            self._put_up(_Bulletin(REFUSED, refused[0], calls=len(refused)), is_urgent=True)

    def leave(self, seconds: float) -> None:
        if not self._bootstrap.is_running():
            return
        has_failed = self._monitor.fault()
        if not (has_failed or self._is_closed):
            refusals = len(self.argument_errors)
            first = self._post(LEFT) - refusals
            self._put_up(_Bulletin(REFUSED, first, calls=refusals, has_left=True), is_urgent=True)
            if not refusals:  # Else peers may have a mismatch, and post nothing more.
                self._bootstrap.finish_at_exit()
        tests = [pending.has_ended for pending in self._pending.values()]
        if not has_failed:
            self._bulletins.close()
            tests.append(self._bulletins.has_drained)

        def is_heard() -> bool:
            """Peers that have failed may soon end the job, before this rank has shown its error."""
            probe = self._bootstrap.liveness_probe
            return self._control.is_aborted() or bool(probe and probe.has_any_note())

        if not self._monitor.has_probed:
            becomes_true(
                lambda: all(has_ended() for has_ended in tests) or (not has_failed and is_heard()),
                seconds,
            )

    def _post(self, header: bytes) -> int:
        number = self.log(header)
        line = self._control.last_line(_LINE_BYTES)
        post = _POST.pack(header, number, self._digest, line, self._waited_seconds)
        posts = np.empty((self._bootstrap.size, len(post)), np.uint8)
        self._pending[number] = _PendingPost(self._start_allgather(post, posts), post, posts)
        return number

    def _collect(self, number: int) -> dict[int, bytes]:
        has_ended, post, rows = self._pending[number]
        start = time.monotonic()
        self._wait_for(has_ended, number)
        del self._pending[number]
        if self._waited_seconds > _UNTIMED_SECONDS:
            waits = rows.view(np.float64)[:, -1]
            delays = np.fmax(waits[self._bootstrap.rank] - waits, 0)
            self._monitor.waited_seconds += delays
            latest = int(delays.argmax())
            self._control.log_wait(self._waited_in, latest, float(delays[latest]))
        self._waited_seconds, self._waited_in = time.monotonic() - start, number
        if rows[:, :_COMPARED_BYTES].tobytes() == post[:_COMPARED_BYTES] * self._bootstrap.size:
            return {
                self._bootstrap.rank: post[:HEADER_BYTES]
            }  # Much quicker, with a thousand ranks.
        headers, numbers, digests, lines, _ = zip(*_POST.iter_unpack(rows.tobytes()), strict=True)
        if len({header[:SIGNATURE_BYTES] for header in headers}) > 1:
            told = (printable(line.rstrip(b"\0").decode(errors="replace")) for line in lines)
            self._monitor.diagnosis.lines_told = {number: dict(enumerate(told))}
        stayed = [rank for rank, header in enumerate(headers) if header != LEFT]
        if len(stayed) < len(headers) and not post.startswith(CLOSE):
            self._declare_left(set(range(len(headers))).difference(stayed), number)
        elif len({digests[rank] for rank in stayed}) > 1:
            texts = {rank: str(digests[rank]).encode() for rank in stayed}
            self._monitor.declare(signatures.unchecked_mismatch(number, texts))
        elif len(calls := {numbers[rank] for rank in stayed}) > 1:
            self._monitor.dispute(CallId(min(calls)))  # Some have queued a hierarchical call there.
        self._monitor.check()
        return {rank: headers[rank] for rank in stayed}

    def _wait_for(self, has_ended: Callable[[], bool], number: int) -> None:
        try:
            self._collected = number
            self._monitor.wait(has_ended, f"call {number}")
        except (MismatchError, PeerLostError):
            # A neighbour got the result first. Other nodes may get theirs only through us.
            if not self._monitor.has_probed:
                becomes_true(has_ended, _RELAY_SECONDS)
            raise
        finally:
            self._collected = 0

    def _put_up(self, bulletin: _Bulletin, is_urgent: bool) -> None:
        self._bulletins.put_up(_BULLETIN.pack(*bulletin), is_urgent)

    def _compare_bulletins(self, waiting: CallId, signature: bytes) -> None:
        control, told = self._control, self._bulletins.read()
        self._put_up(_Bulletin(signature, *waiting), is_urgent=False)
        for rank, packed in told.items():
            theirs = _Bulletin(*_BULLETIN.unpack(packed))
            end = theirs.number + theirs.calls
            for number in range(theirs.number, end):
                call = CallId(number, theirs.kernel_call)
                own = disputes.signature_of(control, control.local_rank, call)
                if own and own != theirs.signature:
                    self._monitor.dispute(call, {rank: theirs.signature})
                    return
            if theirs.has_left and end <= waiting.number and not CLOSE.startswith(signature):
                self._declare_left({rank}, end)

    def _declare_left(self, ranks: set[int], number: int) -> None:
        message = f"{name_ranks(ranks)} left before call {number}. Look for why in its output."
        self._monitor.declare(PeerLostError(message, ranks))
