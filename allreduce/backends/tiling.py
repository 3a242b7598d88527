"""Cuts a message up for our kernels. Nothing here may depend on what only one rank knows.

In each *round*, every channel handles one *tile* of the array. A tile is a *slice* for each rank in
a two-shot call or a ring allreduce, and one slice otherwise.
"""

import math
from dataclasses import dataclass

from allreduce.arrays import ceil_div, round_up
from allreduce.backends.call import CollectiveCall
from allreduce.devices import layout
from allreduce.devices.base import LL_KERNELS, Device, Grid
from allreduce.devices.compiler import MAX_BLOCK_THREADS
from allreduce.dtypes import DTYPES
from allreduce.transport.geometry import Geometry

_MIN_UNITS_A_THREAD_GROUP = 128
_MAX_BLOCKS_WITHOUT_BARRIER = 8
_MAX_PULLED_BYTES = 128 << 10


@dataclass(frozen=True)
class Tiling:
    """The kernel for a call, its grid, and how its thread groups divide the message."""

    kernel: str
    grid: Grid
    rounds: int
    slice_units: int
    one_pass_lanes: int = 0  # As in `KernelSpec`.


def choose_tiling(call: CollectiveCall, device: Device, geometry: Geometry) -> Tiling:
    coding, algorithm = call.coding(device.pack_bytes), call.row.algorithms[call.choice.path]
    nbytes = call.units(coding) * coding.nbytes
    if algorithm == "ring":
        # Partial sums have two slots, and FP8's are four times as wide as their units.
        slots_a_unit = ceil_div(DTYPES[call.dtype].widening, 2) if call.row.reduces else 1
        kernel, slot_units = "ring", geometry.ring_slice_bytes // coding.nbytes // slots_a_unit
    elif nbytes <= geometry.max_ll_bytes(algorithm) and (
        call.row.is_allreduce or algorithm == "oneshot"
    ):
        kernel, slot_units = f"{algorithm}_ll", 2 * geometry.ll_slice_bytes // coding.ll_bytes
    else:
        kernel, slot_units = f"{algorithm}_simple", _simple_bytes(call, geometry) // coding.nbytes
    granule = math.lcm(device.lockstep_lanes, coding.granule)
    slot_units -= slot_units % granule

    is_sliced = algorithm == "twoshot" or (algorithm == "ring" and call.row.is_allreduce)
    slices_per_tile = geometry.ranks if is_sliced else 1
    # An empty array still takes a round, in which the headers are compared.
    units = max(1, ceil_div(call.units(coding), slices_per_tile))
    fits_one_round = call.on_gpu and units <= geometry.blocks * slot_units
    # A kernel of one pass loads before it has opened its channel, too soon to renew any feedback.
    if fits_one_round and kernel in LL_KERNELS and not call.has_feedback:
        blocks = min(geometry.blocks, ceil_div(units, min(slot_units, _MIN_UNITS_A_THREAD_GROUP)))
        slice_units = round_up(ceil_div(units, blocks), granule)
        lanes, most = (one_pass_lanes(each, geometry.ranks) for each in (slice_units, slot_units))
        return Tiling(kernel, Grid(blocks, 1, lanes), 1, slice_units, most)

    threads = device.thread_group_size(call.kernel_spec(kernel, "strided"))
    worthwhile = max(1, nbytes // geometry.min_thread_group_bytes)
    groups = min(geometry.channels, ceil_div(units, threads), worthwhile)
    if kernel in LL_KERNELS:
        groups = max(groups, geometry.blocks)
    elif fits_one_round and kernel != "ring" and not geometry.is_pinned:
        groups = min(groups, geometry.blocks)  # Each more would pay for its own fences.
    blocks = min(geometry.blocks, groups)
    grid = Grid(blocks, ceil_div(groups, blocks))

    units_per_group = ceil_div(units, grid.thread_groups)
    rounds = ceil_div(units_per_group, slot_units)
    return Tiling(kernel, grid, rounds, round_up(ceil_div(units_per_group, rounds), granule))


def one_pass_lanes(units: int, ranks: int) -> int:
    """Return a thread for each unit, and if there is room, warps that post and poll the headers."""
    assert units <= MAX_BLOCK_THREADS, "an LL slot holds more units than a block has threads"
    return min(MAX_BLOCK_THREADS, units + 2 * header_lanes(ranks))


def header_lanes(ranks: int) -> int:
    """Return the threads of the warps that have a word each of all ranks' headers."""
    return round_up(ranks * layout.HEADER_WORDS, layout.WARP_SIZE)


def _simple_bytes(call: CollectiveCall, geometry: Geometry) -> int:
    """Only the root of a broadcast fills a slot. If that is pulled, it can be a whole bank."""
    larger_slice = max(geometry.twoshot_slice_bytes, geometry.ring_slice_bytes)
    if call.collective == "reduce":  # It has no replies, which leaves room in the L2 cache.
        return larger_slice
    if call.collective == "broadcast" and call.on_gpu and call.choice.pulls:
        return min(_MAX_PULLED_BYTES, geometry.ranks * larger_slice)
    return geometry.twoshot_slice_bytes


def needs_entry_barrier(tiling: Tiling, shares_gpu: bool) -> bool:
    """Whether a kernel should follow an entry barrier, for ranks that compute while calls wait.

    That takes microseconds, which a small call pays only where it could starve its peers.
    """
    is_large = tiling.grid.blocks > _MAX_BLOCKS_WITHOUT_BARRIER
    return is_large and (shares_gpu or tiling.kernel not in LL_KERNELS)
