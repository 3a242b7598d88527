"""All the ranks of one process: a thread each for what blocks, and one thread for what queues."""

import contextlib
import dataclasses
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from allreduce.core.endpoint import Endpoint
from allreduce.core.options import Options
from allreduce.core.planner import Prepared
from allreduce.core.rank import HURRY_SECONDS
from allreduce.core.submit import MPI_IS_NOT_CAPTURED
from allreduce.errors import AllreduceError
from allreduce.group import exiting
from allreduce.group.ledger import Turn
from allreduce.group.threads import ThreadGroup
from allreduce.group.worker import Ticket, Worker
from allreduce.paths.steps import run_together
from allreduce.recording import refuse_while_tracing

if TYPE_CHECKING:
    from allreduce.devices.side_streams import SideStreams

Result = TypeVar("Result")


class Share(NamedTuple):
    """One rank's share of a call."""

    prepared: Prepared
    addresses: Sequence[int]
    stream: int
    home: int  # The rank on whose GPU the stream is.


class Crew:
    def __init__(self, devices: Sequence[int | str], options: Options) -> None:
        # The calls' arguments are all at hand, and are compared before anything is sent.
        each = [dataclasses.replace(options, device=device, check=False) for device in devices]
        groups = ThreadGroup.create(len(devices), options.timeout)
        self._workers = [Worker() for _ in devices]
        try:
            self.ends: list[Endpoint] = _results(
                self._start(lambda rank: Endpoint(groups[rank], each[rank]))
            )
        except Exception:
            self._stop_workers()
            raise
        self.is_open = True
        self._monitor = self.ends[0].parts.monitor
        self._lock = threading.RLock()
        self._pid = os.getpid()
        exiting.watch(self.leave)

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        """Hold the ranks for one call."""
        if os.getpid() != self._pid:
            raise RuntimeError("a forked child cannot use a LocalPipeline, whose threads it lacks")
        refuse_while_tracing()
        with self._lock:
            self.ends[0].require_open()
            monitor = self._monitor
            monitor.check()
            try:
                yield
            except AllreduceError:
                if monitor.fault():  # Whichever rank raised it.
                    monitor.note_raised()
                raise

    def on_all(self, method: Callable[[Endpoint], Result]) -> list[Result]:
        """Make a call on every rank's own thread, and wait."""
        try:
            tickets = self._start(lambda rank: self.ends[rank].call(method, self.ends[rank]))
            _wait_for(tickets)
        except BaseException as error:
            self.ends[0].parts.fail_with(error)  # Perhaps only some ranks were given the call.
            _wait_for(self._start(lambda rank: None))  # They may be writing the caller's arrays.
            raise
        self._monitor.check()
        return _results(tickets)

    def home_of(self, stream: int, rank: int) -> int:
        """Return a rank whose GPU has this stream, which was given for `rank`."""
        owner = self.ends[rank].parts.own_stream.context_of(stream)
        for end in self.ends:
            if end.parts.own_stream.context.handle == owner:
                return end.rank
        raise ValueError("the stream is on none of the pipeline's GPUs")

    def run(self, shares: Sequence[Share]) -> list[int]:
        """Make a call. Return the streams that it runs on, if it is on GPUs."""
        if shares[0].prepared.gpu is None:
            self._submit_on_all(shares)
            return []
        if len(shares) == 1:  # It waits for nobody, and so needs no stream of its own.
            (share,), (end,) = shares, self.ends
            end.call(share.prepared.submit, share.addresses, share.stream)
            return [share.stream]
        paths = shares[0].prepared.paths
        capturing = {self._streams_at_home(share).is_capturing(share.stream) for share in shares}
        if len(capturing) > 1:
            raise ValueError(
                "only some ranks' streams are being captured; pass that of the capture as `stream`"
            )
        if "mpi" in paths and True in capturing:
            raise ValueError(MPI_IS_NOT_CAPTURED)
        if "nccl" in paths and not self.ends[0].parts.nccl_link.is_connected:
            self.on_all(lambda end: end.parts.nccl_link.connect())
        with self._forked(shares) as forked:
            if "mpi" in paths:
                self._submit_on_all(forked)
            else:
                first = self.ends[0]
                queue = first.parts.tracer.traced(shares[0].prepared.label, self._queue)
                first.call(queue, forked, True in capturing)
        return [share.stream for share in forked]

    def close(self) -> None:
        with self._lock:
            if not self.is_open or os.getpid() != self._pid:
                return
            try:
                if not self._monitor.was_raised:
                    self._monitor.check()
                    self.on_all(Endpoint.synchronize)
            finally:
                self.leave("closed its pipeline", hurry=True)

    def leave(self, reason: str, hurry: bool) -> None:
        if not self.is_open or os.getpid() != self._pid:
            return
        if not self._lock.acquire(timeout=HURRY_SECONDS):
            self.ends[0].parts.fail_because(reason)  # Ends another thread's call.
            self._lock.acquire()
        try:
            self.is_open = False
            exiting.forget(self.leave)
            _results(self._start(lambda rank: self.ends[rank].leave(reason, hurry)))
            self._stop_workers()
            if self._monitor.fault() and not self._monitor.was_raised:
                exiting.fail_process_at_exit()
            del self._monitor
        finally:
            self._lock.release()

    def _start(self, function: Callable[[int], object]) -> list[Ticket]:
        return [
            worker.submit(functools.partial(function, rank))
            for rank, worker in enumerate(self._workers)
        ]

    def _stop_workers(self) -> None:
        for worker in self._workers:
            worker.stop()

    def _submit_on_all(self, shares: Sequence[Share]) -> None:
        def submit(end: Endpoint) -> None:
            share = shares[end.rank]
            share.prepared.submit(share.addresses, share.stream)

        self.on_all(submit)

    def _streams_at_home(self, share: Share) -> "SideStreams":
        return self.ends[share.home].parts.own_stream

    @contextlib.contextmanager
    def _forked(self, shares: Sequence[Share]) -> Iterator[list[Share]]:
        """Move each share to its rank's own stream. Ranks may share the caller's, so all fork
        before any joins."""
        ranks = [end.parts for end in self.ends]
        forked = []
        try:
            for rank, share in zip(ranks, shares, strict=True):
                (side,) = rank.own_stream.fork(share.stream, self._streams_at_home(share))
                forked.append(share._replace(stream=side))
                with rank.own_stream.context:
                    rank.streams.enter(side)
            yield forked
        finally:
            for rank, share, moved in zip(ranks, shares, forked, strict=False):
                with rank.own_stream.context:
                    rank.streams.leave(moved.stream)
                rank.own_stream.join(share.stream, [moved.stream], self._streams_at_home(share))

    def _queue(self, shares: Sequence[Share], is_capturing: bool) -> None:
        contexts = [end.parts.own_stream.context for end in self.ends]
        with _collector_paused():
            for plans in zip(*(share.prepared.plans for share in shares), strict=True):
                is_alike = len({plan.header for plan, _ in plans}) == 1
                calls = []
                for end, share, (plan, indices) in zip(self.ends, shares, plans, strict=True):
                    turn = Turn(0 if is_capturing else end.parts.ledger.log(plan.header), is_alike)
                    addresses = [share.addresses[index] for index in indices]
                    calls.append(plan.steps(addresses, share.stream, turn))
                run_together(calls, contexts)
            for share, context in zip(shares, contexts, strict=True):
                if norm := share.prepared.norm:
                    with context:
                        norm.run(share.addresses, share.stream)


def _wait_for(tickets: Sequence[Ticket]) -> None:
    for ticket in tickets:
        ticket.wait()


def _results(tickets: Sequence[Ticket]) -> list[Any]:
    """Wait for all, and raise the error that explains the most."""
    _wait_for(tickets)
    errors = [ticket.error for ticket in tickets if ticket.error]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, AllreduceError))
    return [ticket.result for ticket in tickets]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Freeing GPU memory waits for the GPU, where a kernel may wait for one not yet launched."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
