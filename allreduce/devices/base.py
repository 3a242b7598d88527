"""What the CPU and the GPU have in common."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from allreduce._native import Launch
from allreduce.devices.layout import Struct

LL_KERNELS = ("oneshot_ll", "twoshot_ll")
FUSED_GROUP_KERNELS = ("before_trade", "after_trade")
GROUP_BARRIER_KERNELS = ("group_barrier", *FUSED_GROUP_KERNELS)
SEGMENT_KERNELS = ("stage_segment", "unstage_segment", "copy_segment")


class KernelSpec(NamedTuple):
    """One compiled kernel. The CPU's serve every op, rank count and array alike."""

    kernel: str
    dtype: str = "float32"
    op: str = "sum"
    ranks: int = 0  # Any number, for a kernel that waits for nobody.
    view: str = "strided"
    collective: str = "allreduce"
    wire: str = "exact"
    pinned: bool = False
    pulls: bool = False
    out_of_place: bool = False  # Whether an allreduce reads its second array.
    one_pass_lanes: int = 0  # For a kernel of one pass, the most threads that a block may have.
    norm: tuple[str, ...] = ()  # For the kernels of `rmsnorm.h`: the residual's and weight's types.

    @property
    def pairs(self) -> int:
        """How many pairs of an exchange its parameter has."""
        return self.ranks if self.kernel == "exchange" else int(self.kernel in SEGMENT_KERNELS)


class OpKernel(NamedTuple):
    """One compiled kernel of the op library."""

    name: str  # A class of `csrc/ops/`, with its template's arguments.
    headers: tuple[str, ...]
    threads: int
    operands: int
    axes: int
    cluster: int = 1  # Its blocks.

    @property
    def needs_cub(self) -> bool:
        return "ops/sort.h" in self.headers


class Grid(NamedTuple):
    """The shape of a launch."""

    blocks: int
    thread_groups_per_block: int
    lanes: int = 0  # Of a thread group, if it has fewer than the kernel's most.

    @property
    def thread_groups(self) -> int:
        return self.blocks * self.thread_groups_per_block


class Memory(Protocol):
    """An allocation or a mapping, which is freed or unmapped with its last reference."""

    address: int

    def export(self) -> int:
        """Return a descriptor, for another process to pass to `Allocator.attach`."""

    def stop_exporting(self) -> None:
        """Make the handle useless to anyone who has not attached yet."""

    def make_private(self) -> None:
        """Put a copy at its address, which the processes that have attached it cannot reach."""


class Allocator(Protocol):
    """Allocates memory that other ranks can map."""

    def allocate(self, nbytes: int) -> Memory: ...

    def attach(self, handle: Any, nbytes: int) -> Memory:
        """Map another rank's memory. Within one process, the handle is that `Memory` itself."""


class Device(Allocator, Protocol):
    """The CPU or a GPU, as a place where the kernels of collectives run."""

    gpu: int | None
    pack_bytes: int
    lockstep_lanes: int

    @property
    def context(self) -> AbstractContextManager[None]:
        """What must be current while kernels are launched."""

    def thread_group_size(self, spec: KernelSpec) -> int: ...

    def clear(self, address: int, nbytes: int) -> None: ...

    def read(self, address: int, nbytes: int) -> bytes: ...

    def write(self, address: int, content: bytes) -> None: ...

    def prepare(self, spec: KernelSpec, grid: Grid, call: Struct, uses_pdl: bool = False) -> Launch:
        """Load a kernel, and return its launch, which takes the `Call` as it is each time.

        With `uses_pdl` it may start before the kernel ahead of it has ended. Only short calls gain:
        early blocks of a long one would crowd busy multiprocessors.
        """

    def run(self, launch: Launch) -> None:
        """Launch on the device's own stream, and wait. Only for kernels that never wait."""
