"""The one executor of plans: for eager, background, local and compiled calls alike.

It knows the rules of ordering and logging. `lockstep.py` drives several executors by them at once.

1. A rank's calls run in the order in which its host made them. So a call first lets those in the
   background end, and on a GPU it waits for the last call's stream.
2. After a call with an argument error, nothing is sent until all ranks are known to have had one.
3. A plan with a header is logged in the flight recorder before its first step. Unless its kernels
   compare the ranks' headers, the hosts do so then.
4. A captured call has no sequence number. It is logged at each replay, if the graph is our own.

For a GPU plan of one kernel, `queue_kernel` in `csrc/host/queue.cpp` does 1, 3 and 4 natively.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from allreduce.arrays import Array, ArrayInfo, Stream
from allreduce.backends.nccl_link import NcclSetupError
from allreduce.backends.plan import Connection, Frame, Plan, Step, unroll
from allreduce.bootstrap.waiting import DaemonTask, Future, Worker
from allreduce.devices import layout
from allreduce.devices.nvtx import NvtxRanges
from allreduce.errors import SetupError
from allreduce.fault.flight_recorder import FlightRecorder, LoggedCall
from allreduce.fault.monitor import Monitor
from allreduce.fault.signatures import FALLBACK_COLLECTIVES, make_header
from allreduce.interrupts import uninterrupted

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu
    from allreduce.devices.streams import SideStreams, StreamOrder

MPI_IS_NOT_CAPTURED = "the mpi path cannot be captured in a CUDA graph"
_ON_THE_CPU = contextlib.nullcontext()


class CallRejectedError(Exception):
    """Carries an error that left the pipeline usable, past the handler that would fail it."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


@dataclass
class PreparedCall:
    """A call that is checked and planned, and lacks only its addresses and its stream."""

    plans: Sequence[Plan]  # They run in a row.
    arrays: Sequence[ArrayInfo]
    label: str  # For a profiler.
    # Set if `auto` chose NCCL, which has yet to connect. If that fails, this plans the call again.
    replan_without_nccl: "Callable[[SetupError], PreparedCall] | None" = None
    checked_addresses: Sequence[int] = ()  # The last at which the arrays were seen not to overlap.

    def __post_init__(self) -> None:
        plans = self.plans
        self.gpu = self.arrays[0].gpu
        self.connections: list[Connection] = [each.connection for each in plans if each.connection]
        self.blocks_host = any(plan.blocks_host for plan in plans)
        self.touches_arrays = any(plan.steps for plan in plans)
        self.host_counted = [
            size for each in plans if (size := each.host_counted_bytes) is not None
        ]

    @property
    def is_provisional(self) -> bool:
        """Whether it may have to be planned again, and so must not be kept."""
        return self.replan_without_nccl is not None

    def each_plan(self) -> "list[PreparedCall]":
        """Return it as a call for each plan, unless it is provisional."""
        if self.is_provisional:
            return [self]
        return [dataclasses.replace(self, plans=[plan]) for plan in self.plans]


class Executor:
    """Runs one rank's plans. Its communicator lets one call at a time into it."""

    def __init__(self, monitor: Monitor, flight_recorder: FlightRecorder, checks: bool) -> None:
        """`checks`: whether hosts compare the calls that no kernel compares, before they start."""
        self.nvtx = NvtxRanges()
        self.host_counters = layout.Counters()
        self._monitor, self._recorder, self._checks = monitor, flight_recorder, checks
        self._abort_word = monitor.control.abort_word
        self._worker: Worker | None = None
        self._background: Future | None = None  # The last call given to the worker.
        self._order: StreamOrder | None = None

    def use_gpu(self, gpu: "Gpu") -> None:
        from allreduce.devices.streams import StreamOrder

        self._order = StreamOrder(gpu.context, self._monitor.control.own_log)

    @property
    def order(self) -> "StreamOrder":
        """What keeps this rank's GPU calls in order."""
        assert self._order is not None, "only a job in which every rank has a GPU has streams"
        return self._order

    @functools.cached_property
    def side_stream(self) -> "SideStreams":
        """The stream for the calls that do not run on the caller's."""
        from allreduce.devices.streams import SideStreams

        return SideStreams(self.order.context)

    # Eager calls.

    def run(self, prepared: PreparedCall, addresses: Sequence[int], stream: Stream) -> None:
        """Make a call: queue it on a GPU's stream, or on the CPU run it to its end."""
        if self._background or self._recorder.argument_errors:
            self._wait_for_turn()
        if prepared.replan_without_nccl:
            prepared = self._try_nccl(prepared, addresses, stream)
        else:
            self._issue(prepared, addresses, stream)
        if prepared.host_counted:
            self._count(prepared.host_counted)

    def begin(
        self, plan: Plan, frame: Frame, is_capturing: bool, is_alike: bool | None = None
    ) -> Iterator[Step]:
        """Log a plan, and return its steps. `is_alike` is given if all headers are at hand."""
        recorder, number = self._recorder, 0
        if plan.header is None:
            pass
        elif plan.compares_headers or is_alike is not None:
            if not is_capturing:
                number = recorder.log(plan.header)
        elif self._checks:
            number, is_alike = recorder.barrier(plan.header)
        else:
            number = recorder.pass_unchecked(plan.header)
        frame.sequence = 0 if is_capturing else number  # Hosts compare a captured call too.
        if plan.connection:
            plan.connection.connect()
        return unroll((is_alike and plan.steps_if_alike) or plan.steps, frame)

    def keep_alive(self, prepared: PreparedCall, arrays: Sequence[Array], stream: Stream) -> None:
        """Hold the arrays of the call just queued, if that is not on their own stream."""
        if prepared.touches_arrays:
            self.order.keep_until_done(arrays, stream)

    def barrier(self, header: bytes) -> LoggedCall:
        """Log a call that has no plan, and wait until every rank has logged the same."""
        self.catch_up()
        return self._recorder.barrier(header)

    def reject(self, reason: Exception) -> CallRejectedError:
        """Let peers know that a call had bad arguments, and return what to raise."""
        self.catch_up()
        self._recorder.log_argument_error(reason)
        return CallRejectedError(reason)

    # Calls in the background.

    def start_on_gpu(
        self, prepared: PreparedCall, addresses: Sequence[int], stream: Stream
    ) -> Stream:
        """Queue a call on the side stream, after what `stream` holds. Return the side stream."""
        (side,) = sides = self.side_stream.fork(stream)
        try:
            self.run(prepared, addresses, side)
        except CallRejectedError:
            self.side_stream.join(stream, sides)  # Or a capture could not end.
            raise
        return side

    def start_on_cpu(
        self,
        prepared: PreparedCall,
        addresses: Sequence[int],
        arrays: Sequence[Array],
        then: Callable[[], None] | None,
    ) -> Future | None:
        """Have the worker make a call, and call `then`. Return None if it was made at once."""

        def work(kept_alive: Sequence[Array] = tuple(arrays)) -> None:
            self._issue(prepared, addresses, 0)
            self._count(prepared.host_counted)
            if then:
                then()

        return self._start(work, needs_bootstrap=prepared.blocks_host)

    def start_barrier(self, header: bytes) -> Future | None:
        """Have the worker wait for this rank's queued calls, and then for every rank."""

        def work() -> None:
            self._monitor.wait_for_own_work(self.idleness(), math.inf)
            self._monitor.check()
            self._recorder.barrier(header)

        return self._start(work, needs_bootstrap=self._monitor.spans_nodes)

    def log_fallback(self, collective: str) -> None:
        """Log a call that another library makes, so that ranks that differ on it are found."""
        detail = layout.Detail(fallback_call=FALLBACK_COLLECTIVES.index(collective))
        log = functools.partial(self._recorder.pass_unchecked, make_header("fallback", detail))
        if self._background and not self._background.is_done:
            self._start(log, needs_bootstrap=self._monitor.spans_nodes)
        else:
            self._recorder.reconcile()
            log()

    def catch_up(self) -> None:
        """Let the calls in the background end: they come first in this rank's order."""
        if background := self._background:
            background.wait()
            self._background = None
            self._monitor.check()

    # The graphs of compiled functions. Peers see a replay as its calls, made eagerly, so they need
    # not know whether or when this rank captured.

    def capture(self, prepared: PreparedCall, addresses: Sequence[int], stream: Stream) -> None:
        """Add a call to a graph that will only be launched through `replay`."""
        self._wait_for_turn()
        with self.order.own_capture():
            self._issue(prepared, addresses, stream)

    def compare_graphs(self, digest: int, capture_number: int) -> LoggedCall:
        """Collective. Find out whether all ranks hold the graph that they captured together."""
        hint = layout.Hint(capture_number=capture_number)
        return self.barrier(make_header("replay", layout.Detail(digest=digest), hint))

    def replay(self, calls: "CapturedCalls", launch: Callable[[], None], stream: Stream) -> None:
        """Log a graph's calls, and `launch` it on the stream."""
        self._wait_for_turn()

        def queue(is_capturing: bool) -> None:
            self._recorder.log_all(calls.headers)
            launch()

        self.order.queue_call(stream, queue)
        self._count(calls.host_counted)

    # Waiting, and the end.

    def drain(self, seconds: float = math.inf) -> bool:
        """Wait for queued calls to end, or for a fault. Each of them has its own deadline."""
        is_idle, background = self.idleness(), self._background
        if background and not background.wait(seconds):
            return False
        return self._monitor.wait_for_own_work(is_idle, seconds)

    def idleness(self) -> Callable[[], bool]:
        """Return a test of whether the GPU calls queued so far have ended."""
        order = self._order
        if order is None:
            return lambda: True
        if not order.has_captured:
            return order.is_idle
        try:
            task = DaemonTask(order.finish_replays)
        except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread at exit.
            order.finish_replays()
            return order.is_idle
        return lambda: task.is_done() and task.result() is None and order.is_idle()

    def is_unused(self) -> bool:
        """Whether no call is running, and none is in a graph that could be replayed."""
        if self._background and not self._background.is_done:
            return False
        return self._order is None or (not self._order.has_captured and self._order.is_idle())

    def stop_worker(self) -> None:
        if self._worker:
            self._worker.stop()

    def free_events(self) -> None:
        if self._order:
            self._order.close()

    def _wait_for_turn(self) -> None:
        self.catch_up()
        self._recorder.reconcile()

    def _issue(self, prepared: PreparedCall, addresses: Sequence[int], stream: Stream) -> None:
        self.nvtx.push(prepared.label)
        try:
            for plan in prepared.plans:
                taken = addresses if plan.operands is None else plan.select(addresses)
                if plan.parameter:
                    plan.parameter.set_pointers(taken)
                kernel = plan.only_kernel
                if kernel is None or plan.header is None:
                    if plan.steps or plan.header:  # A world of one has mostly nothing to do.
                        self._run_steps(plan, taken, stream, prepared.gpu is not None)
                elif prepared.gpu is not None:
                    self._order.queue_kernel(kernel.launch, stream)  # type: ignore[union-attr, arg-type]
                else:
                    kernel.parameter.call.number = self._recorder.log(plan.header)
                    kernel.launch(stream)
                    if self._abort_word.value:
                        self._monitor.check()
        finally:
            self.nvtx.pop()

    def _run_steps(
        self, plan: Plan, addresses: Sequence[int], stream: Stream, on_gpu: bool
    ) -> None:
        def run(is_capturing: bool) -> None:
            if is_capturing and plan.blocks_host:
                raise self.reject(ValueError(MPI_IS_NOT_CAPTURED))
            frame = Frame(addresses, [stream], self.order.context if on_gpu else _ON_THE_CPU)
            for step in self.begin(plan, frame, is_capturing):
                step.run(frame)

        if on_gpu:
            self.order.queue_call(stream, run)
        else:
            run(False)
            self._monitor.check()

    def _try_nccl(
        self, prepared: PreparedCall, addresses: Sequence[int], stream: Stream
    ) -> PreparedCall:
        """Make a call by NCCL if that connects, and else in another way. Return the one made."""
        assert prepared.replan_without_nccl is not None
        try:
            for connection in prepared.connections:
                connection.raise_earlier_failure()  # Peers may know, and log another header.
            self._issue(prepared, addresses, stream)
        except NcclSetupError as error:
            prepared = prepared.replan_without_nccl(error)
        else:
            return prepared
        self._issue(prepared, addresses, stream)
        return prepared

    def _count(self, sizes: Sequence[int]) -> None:
        self.host_counters.calls += len(sizes)
        self.host_counters.bytes += sum(sizes)

    def _start(self, work: Callable[[], object], needs_bootstrap: bool) -> Future | None:
        if needs_bootstrap and not self._monitor.bootstrap.allows_threads():
            self._wait_for_turn()
            work()
            return None

        def run() -> None:
            try:
                self._monitor.check()
                self._recorder.reconcile()
                work()
            except Exception as error:
                self._monitor.fail_with(error)  # The handle, or the next call, raises the fault.

        self._background = (self._worker or uninterrupted(self._start_worker)).submit(run)
        return self._background

    def _start_worker(self) -> Worker:
        self._worker = Worker()
        return self._worker


class CapturedCalls:
    """What each replay of a graph must log and count for the calls in it."""

    def __init__(self, calls: Sequence[PreparedCall]) -> None:
        # `compare_graphs` stands for the calls of NCCL.
        plans = (plan for call in calls for plan in call.plans if plan.compares_headers)
        self.headers = b"".join(plan.header or b"" for plan in plans)
        self.host_counted = [nbytes for call in calls for nbytes in call.host_counted]
