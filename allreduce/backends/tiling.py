"""Cuts a message up for our kernels. Nothing here may depend on what only one rank knows.

In each *round*, every channel handles one *tile* of the array. A tile is a *slice* for each rank in
a two-shot or ring allreduce, and one slice otherwise.
"""

import math
from dataclasses import dataclass
from typing import Literal

from allreduce.arrays import ceil_div, round_up
from allreduce.backends.task import Task
from allreduce.devices.base import LL_KERNELS, Device, Grid
from allreduce.transport.geometry import Geometry

_MIN_UNITS_A_THREAD_GROUP = 128
_MAX_BLOCKS_WITHOUT_BARRIER = 8

# Which GPU kernels follow a gate, for ranks that compute while their calls wait.
Gating = Literal["never", "on own GPUs", "on a shared GPU"]


@dataclass(frozen=True)
class Tiling:
    kernel: str
    grid: Grid
    rounds: int
    slice_units: int


def choose_tiling(task: Task, path: str, device: Device, geometry: Geometry) -> Tiling:
    coding = task.coding(device.pack_bytes)
    is_allreduce = task.collective in ("allreduce", "allreduce_many")
    # The other collectives are each one half of two-shot, which is one shot.
    algorithm = "oneshot" if path == "twoshot" and not is_allreduce else path
    slices_per_tile = geometry.ranks if is_allreduce and path != "oneshot" else 1

    if algorithm == "ring":
        kernel, slot_units = "ring", geometry.ring_slice_bytes // coding.nbytes
    elif task.units(coding) * coding.nbytes * geometry.ranks <= geometry.ll_limit_bytes:
        kernel = f"{algorithm}_ll"
        slot_units = 2 * geometry.ll_slice_bytes // coding.ll_bytes
    else:
        kernel, slot_units = f"{algorithm}_simple", geometry.twoshot_slice_bytes // coding.nbytes

    # An empty array still takes a round, in which the headers are compared.
    units = max(1, ceil_div(task.units(coding), slices_per_tile))
    thread_groups = min(
        geometry.channels, ceil_div(units, device.thread_group_size(task.spec(kernel, "strided")))
    )
    thread_groups = min(
        thread_groups,
        max(1, task.units(coding) * coding.nbytes // geometry.least_thread_group_bytes),
    )
    if kernel in LL_KERNELS:
        # With no fence to pay for in each, spreading a small call over more blocks is quicker.
        thread_groups = max(
            thread_groups, min(geometry.blocks, ceil_div(units, _MIN_UNITS_A_THREAD_GROUP))
        )
    blocks = min(geometry.blocks, thread_groups)
    grid = Grid(blocks, ceil_div(thread_groups, blocks))

    granule = math.lcm(device.lockstep_lanes, coding.granule)
    units_per_thread_group = ceil_div(units, grid.thread_groups)
    rounds = ceil_div(units_per_thread_group, slot_units // granule * granule)
    return Tiling(kernel, grid, rounds, round_up(ceil_div(units_per_thread_group, rounds), granule))


def needs_entry_barrier(tiling: Tiling, gating: Gating) -> bool:
    """A gate takes microseconds, which a small call pays only where it could starve its peers."""
    if gating == "never" or tiling.grid.blocks <= _MAX_BLOCKS_WITHOUT_BARRIER:
        return False
    return gating == "on a shared GPU" or tiling.kernel not in LL_KERNELS
