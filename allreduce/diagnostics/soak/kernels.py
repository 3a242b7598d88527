"""Compiles a soak's GPU kernels beforehand, on all cores.

Left to its first use, each would hold up every rank for a second, and then look like a leak.
"""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from allreduce.arrays import ArrayInfo
from allreduce.backends.call import CollectiveCall
from allreduce.bench.context import BenchContext
from allreduce.collectives import COLLECTIVES
from allreduce.comm.communicator import Communicator
from allreduce.comm.planner import Metas
from allreduce.devices.layout import GPU_PACK_BYTES
from allreduce.diagnostics.soak.calls import CallKind
from allreduce.dtypes import ITEMSIZES

_SMALL_BYTES = 4 << 10  # A GPU takes the same kernels for all smaller sizes.


def load_kernels(context: BenchContext, kinds: Sequence[CallKind], sizes: tuple[int, int]) -> None:
    """Load the kernels of these kinds of call. A node's ranks divide the compiling. Collective."""
    context.on_each(functools.partial(_load_on, kinds=kinds, sizes=sizes))


def _load_on(rank: Communicator, kinds: Sequence[CallKind], sizes: tuple[int, int]) -> None:
    neighbours = rank.topology.neighbours_of(rank.bootstrap.rank)
    share = kinds[neighbours.index(rank.bootstrap.rank) :: len(neighbours)]
    plan = functools.partial(_plan, rank, sizes)

    def compile_share() -> None:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0)) // len(neighbours) + 1) as threads:
            list(threads.map(plan, share))

    rank.bootstrap.all_or_none(compile_share)
    # The others' shares are in the node's cache now.
    rank.bootstrap.all_or_none(lambda: list(map(plan, set(kinds) - set(share))))


def _plan(rank: Communicator, sizes: tuple[int, int], kind: CallKind) -> None:
    """Plan a call as the root and not, for each size and layout. That sends nothing."""
    row = COLLECTIVES[kind.row.method.removesuffix("_async")]
    if kind.row.has_unequal_counts and row.with_counts:
        row = COLLECTIVES[row.with_counts]
    operands = (
        row.operands[:1] if row.is_allreduce and "out" not in kind.row.keywords else row.operands
    )
    roots = {rank.rank, (rank.rank + 1) % rank.size} if row.has_root else {0}
    # One plan of an exchange serves all counts.
    parts = (
        {0}
        if row.is_exchange
        else set(_part_counts(sizes, kind, rank.size if row.has_whole else 1))
    )
    for root, part in itertools.product(roots, parts):
        call = CollectiveCall(row.name, kind.op or "sum", kind.path, root=root)
        given = [each for each in operands if root == rank.rank or not each.is_roots_only]
        counts = [part * rank.size if each.is_whole else part for each in given]
        for arrays in _layouts(rank, kind.dtype, counts):
            rank.planner.load_kernels(call, arrays)


def _part_counts(sizes: tuple[int, int], kind: CallKind, parts: int) -> Iterator[int]:
    """Yield counts of a part for each octave of sizes."""
    low, high = sizes
    octaves = range((high // _SMALL_BYTES).bit_length())
    for nbytes in (low, *(max(low, high >> octave) for octave in octaves)):
        count = nbytes // parts // GPU_PACK_BYTES * GPU_PACK_BYTES // ITEMSIZES[kind.dtype]
        # An aligned array has other kernels if its last pack is short.
        yield from (count, count + 1)


def _layouts(rank: Communicator, dtype: str, counts: Sequence[int]) -> Iterator[Metas]:
    """Yield arrays of these counts: aligned, misaligned and strided."""
    gpu, itemsize = rank.gpu.index if rank.gpu else None, ITEMSIZES[dtype]
    for stride, offset in ((itemsize, 0), (itemsize, itemsize), (2 * itemsize, 0)):
        yield tuple(ArrayInfo(gpu, dtype, count, ((count, stride),), offset) for count in counts)
