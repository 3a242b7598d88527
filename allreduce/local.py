"""`LocalPipeline`: every rank in one process."""

from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Self

from allreduce import arrays as libraries
from allreduce.backends.select import Choice
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.comm.communicator import Communicator
from allreduce.comm.identities import Identities
from allreduce.comm.local_ranks import LocalRanks, Share
from allreduce.comm.operands import CollectiveCall, checked_root, listed, norm_call
from allreduce.comm.options import DEFAULT, make_options
from allreduce.comm.overlap import overlaps
from allreduce.comm.stats import Stats, stats_of
from allreduce.errors import describe_exception, list_by_rank, name_ranks
from allreduce.interrupts import uninterrupted


class LocalPipeline:
    """Reduces one array on each of several devices, from one thread. It needs no launcher or MPI.

    The calls are those of `Pipeline`, but for `allreduce_async`, with a list of arrays, one a rank,
    for each array there. `stream` is one stream for all ranks, or a list.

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
        self._identities: dict[tuple[int, bool], Identities] = {}
        self._ranks = exit_policy.set_up(self, lambda: LocalRanks(devices, options))

    @property
    def size(self) -> int:
        return len(self._ranks.communicators)

    @property
    def devices(self) -> tuple[int | str, ...]:
        return tuple(comm.device for comm in self._ranks.communicators)

    def allreduce(
        self,
        arrays: Iterable[Any],
        op: str = "sum",
        *,
        wire: str | None = None,
        path: str | None = None,
        stream: Any = None,
    ) -> Sequence[Any]:
        """Replace each array with their reduction, and return them.

        None contributes the op's identity, and counts in "avg".
        """
        arrays = self._one_a_rank(arrays, "arrays")
        given = [None if x is None else (x,) for x in arrays]
        self._collective(CollectiveCall("allreduce", op, path, wire), given, stream)
        return arrays

    def allreduce_many(
        self,
        lists: Iterable[Any],
        op: str = "sum",
        *,
        wire: str | None = None,
        path: str | None = None,
        stream: Any = None,
    ) -> Sequence[Any]:
        """Allreduce a list of arrays on each rank, and return the lists."""
        given = [
            each if each is None else listed(each) for each in self._one_a_rank(lists, "lists")
        ]
        self._collective(CollectiveCall("allreduce_many", op, path, wire), given, stream)
        return given

    def allreduce_rmsnorm(
        self,
        arrays: Iterable[Any],
        residuals: Iterable[Any],
        weights: Iterable[Any],
        eps: float = 1e-6,
        *,
        path: str | None = None,
        stream: Any = None,
    ) -> Sequence[Any]:
        """Add the arrays' sum to each residual, replace each array with the `rms_norm` of its
        residual, and return them."""
        arrays = self._one_a_rank(arrays, "arrays")
        others = self._one_a_rank(residuals, "residuals"), self._one_a_rank(weights, "weights")
        calls = [norm_call(*each, eps, path) for each in zip(arrays, *others, strict=True)]
        self._collective(calls[0][0], [members for _, members in calls], stream)
        return arrays

    def broadcast(
        self, arrays: Iterable[Any], root: int = 0, *, path: str | None = None, stream: Any = None
    ) -> Sequence[Any]:
        """Replace each array with that of rank `root`, and return them."""
        arrays = self._one_a_rank(arrays, "arrays")
        order = CollectiveCall("broadcast", path=path, root=checked_root(root, self.size))
        self._collective(order, list(zip(arrays, strict=True)), stream)
        return arrays

    def allgather(
        self,
        arrays: Iterable[Any],
        outs: Iterable[Any],
        *,
        path: str | None = None,
        stream: Any = None,
    ) -> Sequence[Any]:
        """Fill each of `outs` with all the arrays, in rank order, and return them."""
        outs = self._one_a_rank(outs, "outs")
        given = list(zip(self._one_a_rank(arrays, "arrays"), outs, strict=True))
        self._collective(CollectiveCall("allgather", path=path), given, stream)
        return outs

    def reduce_scatter(
        self,
        arrays: Iterable[Any],
        outs: Iterable[Any],
        op: str = "sum",
        *,
        path: str | None = None,
        stream: Any = None,
    ) -> Sequence[Any]:
        """Fill each of `outs` with its rank's part of the arrays' reduction, and return them."""
        outs = self._one_a_rank(outs, "outs")
        given = list(zip(outs, self._one_a_rank(arrays, "arrays"), strict=True))
        self._collective(CollectiveCall("reduce_scatter", op, path), given, stream)
        return outs

    def empty(self, shape: int | Sequence[int], dtype: Any, *, like: Any = None) -> list[Any]:
        """Return an array for each rank, as `Pipeline.empty` does. `like` is an array or a list."""
        likes = self._each_or_all(like, "like")

        def allocate() -> list[Any]:
            kinds = {
                comm.describe_empty(shape, dtype, likes[comm.rank], True)[-1] is None
                for comm in self._ranks.communicators
            }
            if len(kinds) > 1:
                raise ValueError("the ranks' arrays must all be on GPUs, or all on the CPU")
            return self._ranks.on_all(lambda comm: comm.empty(shape, dtype, likes[comm.rank], True))

        return self._ranks.in_turn(allocate)

    def synchronize(self) -> None:
        """Block until the queued calls have ended, and raise their fault."""
        self._ranks.in_turn(
            lambda: [comm.call(comm.synchronize) for comm in self._ranks.communicators]
        )

    def barrier(self) -> None:
        """The same as `synchronize`, since all ranks are here."""
        self.synchronize()

    def explain(
        self, x: Any, op: str = "sum", *, wire: str | None = None, path: str | None = None
    ) -> Choice:
        """As `Pipeline.explain`, for a list of arrays, or for any one of them."""
        self._ranks.communicators[0].require_open()
        if isinstance(x, list | tuple):
            x = next((each for each in x if each is not None), None)
        _, gpu = libraries.locate(x)
        comm = next(
            (comm for comm in self._ranks.communicators if comm.device == gpu),
            self._ranks.communicators[0],
        )
        return comm.planner.explain(CollectiveCall("allreduce", op, path, wire), x)

    def stats(self) -> list[Stats]:
        """Return each rank's, as `Pipeline.stats` does."""
        self._communicators[0].require_open()
        return list(map(stats_of, self._communicators))

    def close(self) -> None:
        """Finish queued calls, and free everything. Raises a fault that has not been raised yet."""
        try:
            self._ranks.close()
        finally:
            uninterrupted(self._identities.clear)

    def __enter__(self) -> Self:
        self._ranks.communicators[0].require_open()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is not None:
                exit_policy.leave_for(error, self._ranks.leave)
            self.close()
        except BaseException as interrupt:  # It may have come before either could begin.
            self._ranks.leave(describe_exception(interrupt), True)
            raise

    def __repr__(self) -> str:
        return f"<LocalPipeline on {list(self.devices)}{'' if self._ranks.is_open else ', closed'}>"

    @property
    def _communicators(self) -> Sequence[Communicator]:
        return self._ranks.communicators

    def _collective(
        self, order: CollectiveCall, given: Sequence[Sequence[Any] | None], stream: Any
    ) -> None:
        """`given` holds each rank's arrays, or None."""
        streams = self._each_or_all(stream, "stream")
        self._ranks.in_turn(self._make_call, order, given, streams)

    def _make_call(
        self, order: CollectiveCall, given: Sequence[Sequence[Any] | None], streams: Sequence[Any]
    ) -> None:
        present = {rank: arrays for rank, arrays in enumerate(given) if arrays is not None}
        if not present:
            raise ValueError("at least one rank must have an array, but all are None")
        if len(set(map(len, present.values()))) > 1:
            lengths = {rank: f"{len(arrays)} arrays" for rank, arrays in present.items()}
            raise ValueError(f"the ranks' lists differ in length\n{list_by_rank(lengths)}")
        if not any(present.values()):
            order.require_known()
            return
        bound = {
            rank: self._bind(self._ranks.communicators[rank], order, arrays, streams[rank])
            for rank, arrays in present.items()
        }
        _require_agreement(bound)
        _require_apart(order, bound)
        model = next(iter(bound.values()))
        if model.prepared.is_provisional:
            self._ranks.try_nccl()
            self._make_call(order, given, streams)
            return
        shares = [
            bound.get(comm.rank) or self._stand_in(comm, order, model)
            for comm in self._ranks.communicators
        ]
        sides = self._ranks.run(shares)
        for rank, arrays in present.items():
            if streams[rank] is not None and (model.prepared.plans or model.prepared.norm):
                self._ranks.communicators[rank].streams.keep_until_done(arrays, sides[rank])

    def _bind(
        self, comm: Communicator, order: CollectiveCall, arrays: Sequence[Any], stream: Any
    ) -> Share:
        try:
            prepared, addresses, library = comm.planner.bind(order, arrays)
            _, chosen = libraries.streams_for(library, prepared.gpu, stream)
        except (TypeError, ValueError) as error:
            raise type(error)(f"rank {comm.rank}: {error}") from None
        home = comm.rank if stream is None else self._ranks.home_of(chosen, comm.rank)
        return Share(prepared, addresses, chosen, home)

    def _stand_in(self, comm: Communicator, order: CollectiveCall, model: Share) -> Share:
        on_gpu = model.prepared.gpu is not None
        if (comm.rank, on_gpu) not in self._identities:
            device = comm.gpu if on_gpu and comm.gpu else comm.cpu
            self._identities[comm.rank, on_gpu] = uninterrupted(Identities, device)
        identities = self._identities[comm.rank, on_gpu]
        addresses, arrays = zip(
            *(identities.stand_in(array, order.op) for array in model.prepared.arrays), strict=True
        )
        prepared = comm.planner.prepare(order, arrays)
        # It has no stream of its own to follow, but must be part of a capture that the others are.
        return Share(prepared, addresses, model.stream, model.home)

    def _one_a_rank(self, values: Any, name: str) -> Sequence[Any]:
        each = listed(values, name)
        if len(each) != self.size:
            raise ValueError(f"{name} must hold one for each of {self.size} ranks, not {len(each)}")
        return each

    def _each_or_all(self, value: Any, name: str) -> Sequence[Any]:
        is_list = isinstance(value, list | tuple)
        return self._one_a_rank(value, name) if is_list else [value] * self.size


def _require_agreement(shares: dict[int, Share]) -> None:
    kinds = {
        rank: [(array.dtype, array.count, array.gpu is None) for array in share.prepared.arrays]
        for rank, share in shares.items()
    }
    for across_ranks in zip(*kinds.values(), strict=True):
        if len(set(across_ranks)) > 1:
            words = {
                rank: f"{dtype}[{count}] on {'the CPU' if on_cpu else 'a GPU'}"
                for rank, (dtype, count, on_cpu) in zip(kinds, across_ranks, strict=True)
            }
            raise ValueError(f"the ranks' arrays differ\n{list_by_rank(words)}")
    labels = {rank: share.prepared.label for rank, share in shares.items()}
    if len(set(labels.values())) > 1:  # As when the rows of a norm differ.
        raise ValueError(f"the ranks' calls differ\n{list_by_rank(labels)}")


def _require_apart(order: CollectiveCall, shares: dict[int, Share]) -> None:
    places = [(rank, index) for rank in shares for index in range(len(shares[rank].addresses))]
    arrays = [array for share in shares.values() for array in share.prepared.arrays]
    addresses = [address for share in shares.values() for address in share.addresses]
    for pair in overlaps(arrays, addresses):
        sharers = [places[each] for each in pair]
        ranks = {rank for rank, _ in sharers}
        if len(ranks) > 1 and any(order.writes(index, rank) for rank, index in sharers):
            raise ValueError(f"the arrays of {name_ranks(ranks)} share memory")
