"""What an op does on a GPU, as data: its launches and its scratch memory. Planning needs no GPU."""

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
    iterator: bytes
    settings: bytes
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
        formats = sorted({f"quant/{view.dtype}.h" for view in views if view.is_quantized})
        blocks = ceil_div(views[0].count, items_per_block) * blocks_per_item
        if blocks > _MAX_BLOCKS:
            raise ValueError(f"the call needs {blocks:,} blocks, which is more than a GPU launches")
        if blocks:
            headers = (f"ops/{header}.h", *formats)
            compiled = OpKernel(kernel, headers, threads, len(views), axes, blocks_per_item)
            # With PDL, blocks go where there is room first, so two might share a multiprocessor.
            claims = spreads and blocks <= self.multiprocessors and not self.is_shared
            claimed_bytes = claims * (self.shared_bytes // 2 + 1024)
            structs = _iterator(views, axes), _settings(struct_name, fields, axes)
            iterator, packed = (layout.ops.narrowed(each, len(views), axes) for each in structs)
            self.steps.append(OpLaunch(compiled, blocks, views, iterator, packed, claimed_bytes))


def template(name: str, *arguments: object) -> str:
    """Return the name of an instance of a C++ template."""
    spelt = (str(each).lower() if isinstance(each, bool) else str(each) for each in arguments)
    return f"{name}<{','.join(spelt)}>"


def _settings(struct_name: str, fields: dict[str, Any], axes: int) -> layout.Struct:
    struct = getattr(layout.ops, struct_name)()
    for name, value in fields.items():
        if isinstance(value, list):
            value = _iterator(value, axes)
        elif isinstance(getattr(struct, name), layout.ops.Divisor):
            value = _divisor(value)
        setattr(struct, name, value)
    return struct


def _iterator(views: Sequence[TensorView], axes: int) -> layout.Struct:
    """Return the `TensorIterator` of views of one shape, padded to so many axes."""
    fastest_first = range(-1, -1 - views[0].ndim, -1)
    extents = [max(1, views[0].shape[axis]) for axis in fastest_first]
    return layout.ops.TensorIterator(
        count=views[0].count,
        extents=[_divisor(extent) for extent in extents + [1] * (axes - len(extents))],
        strides=[[view.strides[axis] for view in views] for axis in fastest_first],
    )


def _divisor(value: int) -> layout.Struct:
    """Return Granlund and Montgomery's constants, for `divide` of `ops/tensor_iterator.h`."""
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << 64) // value + 1
    return layout.ops.Divisor(value=value, multiplier=multiplier, shift=shift)
