"""What an op does on a GPU, as data: its launches and its scratch memory. Planning needs no GPU."""

import ctypes
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from allreduce.arrays import ceil_div
from allreduce.devices import layout
from allreduce.devices.base import OpKernel
from allreduce.ops.view import ABSENT, SCRATCH, View, contiguous, merged

WARP = layout.WARP_SIZE
THREADS = 128
_SCRATCH_ALIGNMENT = 256
_MAX_BLOCKS = (1 << 31) - 1


class Launch(NamedTuple):
    kernel: OpKernel
    blocks: int
    operands: Sequence[View]
    walk: ctypes.Structure
    settings: ctypes.Structure
    # Shared memory that a block takes if it starts early, to keep its like off its multiprocessor.
    claimed_bytes: int = 0


class MatrixProduct(NamedTuple):
    """`out = x @ w.T` by cuBLAS. All three are matrices with contiguous rows."""

    out: View
    x: View
    w: View
    workspace: View


@dataclass
class Plan:
    architecture: int
    multiprocessors: int
    is_shared: bool = False  # With other ranks.
    settled: Container[int] = ()  # The slots that no kernel ahead of these is still writing.
    steps: list[Launch | MatrixProduct] = field(default_factory=list)
    scratch_bytes: int = 0

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block may have."""
        if self.architecture < 80:
            return 64 << 10
        return {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}.get(self.architecture, 99 << 10)

    @property
    def largest_cluster(self) -> int:
        """The most blocks that can share an item."""
        if self.architecture < 90:
            return 1
        # Ranks that wait for this one may leave few free multiprocessors side by side.
        return 4 if self.is_shared else 8

    def scratch(self, dtype: str, shape: Sequence[int]) -> View:
        """Return memory that lasts for one call."""
        view = contiguous(dtype, tuple(shape), SCRATCH, self.scratch_bytes)
        nbytes = view.count * view.itemsize
        self.scratch_bytes += ceil_div(nbytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return view

    def launch(
        self,
        header: str,
        kernel: str,
        operands: Sequence[View | None],
        settings: tuple[str, dict[str, Any]],
        *,
        threads: int = THREADS,
        items_per_block: int = 1,
        blocks_per_item: int = 1,
        spreads: bool = False,
    ) -> None:
        """Add a kernel, with an item of work for each element of the operands, once broadcast.

        `settings` names a struct of `ops/parameters.h`, and has its fields. A list of views stands
        for a `Walk`, and a number for a `Divisor`. A kernel that `spreads` counts on having one
        block on each multiprocessor.
        """
        views = merged([view or ABSENT for view in operands])
        struct_name, fields = settings
        inner_walks = [value for value in fields.values() if isinstance(value, list)]
        axes = max(walked[0].ndim for walked in (views, *inner_walks))
        structs = layout.op_layout(len(views), axes)
        struct = structs[struct_name]()
        for name, value in fields.items():
            _fill(struct, name, value)
        walk = structs["Walk"]()
        _fill_walk(walk, views)
        formats = sorted({f"quant/{view.dtype}.h" for view in views if view.is_quantized})
        blocks = ceil_div(walk.count, items_per_block) * blocks_per_item
        if blocks > _MAX_BLOCKS:
            raise ValueError(f"the call needs {blocks:,} blocks, which is more than a GPU launches")
        if blocks:
            headers = (f"ops/{header}.h", *formats)
            compiled = OpKernel(kernel, headers, threads, len(views), axes, blocks_per_item)
            # Early blocks go wherever there is room first, so two might share a multiprocessor.
            claims = spreads and blocks <= self.multiprocessors and not self.is_shared
            claimed_bytes = claims * (self.shared_bytes // 2 + 1024)
            self.steps.append(Launch(compiled, blocks, views, walk, struct, claimed_bytes))


def template(name: str, *arguments: object) -> str:
    """Return the name of an instance of a C++ template."""
    spelt = (str(each).lower() if isinstance(each, bool) else str(each) for each in arguments)
    return f"{name}<{','.join(spelt)}>"


def _fill(struct: Any, name: str, value: Any) -> None:
    member = getattr(struct, name)
    if isinstance(value, list):
        _fill_walk(member, value)
    elif type(member).__name__ == "Divisor":
        _fill_divisor(member, value)
    else:
        setattr(struct, name, value)


def _fill_walk(walk: Any, views: Sequence[View]) -> None:
    walk.count = views[0].count
    for divisor, strides, axis in zip(
        walk.extents, walk.strides, range(-1, -1 - len(walk.extents), -1), strict=True
    ):
        is_padding = -axis > views[0].ndim
        _fill_divisor(divisor, 1 if is_padding else max(1, views[0].shape[axis]))
        strides[: len(views)] = [0 if is_padding else view.strides[axis] for view in views]


def _fill_divisor(divisor: Any, value: int) -> None:
    """By Granlund and Montgomery's method, which `divide` in `ops/walk.h` completes."""
    divisor.value = value
    divisor.shift = (value - 1).bit_length()
    divisor.multiplier = (((1 << divisor.shift) - value) << 64) // value + 1
