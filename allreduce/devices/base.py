"""What the CPU and the GPU have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from allreduce.arrays import ArrayInfo
from allreduce.devices.layout import MAX_AXES

# Starts a kernel on a stream, with its `Call` as it is then. The CPU runs it to its end.
Launch = Callable[[int], None]


class KernelSpec(NamedTuple):
    """One compiled kernel. The CPU's serve every rank count and array, and ignore those fields."""

    kernel: str
    dtype: str = "float32"
    op: str = "sum"
    ranks: int = 2
    dense: bool = False


class Grid(NamedTuple):
    blocks: int
    teams_per_block: int

    @property
    def teams(self) -> int:
        return self.blocks * self.teams_per_block


def describe_array(call: Any, array: ArrayInfo) -> None:
    """Write an array's count and strides into a kernel's parameter."""
    if len(array.axes) > MAX_AXES:
        raise ValueError(f"the array has more than {MAX_AXES} strided axes; pass a copy")
    call.array.count = array.count
    call.array.axis_count = len(array.axes)
    call.array.axes[: len(array.axes)] = array.axes


class Memory(Protocol):
    """Memory that other processes can map. It is freed or unmapped with its last reference."""

    address: int

    def export(self) -> str:
        """Return the handle that `Device.attach` takes."""

    def stop_exporting(self) -> None:
        """Make the handle useless to anyone who has not attached yet, where that is possible."""


class Device(Protocol):
    gpu: int | None
    pack_bytes: int
    lockstep_lanes: int

    def team_size(self, kernel: str) -> int: ...

    def allocate(self, nbytes: int) -> Memory: ...

    def attach(self, handle: str, nbytes: int) -> Memory: ...

    def clear(self, address: int, nbytes: int) -> None: ...

    def read(self, address: int, nbytes: int) -> bytes: ...

    def prepare(self, spec: KernelSpec, grid: Grid, call: Any) -> Launch:
        """Load a kernel, and return the function that launches it."""

    def run(self, launch: Launch) -> None:
        """Launch on the device's own stream, and wait. Only for kernels that never wait."""
