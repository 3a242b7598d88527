"""`LocalPipeline`: every rank in one process."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from allreduce import arrays as libraries
from allreduce._native import Handle
from allreduce.arrays import Array, StreamLike
from allreduce.backends.call import CallKey, Choice, CollectiveCall
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.comm import foreign, scalars
from allreduce.comm.calibration import calibrate
from allreduce.comm.counts import Counts
from allreduce.comm.lifecycle import PipelineBase
from allreduce.comm.local_ranks import LocalRanks
from allreduce.comm.operands import listed
from allreduce.comm.options import DEFAULT, Options, make_options
from allreduce.comm.split import checked_color_and_key, groups_of, inherited_options
from allreduce.comm.stats import Stats
from allreduce.comm.warm_method import warm_method
from allreduce.dtypes import DTypeLike, OpLike
from allreduce.fault.history import CallRecord


class LocalPipeline(PipelineBase):
    """Reduces one array on each of several devices, from one thread. It needs no launcher or MPI.

    The calls are those of `Pipeline`, with a list of arrays, one a rank, for each array there.
    `stream` is one stream for all ranks, or a list. Counts are one list, or one for each rank.

    Args:
        devices: Each rank's GPU index, or "cpu". They may repeat.
        path, transport, timeout, reproducible: As for `Pipeline`.
        check: It makes no difference: the ranks' arrays are always compared first.
    """

    def __init__(
        self,
        devices: Iterable[int | str],
        *,
        path: str = DEFAULT,
        transport: str = DEFAULT,
        timeout: float = DEFAULT,
        reproducible: bool = DEFAULT,
        check: bool = True,
    ) -> None:
        exit_policy.install()
        options = make_options(None, path, transport, timeout, reproducible, check)
        devices = listed(devices, "devices")
        if not devices:
            raise ValueError("devices must list at least one GPU index, or 'cpu'")
        if any(device is None for device in devices):
            raise TypeError("device must be a GPU index or 'cpu', not None")
        self._open(devices, options)

    @property
    def size(self) -> int:
        return len(self._ranks.communicators)

    @property
    def devices(self) -> tuple[int | str, ...]:
        return tuple(comm.device for comm in self._ranks.communicators)

    @warm_method("out", "arrays", "feedback")
    def allreduce(
        self,
        arrays: Iterable[Array],
        op: OpLike = "sum",
        *,
        out: Iterable[Array] | None = None,
        wire: str | None = None,
        feedback: Iterable[Array] | None = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Sequence[Array]:
        """Replace each array with their reduction, and return them; or else fill and return `out`.

        In place, None contributes the op's identity, and counts in "avg". Scalars give scalars.
        """
        given = self._one_a_rank(arrays, "arrays")
        if any(isinstance(x, scalars.SCALARS) for x in given):
            if not all(isinstance(x, scalars.SCALARS) for x in given):
                raise TypeError("if one rank has a scalar, every rank must")
            results = [scalars.as_array(x, op, self.size, out, feedback) for x in given]
            self._collective(scalars.call_key(op, path, wire), stream, [results])
            return list(map(scalars.as_scalar, results, given))
        outs, feedback = self._optional(out, "out"), self._optional(feedback, "feedback")
        self._collective(("allreduce", op, path, wire), stream, [outs, given, feedback])
        return given if outs is None else outs

    @warm_method("out", "arrays", "feedback")
    def allreduce_async(
        self,
        arrays: Iterable[Array],
        op: OpLike = "sum",
        *,
        wire: str | None = None,
        feedback: Iterable[Array] | None = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Handle:
        """Begin an allreduce on the ranks' own streams or threads, after what `stream` holds.

        Leave the arrays alone until the handle's `wait()`, which returns them. It orders the
        current stream of each of their GPUs after the call.
        """
        call = "allreduce", op, path, wire
        operands = None, self._one_a_rank(arrays, "arrays"), self._optional(feedback, "feedback")
        return self._ranks.call(
            self._ranks.start, call, operands, self._each_or_all(stream, "stream")
        )

    def allreduce_many(
        self,
        lists: Iterable[Array],
        op: OpLike = "sum",
        *,
        wire: str | None = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Sequence[Array]:
        """Allreduce a list of arrays on each rank, and return the lists."""
        call = "allreduce_many", op, path, wire
        if self._warm_calls.run(call, (lists,), stream):
            return list(lists)
        given = [
            each if each is None else listed(each) for each in self._one_a_rank(lists, "lists")
        ]
        return self._collective(call, stream, [given])[0]

    @warm_method("arrays", "residuals", "weights")
    def allreduce_rmsnorm(
        self,
        arrays: Iterable[Array],
        residuals: Iterable[Array],
        weights: Iterable[Array],
        eps: float = 1e-6,
        *,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Sequence[Array]:
        """Add the arrays' sum to each residual, replace each array with the `rms_norm` of its
        residual, and return them."""
        call = "allreduce_rmsnorm", "sum", path, None, 0, eps
        lists = self._lists(arrays=arrays, residuals=residuals, weights=weights)
        return self._collective(call, stream, lists)[0]

    @warm_method("arrays")
    def broadcast(
        self,
        arrays: Iterable[Array],
        root: int = 0,
        *,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Sequence[Array]:
        """Replace each array with that of rank `root`, and return them."""
        lists = self._lists(arrays=arrays)
        return self._collective(("broadcast", "sum", path, None, root), stream, lists)[0]

    @warm_method("arrays")
    def reduce(
        self,
        arrays: Iterable[Array],
        op: OpLike = "sum",
        *,
        root: int = 0,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Sequence[Array]:
        """Replace the array of rank `root` with the reduction of all, and return the arrays."""
        lists = self._lists(arrays=arrays)
        return self._collective(("reduce", op, path, None, root), stream, lists)[0]

    @warm_method("arrays", "outs", returns="outs")
    def allgather(
        self,
        arrays: Iterable[Array],
        outs: Iterable[Array],
        *,
        counts: Counts = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Sequence[Array]:
        """Fill each of `outs` with all the arrays, in rank order, and return them."""
        lists = self._lists(arrays=arrays, outs=outs)
        return self._collective(("allgather", "sum", path), stream, lists, counts)[1]

    @warm_method("outs", "arrays")
    def reduce_scatter(
        self,
        arrays: Iterable[Array],
        outs: Iterable[Array],
        op: OpLike = "sum",
        *,
        counts: Counts = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Sequence[Array]:
        """Fill each of `outs` with its rank's part of the arrays' reduction, and return them."""
        lists = self._lists(outs=outs, arrays=arrays)
        return self._collective(("reduce_scatter", op, path), stream, lists, counts)[0]

    @warm_method("arrays", "outs", returns="outs")
    def gather(
        self,
        arrays: Iterable[Array],
        outs: Iterable[Array],
        *,
        root: int = 0,
        counts: Counts = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Sequence[Array]:
        """Fill `outs[root]` with all the arrays, and return `outs`. Its others may be None."""
        lists = self._lists(arrays=arrays, outs=outs)
        return self._collective(("gather", "sum", path, None, root), stream, lists, counts)[1]

    @warm_method("outs", "arrays")
    def scatter(
        self,
        arrays: Iterable[Array],
        outs: Iterable[Array],
        *,
        root: int = 0,
        counts: Counts = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Sequence[Array]:
        """Fill each of `outs` with its part of `arrays[root]`, whose others may be None."""
        lists = self._lists(outs=outs, arrays=arrays)
        return self._collective(("scatter", "sum", path, None, root), stream, lists, counts)[0]

    @warm_method("arrays", "outs", returns="outs")
    def alltoall(
        self,
        arrays: Iterable[Array],
        outs: Iterable[Array],
        *,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        path: str | None = None,
        stream: StreamLike = None,
    ) -> Sequence[Array]:
        """Fill each of `outs` with its rank's part of every array, and return them."""
        lists = self._lists(arrays=arrays, outs=outs)
        call = "alltoall", "sum", path
        return self._collective(call, stream, lists, send_counts, recv_counts)[1]

    def empty(
        self, shape: int | Sequence[int], dtype: DTypeLike, *, like: Array = None
    ) -> list[Array]:
        """Return an array for each rank, as `Pipeline.empty` does. `like` is an array or a list."""
        likes = self._each_or_all(like, "like")

        def allocate() -> list[Array]:
            kinds = {
                comm.check_empty(shape, dtype, likes[comm.rank], True).gpu is None
                for comm in self._communicators
            }
            if len(kinds) > 1:
                raise ValueError("the ranks' arrays must all be on GPUs, or all on the CPU")
            return self._ranks.on_all(lambda comm: comm.empty(shape, dtype, likes[comm.rank], True))

        return self._ranks.call(allocate)

    def split(
        self, colors: Iterable[int | None], keys: Iterable[int] | None = None
    ) -> "list[LocalPipeline | None]":
        """Return each rank's new pipeline, as `Pipeline.split` does. Ranks of a color share one."""
        keys = [0] * self.size if keys is None else self._one_a_rank(keys, "keys")
        given = list(map(checked_color_and_key, self._one_a_rank(colors, "colors"), keys))
        return self._ranks.call(self._split, groups_of(given).values())

    def synchronize(self) -> None:
        """Block until the queued calls have ended, and raise their fault."""
        self._ranks.call(
            lambda: [comm.call(comm.synchronize) for comm in self._ranks.communicators]
        )

    def barrier(self) -> None:
        """The same as `synchronize`, since all ranks are here."""
        self.synchronize()

    def explain(
        self, x: Array, op: OpLike = "sum", *, wire: str | None = None, path: str | None = None
    ) -> Choice:
        """As `Pipeline.explain`, for a list of arrays, or for any one of them."""
        self._ranks.require_open()
        if isinstance(x, list | tuple):
            x = next((each for each in x if each is not None), None)
        _, gpu = libraries.locate(foreign.readable(x, self._communicators[0].gpu))
        comm = next(
            (comm for comm in self._ranks.communicators if comm.device == gpu),
            self._ranks.communicators[0],
        )
        return comm.planner.explain(CollectiveCall("allreduce", op, path, wire), x)

    def stats(self) -> list[Stats]:
        """Return each rank's, as `Pipeline.stats` does."""
        return [comm.stats() for comm in self._ranks.communicators]

    def history(self) -> list[list[CallRecord]]:
        """Return each rank's, as `Pipeline.history` does."""
        return [comm.history() for comm in self._ranks.communicators]

    def __repr__(self) -> str:
        return f"<LocalPipeline on {list(self.devices)}{'' if self._ranks.is_open else ', closed'}>"

    def _open(self, devices: Sequence[int | str], options: Options) -> None:
        self._lifecycle = self._ranks = exit_policy.set_up(
            self, lambda: LocalRanks(devices, options)
        )
        self._communicators = self._ranks.communicators
        self._warm_calls = self._ranks.warm
        if transport := self._communicators[0].uncalibrated:
            calibrate(self, transport, functools.partial(_open_on, self.devices))

    def _split(self, groups: Iterable[Sequence[int]]) -> "list[LocalPipeline | None]":
        """Open a pipeline for every group of ranks, or for none."""
        children: list[LocalPipeline | None] = [None] * self.size
        with contextlib.ExitStack() as opened:
            for members in groups:
                ranks = [self._ranks.communicators[rank] for rank in members]
                child = _open_on([comm.device for comm in ranks], inherited_options(ranks[0]))
                opened.callback(child.close)
                for rank in members:
                    children[rank] = child
            opened.pop_all()
        return children

    def _collective(
        self, call: CallKey, stream: StreamLike, lists: Sequence[Any], *counts: Counts
    ) -> Sequence[Sequence[Array]]:
        """Make a call, and return its operands. One that was given iterators may be warm."""
        if not self._warm_calls.run(call, lists, stream, counts):
            streams = self._each_or_all(stream, "stream")
            self._ranks.call(self._ranks.collective, call, lists, streams, counts)
        return lists

    def _lists(self, **operands: Any) -> list[Sequence[Any]]:
        return [self._one_a_rank(each, name) for name, each in operands.items()]

    def _one_a_rank(self, values: Any, name: str) -> Sequence[Any]:
        each = listed(values, name)
        if len(each) != self.size:
            raise ValueError(f"{name} must hold one for each of {self.size} ranks, not {len(each)}")
        return each

    def _optional(self, values: Any, name: str) -> Sequence[Any] | None:
        return None if values is None else self._one_a_rank(values, name)

    def _each_or_all(self, value: Any, name: str) -> Sequence[Any]:
        is_list = isinstance(value, list | tuple)
        return self._one_a_rank(value, name) if is_list else [value] * self.size


def _open_on(devices: Sequence[int | str], options: Options) -> LocalPipeline:
    pipe = LocalPipeline.__new__(LocalPipeline)
    pipe._open(devices, options)
    return pipe
