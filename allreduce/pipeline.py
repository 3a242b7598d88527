"""`Pipeline`: one rank's end of the collectives."""

import functools
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar

from allreduce.core.endpoint import Endpoint
from allreduce.core.handles import Handle
from allreduce.core.operands import Order
from allreduce.core.options import DEFAULT, Options, make_options
from allreduce.core.planner import Planner
from allreduce.core.rank import Rank
from allreduce.core.stats import Stats, stats_of
from allreduce.group import exiting
from allreduce.group.base import Group
from allreduce.group.mpi import MpiGroup, uninterrupted_with
from allreduce.group.world import find_communicator
from allreduce.paths.select import Choice

Array = TypeVar("Array")


class Pipeline:
    """Reduces arrays in place across the ranks of a job. Every rank creates one, together.

    Every collective takes a `path` in place of the pipeline's. A GPU array's call is queued on
    `stream`, by default its library's current one.

    Args:
        comm: An mpi4py communicator; by default the world, or without a launcher a world of one.
        device: A GPU index or "cpu". By default GPU `local rank % GPUs`, else the CPU.
        path: "auto", "oneshot", "twoshot", "ring", "nccl" or "mpi". By default ALLREDUCE_PATH,
            or "auto".
        transport: "auto"; or "peer" or "pinned" (GPU) or "shared" (CPU), to forbid any fallback.
            By default ALLREDUCE_TRANSPORT, or "auto".
        timeout: The seconds after which any wait for a peer fails. By default ALLREDUCE_TIMEOUT,
            or 600.
        reproducible: Always add in rank order, at any size and node count. By default
            ALLREDUCE_REPRODUCIBLE, or False.
        check: Compare the ranks' calls on the host before `nccl` and `mpi` calls.
    """

    def __init__(
        self,
        comm: Any = None,
        *,
        device: int | str | None = None,
        path: str = DEFAULT,
        transport: str = DEFAULT,
        timeout: float = DEFAULT,
        reproducible: bool = DEFAULT,
        check: bool = True,
    ) -> None:
        exiting.install()
        options = make_options(device, path, transport, timeout, reproducible, check)
        comm = find_communicator(comm)
        self._end = exiting.set_up(
            self,
            lambda: Endpoint(MpiGroup(comm, options.timeout), options),
            functools.partial(uninterrupted_with, comm),
        )

    @property
    def rank(self) -> int:
        return self._end.rank

    @property
    def size(self) -> int:
        return self._end.size

    @property
    def device(self) -> int | str:
        """This rank's GPU index, or "cpu"."""
        return self._end.device

    def allreduce(
        self,
        x: Array,
        op: str = "sum",
        *,
        wire: str | None = None,
        path: str | None = None,
        stream: Any = None,
    ) -> Array:
        """Replace `x` with its "sum", "avg", "min" or "max" over all ranks, and return it.

        A `wire` of "bf16" or "q8_0" sends fewer bytes, and loses precision.
        """
        end = self._end
        end.call(end.allreduce, x, ("allreduce", op, path, wire, 0), stream)
        return x

    def allreduce_many(
        self,
        arrays: Iterable[Array],
        op: str = "sum",
        *,
        wire: str | None = None,
        path: str | None = None,
        stream: Any = None,
    ) -> Sequence[Array]:
        """Allreduce several arrays, in one launch for each dtype, and return them."""
        return self._collective(Order("allreduce_many", op, path, wire), arrays, stream)

    def allreduce_async(
        self,
        x: Any,
        op: str = "sum",
        *,
        wire: str | None = None,
        path: str | None = None,
        stream: Any = None,
    ) -> Handle:
        """Begin an allreduce on the pipeline's own stream or thread, after what `stream` holds.

        Leave `x` alone until the handle's `wait()`.
        """
        return self._end.call(self._end.start, Order("allreduce", op, path, wire), (x,), stream)

    def allreduce_rmsnorm(
        self,
        x: Array,
        residual: Any,
        weight: Any,
        eps: float = 1e-6,
        *,
        path: str | None = None,
        stream: Any = None,
    ) -> Array:
        """Add every rank's `x` to `residual`, replace `x` with `rms_norm(residual, weight, eps)`,
        and return it. Small calls on a GPU are one kernel."""
        self._end.call(self._end.allreduce_rmsnorm, (x, residual, weight, eps, path), stream)
        return x

    def broadcast(
        self, x: Array, root: int = 0, *, path: str | None = None, stream: Any = None
    ) -> Array:
        """Replace `x` with that of rank `root`, and return it."""
        self._collective(Order("broadcast", path=path, root=root), (x,), stream)
        return x

    def allgather(
        self, x: Any, out: Array, *, path: str | None = None, stream: Any = None
    ) -> Array:
        """Fill `out` with every rank's `x`, in rank order, and return it."""
        self._collective(Order("allgather", path=path), (x, out), stream)
        return out

    def reduce_scatter(
        self, x: Any, out: Array, op: str = "sum", *, path: str | None = None, stream: Any = None
    ) -> Array:
        """Fill `out` with this rank's part of the reduction of `x`, and return it."""
        self._collective(Order("reduce_scatter", op, path), (out, x), stream)
        return out

    def empty(self, shape: int | Sequence[int], dtype: Any, *, like: Any = None) -> Any:
        """Return an uninitialised array that peers can address, so that it needs no staging.

        Collective. It is of the library and device of `like`, by default CuPy's on a GPU and
        NumPy's on the CPU. It outlives `close()`.
        """
        return self._end.call(self._end.empty, shape, dtype, like)

    def synchronize(self) -> None:
        """Block until this rank's queued calls have ended, and raise their fault."""
        self._end.call(self._end.synchronize)

    def barrier(self) -> None:
        """Synchronize, then block until every rank has."""
        self._end.call(self._end.barrier)

    def explain(
        self, x: Any, op: str = "sum", *, wire: str | None = None, path: str | None = None
    ) -> Choice:
        """Return the `path` and `transport` that an allreduce of `x` takes, and the `reason`."""
        return planner_of(self).explain(Order("allreduce", op, path, wire), x)

    def stats(self) -> Stats:
        """Return this rank's `calls` and `bytes` so far, and its `wait_seconds` for each rank.

        Not collective. It waits for no call, so another thread may ask while one is stuck.
        """
        return stats_of(parts_of(self))

    def close(self) -> None:
        """Finish queued calls, wait for the other ranks, and free everything.

        Raises a fault that has not been raised yet. Closing again does nothing.
        """
        self._end.close()

    def __enter__(self) -> Self:
        self._end.require_open()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                self.close()
            else:
                exiting.leave_for(error, self._end.leave)
        except BaseException as interrupt:  # It may have come before either could begin.
            self._end.leave(exiting.describe_exception(interrupt), True)
            raise

    def __repr__(self) -> str:
        state = "" if self._end.is_open else ", closed"
        return f"<Pipeline rank {self.rank} of {self.size}, device {self.device!r}{state}>"

    def _collective(self, order: Order, arrays: Any, stream: Any) -> Sequence[Any]:
        return self._end.call(self._end.collective, order, arrays, stream)


# For the package's own tools and tests, which need more than the public interface.


def pipeline_on(group: Group, options: Options) -> Pipeline:
    """Collective. For ranks that are not those of an MPI communicator."""
    exiting.install()
    pipe = Pipeline.__new__(Pipeline)
    pipe._end = exiting.set_up(pipe, lambda: Endpoint(group, options), group.uninterrupted)
    return pipe


def endpoint_of(pipe: Pipeline) -> Endpoint:
    return pipe._end


def parts_of(pipe: Pipeline) -> Rank:
    pipe._end.require_open()
    return pipe._end.parts


def planner_of(pipe: Pipeline) -> Planner:
    pipe._end.require_open()
    return pipe._end.planner
