"""What an op does on a GPU, as data: its launches and its scratch memory. Planning needs no GPU."""

import ctypes
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from allreduce.arrays import ceil_div
from allreduce.devices import layout
from allreduce.devices.base import OpKernel
from allreduce.ops.view import ABSENT, SCRATCH, TensorView, contiguous, merged

WARP = layout.WARP_SIZE
THREADS = 128
_SCRATCH_ALIGNMENT = 256
_MAX_BLOCKS = (1 << 31) - 1


class OpLaunch(NamedTuple):
    """A kernel of ours with its grid and its parameters, all but the addresses."""

    kernel: OpKernel
    blocks: int
    operands: Sequence[TensorView]
    iterator: ctypes.Structure
    settings: ctypes.Structure
    # Shared memory that a block takes with PDL, so that no two of them share a multiprocessor.
    claimed_bytes: int = 0


class CublasGemm(NamedTuple):
    """A call of cuBLAS for `out = x @ w.T`. All three are matrices with contiguous rows."""

    out: TensorView
    x: TensorView
    w: TensorView
    workspace: TensorView


@dataclass
class OpPlan:
    """The steps of an op on one kind of GPU, which the op's `on_gpu` adds."""

    architecture: int
    multiprocessors: int
    is_shared: bool = False  # Whether other ranks use the GPU too.
    settled: Container[int] = ()  # The slots that no kernel ahead of these is still writing.
    steps: list[OpLaunch | CublasGemm] = field(default_factory=list)
    scratch_bytes: int = 0

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block may have."""
        if self.architecture < 80:
            return 64 << 10
        return {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}.get(self.architecture, 99 << 10)

    @property
    def max_cluster_size(self) -> int:
        """The most blocks that can share an item."""
        if self.architecture < 90:
            return 1
        # Ranks that wait for this one may leave few free multiprocessors side by side.
        return 4 if self.is_shared else 8

    def scratch(self, dtype: str, shape: Sequence[int]) -> TensorView:
        """Return memory that lasts for one call."""
        view = contiguous(dtype, tuple(shape), SCRATCH, self.scratch_bytes)
        nbytes = view.count * view.itemsize
        self.scratch_bytes += ceil_div(nbytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return view

    def launch(
        self,
        header: str,
        kernel: str,
        operands: Sequence[TensorView | None],
        settings: tuple[str, dict[str, Any]],
        *,
        threads: int = THREADS,
        items_per_block: int = 1,
        blocks_per_item: int = 1,
        spreads: bool = False,
    ) -> None:
        """Add a kernel, with an item of work for each element of the operands, once broadcast.

        `settings` names a struct of `ops/parameters.h`, and has its fields. A list of views stands
        for a `TensorIterator`, and a number for a `Divisor`. A kernel that `spreads` counts on
        having one block on each multiprocessor.
        """
        views = merged([view or ABSENT for view in operands])
        struct_name, fields = settings
        inner_iterators = [value for value in fields.values() if isinstance(value, list)]
        axes = max(each[0].ndim for each in (views, *inner_iterators))
        structs = layout.op_layout(len(views), axes)
        struct = structs[struct_name]()
        for name, value in fields.items():
            _fill(struct, name, value)
        iterator = structs["TensorIterator"]()
        _fill_iterator(iterator, views)
        formats = sorted({f"quant/{view.dtype}.h" for view in views if view.is_quantized})
        blocks = ceil_div(iterator.count, items_per_block) * blocks_per_item
        if blocks > _MAX_BLOCKS:
            raise ValueError(f"the call needs {blocks:,} blocks, which is more than a GPU launches")
        if blocks:
            headers = (f"ops/{header}.h", *formats)
            compiled = OpKernel(kernel, headers, threads, len(views), axes, blocks_per_item)
            # With PDL, blocks go where there is room first, so two might share a multiprocessor.
            claims = spreads and blocks <= self.multiprocessors and not self.is_shared
            claimed_bytes = claims * (self.shared_bytes // 2 + 1024)
            self.steps.append(OpLaunch(compiled, blocks, views, iterator, struct, claimed_bytes))


def template(name: str, *arguments: object) -> str:
    """Return the name of an instance of a C++ template."""
    spelt = (str(each).lower() if isinstance(each, bool) else str(each) for each in arguments)
    return f"{name}<{','.join(spelt)}>"


def _fill(struct: ctypes.Structure, name: str, value: Any) -> None:
    member = getattr(struct, name)
    if isinstance(value, list):
        _fill_iterator(member, value)
    elif type(member).__name__ == "Divisor":
        _fill_divisor(member, value)
    else:
        setattr(struct, name, value)


def _fill_iterator(iterator: ctypes.Structure, views: Sequence[TensorView]) -> None:
    iterator.count = views[0].count
    for divisor, strides, axis in zip(
        iterator.extents, iterator.strides, range(-1, -1 - len(iterator.extents), -1), strict=True
    ):
        is_padding = -axis > views[0].ndim
        _fill_divisor(divisor, 1 if is_padding else max(1, views[0].shape[axis]))
        strides[: len(views)] = [0 if is_padding else view.strides[axis] for view in views]


def _fill_divisor(divisor: ctypes.Structure, value: int) -> None:
    """Fill in Granlund and Montgomery's constants, for `divide` of `ops/tensor_iterator.h`."""
    divisor.value = value
    divisor.shift = (value - 1).bit_length()
    divisor.multiplier = (((1 << divisor.shift) - value) << 64) // value + 1
