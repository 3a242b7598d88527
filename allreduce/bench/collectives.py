"""The table of the collectives that a sweep times: their arrays, results and baselines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from allreduce.bench.patterns import ArrayLayout, Expected, Patterns, Step
from allreduce.bench.skew import skewed_counts
from allreduce.dtypes import DTYPES, OPS, float_limits

Item = TypeVar("Item")

ROOT = 0  # Our calls' default.
SCALAR = 1.5
NORM_EPS = 1e-6  # The default of `allreduce_rmsnorm`.
_NORM_COLUMNS = 4096
_NORM_SUM_ERROR = 1e-5  # Of a row's squares, added in F32 in any order.
_TOKEN_COLUMNS = 2048
_MIN_TOKENS_A_PAIR = 8  # On average. Tokens are made shorter until so many fit.


@dataclass(frozen=True)
class Movement:
    """A movement of data that NCCL and MPI have too."""

    name: str  # Ours, by which the path is chosen.
    nccl: str  # The method of CuPy's communicator, or for an exchange NCCL's own function.
    mpi: str  # The method of mpi4py's.
    bus_factor: Callable[[int], float]  # busbw over algbw for so many ranks, as in nccl-tests.
    is_in_place: bool = False  # Or else it reads its first array, and writes its second.
    reduces: bool = False
    is_from_root: bool = False
    is_to_root: bool = False
    is_exchange: bool = False  # Whether each part goes to one rank, so that sends can make it.

    def arguments(self, op: object) -> tuple[object, ...]:
        """Return what follows the arrays in NCCL's or MPI's call, given its name for the op."""
        return (op,) * self.reduces + (ROOT,) * (self.is_from_root or self.is_to_root)

    def sends(self, rank: int) -> bool:
        return rank == ROOT or not self.is_from_root

    def receives(self, rank: int) -> bool:
        return rank == ROOT or not self.is_to_root


def _all_but_own(ranks: int) -> float:
    return (ranks - 1) / ranks


ALLREDUCE = Movement(
    "allreduce", "allReduce", "Allreduce", lambda n: 2 * (n - 1) / n, is_in_place=True, reduces=True
)
_BROADCAST = Movement(
    "broadcast", "broadcast", "Bcast", lambda n: 1, is_in_place=True, is_from_root=True
)
_REDUCE = Movement(
    "reduce", "reduce", "Reduce", lambda n: 1, is_in_place=True, reduces=True, is_to_root=True
)
_ALLGATHER = Movement("allgather", "allGather", "Allgather", _all_but_own)
_REDUCE_SCATTER = Movement(
    "reduce_scatter", "reduceScatter", "Reduce_scatter_block", _all_but_own, reduces=True
)
_GATHER = Movement("gather", "Gather", "Gather", _all_but_own, is_to_root=True, is_exchange=True)
_SCATTER = Movement(
    "scatter", "Scatter", "Scatter", _all_but_own, is_from_root=True, is_exchange=True
)
_ALLTOALL = Movement("alltoall", "AlltoAll", "Alltoall", _all_but_own, is_exchange=True)


@dataclass(frozen=True)
class TimedCollective:
    """What a sweep must know of a call of the pipelines."""

    name: str
    movement: Movement
    # Its arrays, in the method's order, given the most elements of the largest, and the ranks.
    layouts: Callable[[int, int], list[ArrayLayout]]
    expected: Callable[[Patterns, int, int], Expected]  # Of a rank's part, after one call.
    method: str | None = None  # Of the pipelines, if it is not `name`.
    dtypes: Sequence[str] = tuple(DTYPES)  # The first is the default.
    ops: Sequence[str] = tuple(OPS)
    takes_wire: bool = False
    is_list: bool = False  # Whether it takes a list of its one array.
    is_async: bool = False  # Whether it returns a handle, which is waited for at once.
    has_norm: bool = False  # Whether an add and an RMS norm follow the movement.
    names_out: bool = False  # Whether its last array is the keyword `out`.
    is_skewed: bool = False  # Whether it has counts, which change from call to call.
    is_scalar: bool = False  # Whether it takes a Python float in place of its array.

    def transfers(self, arrays: Sequence[Item]) -> list[tuple[Item, Item]]:
        """Return the source and the target of each movement among a rank's arrays."""
        if self.is_list:
            return [(x, x) for x in arrays]
        return [(arrays[0], arrays[0 if self.movement.is_in_place else 1])]

    def given(self, arrays: Sequence[Item], rank: int) -> list[Item | None]:
        """Return a rank's arrays, with None for one that only the root needs."""
        if not self.movement.is_exchange:
            return list(arrays)
        x, out = arrays
        return [
            x if self.movement.sends(rank) else None,
            out if self.movement.receives(rank) else None,
        ]

    def steps(self, layouts: Sequence[ArrayLayout], ranks: int) -> list[Step]:
        """Return the calls that are made in turn on arrays of these layouts."""
        if not self.is_skewed:
            return [[layouts] * ranks]
        x, out = layouts
        return [
            [(x.cut(step[rank].tolist()), out.cut(step[:, rank].tolist())) for rank in range(ranks)]
            for step in skewed_counts(x.shape[0], ranks)
        ]


def _one_array(count: int, ranks: int) -> list[ArrayLayout]:
    return [ArrayLayout((count,))]


def _one_element(count: int, ranks: int) -> list[ArrayLayout]:
    return _one_array(1, ranks)


def _two_arrays(count: int, ranks: int) -> list[ArrayLayout]:
    return _one_array(count, ranks) * 2


def _part_and_whole(count: int, ranks: int) -> list[ArrayLayout]:
    return [ArrayLayout((count // ranks,)), ArrayLayout((count - count % ranks,), parts=ranks)]


def _whole_and_part(count: int, ranks: int) -> list[ArrayLayout]:
    return _part_and_whole(count, ranks)[::-1]


def _two_wholes(count: int, ranks: int) -> list[ArrayLayout]:
    return _part_and_whole(count, ranks)[1:] * 2


def _token_arrays(count: int, ranks: int) -> list[ArrayLayout]:
    """Return room for the rows of any step. A popular rank receives more than any rank sends."""
    columns = _TOKEN_COLUMNS
    while columns > 1 and count < columns * ranks * _MIN_TOKENS_A_PAIR:
        columns //= 2
    sent = count // columns
    received = max(sent, int(skewed_counts(sent, ranks).sum(axis=1).max()))
    return [ArrayLayout((rows, columns), parts=ranks) for rows in (sent, received)]


def _norm_arrays(count: int, ranks: int) -> list[ArrayLayout]:
    columns = max(1, min(count, _NORM_COLUMNS))
    rows = ArrayLayout((count // columns, columns))
    return [rows, rows, ArrayLayout((columns,))]


def _reduced(patterns: Patterns, rank: int, part: int) -> Expected:
    return Expected(patterns.reduced(part))


def _reduced_into_out(patterns: Patterns, rank: int, part: int) -> Expected:
    return Expected(patterns.reduced(0) if part else patterns.of(rank, part))


def _reduced_on_root(patterns: Patterns, rank: int, part: int) -> Expected:
    return Expected(patterns.reduced(part) if rank == ROOT else patterns.of(rank, part))


def _from_root(patterns: Patterns, rank: int, part: int) -> Expected:
    return Expected(patterns.of(ROOT, part))


def _gathered(patterns: Patterns, rank: int, part: int) -> Expected:
    """Part 0 is `x`, and the others are those of `out`."""
    return Expected(patterns.of(part - 1 if part else rank, 0))


def _gathered_on_root(patterns: Patterns, rank: int, part: int) -> Expected:
    return _gathered(patterns, rank, part) if rank == ROOT else Expected(patterns.of(rank, part))


def _scattered(patterns: Patterns, rank: int, part: int) -> Expected:
    """The last part is `out`, and the others are those of `x`."""
    return Expected(patterns.of(ROOT, rank) if part == patterns.ranks else patterns.of(rank, part))


def _transposed(patterns: Patterns, rank: int, part: int) -> Expected:
    """The parts of `x` come first, and then those of `out`."""
    sender = part - patterns.ranks
    return Expected(patterns.of(rank, part) if sender < 0 else patterns.of(sender, rank))


def _reduced_and_scattered(patterns: Patterns, rank: int, part: int) -> Expected:
    """The last part is `out`, and the others are those of `x`."""
    return Expected(patterns.reduced(rank) if part == patterns.ranks else patterns.of(rank, part))


def _normalized(patterns: Patterns, rank: int, part: int) -> Expected:
    """The parts are `x`, the residual and the weight."""
    weight = patterns.of(rank, 2)
    residual = (patterns.reduced(0) + patterns.of(rank, 1)).astype(patterns.dtype)
    rows = residual.astype(np.float64).reshape(-1, weight.size)
    x = rows / np.sqrt((rows * rows).mean(-1, keepdims=True) + NORM_EPS) * weight
    error = float(float_limits(patterns.dtype).eps) + _NORM_SUM_ERROR
    return (Expected(x.ravel(), relative_error=error), Expected(residual), Expected(weight))[part]


TIMED_COLLECTIVES = {
    row.name: row
    for row in (
        TimedCollective("allreduce", ALLREDUCE, _one_array, _reduced, takes_wire=True),
        TimedCollective(
            "allreduce_async", ALLREDUCE, _one_array, _reduced, takes_wire=True, is_async=True
        ),
        TimedCollective(
            "allreduce_many", ALLREDUCE, _one_array, _reduced, takes_wire=True, is_list=True
        ),
        TimedCollective(
            "allreduce_rmsnorm",
            ALLREDUCE,
            _norm_arrays,
            _normalized,
            dtypes=("float32", "float16", "bfloat16"),
            ops=("sum",),
            has_norm=True,
        ),
        TimedCollective(
            "allreduce_out",
            replace(ALLREDUCE, is_in_place=False),
            _two_arrays,
            _reduced_into_out,
            method="allreduce",
            names_out=True,
        ),
        TimedCollective(
            "allreduce_scalar",
            ALLREDUCE,
            _one_element,
            _reduced,
            method="allreduce",
            dtypes=("float64",),
            ops=("sum",),
            is_scalar=True,
        ),
        TimedCollective("broadcast", _BROADCAST, _one_array, _from_root),
        TimedCollective("allgather", _ALLGATHER, _part_and_whole, _gathered),
        TimedCollective("reduce_scatter", _REDUCE_SCATTER, _whole_and_part, _reduced_and_scattered),
        TimedCollective("reduce", _REDUCE, _one_array, _reduced_on_root),
        TimedCollective("gather", _GATHER, _part_and_whole, _gathered_on_root),
        TimedCollective("scatter", _SCATTER, _whole_and_part, _scattered),
        TimedCollective("alltoall", _ALLTOALL, _two_wholes, _transposed),
        TimedCollective(
            "alltoallv",
            replace(_ALLTOALL, mpi="Alltoallv"),
            _token_arrays,
            _transposed,
            method="alltoall",
            is_skewed=True,
        ),
    )
}
# Those that are timed through `torch.distributed.all_reduce`, with its `async_op`.
ASYNC_OP = {"allreduce": False, "allreduce_async": True}
