"""What one launch is to do, and the units in which its data travels."""

import itertools
from dataclasses import dataclass
from typing import Any

from allreduce.arrays import ArrayInfo, ceil_div
from allreduce.devices import layout
from allreduce.devices.base import KernelSpec
from allreduce.devices.parameter import Parameter
from allreduce.dtypes import ITEMSIZES
from allreduce.fault.signatures import make_header

WIRES = ("bf16", "q8_0")
REDUCTIONS = ("allreduce", "allreduce_many", "reduce_scatter")

# Kernels that only move bytes are compiled for one dtype of each size.
_STAND_INS = {"bfloat16": "float16", "int32": "float32", "int64": "float64"}
_MOVERS = ("stage", "unstage", "copy")
_LINE_BYTES = 16
_STAGED_ALIGNMENT = 128


@dataclass(frozen=True)
class Coding:
    """A wire format on one kind of device. A *unit* is what a thread sends at once."""

    elements: int
    nbytes: int
    ll_bytes: int
    granule: int  # A slice's units are a multiple of this.

    @classmethod
    def of(cls, dtype: str, wire: str, pack_bytes: int) -> "Coding":
        if wire == "q8_0":
            lines = layout.Q8_ELEMENTS // 8 + 1
            return cls(layout.Q8_ELEMENTS, layout.Q8_BYTES, lines * _LINE_BYTES, layout.WARP_SIZE)
        itemsize = ITEMSIZES["bfloat16" if wire == "bf16" else dtype]
        return cls(
            pack_bytes // itemsize, pack_bytes, 2 * pack_bytes, _STAGED_ALIGNMENT // pack_bytes
        )

    def units(self, count: int) -> int:
        return ceil_div(count, self.elements)


@dataclass(frozen=True)
class Task:
    """For allgather and reduce_scatter, `arrays` are this rank's part, and then the whole."""

    collective: str
    arrays: tuple[ArrayInfo, ...]
    op: str = "sum"
    wire: str = "exact"
    detail: int = 0  # As in `Signature`.

    @property
    def is_list(self) -> bool:
        return self.collective == "allreduce_many"

    @property
    def counts(self) -> list[int]:
        """Of the arrays whose units are sent: all of a list, or else the first."""
        return [array.count for array in (self.arrays if self.is_list else self.arrays[:1])]

    @property
    def dtype(self) -> str:
        return self.arrays[0].dtype

    @property
    def on_gpu(self) -> bool:
        return self.arrays[0].gpu is not None

    @property
    def nbytes(self) -> int:
        """Of the call's `x`, or list."""
        given = self.arrays[1:] if self.collective == "reduce_scatter" else self.arrays[:1]
        return sum(array.nbytes for array in (self.arrays if self.is_list else given))

    def coding(self, pack_bytes: int) -> Coding:
        return Coding.of(self.dtype, self.wire, pack_bytes)

    def units(self, coding: Coding) -> int:
        return sum(map(coding.units, self.counts))

    def header(self, path: str, **way: Any) -> bytes:
        return make_header(
            self.collective,
            count=sum(self.counts),
            dtype=self.dtype,
            op=self.op,
            wire=self.wire,
            path=path,
            on_gpu=self.on_gpu,
            detail=self.detail,
            **way,
        )

    def parameter(self, template: Any, coding: Coding) -> Parameter:
        if not self.is_list:
            return Parameter(template, self.arrays)
        starts = itertools.accumulate(map(coding.units, self.counts), initial=0)
        return Parameter(template, self.arrays, list(starts))

    def spec(self, kernel: str, view: str) -> KernelSpec:
        """Name a kernel for this task, leaving out what makes no difference to it."""
        only_moves = kernel in _MOVERS or self.collective not in REDUCTIONS
        is_bytes = only_moves and self.wire == "exact"
        return KernelSpec(
            kernel,
            dtype=_STAND_INS.get(self.dtype, self.dtype) if is_bytes else self.dtype,
            op="sum" if only_moves or kernel == "stage_wide" else self.op,
            view=view,
            wire=self.wire,
        )
