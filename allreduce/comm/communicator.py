"""One rank's calls: one at a time, refused or failed as a whole, and closed in the end."""

import contextlib
import ctypes
import functools
import math
import operator
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

from allreduce import arrays
from allreduce.arrays import Buffer, Library
from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.comm.call_lock import CallLock
from allreduce.comm.handles import CpuHandle, GpuHandle, Handle
from allreduce.comm.operands import CollectiveCall, checked_root, listed, norm_call
from allreduce.comm.options import Options
from allreduce.comm.planner import Planner, Prepared
from allreduce.comm.rank import HURRY_SECONDS, CallRejectedError, Rank
from allreduce.comm.submit import Submit
from allreduce.dtypes import ITEMSIZES, dtype_name
from allreduce.errors import SetupError, describe_exception
from allreduce.fault.signatures import FALLBACK_COLLECTIVES, make_header
from allreduce.interrupts import state
from allreduce.tracing_state import refuse_while_tracing, thread

Result = TypeVar("Result")

_MAX_AXES = 64  # NumPy's limit, and CuPy's.
_KEPT = {"rank", "size", "device", "is_open", "_pid", "_lock", "_uninterrupted"}
_BARRIER = make_header("barrier")


class Dependent(Protocol):
    def release(self) -> None:
        """Let go of all that is the pipeline's, which is closing."""


class _Pipeline(Protocol):
    @property
    def _communicators(self) -> "Sequence[Communicator]": ...


class Communicator(Rank):
    """The methods that make calls must be run through `call`."""

    def __init__(self, bootstrap: Bootstrap, options: Options) -> None:
        """Collective."""
        try:
            super().__init__(bootstrap, options)
        except BaseException:
            bootstrap.close()
            raise
        self.planner = Planner(self)
        self.rank, self.size = bootstrap.rank, bootstrap.size
        self.device: int | str = self.gpu.index if self.gpu else "cpu"
        self.is_open = True
        self._abort_word = self.monitor.control.abort_word
        self._pid = os.getpid()  # A forked child is no rank, and must not close for one.
        self._lock = CallLock()
        self._uninterrupted = bootstrap.uninterrupted
        self.dependents: weakref.WeakSet[Dependent] = weakref.WeakSet()
        _communicators.add(self)

    @staticmethod
    def of(pipe: _Pipeline) -> "Communicator":
        """Return a pipeline's rank, or the first of a `LocalPipeline`'s."""
        return pipe._communicators[0]

    @staticmethod
    def all_of(pipe: _Pipeline) -> "Sequence[Communicator]":
        """Return the ranks that a pipeline has in this process."""
        return pipe._communicators

    def call(self, method: Callable[..., Result], *arguments: Any) -> Result:
        """Run a call alone. One that breaks off leaves the ranks out of step, and so fails them.

        `CallLock.run` is written out here, since its frames would add a tenth to a small call.
        """
        lock, depth = self._lock.held, len(state.undos)
        if lock._is_owned():
            self._lock.require_no_call()
        try:
            with lock:
                if not self.is_open or self._abort_word.value or thread.tracer:
                    refuse_while_tracing()
                    self.require_open()
                    self.monitor.check()
                # On a line of its own, Python 3.11 puts a `try` outside the handlers around it.
                try: return method(*arguments)  # noqa: E701  # fmt: skip
                except CallRejectedError as refusal:
                    reason = refusal.reason
                except BaseException as error:
                    self.fail_with(error)
                    raise
        except BaseException:
            self._lock.recover(depth)
            raise
        try:
            raise reason
        finally:
            del reason  # Else a cycle through its traceback would keep the arguments alive.

    def allreduce(self, x: Any, order: tuple[Any, ...], stream: Any) -> None:
        """Like `collective`, with the fewest steps: most calls are these."""
        try:
            library = arrays.library_of(x)
            address, meta = library.inspect(x)
            prepared = self.planner.prepare(order, (meta,))
            current, chosen = self._streams_for(library, prepared.gpu, stream)
        except Exception as error:
            raise self._refuse(error) from None
        self.submit(prepared.submit, (address,), chosen)
        if chosen != current and prepared.plans:
            self.streams.keep_until_done((x,), chosen)

    def collective(self, order: CollectiveCall, given: Any, stream: Any) -> Sequence[Any]:
        """Return the arrays, as a sequence."""
        try:
            members = listed(given)
            order = order._replace(root=checked_root(order.root, self.size))
            if members:
                prepared, addresses, library = self.planner.bind(order, members)
                current, chosen = self._streams_for(library, prepared.gpu, stream)
            else:
                order.require_known()
        except Exception as error:
            raise self._refuse(error) from None
        if not members:
            self.catch_up()
            self.flight_recorder.barrier(make_header(order.collective, op=order.op))
            return members
        self.submit(prepared.submit, addresses, chosen)
        if chosen != current and (prepared.plans or prepared.norm):
            self.streams.keep_until_done(members, chosen)
        return members

    def allreduce_rmsnorm(self, arguments: Sequence[Any], stream: Any) -> None:
        try:
            order, members = norm_call(*arguments)
        except Exception as error:
            raise self._refuse(error) from None
        self.collective(order, members, stream)

    def start(
        self,
        order: CollectiveCall,
        given: Sequence[Any],
        stream: Any,
        then: Callable[[], None] | None = None,
    ) -> Handle:
        """Begin a call that runs beside the caller's work. On the CPU, `then` follows it there."""
        try:
            checked_root(order.root, self.size)
            prepared, addresses, library = self.planner.bind(order, given)
            _, chosen = self._streams_for(library, prepared.gpu, stream)
        except Exception as error:
            raise self._refuse(error) from None
        if prepared.gpu is not None:
            return self._start_on_gpu(given, prepared, addresses, library, chosen)

        def call() -> None:
            prepared.submit(addresses, 0)
            if then:
                then()

        return self._start_on_cpu(given, call, needs_group="mpi" in prepared.paths)

    def start_barrier(self) -> Handle:
        parts = self

        def meet() -> None:
            parts.drain_gpu()
            parts.monitor.check()
            parts.flight_recorder.barrier(_BARRIER)

        return self._start_on_cpu((None,), meet, needs_group=parts.monitor.spans_nodes)

    def log_fallback(self, collective: str) -> None:
        """Log a call that another library makes, so that ranks that differ on it are found."""
        parts = self
        header = make_header("fallback", detail=FALLBACK_COLLECTIVES.index(collective))
        if parts.background and not parts.background.is_done:
            log = functools.partial(parts.flight_recorder.pass_unchecked, header)
            self._start_on_cpu((None,), log, needs_group=parts.monitor.spans_nodes)
        else:
            parts.flight_recorder.reconcile()
            parts.flight_recorder.pass_unchecked(header)

    def submit(self, submit: Submit, addresses: Sequence[int], stream: int) -> None:
        """Make a call that has been checked and planned."""
        parts = self
        if parts.background:
            self.catch_up()
        if parts.flight_recorder.argument_errors:
            parts.flight_recorder.reconcile()
        submit(addresses, stream)

    def note_argument_error(self, reason: Exception) -> None:
        self._refuse(reason)

    def refuse(self, reason: Exception) -> NoReturn:
        """Count a call whose arguments a layer above has found fault with."""
        raise self._refuse(reason)

    def describe_empty(
        self, shape: Any, dtype: Any, like: Any, on_own_gpu: bool
    ) -> tuple[Any, ...]:
        """Check the arguments of `empty`. Return its extents, dtype, library and GPU.

        `on_own_gpu`: `like` on any GPU stands for one on this rank's.
        """
        extents, name = _extents(shape), dtype_name(dtype)
        if like is not None:
            library, gpu = arrays.locate(like)
            if on_own_gpu and gpu is not None and isinstance(self.device, int):
                gpu = self.device
            self.planner.require_device(gpu)
            return extents, name, library, gpu
        if isinstance(self.device, int):
            return extents, name, arrays.CUPY, self.device
        return extents, name, arrays.NUMPY, None

    def empty(self, shape: Any, dtype: Any, like: Any, on_own_gpu: bool = False) -> Any:
        try:
            extents, name, library, gpu = self.describe_empty(shape, dtype, like, on_own_gpu)
        except Exception as error:
            raise self._refuse(error) from None
        count, on_gpu = math.prod(extents), gpu is not None

        def allocate() -> Buffer:
            self._meet(make_header("empty", count=count, dtype=name, on_gpu=on_gpu))
            try:
                return self.allocate(max(count, 1) * ITEMSIZES[name], on_gpu)
            except SetupError as error:
                raise CallRejectedError(
                    error
                ) from None  # On every rank, so they are still in step.

        buffer = self._uninterrupted(allocate)
        # PyTorch may select the array's GPU, and a context undoes that.
        with self.gpu.context if self.gpu else contextlib.nullcontext():
            return library.wrap(buffer, extents, name)

    def synchronize(self) -> None:
        self.catch_up()
        self.nvtx.traced("synchronize", self.drain)()
        self.monitor.check()

    def barrier(self) -> None:
        self.nvtx.traced("barrier", self._meet)(_BARRIER)

    def close(self) -> None:
        if self._is_own_and_open():
            refuse_while_tracing()
            self._lock.run(self._uninterrupted, self._close)

    def leave(self, reason: str, hurry: bool) -> None:
        """Close without the other ranks. Only those that still need this one are failed."""
        if self._is_own_and_open():
            self._lock.require_no_call()
            self._uninterrupted(functools.partial(self._leave, reason, hurry))

    def is_unused(self) -> bool:
        """Whether it is open, with no call running, and none in a graph that could be replayed."""
        return self._is_own_and_open() and super().is_unused()

    def break_off(self, reason: str) -> None:
        """End the call that another thread is waiting in."""
        if self.is_open:
            self.fail_because(reason)

    def catch_up(self) -> None:
        """Let the calls in the background end: they come first in this rank's order."""
        if background := self.background:
            background.wait()
            self.background = None
            self.monitor.check()

    def require_open(self) -> None:
        if not self.is_open:
            raise ValueError("the pipeline is closed")

    def _streams_for(self, library: Library, gpu: int | None, stream: Any) -> tuple[int, int]:
        current, chosen = arrays.streams_for(library, gpu, stream)
        if stream is not None and chosen and self.gpu:
            self.gpu.require_own(chosen)
        return current, chosen

    def _start_on_cpu(
        self, given: Sequence[Any], call: Callable[[], object], needs_group: bool
    ) -> CpuHandle:
        parts = self
        if needs_group and not parts.bootstrap.allows_threads():
            self.catch_up()
            parts.flight_recorder.reconcile()
            call()
            return CpuHandle(given[0], None, parts.monitor)

        def run(kept: Sequence[Any] = tuple(given)) -> None:
            try:
                parts.monitor.check()
                parts.flight_recorder.reconcile()
                call()
            except Exception as error:
                parts.fail_with(error)  # The handle, or the next call, raises the fault.

        return CpuHandle(given[0], parts.run_in_background(run), parts.monitor)

    def _start_on_gpu(
        self,
        given: Sequence[Any],
        prepared: Prepared,
        addresses: Sequence[int],
        library: Library,
        stream: int,
    ) -> GpuHandle:
        own_stream = self.own_stream
        with own_stream.context:
            (side,) = sides = own_stream.fork(stream)
            try:
                self.submit(prepared.submit, addresses, side)
            except CallRejectedError:
                own_stream.join(stream, sides)  # Or a capture could not end.
                raise
            handle = GpuHandle(given[0], library, own_stream, self.monitor)
            handle.ended.record(side)
        if prepared.plans:
            self.streams.keep_until_done(given, side)
        return handle

    def _refuse(self, reason: Exception) -> CallRejectedError:
        self.catch_up()
        return self.reject(reason)

    def _meet(self, header: bytes) -> None:
        self.synchronize()
        self.flight_recorder.barrier(header)

    def _is_own_and_open(self) -> bool:
        return self.is_open and os.getpid() == self._pid

    def _close(self) -> None:
        """The caller's thread holds the lock."""
        if not self.is_open:
            return
        parts, monitor = self, self.monitor
        try:
            if not monitor.fault():
                self.synchronize()
                parts.flight_recorder.close()
                parts.bootstrap.is_in_step = True
            if not monitor.was_raised:
                monitor.check()
        except BaseException as error:
            parts.fail_with(error)
            raise
        finally:
            self._release("closed its pipeline")

    def _leave(self, reason: str, hurry: bool) -> None:
        with self._lock.seized(lambda: self.break_off(reason)):
            if not self.is_open:
                return
            try:
                if not self.drain(HURRY_SECONDS if hurry else math.inf):
                    self.fail_because(reason)
            except BaseException as error:
                self.fail_because(describe_exception(error))
            self._release(reason)

    def _release(self, reason: str) -> None:
        self.is_open = False
        exit_policy.forget(self.leave)
        _communicators.discard(self)
        for dependent in list(self.dependents):
            dependent.release()
        try:
            self.release(reason)
        finally:
            for name in vars(self).keys() - _KEPT:
                delattr(self, name)


def _disown_in_child() -> None:
    """Send every call of a forked child to the checks, at no cost to other calls."""
    for endpoint in _communicators:
        endpoint._lock, endpoint._abort_word = CallLock(), ctypes.c_uint32(1)


_communicators: weakref.WeakSet[Communicator] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_in_child)


def _extents(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be an integer or a sequence of them, not {shape!r}") from None
    if any(extent < 0 for extent in extents):
        raise ValueError(f"shape must not be negative, but is {extents}")
    if len(extents) > _MAX_AXES or math.prod(max(extent, 1) for extent in extents) >> 56:
        raise ValueError(f"shape {extents} is too large")
    return extents
