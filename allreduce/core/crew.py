"""All the ranks of one process: a thread each for what blocks, and one thread for what queues."""

import dataclasses
import functools
import gc
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from allreduce.core.call_lock import CallLock
from allreduce.core.endpoint import Endpoint
from allreduce.core.options import Options
from allreduce.core.planner import Prepared
from allreduce.core.submit import MPI_IS_NOT_CAPTURED
from allreduce.errors import AllreduceError
from allreduce.group import exiting
from allreduce.group.ledger import Turn
from allreduce.group.threads import ThreadGroup
from allreduce.group.worker import Ticket, Worker
from allreduce.interrupts import Scope, state, uninterrupted
from allreduce.paths.nccl_link import NcclSetupError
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
        self._workers: list[Worker] = []
        tickets: list[Ticket] = []
        try:
            self._workers.extend(Worker() for _ in devices)
            tickets = self._start(lambda rank: Endpoint(groups[rank], each[rank]))
            self.ends: list[Endpoint] = _results(tickets)
        except BaseException as error:
            reason = exiting.describe_exception(error)
            _wait_for(tickets)
            for end in filter(None, (ticket.result for ticket in tickets)):
                end.leave(reason, True)
            self._stop_workers()
            raise
        self.is_open = True
        self._monitor = self.ends[0].parts.monitor
        self._lock = CallLock()
        self._pid = os.getpid()

    def in_turn(self, method: Callable[..., Result], *arguments: Any) -> Result:
        """Hold the ranks for one call."""
        if os.getpid() != self._pid:
            raise RuntimeError("a forked child cannot use a LocalPipeline, whose threads it lacks")
        refuse_while_tracing()
        return self._lock.run(self._call, method, arguments)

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

    def try_nccl(self) -> None:
        """Connect NCCL, or else have `auto` do without it."""

        def connect(end: Endpoint) -> None:
            try:
                end.parts.nccl_link.connect()
            except NcclSetupError as error:
                end.parts.give_up_nccl(error)

        self.on_all(connect)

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
        forked: list[Share] = []
        try:
            self._fork(shares, forked)
            if "mpi" in paths:
                self._submit_on_all(forked)
            else:
                first = self.ends[0]
                queue = first.parts.tracer.traced(shares[0].prepared.label, self._queue)
                first.call(queue, forked, True in capturing)
            self._join(shares, forked)
        except BaseException:
            self._join(shares, forked)
            raise
        return [share.stream for share in forked]

    def close(self) -> None:
        if self._is_own_and_open():
            self._lock.run(uninterrupted, self._close)

    def leave(self, reason: str, hurry: bool) -> None:
        def leave() -> None:
            with self._lock.seized(lambda: self.ends[0].break_off(reason)):
                self._release(reason, hurry)

        if self._is_own_and_open():
            self._lock.require_no_call()
            uninterrupted(leave)

    def is_unused(self) -> bool:
        return all(end.is_unused() for end in self.ends)

    def _is_own_and_open(self) -> bool:
        return self.is_open and os.getpid() == self._pid

    def _call(self, method: Callable[..., Result], arguments: Sequence[Any]) -> Result:
        self.ends[0].require_open()
        self._monitor.check()
        try:
            return method(*arguments)
        except AllreduceError:
            if self._monitor.fault():  # Whichever rank raised it.
                self._monitor.note_raised()
            raise

    def _close(self) -> None:
        """The caller's thread holds the lock."""
        try:
            if self.is_open and not self._monitor.was_raised:
                self._monitor.check()
                self.on_all(Endpoint.synchronize)
        finally:
            self._release("closed its pipeline", hurry=True)

    def _release(self, reason: str, hurry: bool) -> None:
        if not self.is_open:
            return
        self.is_open = False
        exiting.forget(self.leave)
        monitor = self._monitor
        del self._monitor
        tickets = self._start(lambda rank: self.ends[rank].leave(reason, hurry))
        try:
            _wait_for(tickets)
        except BaseException as error:  # An interrupt, which ends the wait for queued calls.
            monitor.declare(monitor.diagnosis.breakdown(0, exiting.describe_exception(error), None))
        self._stop_workers()
        if monitor.fault() and not monitor.was_raised:
            exiting.fail_process_at_exit()
        _results(tickets)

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

    def _fork(self, shares: Sequence[Share], forked: list[Share]) -> None:
        """Move each share to its rank's own stream. Ranks may share the caller's, so all fork
        before any joins."""
        for end, share in zip(self.ends, shares, strict=True):
            rank = end.parts
            (side,) = rank.own_stream.fork(share.stream, self._streams_at_home(share))
            forked.append(share._replace(stream=side))
            with rank.own_stream.context:
                rank.streams.enter(side)

    def _join(self, shares: Sequence[Share], forked: Sequence[Share]) -> None:
        """Doing it twice does no harm."""
        for end, share, moved in zip(self.ends, shares, forked, strict=False):
            rank = end.parts
            with rank.own_stream.context:
                rank.streams.leave(moved.stream)
            rank.own_stream.join(share.stream, [moved.stream], self._streams_at_home(share))

    def _queue(self, shares: Sequence[Share], is_capturing: bool) -> None:
        contexts = [end.parts.own_stream.context for end in self.ends]
        with _CollectorPaused():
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


class _CollectorPaused(Scope):
    """Freeing GPU memory waits for the GPU, where a kernel may wait for one not yet launched."""

    def __enter__(self) -> None:
        state.undos.append(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
