"""Cuts a message up for our kernels. Nothing here may depend on what only one rank knows.

In each *round*, every channel handles one *tile* of the array. A tile is a *slice* for each rank in
a two-shot or ring allreduce, and one slice otherwise.
"""

import math
from dataclasses import dataclass

from allreduce.arrays import ceil_div, round_up
from allreduce.backends.call import CollectiveCall
from allreduce.devices.base import LL_KERNELS, Device, Grid
from allreduce.transport.geometry import Geometry

_MIN_UNITS_A_THREAD_GROUP = 128
_MAX_BLOCKS_WITHOUT_BARRIER = 8


@dataclass(frozen=True)
class Tiling:
    """The kernel for a call, its grid, and how its thread groups divide the message."""

    kernel: str
    grid: Grid
    rounds: int
    slice_units: int


def choose_tiling(call: CollectiveCall, device: Device, geometry: Geometry) -> Tiling:
    coding, algorithm = call.coding(device.pack_bytes), call.row.algorithms[call.choice.path]
    nbytes = call.units(coding) * coding.nbytes
    if algorithm == "ring":
        kernel, slot_units = "ring", geometry.ring_slice_bytes // coding.nbytes
    elif nbytes * geometry.ranks <= geometry.ll_limit_bytes:
        kernel, slot_units = f"{algorithm}_ll", 2 * geometry.ll_slice_bytes // coding.ll_bytes
    else:
        kernel, slot_units = f"{algorithm}_simple", geometry.twoshot_slice_bytes // coding.nbytes

    slices_per_tile = geometry.ranks if call.row.is_allreduce and algorithm != "oneshot" else 1
    # An empty array still takes a round, in which the headers are compared.
    units = max(1, ceil_div(call.units(coding), slices_per_tile))
    threads = device.thread_group_size(call.kernel_spec(kernel, "strided"))
    worthwhile = max(1, nbytes // geometry.min_thread_group_bytes)
    groups = min(geometry.channels, ceil_div(units, threads), worthwhile)
    if kernel in LL_KERNELS:
        # With no fence to pay for in each, spreading a small call over more blocks is quicker.
        groups = max(groups, min(geometry.blocks, ceil_div(units, _MIN_UNITS_A_THREAD_GROUP)))
    blocks = min(geometry.blocks, groups)
    grid = Grid(blocks, ceil_div(groups, blocks))

    granule = math.lcm(device.lockstep_lanes, coding.granule)
    units_per_group = ceil_div(units, grid.thread_groups)
    rounds = ceil_div(units_per_group, slot_units // granule * granule)
    return Tiling(kernel, grid, rounds, round_up(ceil_div(units_per_group, rounds), granule))


def needs_entry_barrier(tiling: Tiling, shares_gpu: bool) -> bool:
    """Whether a kernel should follow an entry barrier, for ranks that compute while calls wait.

    That takes microseconds, which a small call pays only where it could starve its peers.
    """
    is_large = tiling.grid.blocks > _MAX_BLOCKS_WITHOUT_BARRIER
    return is_large and (shares_gpu or tiling.kernel not in LL_KERNELS)
