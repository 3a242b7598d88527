"""The table of the collectives that a sweep times: their arrays, results and baselines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from allreduce.bench.patterns import ArrayLayout, Expected, Patterns
from allreduce.dtypes import DTYPES, OPS, float_limits

Item = TypeVar("Item")

ROOT = 0
NORM_EPS = 1e-6  # The default of `allreduce_rmsnorm`.
_NORM_COLUMNS = 4096
_NORM_SUM_ERROR = 1e-5  # Of a row's squares, added in F32 in any order.


@dataclass(frozen=True)
class Exchange:
    """A movement of data that NCCL and MPI have too."""

    name: str  # Ours, by which the path is chosen.
    nccl: str  # The method of CuPy's communicator.
    mpi: str  # The method of mpi4py's.
    bus_factor: Callable[[int], float]  # busbw over algbw for so many ranks, as in nccl-tests.
    is_in_place: bool = False  # Or else it reads its first array, and writes its second.
    reduces: bool = False
    has_root: bool = False

    def arguments(self, op: object) -> tuple[object, ...]:
        """Return what follows the arrays in each library's call, given its name for the op."""
        return (op,) * self.reduces + (ROOT,) * self.has_root


ALLREDUCE = Exchange(
    "allreduce", "allReduce", "Allreduce", lambda n: 2 * (n - 1) / n, is_in_place=True, reduces=True
)
_BROADCAST = Exchange(
    "broadcast", "broadcast", "Bcast", lambda n: 1, is_in_place=True, has_root=True
)
_ALLGATHER = Exchange("allgather", "allGather", "Allgather", lambda n: (n - 1) / n)
_REDUCE_SCATTER = Exchange(
    "reduce_scatter", "reduceScatter", "Reduce_scatter_block", lambda n: (n - 1) / n, reduces=True
)


@dataclass(frozen=True)
class TimedCollective:
    """What a sweep must know of a method of the pipelines."""

    name: str
    exchange: Exchange
    # Its arrays, in the method's order, given the most elements of the largest, and the ranks.
    layouts: Callable[[int, int], list[ArrayLayout]]
    expected: Callable[[Patterns, int, int], Expected]  # Of a rank's part, after one call.
    dtypes: Sequence[str] = tuple(DTYPES)
    ops: Sequence[str] = tuple(OPS)
    takes_wire: bool = False
    is_list: bool = False  # Whether it takes a list of its one array.
    is_async: bool = False  # Whether it returns a handle, which is waited for at once.
    has_norm: bool = False  # Whether an add and an RMS norm follow the exchange.

    def transfers(self, arrays: Sequence[Item]) -> list[tuple[Item, Item]]:
        """Return the source and the target of each exchange among a rank's arrays."""
        if self.is_list:
            return [(x, x) for x in arrays]
        return [(arrays[0], arrays[0 if self.exchange.is_in_place else 1])]


def _one_array(count: int, ranks: int) -> list[ArrayLayout]:
    return [ArrayLayout((count,))]


def _part_and_whole(count: int, ranks: int) -> list[ArrayLayout]:
    return [ArrayLayout((count // ranks,)), ArrayLayout((count - count % ranks,), parts=ranks)]


def _whole_and_part(count: int, ranks: int) -> list[ArrayLayout]:
    return _part_and_whole(count, ranks)[::-1]


def _norm_arrays(count: int, ranks: int) -> list[ArrayLayout]:
    columns = max(1, min(count, _NORM_COLUMNS))
    rows = ArrayLayout((count // columns, columns))
    return [rows, rows, ArrayLayout((columns,))]


def _reduced(patterns: Patterns, rank: int, part: int) -> Expected:
    return Expected(patterns.reduced(part))


def _from_root(patterns: Patterns, rank: int, part: int) -> Expected:
    return Expected(patterns.of(ROOT, part))


def _gathered(patterns: Patterns, rank: int, part: int) -> Expected:
    """Part 0 is `x`, and the others are those of `out`."""
    return Expected(patterns.of(part - 1 if part else rank, 0))


def _scattered(patterns: Patterns, rank: int, part: int) -> Expected:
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
        TimedCollective("broadcast", _BROADCAST, _one_array, _from_root),
        TimedCollective("allgather", _ALLGATHER, _part_and_whole, _gathered),
        TimedCollective("reduce_scatter", _REDUCE_SCATTER, _whole_and_part, _scattered),
    )
}
# Those that are timed through `torch.distributed.all_reduce`, with its `async_op`.
ASYNC_OP = {"allreduce": False, "allreduce_async": True}
