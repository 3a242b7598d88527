"""`Pipeline`: one rank's end of the allreduce."""

import math
import operator
import os
import threading
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar

from allreduce import arrays
from allreduce.errors import SetupError
from allreduce.group import exiting
from allreduce.group.mpi import Group
from allreduce.group.signatures import make_header
from allreduce.group.world import find_communicator
from allreduce.options import Options, max_blocks_from_environment
from allreduce.paths.select import Choice
from allreduce.planner import Planner
from allreduce.rank import HURRY_SECONDS, Rank, RefusalError

Array = TypeVar("Array")
Result = TypeVar("Result")

_MOST_AXES = 64  # NumPy's limit, and CuPy's.
_BARRIER = make_header("barrier")


class Pipeline:
    """Reduces arrays in place across the ranks of a job. Every rank creates one, together.

    Args:
        comm: An mpi4py communicator; by default the world, or without a launcher a world of one.
        device: A GPU index or "cpu". By default GPU `local rank % GPUs`, else the CPU.
        path: The default for calls: "auto", "oneshot", "twoshot", "ring", "nccl" or "mpi".
        transport: "auto"; or "peer" (GPU) or "shared" (CPU), to forbid any fallback.
        timeout: The seconds after which any wait for a peer fails.
        reproducible: Always add in rank order, at any size and node count.
        check: Compare the ranks' calls on the host before `nccl` and `mpi` calls.
    """

    def __init__(
        self,
        comm: Any = None,
        *,
        device: int | str | None = None,
        path: str = "auto",
        transport: str = "auto",
        timeout: float = 600.0,
        reproducible: bool = False,
        check: bool = True,
    ) -> None:
        exiting.install()
        options = Options(
            device, path, transport, timeout, reproducible, check, max_blocks_from_environment()
        )
        group = Group(find_communicator(comm), timeout)
        try:
            self._parts = Rank(group, options)
        except BaseException:
            group.close()
            raise
        self._pid = os.getpid()  # A forked child is no rank, and must not close for one.
        self._planner = Planner(self._parts)
        self._place = (group.rank, group.size)
        self._device: int | str = self._parts.gpu.index if self._parts.gpu else "cpu"
        self._abort_word = self._parts.monitor.control.abort_word
        self._lock = threading.RLock()
        self._is_open = True
        self._in_call = False
        exiting.watch(self._leave)

    @property
    def rank(self) -> int:
        return self._place[0]

    @property
    def size(self) -> int:
        return self._place[1]

    @property
    def device(self) -> int | str:
        """This rank's GPU index, or "cpu"."""
        return self._device

    def allreduce(
        self, x: Array, op: str = "sum", *, path: str | None = None, stream: Any = None
    ) -> Array:
        """Replace `x` with its "sum", "avg", "min" or "max" over all ranks, and return it.

        A GPU array's call is queued on `stream`, by default its library's current one.
        """
        self._collective(self._allreduce, x, op, path, stream)
        return x

    def empty(self, shape: int | Sequence[int], dtype: Any, *, like: Any = None) -> Any:
        """Return an uninitialised array that peers can address, so that it needs no staging.

        Collective. It is of the library and device of `like`, by default CuPy's on a GPU and
        NumPy's on the CPU. It outlives `close()`.
        """
        return self._collective(self._empty, shape, dtype, like)

    def synchronize(self) -> None:
        """Block until this rank's queued calls have ended, and raise their fault."""
        self._collective(self._synchronize)

    def barrier(self) -> None:
        """Synchronize, then block until every rank has."""
        self._collective(self._meet, _BARRIER)

    def explain(self, x: Any, op: str = "sum", *, path: str | None = None) -> Choice:
        """Return the `path` and `transport` that a call on `x` takes, and the `reason`."""
        self._require_open()
        return self._planner.explain(arrays.library_of(x).inspect(x)[1], op, path)

    def close(self) -> None:
        """Finish queued calls, wait for the other ranks, and free everything.

        Raises a fault that has not been raised yet. Closing again does nothing.
        """
        with self._lock:
            if not self._is_open or os.getpid() != self._pid:
                return
            self._require_no_call()
            monitor = self._parts.monitor
            try:
                if not monitor.fault():
                    self._collective(self._finish)
                if not monitor.was_raised:
                    monitor.check()
            finally:
                self._release("closed its pipeline")

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            if isinstance(error, SystemExit) and error.code:  # The exit hook cannot see these.
                exiting.abort_job_at_exit(error.code if isinstance(error.code, int) else 1)
            self._leave(exiting.describe_exception(error), hurry=not is_clean_exit)

    def __repr__(self) -> str:
        state = "" if self._is_open else ", closed"
        return f"<Pipeline rank {self.rank} of {self.size}, device {self.device!r}{state}>"

    def _collective(self, call: Callable[..., Result], *arguments: Any) -> Result:
        """Run a call alone. One that breaks off leaves the ranks out of step, and so fails them."""
        with self._lock:
            if self._in_call or not self._is_open or self._abort_word.value:
                self._require_open()
                self._require_no_call()
                self._parts.monitor.check()
            self._in_call = True
            try:
                return call(*arguments)
            except RefusalError as refusal:
                reason = refusal.reason
            except BaseException as error:
                self._parts.fail_with(error)
                raise
            finally:
                self._in_call = False
            try:
                raise reason
            finally:
                del reason  # Else a cycle through its traceback would keep the arguments alive.

    def _allreduce(self, x: Any, op: str, path: str | None, stream: Any) -> None:
        parts = self._parts
        try:
            library = arrays.library_of(x)
            address, form = library.inspect(x)
            gpu, submit = self._planner.prepare(form, op, path)
            chosen = current = 0 if gpu is None else library.current_stream(gpu)
            if stream is not None:
                if gpu is None:
                    raise ValueError("a stream was given, but the array is on the CPU")
                chosen = arrays.stream_handle(stream)
        except Exception as error:
            raise parts.refuse(error) from None
        if parts.ledger.refusals:
            parts.ledger.settle()
        submit(address, chosen)
        if chosen != current and self.size > 1:
            parts.streams.keep_until_done(x, chosen)

    def _empty(self, shape: Any, dtype: Any, like: Any) -> Any:
        try:
            extents, name = _extents(shape), arrays.dtype_name(dtype)
            if like is not None:
                library, gpu = arrays.place_of(like)
                self._planner.require_device(gpu)
            elif isinstance(self.device, int):
                library, gpu = arrays.CUPY, self.device
            else:
                library, gpu = arrays.NUMPY, None
        except Exception as error:
            raise self._parts.refuse(error) from None
        count, on_gpu = math.prod(extents), gpu is not None
        self._meet(make_header("empty", count=count, dtype=name, on_gpu=on_gpu))
        try:
            buffer = self._parts.allocate(max(count, 1) * arrays.DTYPES[name].itemsize, on_gpu)
        except SetupError as error:
            raise RefusalError(error) from None  # On every rank, so they are still in step.
        return library.wrap(buffer, extents, name)

    def _synchronize(self) -> None:
        self._parts.drain()
        self._parts.monitor.check()

    def _meet(self, header: bytes) -> None:
        self._synchronize()
        self._parts.ledger.meet(header)

    def _finish(self) -> None:
        self._synchronize()
        self._parts.ledger.close()

    def _leave(self, reason: str, hurry: bool) -> None:
        """Close without the other ranks. Only those that still need this one are failed."""
        parts = self._parts if self._is_open else None
        if parts is None or os.getpid() != self._pid:
            return
        if not self._lock.acquire(timeout=HURRY_SECONDS):
            parts.fail_because(reason)  # Ends the call that another thread is waiting in.
            self._lock.acquire()
        try:
            try:
                if not parts.drain(HURRY_SECONDS if hurry else math.inf):
                    parts.fail_because(reason)
            except BaseException as error:
                parts.fail_because(exiting.describe_exception(error))
            self._release(reason)
        finally:
            self._lock.release()

    def _release(self, reason: str) -> None:
        self._is_open = False
        exiting.forget(self._leave)
        parts = self._parts
        del self._parts, self._planner, self._abort_word
        parts.release(reason)

    def _require_open(self) -> None:
        if not self._is_open:
            raise ValueError("the pipeline is closed")

    def _require_no_call(self) -> None:
        if self._in_call:
            raise RuntimeError("the pipeline was called from within one of its own calls")


def parts_of(pipe: Pipeline) -> Rank:
    """For the package's own tools and tests, which need more than the public interface."""
    pipe._require_open()
    return pipe._parts


def _extents(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be an integer or a sequence of them, not {shape!r}") from None
    if any(extent < 0 for extent in extents):
        raise ValueError(f"shape must not be negative, but is {extents}")
    if len(extents) > _MOST_AXES or math.prod(max(extent, 1) for extent in extents) >> 56:
        raise ValueError(f"shape {extents} is too large")
    return extents
