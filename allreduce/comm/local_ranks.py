"""All the ranks of one process: a thread each for what blocks, and one thread for what queues."""

import dataclasses
import functools
import gc
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from allreduce.backends.nccl_link import NcclSetupError
from allreduce.backends.steps import run_together
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.threads import ThreadBootstrap
from allreduce.bootstrap.waiting import Future, Worker
from allreduce.comm.call_lock import CallLock
from allreduce.comm.communicator import Communicator
from allreduce.comm.options import Options
from allreduce.comm.planner import Prepared
from allreduce.comm.submit import MPI_IS_NOT_CAPTURED
from allreduce.errors import AllreduceError, describe_exception
from allreduce.fault.flight_recorder import Turn
from allreduce.interrupts import Scope, state, uninterrupted
from allreduce.tracing_state import refuse_while_tracing

if TYPE_CHECKING:
    from allreduce.devices.streams import SideStreams

Result = TypeVar("Result")


class Share(NamedTuple):
    """One rank's share of a call."""

    prepared: Prepared
    addresses: Sequence[int]
    stream: int
    home: int  # The rank on whose GPU the stream is.


class LocalRanks:
    def __init__(self, devices: Sequence[int | str], options: Options) -> None:
        # The calls' arguments are all at hand, and are compared before anything is sent.
        each = [dataclasses.replace(options, device=device, check=False) for device in devices]
        bootstraps = ThreadBootstrap.create(len(devices), options.timeout)
        self._workers: list[Worker] = []
        futures: list[Future] = []
        try:
            self._workers.extend(Worker() for _ in devices)
            futures = self._start(lambda rank: Communicator(bootstraps[rank], each[rank]))
            self.communicators: list[Communicator] = _results(futures)
        except BaseException as error:
            reason = describe_exception(error)
            _wait_for(futures)
            for comm in filter(None, (future.result for future in futures)):
                comm.leave(reason, True)
            self._stop_workers()
            raise
        self.is_open = True
        self._monitor = self.communicators[0].monitor
        self._lock = CallLock()
        self._pid = os.getpid()

    def in_turn(self, method: Callable[..., Result], *arguments: Any) -> Result:
        """Hold the ranks for one call."""
        if os.getpid() != self._pid:
            raise RuntimeError("a forked child cannot use a LocalPipeline, whose threads it lacks")
        refuse_while_tracing()
        return self._lock.run(self._call, method, arguments)

    def on_all(self, method: Callable[[Communicator], Result]) -> list[Result]:
        """Make a call on every rank's own thread, and wait."""
        try:
            futures = self._start(
                lambda rank: self.communicators[rank].call(method, self.communicators[rank])
            )
            _wait_for(futures)
        except BaseException as error:
            self.communicators[0].fail_with(error)  # Perhaps only some ranks were given the call.
            _wait_for(self._start(lambda rank: None))  # They may be writing the caller's arrays.
            raise
        self._monitor.check()
        return _results(futures)

    def try_nccl(self) -> None:
        """Connect NCCL, or else have `auto` do without it."""

        def connect(comm: Communicator) -> None:
            try:
                comm.nccl_link.connect()
            except NcclSetupError as error:
                comm.give_up_nccl(error)

        self.on_all(connect)

    def home_of(self, stream: int, rank: int) -> int:
        """Return a rank whose GPU has this stream, which was given for `rank`."""
        owner = self.communicators[rank].own_stream.context_of(stream)
        for comm in self.communicators:
            if comm.own_stream.context.handle == owner:
                return comm.rank
        raise ValueError("the stream is on none of the pipeline's GPUs")

    def run(self, shares: Sequence[Share]) -> list[int]:
        """Make a call. Return the streams that it runs on, if it is on GPUs."""
        if shares[0].prepared.gpu is None:
            self._submit_on_all(shares)
            return []
        if len(shares) == 1:  # It waits for nobody, and so needs no stream of its own.
            (share,), (comm,) = shares, self.communicators
            comm.call(share.prepared.submit, share.addresses, share.stream)
            return [share.stream]
        paths = shares[0].prepared.paths
        capturing = {self._streams_at_home(share).is_capturing(share.stream) for share in shares}
        if len(capturing) > 1:
            raise ValueError(
                "only some ranks' streams are being captured; pass that of the capture as `stream`"
            )
        if "mpi" in paths and True in capturing:
            raise ValueError(MPI_IS_NOT_CAPTURED)
        if "nccl" in paths and not self.communicators[0].nccl_link.is_connected:
            self.on_all(lambda comm: comm.nccl_link.connect())
        forked: list[Share] = []
        try:
            self._fork(shares, forked)
            if "mpi" in paths:
                self._submit_on_all(forked)
            else:
                first = self.communicators[0]
                queue = first.nvtx.traced(shares[0].prepared.label, self._queue)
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
            with self._lock.seized(lambda: self.communicators[0].break_off(reason)):
                self._release(reason, hurry)

        if self._is_own_and_open():
            self._lock.require_no_call()
            uninterrupted(leave)

    def is_unused(self) -> bool:
        return all(comm.is_unused() for comm in self.communicators)

    def _is_own_and_open(self) -> bool:
        return self.is_open and os.getpid() == self._pid

    def _call(self, method: Callable[..., Result], arguments: Sequence[Any]) -> Result:
        self.communicators[0].require_open()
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
                self.on_all(Communicator.synchronize)
        finally:
            self._release("closed its pipeline", hurry=True)

    def _release(self, reason: str, hurry: bool) -> None:
        if not self.is_open:
            return
        self.is_open = False
        exit_policy.forget(self.leave)
        monitor = self._monitor
        del self._monitor
        futures = self._start(lambda rank: self.communicators[rank].leave(reason, hurry))
        try:
            _wait_for(futures)
        except BaseException as error:  # An interrupt, which ends the wait for queued calls.
            monitor.declare(monitor.diagnosis.breakdown(0, describe_exception(error), None))
        self._stop_workers()
        if monitor.fault() and not monitor.was_raised:
            exit_policy.fail_process_at_exit()
        _results(futures)

    def _start(self, function: Callable[[int], object]) -> list[Future]:
        return [
            worker.submit(functools.partial(function, rank))
            for rank, worker in enumerate(self._workers)
        ]

    def _stop_workers(self) -> None:
        for worker in self._workers:
            worker.stop()

    def _submit_on_all(self, shares: Sequence[Share]) -> None:
        def submit(comm: Communicator) -> None:
            share = shares[comm.rank]
            share.prepared.submit(share.addresses, share.stream)

        self.on_all(submit)

    def _streams_at_home(self, share: Share) -> "SideStreams":
        return self.communicators[share.home].own_stream

    def _fork(self, shares: Sequence[Share], forked: list[Share]) -> None:
        """Move each share to its rank's own stream. Ranks may share the caller's, so all fork
        before any joins."""
        for comm, share in zip(self.communicators, shares, strict=True):
            rank = comm
            (side,) = rank.own_stream.fork(share.stream, self._streams_at_home(share))
            forked.append(share._replace(stream=side))
            with rank.own_stream.context:
                rank.streams.enter(side)

    def _join(self, shares: Sequence[Share], forked: Sequence[Share]) -> None:
        """Doing it twice does no harm."""
        for comm, share, moved in zip(self.communicators, shares, forked, strict=False):
            rank = comm
            with rank.own_stream.context:
                rank.streams.leave(moved.stream)
            rank.own_stream.join(share.stream, [moved.stream], self._streams_at_home(share))

    def _queue(self, shares: Sequence[Share], is_capturing: bool) -> None:
        contexts = [comm.own_stream.context for comm in self.communicators]
        with _CollectorPaused():
            for plans in zip(*(share.prepared.plans for share in shares), strict=True):
                is_alike = len({plan.header for plan, _ in plans}) == 1
                calls = []
                for comm, share, (plan, indices) in zip(
                    self.communicators, shares, plans, strict=True
                ):
                    turn = Turn(
                        0 if is_capturing else comm.flight_recorder.log(plan.header), is_alike
                    )
                    addresses = [share.addresses[index] for index in indices]
                    calls.append(plan.steps(addresses, share.stream, turn))
                run_together(calls, contexts)
            for share, context in zip(shares, contexts, strict=True):
                if norm := share.prepared.norm:
                    with context:
                        norm.run(share.addresses, share.stream)


def _wait_for(futures: Sequence[Future]) -> None:
    for future in futures:
        future.wait()


def _results(futures: Sequence[Future]) -> list[Any]:
    """Wait for all, and raise the error that explains the most."""
    _wait_for(futures)
    errors = [future.error for future in futures if future.error]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, AllreduceError))
    return [future.result for future in futures]


class _CollectorPaused(Scope):
    """Freeing GPU memory waits for the GPU, where a kernel may wait for one not yet launched."""

    def __enter__(self) -> None:
        state.undos.append(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
