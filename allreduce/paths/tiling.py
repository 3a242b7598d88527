"""Cuts a message up for our kernels. Nothing here may depend on what only one rank knows.

In each *round*, every channel handles one *tile* of the array. A tile is a *slice* for each rank in
a two-shot or ring allreduce, and one slice otherwise.
"""

import math
from dataclasses import dataclass
from typing import Literal

from allreduce.devices.base import STAMPED_KERNELS, Device, Grid
from allreduce.paths.task import Task, divide_up, round_up
from allreduce.transport.geometry import Geometry

_FEWEST_UNITS_A_TEAM = 128
_MOST_UNGATED_BLOCKS = 8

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
    elif task.units(coding) * coding.nbytes * geometry.ranks <= geometry.stamped_limit_bytes:
        kernel = f"{algorithm}_stamped"
        slot_units = 2 * geometry.stamped_slice_bytes // coding.stamped_bytes
    else:
        kernel, slot_units = f"{algorithm}_flagged", geometry.twoshot_slice_bytes // coding.nbytes

    # An empty array still takes a round, in which the headers are compared.
    units = max(1, divide_up(task.units(coding), slices_per_tile))
    teams = min(geometry.channels, divide_up(units, device.team_size(task.spec(kernel, "strided"))))
    teams = min(teams, max(1, task.units(coding) * coding.nbytes // geometry.least_team_bytes))
    if kernel in STAMPED_KERNELS:
        # With no fence to pay for each team, spreading a small call over more blocks is quicker.
        teams = max(teams, min(geometry.blocks, divide_up(units, _FEWEST_UNITS_A_TEAM)))
    blocks = min(geometry.blocks, teams)
    grid = Grid(blocks, divide_up(teams, blocks))

    group = math.lcm(device.lockstep_lanes, coding.group)
    units_per_team = divide_up(units, grid.teams)
    rounds = divide_up(units_per_team, slot_units // group * group)
    return Tiling(kernel, grid, rounds, round_up(divide_up(units_per_team, rounds), group))


def needs_gate(tiling: Tiling, gating: Gating) -> bool:
    """A gate takes microseconds, which a small call pays only where it could starve its peers."""
    if gating == "never" or tiling.grid.blocks <= _MOST_UNGATED_BLOCKS:
        return False
    return gating == "on a shared GPU" or tiling.kernel not in STAMPED_KERNELS
