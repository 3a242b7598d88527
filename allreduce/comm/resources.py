"""What a rank owns, and the order in which that is set up and freed."""

import dataclasses
import logging
import math
import os
import weakref
from typing import TYPE_CHECKING, Protocol

from allreduce._native import WarmCalls
from allreduce.arrays import Stream
from allreduce.backends.nccl_link import NcclLink, nccl_problem
from allreduce.bootstrap.base import Bootstrap, NetworkBootstrap
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.placement import assign_devices, introduce
from allreduce.bootstrap.waiting import becomes_true
from allreduce.comm.executor import Executor
from allreduce.comm.lifecycle import HURRY_SECONDS, Lifecycle
from allreduce.comm.options import Options
from allreduce.comm.planner import Planner
from allreduce.comm.tuning import agree_on_tuning, find_uncalibrated
from allreduce.devices.base import Device
from allreduce.devices.cpu import Cpu
from allreduce.errors import AllreduceError, SetupError, describe_exception
from allreduce.fault.control_block import ControlBlock, HostClock
from allreduce.fault.flight_recorder import FlightRecorder, NodeFlightRecorder
from allreduce.fault.history import CallRecord
from allreduce.fault.identity import Identity, PipelineId
from allreduce.fault.monitor import Monitor
from allreduce.fault.network_recorder import NetworkFlightRecorder
from allreduce.fault.trace_writer import TraceWriter
from allreduce.fault.watchdog import Watchdog
from allreduce.transport.base import Setting
from allreduce.transport.geometry import (
    DEFAULT_MAX_BLOCKS,
    MAX_BLOCKS,
    cpu_threads,
    resident_blocks,
)
from allreduce.transport.table import OpenTransports

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu

logger = logging.getLogger("allreduce")

# All else is let go of on closing, although the program may hold its pipeline for long.
_KEPT_WHEN_CLOSED = {"rank", "size", "device", "is_open", "warm", "_pid", "_lock", "_shield"}


class Dependent(Protocol):
    """Something above this layer that holds plans, such as a compiled function."""

    def release(self) -> None:
        """Let go of all that is the communicator's, which is closing."""


class RankResources(Lifecycle):
    """The base of `Communicator`: its bootstrap, fault detection, devices, planner and executor."""

    gpu: "Gpu | None"
    executor: Executor

    def __init__(self, bootstrap: Bootstrap, options: Options) -> None:
        """Collective. Raises SetupError on every rank, or on none."""
        super().__init__(bootstrap.uninterrupted)
        self.bootstrap, self.options = bootstrap, options
        self.rank, self.size = bootstrap.rank, bootstrap.size
        self.has_entry_barriers = options.has_entry_barriers
        self.transports = OpenTransports()
        self.dependents: weakref.WeakSet[Dependent] = weakref.WeakSet()
        self.warm = WarmCalls(self._lock, (), is_local=False)  # It declines all, until set-up ends.
        self._nccl: NcclLink | None = None
        self._host_clock: HostClock | None = None
        self._trace: TraceWriter | None = None
        try:
            self._set_up_fault_detection()
            self._set_up_or_release()
        except BaseException:
            bootstrap.close()
            raise
        self.device: int | str = self.gpu.index if self.gpu else "cpu"
        self.warm = WarmCalls(self._lock, [self.executor], is_local=False)

    @property
    def nccl_link(self) -> NcclLink:
        assert self._nccl is not None, "only a job in which every rank has a GPU has NCCL"
        return self._nccl

    def device_for(self, on_gpu: bool) -> Device:
        return self.gpu if on_gpu and self.gpu else self.cpu

    def history(self) -> list[CallRecord]:
        """Return the last calls in this rank's log. This waits for no call."""
        monitor: Monitor | None = getattr(self, "monitor", None)  # Another thread may close it.
        self.require_open()
        assert monitor is not None
        return monitor.control.history()

    def synchronize(self) -> None:
        self.executor.catch_up()
        with self.executor.nvtx_range("synchronize"):
            self.executor.drain()
        self.monitor.check()

    def finish_stream(self, stream: Stream) -> None:
        """Block until a stream is idle, and raise a fault."""
        order = self.executor.order
        self.monitor.wait_for_own_work(lambda: order.is_stream_idle(stream), math.inf)
        self.monitor.check()

    # Set-up.

    def _set_up_fault_detection(self) -> None:
        """The watch for deaths comes before anything slow."""
        bootstrap = self.bootstrap
        self.cpu = bootstrap.all_or_none(Cpu)
        own = self.options.check, bool(self.options.trace), PipelineId.new()
        wish_checks, wish_traces, ids = zip(*bootstrap.gather(own), strict=True)
        checks = any(wish_checks)  # If one rank compares, all take part.
        self._is_traced = any(wish_traces) and not self.options.is_scratch
        processes = introduce(bootstrap, self.options.node_name)
        control = ControlBlock(bootstrap, self.cpu, processes)
        self._identity = Identity.of(bootstrap, processes, PipelineId(*ids[0]))
        control.write_note("identity", self._identity._asdict())
        is_elastic = self.options.generation is not None
        self.monitor = Monitor(control, bootstrap, self.options.is_scratch, is_elastic)
        self._flight_recorder: FlightRecorder = (
            NetworkFlightRecorder(self.monitor, bootstrap)
            if isinstance(bootstrap, NetworkBootstrap) and self.monitor.spans_nodes
            else NodeFlightRecorder(self.monitor, checks)
        )
        self.notices_stalls = self._flight_recorder.notices_stalls
        self.watchdog = Watchdog(self.monitor, self._flight_recorder)
        self.executor = Executor(self.monitor, self._flight_recorder, checks)

    def _set_up_or_release(self) -> None:
        try:
            self._set_up_devices()
        except BaseException as error:
            if not isinstance(error, SetupError):  # Only this rank has it, so peers would wait.
                self.monitor.fail_because(describe_exception(error), "set-up")
                self.monitor.note_raised()
            self._release("could not set up its pipeline")
            if isinstance(error, AllreduceError) and not isinstance(error, SetupError):
                raise SetupError(f"set-up failed: {error}", error.ranks) from error
            raise

    def _set_up_devices(self) -> None:
        bootstrap, options, control = self.bootstrap, self.options, self.monitor.control
        bootstrap.all_or_none(self.watchdog.start)
        bootstrap.monitored_wait = self.monitor.wait
        if self._is_traced:
            bootstrap.all_or_none(self._start_trace)
        nodes = [process.node for process in control.processes]
        self.gpu, self.topology = assign_devices(bootstrap, options.device, nodes)
        bootstrap.all_or_none(lambda: self.executor.load_nvtx(has_gpu=self.gpu is not None))
        threads = cpu_threads(len(os.sched_getaffinity(0)), self.size, options.max_blocks)
        self.transports.open_for_cpu(self._setting(control.address, threads))
        if self.gpu and not self.topology.ranks_without_gpu:
            self._set_up_gpu(self.gpu)
        choice = bootstrap.all_or_none(lambda: options.require_feasible(self.topology, self.rank))
        device = self.gpu.name if self.gpu else "the CPU"
        carrier = choice.transport or f"{choice.path}, since {choice.reason}"
        logger.info("rank %d of %d is on %s, over %s", self.rank, self.size, device, carrier)
        tuning = {} if options.is_scratch else agree_on_tuning(self)
        self.planner = Planner(self, options, tuning)
        may_calibrate = all(bootstrap.gather(options.allows_calibration(self.topology)))
        # The transport that a new pipeline is to measure, if any.
        self.uncalibrated = find_uncalibrated(self.topology, tuning) if may_calibrate else None

    def _set_up_gpu(self, gpu: "Gpu") -> None:
        bootstrap, control = self.bootstrap, self.monitor.control
        all_or_none, sharers = bootstrap.all_or_none, self.topology.ranks_per_gpu
        all_or_none(self._start_host_clock)
        all_or_none(lambda: self.executor.use_gpu(gpu))
        self._pinned_control = all_or_none(
            lambda: gpu.pin(control.memory, control.gpu_visible_bytes)
        )
        if self._is_traced:
            all_or_none(lambda: self._trace_gpu(gpu))
        problems = bootstrap.gather(
            all_or_none(lambda: nccl_problem(self.topology.neighbours_per_gpu))
        )
        problem = next(filter(None, problems), None)
        self.topology = dataclasses.replace(self.topology, nccl_problem=problem)
        # Behind entry barriers, ranks that share a GPU are quickest if they fill it between them.
        usual = MAX_BLOCKS if self.has_entry_barriers and sharers > 1 else DEFAULT_MAX_BLOCKS
        blocks = resident_blocks(gpu.multiprocessors, sharers, self.options.max_blocks or usual)
        setting = self._setting(self._pinned_control.address, blocks)
        groups, generation = self.topology.groups(on_gpu=True), self.options.generation
        self._nccl = NcclLink(
            self.monitor, gpu, setting.control, sharers, setting.max_blocks, groups, generation
        )
        self.watchdog.health_checks.append(self._nccl)
        self.topology = self.transports.open_for_gpu(setting, self.options.transport)
        control.gpu_compares_nccl = self.transports.gpu_workspace is not None

    def _setting(self, control: int, own_blocks: int) -> Setting:
        blocks = min(self.bootstrap.gather(own_blocks))
        processes, pull = self.monitor.control.processes, self.options.pull
        return Setting(
            self.bootstrap, self.topology, self.cpu, self.gpu, control, blocks, processes, pull
        )

    def _start_trace(self) -> None:
        if path := self.options.trace:
            self._trace = TraceWriter(path, self.monitor.control, self._identity)

    def _trace_gpu(self, gpu: "Gpu") -> None:
        if self._trace:
            self.executor.time_gpu_calls(gpu, self._pinned_control.address)

    def _start_host_clock(self) -> None:
        self._host_clock = HostClock(self.monitor.control)

    # The end.

    def is_unused(self) -> bool:
        """Whether it is open, with no call running, and none in a graph that could be replayed."""
        return self._is_own_and_open() and self.executor.is_unused()

    def break_off(self, reason: str) -> None:
        monitor = getattr(self, "monitor", None)
        if monitor and self.is_open:  # Unless that call has closed the pipeline.
            monitor.fail_because(reason)

    def _close(self) -> None:
        if not self.is_open:
            return
        monitor = self.monitor
        try:
            if not monitor.fault():
                self.synchronize()
                self._flight_recorder.close()
                self.bootstrap.is_in_step = True
            if not monitor.was_raised:
                monitor.check()
        except BaseException as error:
            monitor.fail_with(error)
            raise
        finally:
            self._release("closed its pipeline")

    def _leave(self, reason: str, hurry: bool) -> None:
        try:
            if not self.executor.drain(HURRY_SECONDS if hurry else math.inf):
                self.monitor.fail_because(reason)
        except BaseException as error:
            self.monitor.fail_because(describe_exception(error))
        self._release(reason)

    def _release(self, reason: str) -> None:
        """Free everything. The calls must have ended, or the pipeline have failed."""
        self._mark_closed()
        self.warm.close()
        for dependent in list(self.dependents):
            dependent.release()
        try:
            self._stop_and_detach(reason)
        finally:
            for name in vars(self).keys() - _KEPT_WHEN_CLOSED:
                delattr(self, name)

    def _stop_and_detach(self, reason: str) -> None:
        monitor = self.monitor
        self.executor.stop_worker()
        self.watchdog.stop()
        monitor.tell_other_nodes()
        monitor.control.write_note("departure", {"text": reason})
        self._flight_recorder.leave(HURRY_SECONDS)
        if self._end_gpu_work():
            self.transports.detach()
        else:
            # A kernel is still running, or queued behind other work, and will touch this memory.
            self.bootstrap.keep_for_ever(dict(vars(self)))
        if self._host_clock:
            self._host_clock.stop()
        monitor.control.end_calls()
        if self._trace:
            self._trace.close(monitor.fault())
        monitor.control.depart()
        # After a fault in calibration, the program's own pipeline finds out if a peer is stuck.
        if monitor.ends_job() and not (self.bootstrap.in_one_process or self.options.is_scratch):
            if monitor.was_raised:
                exit_policy.abort_job_at_exit()
            else:
                exit_policy.fail_process_at_exit()
        self.bootstrap.close()

    def _end_gpu_work(self) -> bool:
        """Wait a moment for the GPU's calls, close NCCL, and return whether all has ended."""
        nccl, has_failed = self._nccl, self.monitor.fault()
        if nccl and has_failed:
            nccl.close()  # It aborts, without which its kernels would never end.
        try:
            is_idle = becomes_true(self.executor.idleness(), HURRY_SECONDS)
        except AllreduceError as error:
            logger.warning("the GPU cannot be used any more: %s", error)
            is_idle = False
        if nccl and not has_failed:
            nccl.close()
        return is_idle and not (nccl and nccl.may_hold_gpu)
