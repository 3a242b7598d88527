"""`Pipeline`: the collectives, as one rank of a job calls them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from allreduce._native import Handle
from allreduce.arrays import Array, StreamLike
from allreduce.backends.call import CallKey, Choice, CollectiveCall
from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.mpi import MpiBootstrap, uninterrupted_with
from allreduce.bootstrap.torchrun import join_torch_job
from allreduce.bootstrap.world import find_communicator
from allreduce.comm import operands, scalars
from allreduce.comm.calibration import calibrate
from allreduce.comm.communicator import Communicator
from allreduce.comm.counts import Counts
from allreduce.comm.lifecycle import PipelineBase
from allreduce.comm.options import DEFAULT, Options, make_options
from allreduce.comm.split import (
    ColorAndKey,
    alone_in,
    inherited_options,
    open_part,
    split_communicator,
)
from allreduce.comm.stats import Stats
from allreduce.comm.warm_method import warm_method
from allreduce.dtypes import DTypeLike, OpLike
from allreduce.elastic.job import find_job
from allreduce.elastic.rank import ElasticRank
from allreduce.elastic.state import checked_state, with_device_of
from allreduce.fault.history import CallRecord

if TYPE_CHECKING:
    from mpi4py import MPI

Given = TypeVar("Given")  # The type of the array that a call returns.


class Pipeline(PipelineBase):
    """Reduces arrays in place across the ranks of a job. Every rank creates one, together.

    Every collective takes a `path` in place of the pipeline's. A GPU array's call is queued on
    `stream`, by default its library's current one. An `op` is "sum", "avg", "min", "max", "prod",
    "and", "or" or "xor", or a constant of mpi4py or PyTorch. Counts give each rank's entries along
    the first axis, and are equal by default.

    Args:
        comm: An mpi4py communicator. By default all ranks that mpirun or torchrun started, or
            without a launcher a world of one.
        device: A GPU index or "cpu". By default GPU `local rank % GPUs`, else the CPU.
        path: "auto", "oneshot", "twoshot", "ring", "hierarchical", "nccl" or "mpi". By default
            ALLREDUCE_PATH, or "auto".
        transport: "auto"; or "peer" or "pinned" (GPU) or "shared" (CPU), to forbid any fallback.
            By default ALLREDUCE_TRANSPORT, or "auto".
        timeout: The seconds after which any wait for a peer fails. By default ALLREDUCE_TIMEOUT,
            or 600.
        reproducible: Always add in rank order, at any size and node count. By default
            ALLREDUCE_REPRODUCIBLE, or False.
        check: Have the hosts compare the `nccl` and `mpi` calls that no kernel compares.
        elastic: Go on when ranks are lost, and take in new ones: see `commit`.
        state: For an elastic pipeline, the arrays that a process which joins takes from a member.
    """

    _lifecycle: Communicator | ElasticRank
    _elastic: ElasticRank | None = None  # Of an elastic pipeline, and of those split from it.

    def __init__(
        self,
        comm: "MPI.Intracomm | None" = None,
        *,
        device: int | str | None = None,
        path: str = DEFAULT,
        transport: str = DEFAULT,
        timeout: float = DEFAULT,
        reproducible: bool = DEFAULT,
        check: bool = True,
        elastic: bool = False,
        state: Iterable[Array] | None = None,
    ) -> None:
        exit_policy.install()
        options = make_options(device, path, transport, timeout, reproducible, check)
        if not isinstance(elastic, bool):
            raise TypeError(f"elastic must be True or False, not {elastic!r}")
        if elastic:
            self._open_elastic(comm, options, checked_state(state))
            return
        if state is not None:
            raise ValueError("only an elastic pipeline has a state; pass `elastic=True` too")
        if comm is None and (bootstrap := join_torch_job(options.timeout)):
            self._open(lambda: Communicator(bootstrap, options), bootstrap.uninterrupted)
            return
        comm = find_communicator(comm)
        shield = functools.partial(uninterrupted_with, comm)
        self._open(lambda: Communicator(MpiBootstrap(comm, options.timeout), options), shield)

    @property
    def rank(self) -> int:
        return self._comm.rank

    @property
    def size(self) -> int:
        return self._comm.size

    @property
    def device(self) -> int | str:
        """This rank's GPU index, or "cpu"."""
        return self._comm.device

    @property
    def members(self) -> list[int]:
        """Each rank's lasting id: its first rank, or for a process that joined a new number."""
        if self._elastic is None:
            return list(range(self.size))
        return self._elastic.members_of(self._comm)

    @warm_method("out", "x", "feedback")
    def allreduce(
        self,
        x: Given,
        op: OpLike = "sum",
        *,
        out: Array = None,
        wire: str | None = None,
        feedback: Array = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Given:
        """Replace `x` with its reduction over all ranks, and return it.

        With `out`, that gets the result and is returned. So is the result for a scalar. A `wire`
        of "bf16", "q8_0" or "q4" sends fewer bytes, and loses precision. `feedback` is a float32
        array of `x`'s shape, zero at first, that carries what was lost into the next call.
        """
        if isinstance(x, scalars.SCALARS):
            return self._scalar(x, op, out, feedback, wire, path, stream)  # type: ignore[no-any-return]
        self._collective(("allreduce", op, path, wire), (out, x, feedback), stream)
        return x if out is None else out

    def allreduce_many(
        self,
        arrays: Iterable[Given],
        op: OpLike = "sum",
        *,
        wire: str | None = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Sequence[Given]:
        """Allreduce several arrays, in one launch for each dtype, and return them."""
        given = arrays
        if hasattr(arrays, "__next__"):  # Testing for its class would run Python.
            # A call that meets a loss uses it up. Only the call may read it, so that peers hear
            # if that fails.
            given, arrays = itertools.tee(arrays)
        made = self._collective(("allreduce_many", op, path, wire), given, stream)
        return operands.listed(arrays) if made is None else made

    @warm_method("out", "x", "feedback")
    def allreduce_async(
        self,
        x: Array,
        op: OpLike = "sum",
        *,
        wire: str | None = None,
        feedback: Array = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Handle:
        """Begin an allreduce on the pipeline's own stream or thread, after what `stream` holds.

        Leave `x` and `feedback` alone until the handle's `wait()`.
        """
        comm, call = self._comm, ("allreduce", op, path, wire)
        handle = comm.attempt(comm.start, call, (None, x, feedback), stream)
        return handle or Handle(comm.monitor, x)

    @warm_method("x", "residual", "weight")
    def allreduce_rmsnorm(
        self,
        x: Given,
        residual: Array,
        weight: Array,
        eps: float = 1e-6,
        *,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Given:
        """Add every rank's `x` to `residual`, replace `x` with `rms_norm(residual, weight, eps)`,
        and return it. Small calls on a GPU are one kernel."""
        call = "allreduce_rmsnorm", "sum", path, None, 0, eps
        self._collective(call, (x, residual, weight), stream)
        return x

    @warm_method("x")
    def broadcast(
        self, x: Given, root: int = 0, *, path: str | None = None, stream: StreamLike = None
    ) -> Given:
        """Replace `x` with that of rank `root`, and return it."""
        self._collective(("broadcast", "sum", path, None, root), (x,), stream)
        return x

    @warm_method("x")
    def reduce(
        self,
        x: Given,
        op: OpLike = "sum",
        *,
        root: int = 0,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Given:
        """Replace the `x` of rank `root` with the reduction over all ranks, and return `x`."""
        self._collective(("reduce", op, path, None, root), (x,), stream)
        return x

    @warm_method("x", "out", returns="out")
    def allgather(
        self,
        x: Array,
        out: Given,
        *,
        counts: Counts = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Given:
        """Fill `out` with every rank's `x`, in rank order, and return it."""
        self._collective(("allgather", "sum", path), (x, out), stream, counts)
        return out

    @warm_method("out", "x")
    def reduce_scatter(
        self,
        x: Array,
        out: Given,
        op: OpLike = "sum",
        *,
        counts: Counts = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Given:
        """Fill `out` with this rank's part of the reduction of `x`, and return it."""
        self._collective(("reduce_scatter", op, path), (out, x), stream, counts)
        return out

    @warm_method("x", "out", returns="out")
    def gather(
        self,
        x: Array,
        out: Given,
        *,
        root: int = 0,
        counts: Counts = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Given:
        """Fill the `out` of rank `root` with every rank's `x`, and return `out`.

        The other ranks need no `out`, and no `counts`.
        """
        self._collective(("gather", "sum", path, None, root), (x, out), stream, counts)
        return out

    @warm_method("out", "x")
    def scatter(
        self,
        x: Array,
        out: Given,
        *,
        root: int = 0,
        counts: Counts = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Given:
        """Fill `out` with this rank's part of the `x` of rank `root`, and return it.

        The other ranks need no `x`, and no `counts`.
        """
        self._collective(("scatter", "sum", path, None, root), (out, x), stream, counts)
        return out

    @warm_method("x", "out", returns="out")
    def alltoall(
        self,
        x: Array,
        out: Given,
        *,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Given:
        """Send each rank its part of `x`, fill `out` with the parts that come, and return it."""
        self._collective(("alltoall", "sum", path), (x, out), stream, send_counts, recv_counts)
        return out

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike, *, like: Array = None) -> Array:
        """Return an uninitialised array that peers can address, so that it needs no staging.

        Collective. It is of the library and device of `like`, by default CuPy's on a GPU and
        NumPy's on the CPU. It outlives `close()`.
        """
        comm = self._comm
        # A process that joins would make this call while the members are in their loop.
        has_regrouped = self._lifecycle is self._elastic and self._elastic.has_regrouped
        array = None if has_regrouped else comm.attempt(comm.empty, shape, dtype, like)
        return comm.empty_alone(shape, dtype, like) if array is None else array

    def split(self, color: int | None, key: int = 0) -> "Pipeline | None":
        """Return a new pipeline of the ranks that give this `color`, or None for a color of None.

        Collective. Its ranks are ordered by `key`, and then as they are here. It has this one's
        device and options, and either may be closed first. But an elastic one closes its parts.
        """
        comm = self._comm
        part = comm.attempt(split_communicator, comm, color, key, pipeline_on)
        if self._elastic and color is not None:
            if part is None:  # Until the next commit, one stands in whose calls do nothing.
                part = pipeline_on(alone_in(comm), inherited_options(comm))
                part._comm.break_off("lost a peer")
            part._elastic = self._elastic
            self._elastic.add_part(part._comm)
        return part

    def synchronize(self) -> None:
        """Block until this rank's queued calls have ended, and raise their fault."""
        self._comm.attempt(self._comm.synchronize)

    def barrier(self) -> None:
        """Synchronize, then block until every rank has."""
        self._comm.attempt(self._comm.barrier)

    def commit(self) -> bool:
        """End a step of an elastic pipeline, and return whether it counts. All get the same answer.

        Collective, and it synchronizes. True means that every call since the last commit has ended
        whole on every rank. After False, what those calls wrote is unspecified, and the pipeline
        has regrouped: `rank`, `size` and `members` may have changed.
        """
        elastic = self._elastic
        if elastic is None or elastic is not self._lifecycle:
            raise ValueError(
                "a part cannot commit; commit the pipeline that it was split from"
                if elastic
                else "only an elastic pipeline can commit; create it with `elastic=True`"
            )
        if elastic.commit():
            return True
        self._use(elastic.comm)
        return False

    def explain(
        self, x: Array, op: OpLike = "sum", *, wire: str | None = None, path: str | None = None
    ) -> Choice:
        """Return the `path` and `transport` that an allreduce of `x` takes, and the `reason`."""
        self._comm.require_open()
        return self._comm.planner.explain(CollectiveCall("allreduce", op, path, wire), x)

    def stats(self) -> Stats:
        """Return this rank's `calls` and `bytes` so far, and its `wait_seconds` for each rank.

        Not collective. It waits for no call, so another thread may ask while one is stuck.
        """
        return self._comm.stats()

    def history(self) -> list[CallRecord]:
        """Return this rank's last calls, oldest first: what, where, when, and whom they waited for.

        It waits for no call, so another thread may ask while one is stuck.
        """
        return self._lifecycle.history()

    def __repr__(self) -> str:
        state = "" if self._comm.is_open else ", closed"
        return f"<Pipeline rank {self.rank} of {self.size}, device {self.device!r}{state}>"

    def _open(
        self, create: Callable[[], Communicator], shield: Callable[[Callable[[], None]], None]
    ) -> None:
        self._lifecycle = comm = exit_policy.set_up(self, create, shield)
        self._use(comm)
        if self._comm.uncalibrated:
            calibrate(self, self._comm.uncalibrated, self._open_scratch)

    def _open_elastic(self, comm: object, options: Options, state: list[Array]) -> None:
        options, job = with_device_of(state, options), find_job(comm, options.timeout)
        elastic = exit_policy.set_up(self, lambda: ElasticRank(job, options, state, pipeline_on))
        self._lifecycle = self._elastic = elastic
        self._use(elastic.comm)

    def _use(self, comm: Communicator) -> None:
        self._comm, self._communicators, self._warm_calls = comm, (comm,), comm.warm

    def _open_scratch(self, options: Options) -> "Pipeline":
        scratch = open_part(self._comm, ColorAndKey(0, self.rank), pipeline_on, options)
        assert scratch is not None
        return scratch

    def _collective(
        self, call: CallKey, arrays: Any, stream: StreamLike, *counts: Counts
    ) -> Sequence[Array] | None:
        """Make a call. That of a scalar or a list, which have no native method, may be warm."""
        if self._warm_calls.run(call, arrays, stream, counts):
            return arrays  # type: ignore[no-any-return]  # It takes only a list or a tuple.
        return self._comm.attempt(self._comm.collective, call, arrays, stream, counts)

    def _scalar(
        self,
        x: Any,
        op: OpLike,
        out: Array,
        feedback: Array,
        wire: str | None,
        path: str | None,
        stream: StreamLike,
    ) -> Any:
        try:
            array = scalars.as_array(x, op, self._comm.size, out, feedback)
        except (TypeError, ValueError) as error:
            self._comm.attempt(self._comm.reject, error)
            raise
        self._collective(scalars.call_key(op, path, wire), (array,), stream)
        return scalars.as_scalar(array, x)


def pipeline_on(bootstrap: Bootstrap, options: Options) -> Pipeline:
    """Collective. Create a pipeline whose ranks are not those of an MPI communicator."""
    exit_policy.install()
    pipe = Pipeline.__new__(Pipeline)
    pipe._open(lambda: Communicator(bootstrap, options), bootstrap.uninterrupted)
    return pipe
