"""`Communicator`: one rank of a pipeline, and the package's one internal interface to it."""

import contextlib
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from allreduce import arrays
from allreduce._native import Handle, SideStreams
from allreduce.arrays import Array, Buffer, Library, StreamLike
from allreduce.backends.call import CallKey, CollectiveCall
from allreduce.bootstrap.processes import own_pid
from allreduce.comm import foreign, operands
from allreduce.comm.counts import GivenCounts
from allreduce.comm.executor import CallRejectedError, RankCall
from allreduce.comm.lifecycle import PipelineBase
from allreduce.comm.resources import RankResources
from allreduce.comm.stats import Stats, add_up
from allreduce.devices import layout
from allreduce.devices.host_memory import require_memory
from allreduce.dtypes import ITEMSIZES, DTypeLike, dtype_name
from allreduce.errors import AllreduceError, SetupError
from allreduce.fault.signatures import collective_header, empty_header, make_header
from allreduce.interrupts import guarded
from allreduce.tracing_state import refuse_while_tracing
from allreduce.transport.workspace import read_counters

Result = TypeVar("Result")

_BARRIER = make_header("barrier")
_YES, _NO = (make_header("commit", hint=layout.Hint(votes_no=no)) for no in (False, True))


class ArraySpec(NamedTuple):
    """The checked arguments of `empty`."""

    shape: tuple[int, ...]
    dtype: str
    library: Library
    gpu: int | None

    @property
    def nbytes(self) -> int:
        """What is allocated for it, which is never nothing."""
        return max(math.prod(self.shape), 1) * ITEMSIZES[self.dtype]


class Communicator(RankResources):
    """One rank: all that it owns, which its base sets up and frees, and the calls that it can make.

    `Pipeline`, `LocalPipeline`, the PyTorch backend, the compiler and the tools all use a rank
    through this class, and through nothing else. They get it with `of`. The interface is:

    - `rank`, `size` and `device`, and while it is open `options`, `topology`, `bootstrap`, `cpu`,
      `gpu`, `monitor`, `watchdog`, `transports`, `nccl_link`, `planner`, `executor` and
      `uncalibrated`;
    - `warm`, which makes a collective like one before natively, or else declines it;
    - `call` or `attempt`, through which `synchronize`, `finish_stream`, the calls below it and the
      executor's methods are made;
    - `stats`, `close` and `leave`.
    """

    @staticmethod
    def of(pipe: PipelineBase) -> "Communicator":
        """Return a pipeline's rank, or the first of a `LocalPipeline`'s."""
        return Communicator.all_of(pipe)[0]

    @staticmethod
    def all_of(pipe: PipelineBase) -> "Sequence[Communicator]":
        """Return the ranks that a pipeline has in this process."""
        return pipe._communicators

    def stats(self) -> Stats:
        """Add up the counters of the host and of each device. This waits for no call."""
        owned = types.SimpleNamespace(**vars(self))  # Another thread may close it meanwhile.
        self.require_open()
        workspaces, nccl = owned.transports.all_workspaces, owned._nccl
        states = [(each.device, each.states.address) for each in workspaces]
        if nccl and nccl.is_connected:
            states.append((nccl.gpu, nccl.marks.state))
        counters = [guarded(read_counters, *each) for each in states]
        waits = [guarded(each.waited_seconds) for each in workspaces]
        return add_up(
            [owned.executor.host_counters, *counters],
            [owned.monitor.waited_seconds, *waits],
            self.rank,
        )

    def call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        """Run a call alone. One that breaks off leaves the ranks out of step, and so fails them."""
        if own_pid() != self._pid:  # First, since a thread that the child lacks may hold the lock.
            self.require_open()
            self.monitor.require_own_process()
        try:
            return self._run_locked(self._call, method, arguments)
        except CallRejectedError as rejection:
            reason = rejection.reason
        try:
            raise reason
        finally:
            del reason  # Else a cycle through its traceback would keep the arguments alive.

    def attempt(self, method: Callable[..., Result], *arguments: Any) -> Result | None:
        """Do the same, but return None for a fault that an elastic pipeline defers."""
        try:
            return self.call(method, *arguments)
        except AllreduceError as fault:
            if not self.defers(fault):
                raise
        return None

    def defers(self, fault: AllreduceError) -> bool:
        return self.is_open and self.monitor.defers(fault)

    def close(self) -> None:
        monitor = self.monitor if self.is_open else None
        try:
            super().close()
        except AllreduceError as fault:
            if not (monitor and monitor.defers(fault)):
                raise

    # The calls. Each is made through `call`.

    def collective(
        self, key: CallKey, given: Any, stream: StreamLike, counts: GivenCounts = ()
    ) -> Sequence[Array]:
        """Make any collective on some arrays, and return them as a sequence."""
        try:
            members, call = operands.listed(given), operands.checked_call(key, self.size, counts)
            if members:
                bound = self._bind(call, members, stream, counts)
            else:
                operands.require_known(call)
        except Exception as error:
            raise self.executor.reject(error) from None
        if members:
            self.executor.run(bound)
            foreign.release([bound])
            self._remember(key, members, bound, counts)
        else:
            self.executor.barrier(collective_header(call.collective, op=call.op))
        return members

    def start(
        self,
        key: CallKey,
        given: Sequence[Array],
        stream: StreamLike,
        streams: SideStreams | None = None,
        then: Callable[[], None] | None = None,
        counts: GivenCounts = (),
    ) -> Handle:
        """Begin a call that runs beside the caller's work. Its handle returns the first array.

        On a GPU it runs on `streams`, or on the rank's own. On the CPU, `then` follows it.
        """
        try:
            bound = self._bind(operands.checked_call(key, self.size, counts), given, stream, counts)
        except Exception as error:
            raise self.executor.reject(error) from None
        result = next(array for array in given if array is not None)
        if bound.prepared.gpu is None:
            handle = self.executor.start_on_cpu(bound, result, then)
        else:
            handle = self.executor.start_on_gpu(bound, result, streams)
        self._remember(key, given, bound, counts)
        return foreign.releasing(handle, [bound], self.monitor)

    def start_barrier(self) -> Handle:
        return self.executor.start_barrier(_BARRIER)

    def start_after_calls(self, then: Callable[[], object]) -> Handle:
        return self.executor.start_after_calls(then)

    def log_fallback(self) -> None:
        """Log a call that another library makes in our stead."""
        self.executor.log_fallback()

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
        return self._wrap(spec, self._uninterrupted(lambda: self._allocate(spec)))

    def empty_alone(self, shape: Any, dtype: DTypeLike, like: Array | None) -> Array:
        """Return ordinary memory in place of `empty`. This is no call, and involves no peer."""
        self.require_open()
        spec = self.check_empty(shape, dtype, like, on_own_gpu=False)
        if spec.gpu is None:
            require_memory(spec.nbytes, 1)
        return self._wrap(spec, self._uninterrupted(lambda: self._allocate_unshared(spec)))

    def check_empty(
        self, shape: Any, dtype: DTypeLike, like: Array | None, on_own_gpu: bool
    ) -> ArraySpec:
        """Check the arguments of `empty`. With `on_own_gpu`, `like` may be on any GPU."""
        extents, name = operands.checked_shape(shape), dtype_name(dtype)
        own_gpu = self.gpu.index if self.gpu else None
        if like is None:
            return ArraySpec(extents, name, arrays.CUPY if self.gpu else arrays.NUMPY, own_gpu)
        library, gpu = arrays.locate(foreign.readable(like, self.gpu))
        if on_own_gpu and gpu is not None and self.gpu:
            gpu = own_gpu
        self.planner.require_device(gpu)
        return ArraySpec(extents, name, library, gpu)

    def barrier(self) -> None:
        with self.executor.nvtx_range("barrier"):
            self.synchronize()
            self.executor.barrier(_BARRIER)

    def vote(self, is_yes: bool) -> bool:
        """Make the barrier of a commit, and return whether every rank has said yes."""
        with self.executor.nvtx_range("commit"):
            self.synchronize()
            is_unanimous = self.executor.barrier(_YES if is_yes else _NO).is_alike
        self.monitor.check()  # A rank that has been given up finds the others' votes too.
        return is_yes and is_unanimous

    def _call(self, method: Callable[..., Result], arguments: Sequence[Any]) -> Result:
        refuse_while_tracing()
        self.require_open()
        self.monitor.check()
        # On a line of its own, Python 3.11 puts a `try` outside the handlers around it.
        try: return method(*arguments)  # noqa: E701  # fmt: skip
        except CallRejectedError:
            raise
        except BaseException as error:
            self.monitor.fail_with(error)
            raise

    def _bind(
        self, call: CollectiveCall, given: Sequence[Any], stream: StreamLike, counts: GivenCounts
    ) -> RankCall:
        call = operands.with_feedback(call, given)
        members = operands.without_absent(call, given, self.rank)
        members, stream = foreign.adopt(members, stream, self.gpu)
        prepared, addresses, library, _, exchange = self.planner.bind(call, members, counts)
        current, chosen = arrays.streams_for(library, prepared.gpu, stream)
        if chosen not in (0, current) and self.gpu:
            self.gpu.require_own(chosen)
        bound = RankCall(
            self.executor,
            prepared,
            addresses,
            chosen,
            members,
            chosen != current,
            exchange=exchange,
        )
        return foreign.acquire(bound)

    def _remember(
        self, key: CallKey, given: Sequence[Any], made: RankCall, counts: GivenCounts
    ) -> None:
        if not made.prepared.is_provisional:
            self.warm.remember(key, given, [made], counts)

    def _wrap(self, spec: ArraySpec, buffer: Buffer) -> Array:
        # PyTorch may select the array's GPU, and a context undoes that.
        with self.gpu.context if self.gpu else contextlib.nullcontext():
            return spec.library.wrap(buffer, spec.shape, spec.dtype)

    def _allocate(self, spec: ArraySpec) -> Buffer:
        on_gpu, all_or_none = spec.gpu is not None, self.bootstrap.all_or_none
        self.synchronize()
        self.executor.barrier(empty_header(math.prod(spec.shape), spec.dtype, on_gpu))
        try:
            if not on_gpu:
                all_or_none(lambda: require_memory(spec.nbytes, len(self.monitor.control.ranks)))
            if heap := self.transports.heap_for(on_gpu):
                return heap.allocate(spec.nbytes)
            # Where our kernels cannot run, peers have no use for the memory.
            return all_or_none(lambda: self._allocate_unshared(spec))
        except SetupError as error:
            raise CallRejectedError(error) from None  # On every rank, so they are still in step.

    def _allocate_unshared(self, spec: ArraySpec) -> Buffer:
        memory = self.device_for(spec.gpu is not None).allocate(spec.nbytes)
        memory.stop_exporting()
        return Buffer(memory.address, spec.nbytes, spec.gpu, memory)
