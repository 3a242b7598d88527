"""Cuts a message up for our kernels. Nothing here may depend on what only one rank knows.

In each *round*, every channel reduces one *tile* of the array. A tile is one *slice* for one-shot,
and a slice for each rank otherwise.
"""

from dataclasses import dataclass

from allreduce.devices.base import Device, Grid
from allreduce.devices.compiler import STAMPED_KERNELS
from allreduce.transport.geometry import Geometry

# Two-shot sends stamped words while the ranks' arrays together are no larger than this.
GPU_STAMPED_BYTES = 4 << 20
CPU_STAMPED_BYTES = 2 << 10
_FEWEST_PACKS_A_TEAM = 128


@dataclass(frozen=True)
class Tiling:
    kernel: str
    grid: Grid
    rounds: int
    slice_packs: int


def choose_tiling(path: str, nbytes: int, device: Device, geometry: Geometry) -> Tiling:
    kernel, slot_bytes = _choose_kernel(path, nbytes, device, geometry)
    team_size = device.team_size(kernel)
    slices_per_tile = 1 if path == "oneshot" else geometry.ranks
    # An empty array still takes a round, in which the headers are compared.
    packs = max(1, _divide_up(nbytes, device.pack_bytes * slices_per_tile))

    teams = min(geometry.channels, _divide_up(packs, team_size))
    if kernel in STAMPED_KERNELS:
        # With no fence to pay for each team, spreading a small call over more blocks is quicker.
        teams = max(teams, min(geometry.blocks, _divide_up(packs, _FEWEST_PACKS_A_TEAM)))
    blocks = min(geometry.blocks, teams)
    grid = Grid(blocks, _divide_up(teams, blocks))

    packs_per_team = _divide_up(packs, grid.teams)
    rounds = _divide_up(packs_per_team, slot_bytes // device.pack_bytes)
    warps = _divide_up(packs_per_team, rounds * device.lockstep_lanes)
    return Tiling(kernel, grid, rounds, warps * device.lockstep_lanes)


def _choose_kernel(path: str, nbytes: int, device: Device, geometry: Geometry) -> tuple[str, int]:
    if path == "oneshot":
        return "oneshot", geometry.stamped_slice_bytes
    if path == "ring":
        return "ring", geometry.ring_slice_bytes
    limit = CPU_STAMPED_BYTES if device.gpu is None else GPU_STAMPED_BYTES
    if nbytes * geometry.ranks <= limit:
        return "twoshot_stamped", geometry.stamped_slice_bytes
    return "twoshot_flagged", geometry.twoshot_slice_bytes


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)
