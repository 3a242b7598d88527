"""All that one rank of a pipeline owns: how it is set up with its peers, and taken down."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from allreduce.arrays import Buffer
from allreduce.backends.copy_engine import CopyEngines
from allreduce.backends.mpi import MpiBuffers
from allreduce.backends.nccl_link import NcclLink, nccl_problem
from allreduce.backends.select import GPU_TRANSPORTS, Request, choose_path
from allreduce.backends.tuning import Tuning
from allreduce.bootstrap.base import Bootstrap, NetworkBootstrap
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.placement import assign_devices, introduce
from allreduce.bootstrap.waiting import DaemonTask, Future, Worker, becomes_true
from allreduce.comm.options import Options
from allreduce.comm.transports import Transports
from allreduce.comm.tuning_file import agree_on_tuning
from allreduce.devices import layout
from allreduce.devices.base import Device
from allreduce.devices.cpu import Cpu
from allreduce.devices.host_memory import require_memory
from allreduce.devices.nvtx import NvtxRanges
from allreduce.errors import AllreduceError, SetupError, describe_exception, in_one_line
from allreduce.fault.control_block import ControlBlock, HostClock
from allreduce.fault.flight_recorder import (
    FlightRecorder,
    NetworkFlightRecorder,
    NodeFlightRecorder,
)
from allreduce.fault.monitor import Monitor
from allreduce.fault.watchdog import Watchdog
from allreduce.interrupts import uninterrupted
from allreduce.transport.geometry import DEFAULT_MAX_BLOCKS, MAX_BLOCKS, resident_blocks
from allreduce.transport.workspace import read_counters

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu
    from allreduce.devices.streams import SideStreams, StreamOrder

logger = logging.getLogger("allreduce")

# How long a rank that is failing or leaving waits for anything.
HURRY_SECONDS = 1.0


class CallRejectedError(Exception):
    """Carries an error that left the pipeline usable, past the handler that would fail it."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


class Rank:
    def __init__(self, bootstrap: Bootstrap, options: Options) -> None:
        """Collective. Raises SetupError on every rank, or on none."""
        self.bootstrap = bootstrap
        self.options = options
        self.cpu = bootstrap.all_or_none(Cpu)
        self.tuning: Tuning = {}
        self.host_counters = layout.Counters()
        # If one rank compares on the host, all must take part.
        self.check = any(bootstrap.gather(options.check))

        # The watch for deaths begins before anything slow does.
        processes = introduce(bootstrap)
        self.monitor = Monitor(ControlBlock(bootstrap, self.cpu, processes), bootstrap)
        self.flight_recorder: FlightRecorder = (
            NetworkFlightRecorder(self.monitor, bootstrap)
            if isinstance(bootstrap, NetworkBootstrap) and self.monitor.spans_nodes
            else NodeFlightRecorder(self.monitor, self.check)
        )
        self._worker: Worker | None = None
        self.background: Future | None = None  # The last call given to the worker.
        self.transports = Transports(bootstrap, self.cpu)
        self._streams: StreamOrder | None = None
        self._nccl: NcclLink | None = None
        self._host_clock: HostClock | None = None
        self.watchdog = Watchdog(self.monitor, self.flight_recorder)
        try:
            bootstrap.all_or_none(self.watchdog.start)
            bootstrap.wait = self.monitor.wait
            self.gpu, self.topology = assign_devices(
                bootstrap, options.device, [each.node for each in processes]
            )
            self.nvtx = bootstrap.all_or_none(lambda: NvtxRanges(self.gpu is not None))
            self.transports.open_shared(
                self.topology, options.max_blocks, self.monitor.control.address
            )
            if self.gpu and not self.topology.ranks_without_gpu:
                self._set_up_gpu(self.gpu)
            bootstrap.all_or_none(self._require_named_options)
            self.tuning = agree_on_tuning(self)
        except BaseException as error:
            if not isinstance(error, SetupError):  # Only this rank has it, so peers would wait.
                self.fail_because(describe_exception(error), "set-up")
                self.monitor.note_raised()
            self.release("could not set up its pipeline")
            if isinstance(error, AllreduceError) and not isinstance(error, SetupError):
                raise SetupError(f"set-up failed: {error}", error.ranks) from error
            raise

    @property
    def streams(self) -> "StreamOrder":
        assert self._streams is not None, "only a job in which every rank has a GPU has streams"
        return self._streams

    @property
    def nccl_link(self) -> NcclLink:
        assert self._nccl is not None, "only a job in which every rank has a GPU has NCCL"
        return self._nccl

    @functools.cached_property
    def mpi_buffers(self) -> MpiBuffers:
        return uninterrupted(MpiBuffers, self.cpu, self.gpu, self.bootstrap.size)

    @functools.cached_property
    def copy_engines(self) -> CopyEngines:
        workspace = self.transports.workspaces["pinned"]
        streams = self._side_streams(workspace.geometry.copy_lanes)
        return uninterrupted(CopyEngines, workspace, streams)

    @functools.cached_property
    def own_stream(self) -> "SideStreams":
        """For the calls that do not run on the caller's."""
        return self._side_streams(1)

    def run_in_background(self, call: Callable[[], None]) -> Future:
        self.background = (self._worker or uninterrupted(self._start_worker)).submit(call)
        return self.background

    def allocate(self, nbytes: int, on_gpu: bool) -> Buffer:
        """Collective. Where our kernels cannot run, peers have no use for the memory."""
        if not on_gpu:
            self.bootstrap.all_or_none(
                lambda: require_memory(nbytes, len(self.monitor.control.ranks))
            )
        if heap := self.transports.heaps.get("peer" if on_gpu else "shared"):
            return heap.allocate(nbytes)
        device: Device = self.gpu if on_gpu and self.gpu else self.cpu
        memory = self.bootstrap.all_or_none(lambda: device.allocate(nbytes))
        memory.stop_exporting()
        return Buffer(memory.address, nbytes, device.gpu, memory)

    def drain(self, seconds: float = math.inf) -> bool:
        """Wait for queued calls to end, or for a fault. Each of them has its own deadline."""
        is_idle, background = self._idleness(), self.background
        if background and not background.wait(seconds):
            return False
        return self.monitor.wait_for_own_work(is_idle, seconds)

    def is_unused(self) -> bool:
        streams = self._streams
        if self.background and not self.background.is_done:
            return False
        return streams is None or (not streams.has_captured and streams.is_idle())

    def drain_gpu(self) -> None:
        """The same for a call in the background, which must not wait for itself."""
        self.monitor.wait_for_own_work(self._idleness(), math.inf)

    def finish_stream(self, stream: int) -> None:
        streams = self.streams
        self.monitor.wait_for_own_work(lambda: streams.is_stream_idle(stream), math.inf)
        self.monitor.check()

    def all_counters(self) -> list[Any]:
        """Return the host's, and each that a device keeps."""
        workspaces = self.transports.workspaces.values()
        found = [read_counters(each.device, each.states.address) for each in workspaces]
        if self._nccl and self._nccl.is_connected:
            found.append(self._nccl.marks.counters())
        return [self.host_counters, *found]

    def give_up_nccl(self, error: SetupError) -> None:
        """All ranks do in the same call, and `auto` then chooses as on a machine without NCCL."""
        self.topology = dataclasses.replace(self.topology, nccl_problem=in_one_line(error))
        if self.bootstrap.rank == 0:
            logger.warning("%s; falling back", self.topology.nccl_problem)

    def reject(self, reason: Exception) -> CallRejectedError:
        """Let peers know that a call had bad arguments, and return what to raise."""
        self.flight_recorder.refuse(reason)
        return CallRejectedError(reason)

    def fail_because(self, reason: str, activity: str | None = None) -> None:
        """Fail the pipeline for a reason of this rank's own, such as "raised KeyError"."""
        self.monitor.declare(
            self.monitor.diagnosis.breakdown(self.bootstrap.rank, reason, activity)
        )

    def fail_with(self, error: BaseException) -> None:
        """Fail the pipeline because `error` broke off a call. Raises a fault that caused it."""
        if isinstance(error, AllreduceError):
            self.monitor.declare(error)
        elif isinstance(error, RuntimeError):
            # A peer's death may first show as an error of MPI or NCCL, and explains it better.
            self.monitor.look_for_deaths()
            if (fault := self.monitor.fault()) and fault.ranks != [self.bootstrap.rank]:
                self.monitor.check()
        self.fail_because(describe_exception(error))
        self.monitor.note_raised()

    def release(self, reason: str) -> None:
        """Free everything. The calls must have ended, or the pipeline have failed."""
        if self._worker:
            self._worker.stop()
        self.watchdog.stop()
        self.monitor.tell_other_nodes()
        self.flight_recorder.leave(HURRY_SECONDS)
        if self._end_gpu_work():
            self._detach()
        else:
            # A kernel is still running, or queued behind other work, and will touch this memory.
            self.bootstrap.keep_for_ever(dict(vars(self)))
        if self._host_clock:
            self._host_clock.stop()
        self.monitor.control.depart(reason)
        if self.monitor.ends_job() and not self.bootstrap.in_one_process:
            end = (
                exit_policy.abort_job_at_exit
                if self.monitor.was_raised
                else exit_policy.fail_process_at_exit
            )
            end()
        self.bootstrap.close()

    def _start_worker(self) -> Worker:
        self._worker = Worker()
        return self._worker

    def _start_host_clock(self) -> None:
        self._host_clock = HostClock(self.monitor.control)

    def _end_gpu_work(self) -> bool:
        """Return whether it has ended."""
        nccl, has_failed = self._nccl, self.monitor.fault()
        if nccl and has_failed:
            nccl.close()  # It aborts, without which its kernels would never end.
        try:
            is_idle = becomes_true(self._idleness(), HURRY_SECONDS)
        except AllreduceError as error:
            logger.warning("the GPU cannot be used any more: %s", error)
            is_idle = False
        if nccl and not has_failed:
            nccl.close()
        return is_idle and not (nccl and nccl.may_hold_gpu)

    def _detach(self) -> None:
        self.transports.detach()
        if self._streams:
            self._streams.close()

    def _idleness(self) -> Callable[[], bool]:
        """Return a test of whether the calls queued so far have ended."""
        streams = self._streams
        if streams is None:
            return lambda: True
        if not streams.has_captured:
            return streams.is_idle
        try:
            daemon_task = DaemonTask(streams.finish_replays)
        except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread at exit.
            streams.finish_replays()
            return streams.is_idle
        return lambda: daemon_task.is_done() and daemon_task.result() is None and streams.is_idle()

    def _set_up_gpu(self, gpu: "Gpu") -> None:
        from allreduce.devices.streams import StreamOrder

        bootstrap, control, topology = self.bootstrap, self.monitor.control, self.topology
        bootstrap.all_or_none(self._start_host_clock)
        self._streams = bootstrap.all_or_none(lambda: StreamOrder(gpu.context, control.own_log))
        self._pinned_control = bootstrap.all_or_none(
            lambda: gpu.pin(control.memory, control.gpu_visible_bytes)
        )
        address, sharers = self._pinned_control.address, topology.ranks_per_gpu
        problems = bootstrap.gather(
            bootstrap.all_or_none(lambda: nccl_problem(topology.neighbours_per_gpu))
        )
        topology = dataclasses.replace(topology, nccl_problem=next(filter(None, problems), None))
        # Behind gates, ranks that share a GPU are quickest if they fill it between them.
        usual = (
            MAX_BLOCKS if self.options.has_entry_barriers and sharers > 1 else DEFAULT_MAX_BLOCKS
        )
        own_blocks = resident_blocks(gpu.multiprocessors, sharers, self.options.max_blocks or usual)
        blocks = min(bootstrap.gather(own_blocks))
        self._nccl = NcclLink(bootstrap, self.monitor, gpu, address, sharers, blocks)
        self.watchdog.health_checks.append(self._nccl)
        asked = self.options.transport
        self.topology = self.transports.open_for_gpu(topology, gpu, asked, blocks, address)

    def _side_streams(self, count: int) -> "SideStreams":
        from allreduce.devices.streams import SideStreams

        assert self.gpu is not None
        return SideStreams(self.gpu.context, count)

    def _require_named_options(self) -> None:
        """A default path or transport that cannot run is an error now, not at the first call."""
        path, transport = self.options.path, self.options.transport
        needs_gpu = path == "nccl" or transport in GPU_TRANSPORTS
        if needs_gpu and self.gpu is None:
            named = "path 'nccl'" if path == "nccl" else f"transport '{transport}'"
            is_given = (path, transport) == (self.options.cpu_path, self.options.cpu_transport)
            variable = "ALLREDUCE_PATH" if path == "nccl" else "ALLREDUCE_TRANSPORT"
            source = "" if is_given else f" ({variable} asks for it)"
            raise SetupError(f"{named} needs a GPU, and this pipeline is on the CPU{source}")
        on_gpu = needs_gpu or (transport == "auto" and not self.topology.ranks_without_gpu)
        choice = choose_path(Request(0, "float32", on_gpu, "sum", path, transport), self.topology)
        device = self.gpu.name if self.gpu else "the CPU"
        way = choice.transport or f"{choice.path}, since {choice.reason}"
        logger.info(
            "rank %d of %d is on %s, over %s", self.bootstrap.rank, self.bootstrap.size, device, way
        )
