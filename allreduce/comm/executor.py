"""What is cold in the executor: its waits, its errors, and the calls that have no plan.

`csrc/host/executor.h` states the rules of ordering and logging, and that code runs every plan.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from allreduce import _native
from allreduce._native import Exchange, Handle, LaunchKernel, SideStreams, Step
from allreduce.arrays import Array, ArrayInfo, Stream
from allreduce.backends.nccl_link import NcclSetupError
from allreduce.backends.plan import Connection, Plan
from allreduce.bootstrap.waiting import DaemonTask, Worker
from allreduce.comm.counts import ExchangeLayout
from allreduce.devices import layout
from allreduce.devices.base import Device, Grid, KernelSpec
from allreduce.devices.nvtx import Nvtx, find_nvtx
from allreduce.devices.parameter import Parameter
from allreduce.errors import SetupError
from allreduce.fault.control_block import STATUSES_OFFSET
from allreduce.fault.flight_recorder import FlightRecorder, LoggedCall
from allreduce.fault.history import for_this_line
from allreduce.fault.monitor import Monitor
from allreduce.fault.signatures import make_header
from allreduce.interrupts import uninterrupted
from allreduce.tracing_state import Line

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu

Result = TypeVar("Result")

MPI_IS_NOT_CAPTURED = (
    "the mpi path cannot be captured in a CUDA graph, nor can any call that MPI carries"
)
_NO_RANGE = contextlib.nullcontext()


class CallRejectedError(Exception):
    """Carries an error that left the pipeline usable, past the handler that would fail it."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


@dataclass
class PreparedCall(_native.PreparedCall):
    """A call that is checked and planned, and lacks only its addresses and its stream."""

    plans: Sequence[Plan]  # They run in a row.
    arrays: Sequence[ArrayInfo]
    is_written: Sequence[bool]  # For each array.
    label: str  # For a profiler.
    exchange_layout: ExchangeLayout | None = None
    # Set if `auto` chose NCCL, which has yet to connect. If that fails, this plans the call again.
    replan_without_nccl: "Callable[[SetupError], PreparedCall] | None" = None
    lines: Sequence[Line] = ()  # In a compiled function: where each call that it logs was made.

    def __post_init__(self) -> None:
        plans = self.plans
        self.gpu = self.arrays[0].gpu
        self.connections: list[Connection] = [each.connection for each in plans if each.connection]
        self.blocks_host = any(plan.blocks_host for plan in plans)
        self.host_counted = [
            size for each in plans if (size := each.host_counted_bytes) is not None
        ]
        self.checked_addresses: Sequence[int] = ()  # The last that were seen not to overlap.
        on_gpu = self.gpu is not None
        super().__init__(
            plans, self.label, on_gpu, self.is_written, self.host_counted, self.exchange_layout
        )
        for line in self.lines:
            self._add_line(line)

    @property
    def is_provisional(self) -> bool:
        """Whether it may have to be planned again, and so must not be kept."""
        return self.replan_without_nccl is not None

    def each_plan(self, line: Line) -> "list[PreparedCall]":
        """Return it as a call for each plan, unless it is provisional. All are a line's."""
        parts = [self.plans] if self.is_provisional else [[plan] for plan in self.plans]
        return [dataclasses.replace(self, plans=plans, lines=[line]) for plans in parts]


class RankCall(NamedTuple):
    """One rank's part in a call, as the native executor takes it."""

    executor: "Executor"
    prepared: PreparedCall
    addresses: Sequence[int]
    stream: Stream = 0
    arrays: Sequence[Array] = ()  # They are kept alive while another stream or thread uses them.
    is_foreign: bool = False  # Whether the stream is not the arrays' current one.
    home: "Executor | None" = None  # That of a rank on whose GPU the stream is, if not this one's.
    exchange: Exchange | None = None

    @property
    def home_streams(self) -> SideStreams:
        """The side streams of the GPU that its stream is on."""
        return (self.home or self.executor).side_streams

    def is_capturing(self) -> bool:
        return _native.is_capturing(self.stream, self.home_streams.context)


class Executor(_native.Executor):
    """Runs one rank's plans. Its communicator lets one call at a time into it."""

    def __init__(self, monitor: Monitor, flight_recorder: FlightRecorder, checks: bool) -> None:
        """`checks`: whether hosts compare the calls that no kernel compares, before they start."""
        super().__init__(monitor, flight_recorder.argument_errors)
        self._monitor, self._recorder, self._checks = monitor, flight_recorder, checks
        self._gpu: Gpu | None = None
        self._nvtx: Nvtx | None = None
        self._worker: Worker | None = None

    def use_gpu(self, gpu: "Gpu") -> None:
        """Give it an `order` and `side_streams`, in a job in which every rank has a GPU."""
        self._use_gpu(gpu.index, gpu.context.handle)
        self._gpu = gpu

    def load_nvtx(self, has_gpu: bool) -> None:
        self._nvtx = find_nvtx(has_gpu)
        if self._nvtx:
            self._use_nvtx(*self._nvtx)

    def time_gpu_calls(self, gpu: Device, control: int) -> None:
        """Have the GPU note when each call begins and ends. `control` is that block's address."""
        own = layout.Call(rank=self._monitor.control.local_rank, statuses=control + STATUSES_OFFSET)
        launch = gpu.prepare(KernelSpec("mark"), Grid(1, 1), Parameter(own).call)
        begins, ends = layout.Mark.span_begins, layout.Mark.span_ends
        self._use_spans(LaunchKernel(launch, mark=begins), LaunchKernel(launch, mark=ends))

    def nvtx_range(self, label: str) -> contextlib.AbstractContextManager[None]:
        return _in_range(self._nvtx, label) if self._nvtx else _NO_RANGE

    # Eager calls.

    def run(self, call: RankCall) -> None:
        """Make a call: queue it on a GPU's stream, or on the CPU run it to its end."""
        self._issue(call, _native.run)

    def barrier(self, header: bytes) -> LoggedCall:
        """Log a call that has no plan, and wait until every rank has logged the same."""
        self.catch_up()
        return self._recorder.meet(header)

    def reject(self, reason: Exception) -> CallRejectedError:
        """Let peers know that a call had bad arguments, and return what to raise."""
        self.catch_up()
        self._recorder.log_argument_error(reason)
        return CallRejectedError(reason)

    # Calls in the background. Each returns a handle whose `wait` returns `result`.

    def start_on_gpu(self, call: RankCall, result: object, streams: SideStreams | None) -> Handle:
        """Queue a call on a side stream, after what its own stream holds.

        If that is one of the caller's `streams`, the caller also keeps the arrays alive.
        """
        return self._issue(call, lambda calls: _native.start(calls, result, streams))

    def start_on_cpu(
        self, call: RankCall, result: object, then: Callable[[], None] | None = None
    ) -> Handle:
        """Have the worker make a call, and then call `then`."""

        def work() -> None:
            _native.run([call])
            if then:
                then()

        return self._start(work, result, needs_bootstrap=call.prepared.blocks_host)

    def start_barrier(self, header: bytes) -> Handle:
        """Have the worker wait for this rank's queued calls, and then for every rank."""
        return self.start_after_calls(lambda: self._recorder.meet(header))

    def start_after_calls(self, then: Callable[[], object]) -> Handle:
        """Have the worker call `then` once the queued calls have ended, and before later ones."""

        def work() -> None:
            self._monitor.wait_for_own_work(self.idleness(), math.inf)
            self._monitor.check()
            then()

        return self._start(work, None, needs_bootstrap=self._monitor.spans_nodes)

    def log_fallback(self) -> None:
        """Log a call that another library makes, so that ranks that differ on it are found."""

        def log() -> None:
            self._recorder.pass_unchecked(make_header("fallback"))
            self._monitor.control.end_calls()

        if self._is_working():
            self._start(log, None, needs_bootstrap=self._monitor.spans_nodes)
        else:
            self._recorder.reconcile()
            log()

    def catch_up(self) -> None:
        """Let the calls in the background end: they come first in this rank's order."""
        if self._worker:
            self._worker.wait()
            self._monitor.check()

    def worker(self) -> Worker:
        """Return the thread for CPU calls in the background, which is started at its first use."""
        return self._worker or uninterrupted(self._start_worker)

    # The graphs of compiled functions. Peers see a replay as its calls, made eagerly, so they need
    # not know whether or when this rank captured.

    def capture(self, call: RankCall) -> None:
        """Add a call to a graph that will only be launched through `replay_of`."""
        self._wait_for_turn()
        _native.capture(call)

    def compare_graphs(self, digest: int, capture_number: int) -> LoggedCall:
        """Collective. Find out whether all ranks hold the graph that they captured together."""
        hint = layout.Hint(capture_number=capture_number)
        return self.barrier(make_header("replay", layout.Detail(digest=digest), hint))

    # Waiting, and the end.

    def drain(self, seconds: float = math.inf) -> bool:
        """Wait for queued calls to end, or for a fault. Each of them has its own deadline."""
        is_idle = self.idleness()
        if self._worker and not self._worker.wait(seconds):
            return False
        return self._monitor.wait_for_own_work(is_idle, seconds)

    def idleness(self) -> Callable[[], bool]:
        """Return a test of whether the GPU calls queued so far have ended."""
        if self._gpu is None:
            return lambda: True
        order = self.order
        if not order.has_captured:
            return order.is_idle
        try:  # Graphs may be replaying on streams that we never saw.
            task = DaemonTask(self._gpu.synchronize)
        except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread at exit.
            self._gpu.synchronize()
            return order.is_idle
        return lambda: task.is_done() and task.result() is None and order.is_idle()

    def is_unused(self) -> bool:
        """Whether no call is running, and none is in a graph that could be replayed."""
        if self._is_working():
            return False
        return self._gpu is None or (not self.order.has_captured and self.order.is_idle())

    def stop_worker(self) -> None:
        if self._worker:
            self._worker.stop()

    def _is_working(self) -> bool:
        return self._worker is not None and not self._worker.queue.is_idle()

    def _wait_for_turn(self) -> None:
        self.catch_up()
        self._recorder.reconcile()

    def _issue(self, call: RankCall, issue: Callable[[Sequence[RankCall]], Result]) -> Result:
        """Hand a call to native code. If `auto` chose NCCL and that fails, choose again."""
        self._wait_for_turn()
        prepared = call.prepared
        if prepared.replan_without_nccl:
            try:
                for connection in prepared.connections:
                    connection.raise_earlier_failure()  # Peers may know, and log another header.
                self._refuse_blocking_capture(call)
                return issue([call])
            except NcclSetupError as error:
                call = call._replace(prepared=prepared.replan_without_nccl(error))
        self._refuse_blocking_capture(call)
        return issue([call])

    def _refuse_blocking_capture(self, call: RankCall) -> None:
        if call.prepared.blocks_host and call.prepared.gpu is not None and call.is_capturing():
            raise self.reject(ValueError(MPI_IS_NOT_CAPTURED))

    def _compare_on_host(self, header: bytes, plan: Plan, exchange: Exchange | None) -> LoggedCall:
        """Log a plan whose kernels will not compare the headers. Native code calls this."""
        if exchange:  # Even unchecked: MPI and NCCL would hang, or write past a segment.
            logged = self._recorder.barrier_of_exchange(header, exchange)
        elif self._checks:
            logged = self._recorder.barrier(header)
        else:
            logged = LoggedCall(self._recorder.pass_unchecked(header))
        if plan.connection:
            plan.connection.connect()
        return logged

    def _start(self, work: Callable[[], object], result: object, needs_bootstrap: bool) -> Handle:
        def run() -> None:
            try:
                self._monitor.check()
                self._recorder.reconcile()
                work()
            except Exception as error:
                self._monitor.fail_with(error)  # The handle, or the next call, raises the fault.

        handle = Handle(self._monitor, result)
        if needs_bootstrap and not self._monitor.bootstrap.allows_threads():
            self._wait_for_turn()
            work()
        else:
            self.worker().submit(for_this_line(run))
            _native.add_worker(handle, self.worker().queue)
        return handle

    def _start_worker(self) -> Worker:
        self._worker = Worker()
        self._use_worker(self._worker.queue)
        return self._worker


@contextlib.contextmanager
def _in_range(nvtx: Nvtx, label: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        nvtx.push(label)
        stack.callback(nvtx.pop)
        yield


def replay_of(calls: Sequence[PreparedCall], launch: Step) -> PreparedCall:
    """Return a call that logs and counts the calls in a graph, and takes a step to launch that."""
    # `compare_graphs` stands for the calls of NCCL.
    logged = [
        (plan.header, call.lines[0])
        for call in calls
        for plan in call.plans
        if plan.header and not plan.connection
    ]
    headers, lines = b"".join(header for header, _ in logged), [line for _, line in logged]
    sizes = (nbytes for call in calls for nbytes in call.host_counted)
    counts = [Plan((), operands=(), host_counted_bytes=nbytes) for nbytes in sizes]
    plans = [Plan([launch], header=headers, compares_headers=True, is_replay=True), *counts]
    return PreparedCall(plans, calls[0].arrays, (), "replay", lines=lines)
