"""Compiles a soak's GPU kernels beforehand, on all cores.

Left to its first use, each would hold up every rank for a second, and then look like a leak.
"""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from allreduce.arrays import ArrayInfo
from allreduce.backends.call import CollectiveCall
from allreduce.bench.context import BenchContext
from allreduce.comm.communicator import Communicator
from allreduce.devices.layout import GPU_PACK_BYTES
from allreduce.diagnostics.soak.calls import CallKind, counts_for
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
    """Plan a call in each octave, aligned and not. That loads its kernels, and sends nothing."""
    call = CollectiveCall(kind.collective.removesuffix("_async"), kind.op or "sum", kind.path)
    gpu = rank.gpu.index if rank.gpu else None
    itemsize, (low, high), ranks = ITEMSIZES[kind.dtype], sizes, rank.bootstrap.size
    octaves = range((high // _SMALL_BYTES).bit_length())
    for nbytes in {low, *(max(low, high >> octave) for octave in octaves)}:
        # An aligned array has other kernels if its last pack is short.
        whole = (nbytes - nbytes % (ranks * GPU_PACK_BYTES)) // itemsize
        for total, offset in ((whole, 0), (whole + 1, 0), (whole, itemsize)):
            # A plan takes the part before the whole.
            counts = sorted(counts_for(kind.collective, total, ranks))
            arrays = (
                ArrayInfo(gpu, kind.dtype, count, ((count, itemsize),), offset) for count in counts
            )
            rank.planner.load_kernels(call, tuple(arrays))
