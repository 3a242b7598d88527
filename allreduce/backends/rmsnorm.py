"""What follows the sum in `allreduce_rmsnorm`. Each rank does it alone, in a way of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from allreduce.arrays import ArrayInfo, ceil_div
from allreduce.backends.tiling import Tiling
from allreduce.devices import layout
from allreduce.devices.base import Device, Grid, KernelSpec
from allreduce.devices.parameter import Parameter

_THREAD_GROUP_PACKS = layout.THREAD_GROUP_WARPS * layout.WARP_SIZE
_MAX_ROWS = (1 << 31) - 1  # A GPU's blocks.


def row_means(values: Any) -> Any:
    return values.mean(-1, np.float64, keepdims=True).astype(np.float32)


def normalized(values: Any, eps: float) -> Any:
    return values * (1 / np.sqrt(row_means(values * values) + eps))


@dataclass(frozen=True)
class Norm:
    arrays: tuple[ArrayInfo, ...]  # x, the residual, and the weight if there is one.
    columns: int
    eps: float

    @property
    def pack_columns(self) -> int:
        return layout.GPU_PACK_BYTES // self.arrays[0].itemsize

    @property
    def is_dense(self) -> bool:
        return self.columns % self.pack_columns == 0 and all(
            array.contiguous and array.misalignment % layout.GPU_PACK_BYTES == 0
            for array in self.arrays
        )

    def can_join(self, tiling: Tiling) -> bool:
        """Whether the allreduce's own kernel can do it: see `oneshot_rmsnorm`."""
        x = self.arrays[0]
        has_one_turn = tiling.rounds == 1 and tiling.slice_units <= _THREAD_GROUP_PACKS
        has_stretches = x.count > 0 and self.columns % (layout.WARP_SIZE * self.pack_columns) == 0
        is_ll = x.gpu is not None and tiling.kernel == "oneshot_ll"
        return is_ll and has_one_turn and has_stretches and self.is_dense

    def parameter(self, template: Any) -> Parameter:
        template.columns, template.eps = self.columns, self.eps
        return Parameter(template, self.arrays, [0] * len(self.arrays))

    def after(self, spec: KernelSpec, parameter: Parameter) -> KernelSpec:
        _, residual, weight, *_ = (*(array.dtype for array in self.arrays), "NoWeight")
        view = "dense rows" if self.is_dense else parameter.view
        return spec._replace(view=view, norm=(residual, weight))


class NormPlan:
    """The norm as a step of its own, after any allreduce."""

    def __init__(self, norm: Norm, device: Device, states: int) -> None:
        """`states` are those of the allreduce's workspace, if it has one, and tell if it failed."""
        self._norm = norm
        self.on_gpu = device.gpu is not None
        if not self.on_gpu:
            return
        x = norm.arrays[0]
        rows, packs = x.count // norm.columns, ceil_div(norm.columns, norm.pack_columns)
        if rows > _MAX_ROWS:
            raise ValueError(f"x has {rows:,} rows, which is more than a GPU launches")
        parameter = norm.parameter(layout.Call(states=states))
        spec = norm.after(KernelSpec("rmsnorm", x.dtype), parameter)
        lanes = min(
            max(layout.WARP_SIZE, 1 << (packs - 1).bit_length()), device.thread_group_size(spec)
        )
        self.set_pointers = parameter.set_pointers
        self.launch = device.prepare(spec, Grid(rows, 1, lanes), parameter.call)

    def run(self, addresses: Sequence[int], stream: int) -> None:
        """On a GPU, this needs the context to be current."""
        if self.on_gpu:
            self.set_pointers(addresses)
            self.launch(stream)
            return
        norm = self._norm
        x, residual, *weight = map(ArrayInfo.in_numpy, norm.arrays, addresses)

        def rows_of(array: Any) -> Any:
            return np.ascontiguousarray(array, np.float32).reshape(-1, norm.columns)

        with np.errstate(all="ignore"):
            residual[...] = (rows_of(residual) + rows_of(x)).reshape(residual.shape)
            rows = normalized(rows_of(residual), norm.eps)
            x[...] = (rows * rows_of(*weight) if weight else rows).reshape(x.shape)
