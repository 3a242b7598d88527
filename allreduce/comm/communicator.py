"""`Communicator`: one rank of a pipeline, and the package's one internal interface to it."""

import contextlib
import ctypes
import dataclasses
import functools
import logging
import math
import os
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol, TypeVar

from allreduce import arrays
from allreduce.arrays import Array, Buffer, Library, Stream, StreamLike, library_of
from allreduce.backends.call import CollectiveCall
from allreduce.backends.nccl_link import NcclLink, nccl_problem
from allreduce.bootstrap.base import Bootstrap, NetworkBootstrap
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.placement import assign_devices, introduce
from allreduce.bootstrap.waiting import becomes_true
from allreduce.comm import operands
from allreduce.comm.executor import CallRejectedError, Executor
from allreduce.comm.handles import CpuHandle, GpuHandle, Handle
from allreduce.comm.lifecycle import HURRY_SECONDS, Lifecycle, PipelineBase
from allreduce.comm.options import Options
from allreduce.comm.planner import CallKey, Planner
from allreduce.comm.stats import Stats, add_up
from allreduce.comm.tuning import agree_on_tuning
from allreduce.devices.base import Device
from allreduce.devices.cpu import Cpu
from allreduce.devices.host_memory import require_memory
from allreduce.dtypes import ITEMSIZES, DTypeLike, dtype_name
from allreduce.errors import AllreduceError, SetupError, describe_exception
from allreduce.fault.control_block import ControlBlock, HostClock
from allreduce.fault.flight_recorder import (
    FlightRecorder,
    NetworkFlightRecorder,
    NodeFlightRecorder,
)
from allreduce.fault.monitor import Monitor
from allreduce.fault.signatures import collective_header, empty_header, make_header
from allreduce.fault.watchdog import Watchdog
from allreduce.interrupts import guarded, state
from allreduce.tracing_state import refuse_while_tracing, thread
from allreduce.transport.base import Setting
from allreduce.transport.geometry import (
    DEFAULT_MAX_BLOCKS,
    MAX_BLOCKS,
    cpu_threads,
    resident_blocks,
)
from allreduce.transport.table import OpenTransports
from allreduce.transport.workspace import read_counters

if TYPE_CHECKING:
    from allreduce.devices.cuda import Gpu

logger = logging.getLogger("allreduce")

Result = TypeVar("Result")

_BARRIER = make_header("barrier")
# All else is let go of on closing, although the program may hold its pipeline for long.
_KEPT_WHEN_CLOSED = {"rank", "size", "device", "is_open", "_pid", "_lock", "_uninterrupted"}


class Dependent(Protocol):
    """Something above this layer that holds plans, such as a compiled function."""

    def release(self) -> None:
        """Let go of all that is the communicator's, which is closing."""


class ArraySpec(NamedTuple):
    """The checked arguments of `empty`."""

    shape: tuple[int, ...]
    dtype: str
    library: Library
    gpu: int | None


class Communicator(Lifecycle):
    """One rank: all that it owns, and the calls that it can make.

    `Pipeline`, `LocalPipeline`, the PyTorch backend, the compiler and the tools all use a rank
    through this class, and through nothing else. They get it with `of`. The interface is:

    - `rank`, `size` and `device`, and while it is open `options`, `topology`, `bootstrap`, `cpu`,
      `gpu`, `monitor`, `watchdog`, `transports`, `nccl_link`, `planner` and `executor`;
    - `call`, through which each of the calls below it, and each method of the executor, is made;
    - `stats`, `close` and `leave`.
    """

    def __init__(self, bootstrap: Bootstrap, options: Options) -> None:
        """Collective. Raises SetupError on every rank, or on none."""
        super().__init__(bootstrap.uninterrupted)
        self.bootstrap, self.options = bootstrap, options
        self.rank, self.size = bootstrap.rank, bootstrap.size
        self.has_entry_barriers = options.has_entry_barriers
        self.transports = OpenTransports()
        self.dependents: weakref.WeakSet[Dependent] = weakref.WeakSet()
        self._nccl: NcclLink | None = None
        self._host_clock: HostClock | None = None
        try:
            self._set_up_fault_detection()
            self._set_up_or_release()
        except BaseException:
            bootstrap.close()
            raise
        self.device: int | str = self.gpu.index if self.gpu else "cpu"
        _open.add(self)

    @staticmethod
    def of(pipe: PipelineBase) -> "Communicator":
        """Return a pipeline's rank, or the first of a `LocalPipeline`'s."""
        return Communicator.all_of(pipe)[0]

    @staticmethod
    def all_of(pipe: PipelineBase) -> "Sequence[Communicator]":
        """Return the ranks that a pipeline has in this process."""
        return pipe._communicators

    @property
    def nccl_link(self) -> NcclLink:
        assert self._nccl is not None, "only a job in which every rank has a GPU has NCCL"
        return self._nccl

    def device_for(self, on_gpu: bool) -> Device:
        return self.gpu if on_gpu and self.gpu else self.cpu

    def stats(self) -> Stats:
        """Add up the counters of the host and of each device. This waits for no call."""
        owned = types.SimpleNamespace(**vars(self))  # Another thread may close it meanwhile.
        self.require_open()
        host, waited, nccl = owned.executor.host_counters, owned.monitor.waited_seconds, owned._nccl
        states = [
            (each.device, each.states.address) for each in owned.transports.workspaces.values()
        ]
        if nccl and nccl.is_connected:
            states.append((nccl.gpu, nccl.marks.state))
        return add_up(
            [host, *(guarded(read_counters, *each) for each in states)], waited, self.rank
        )

    def call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        """Run a call alone. One that breaks off leaves the ranks out of step, and so fails them.

        `_run_locked` is written out here, since its frames would add a tenth to a small call.
        """
        lock, depth = self._lock, len(state.undos)
        if lock._is_owned():
            self._require_no_call()
        try:
            with lock:
                if not self.is_open or self._abort_word.value or thread.tracer:
                    refuse_while_tracing()
                    self.require_open()
                    self.monitor.check()
                # On a line of its own, Python 3.11 puts a `try` outside the handlers around it.
                try: return method(*arguments)  # noqa: E701  # fmt: skip
                except CallRejectedError as rejection:
                    reason = rejection.reason
                except BaseException as error:
                    self.monitor.fail_with(error)
                    raise
        except BaseException:
            self._recover(depth)
            raise
        try:
            raise reason
        finally:
            del reason  # Else a cycle through its traceback would keep the arguments alive.

    # The calls. Each is made through `call`.

    def allreduce(self, x: Array, call: CallKey, stream: StreamLike) -> None:
        """Make a call as `collective` does, with the fewest steps: most calls are these."""
        try:
            library = library_of(x)
            address, meta = library.inspect(x)
            prepared = self.planner.prepare(call, (meta,))
            if stream is None:
                gpu = prepared.gpu
                current = chosen = 0 if gpu is None else library.current_stream(gpu)
            else:
                current, chosen = self._streams_for(library, prepared.gpu, stream)
        except Exception as error:
            raise self.executor.reject(error) from None
        self.executor.run(prepared, (address,), chosen)
        if chosen != current:
            self.executor.keep_alive(prepared, (x,), chosen)

    def collective(self, call: CollectiveCall, given: Any, stream: StreamLike) -> Sequence[Array]:
        """Make any collective on some arrays, and return them as a sequence."""
        try:
            members, call = operands.listed(given), self._with_checked_root(call)
            if members:
                prepared, addresses, library = self.planner.bind(call, members)
                current, chosen = self._streams_for(library, prepared.gpu, stream)
            else:
                operands.require_known(call)
        except Exception as error:
            raise self.executor.reject(error) from None
        if not members:
            self.executor.barrier(collective_header(call.collective, op=call.op))
            return members
        self.executor.run(prepared, addresses, chosen)
        if chosen != current:
            self.executor.keep_alive(prepared, members, chosen)
        return members

    def allreduce_rmsnorm(self, arguments: Sequence[Any], stream: StreamLike) -> None:
        try:
            call, members = operands.norm_call(*arguments)
        except Exception as error:
            raise self.executor.reject(error) from None
        self.collective(call, members, stream)

    def start(
        self,
        call: CollectiveCall,
        given: Sequence[Array],
        stream: StreamLike,
        then: Callable[[], None] | None = None,
    ) -> Handle:
        """Begin a call that runs beside the caller's work. On the CPU, `then` follows it there."""
        executor = self.executor
        try:
            prepared, addresses, library = self.planner.bind(self._with_checked_root(call), given)
            _, chosen = self._streams_for(library, prepared.gpu, stream)
        except Exception as error:
            raise executor.reject(error) from None
        if prepared.gpu is None:
            future = executor.start_on_cpu(prepared, addresses, given, then)
            return CpuHandle(given[0], future, self.monitor)
        side = executor.start_on_gpu(prepared, addresses, chosen)
        current_stream = functools.partial(library.current_stream, prepared.gpu)
        handle = GpuHandle(given[0], current_stream, executor.side_stream, side, self.monitor)
        executor.keep_alive(prepared, given, side)
        return handle

    def start_barrier(self) -> Handle:
        return CpuHandle(None, self.executor.start_barrier(_BARRIER), self.monitor)

    def log_fallback(self, collective: str) -> None:
        """Log a call that another library makes in our stead."""
        self.executor.log_fallback(collective)

    def reject(self, reason: Exception) -> NoReturn:
        """Log and raise an argument error that a layer above has found."""
        raise self.executor.reject(reason)

    def note_argument_error(self, reason: Exception) -> None:
        """Log one that the layer above will raise itself."""
        self.executor.reject(reason)

    def empty(
        self, shape: Any, dtype: DTypeLike, like: Array | None, on_own_gpu: bool = False
    ) -> Array:
        try:
            spec = self.check_empty(shape, dtype, like, on_own_gpu)
        except Exception as error:
            raise self.executor.reject(error) from None
        buffer = self._uninterrupted(lambda: self._allocate(spec))
        # PyTorch may select the array's GPU, and a context undoes that.
        with self.gpu.context if self.gpu else contextlib.nullcontext():
            return spec.library.wrap(buffer, spec.shape, spec.dtype)

    def check_empty(
        self, shape: Any, dtype: DTypeLike, like: Array | None, on_own_gpu: bool
    ) -> ArraySpec:
        """Check the arguments of `empty`. With `on_own_gpu`, `like` may be on any GPU."""
        extents, name = operands.checked_shape(shape), dtype_name(dtype)
        own_gpu = self.gpu.index if self.gpu else None
        if like is None:
            return ArraySpec(extents, name, arrays.CUPY if self.gpu else arrays.NUMPY, own_gpu)
        library, gpu = arrays.locate(like)
        if on_own_gpu and gpu is not None and self.gpu:
            gpu = own_gpu
        self.planner.require_device(gpu)
        return ArraySpec(extents, name, library, gpu)

    def synchronize(self) -> None:
        self.executor.catch_up()
        with self.executor.nvtx.range("synchronize"):
            self.executor.drain()
        self.monitor.check()

    def barrier(self) -> None:
        with self.executor.nvtx.range("barrier"):
            self.synchronize()
            self.executor.barrier(_BARRIER)

    def finish_stream(self, stream: Stream) -> None:
        """Block until a stream is idle, and raise a fault."""
        order = self.executor.order
        with order.context.aside():
            self.monitor.wait_for_own_work(lambda: order.is_stream_idle(stream), math.inf)
        self.monitor.check()

    def _with_checked_root(self, call: CollectiveCall) -> CollectiveCall:
        root = operands.checked_root(call.root, self.size)
        return call if root is call.root else call._replace(root=root)

    def _streams_for(
        self, library: Library, gpu: int | None, stream: StreamLike
    ) -> tuple[Stream, Stream]:
        current, chosen = arrays.streams_for(library, gpu, stream)
        if stream is not None and chosen and self.gpu:
            self.gpu.require_own(chosen)
        return current, chosen

    def _allocate(self, spec: ArraySpec) -> Buffer:
        count, on_gpu = math.prod(spec.shape), spec.gpu is not None
        nbytes, all_or_none = max(count, 1) * ITEMSIZES[spec.dtype], self.bootstrap.all_or_none
        self.synchronize()
        self.executor.barrier(empty_header(count, spec.dtype, on_gpu))
        try:
            if not on_gpu:
                all_or_none(lambda: require_memory(nbytes, len(self.monitor.control.ranks)))
            if heap := self.transports.heap_for(on_gpu):
                return heap.allocate(nbytes)
            # Where our kernels cannot run, peers have no use for the memory.
            memory = all_or_none(lambda: self.device_for(on_gpu).allocate(nbytes))
        except SetupError as error:
            raise CallRejectedError(error) from None  # On every rank, so they are still in step.
        memory.stop_exporting()
        return Buffer(memory.address, nbytes, spec.gpu, memory)

    # Set-up.

    def _set_up_fault_detection(self) -> None:
        """The watch for deaths comes before anything slow."""
        bootstrap = self.bootstrap
        self.cpu = bootstrap.all_or_none(Cpu)
        checks = any(bootstrap.gather(self.options.check))  # If one rank compares, all take part.
        self.monitor = Monitor(ControlBlock(bootstrap, self.cpu, introduce(bootstrap)), bootstrap)
        self._abort_word = self.monitor.control.abort_word
        self._flight_recorder: FlightRecorder = (
            NetworkFlightRecorder(self.monitor, bootstrap)
            if isinstance(bootstrap, NetworkBootstrap) and self.monitor.spans_nodes
            else NodeFlightRecorder(self.monitor, checks)
        )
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
        bootstrap.wait = self.monitor.wait
        nodes = [process.node for process in control.processes]
        self.gpu, self.topology = assign_devices(bootstrap, options.device, nodes)
        bootstrap.all_or_none(lambda: self.executor.nvtx.load(has_gpu=self.gpu is not None))
        threads = cpu_threads(len(os.sched_getaffinity(0)), self.size, options.max_blocks)
        self.transports.open_for_cpu(self._setting(control.address, threads))
        if self.gpu and not self.topology.ranks_without_gpu:
            self._set_up_gpu(self.gpu)
        choice = bootstrap.all_or_none(lambda: options.require_feasible(self.topology, self.rank))
        device = self.gpu.name if self.gpu else "the CPU"
        carrier = choice.transport or f"{choice.path}, since {choice.reason}"
        logger.info("rank %d of %d is on %s, over %s", self.rank, self.size, device, carrier)
        self.planner = Planner(self, options, agree_on_tuning(self))

    def _set_up_gpu(self, gpu: "Gpu") -> None:
        bootstrap, control = self.bootstrap, self.monitor.control
        all_or_none, sharers = bootstrap.all_or_none, self.topology.ranks_per_gpu
        all_or_none(self._start_host_clock)
        all_or_none(lambda: self.executor.use_gpu(gpu))
        self._pinned_control = all_or_none(
            lambda: gpu.pin(control.memory, control.gpu_visible_bytes)
        )
        problems = bootstrap.gather(
            all_or_none(lambda: nccl_problem(self.topology.neighbours_per_gpu))
        )
        problem = next(filter(None, problems), None)
        self.topology = dataclasses.replace(self.topology, nccl_problem=problem)
        # Behind entry barriers, ranks that share a GPU are quickest if they fill it between them.
        usual = MAX_BLOCKS if self.has_entry_barriers and sharers > 1 else DEFAULT_MAX_BLOCKS
        blocks = resident_blocks(gpu.multiprocessors, sharers, self.options.max_blocks or usual)
        setting = self._setting(self._pinned_control.address, blocks)
        self._nccl = NcclLink(self.monitor, gpu, setting.control, sharers, setting.max_blocks)
        self.watchdog.health_checks.append(self._nccl)
        self.topology = self.transports.open_for_gpu(setting, self.options.transport)

    def _setting(self, control: int, own_blocks: int) -> Setting:
        blocks = min(self.bootstrap.gather(own_blocks))
        return Setting(self.bootstrap, self.topology, self.cpu, self.gpu, control, blocks)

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
        _open.discard(self)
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
        self._flight_recorder.leave(HURRY_SECONDS)
        if self._end_gpu_work():
            self.transports.detach()
            self.executor.free_events()
        else:
            # A kernel is still running, or queued behind other work, and will touch this memory.
            self.bootstrap.keep_for_ever(dict(vars(self)))
        if self._host_clock:
            self._host_clock.stop()
        monitor.control.depart(reason)
        if monitor.ends_job() and not self.bootstrap.in_one_process:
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


def _disown_in_child() -> None:
    """Send every call of a forked child to the checks, at no cost to other calls."""
    for communicator in _open:
        communicator._lock, communicator._abort_word = threading.RLock(), ctypes.c_uint32(1)


_open: weakref.WeakSet[Communicator] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_in_child)
