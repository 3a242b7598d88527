"""The table of the dtypes that collectives take.

A new one needs a row here, its name in `DType` of `csrc/layout.h`, and its `Format` in
`csrc/collectives/reduction.h`. Elsewhere a dtype goes by its name, which is NumPy's and PyTorch's.
"""

import functools
import importlib
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

# A dtype of NumPy or PyTorch, or anything that NumPy takes for one.
DTypeLike: TypeAlias = Any

OPS = ("sum", "avg", "min", "max")
_INTEGER_OPS = ("sum", "min", "max")  # An average of integers would be rounded.


@dataclass(frozen=True)
class DType:
    """What the collectives must know of an element type."""

    name: str
    itemsize: int
    accumulator: str  # The dtype in which it is added.
    nccl_name: str | None  # None if NCCL lacks it, and so can only carry its bytes.
    is_float: bool = False
    module: str = "numpy"  # Where its NumPy type is defined.

    @property
    def ops(self) -> tuple[str, ...]:
        return OPS if self.is_float else _INTEGER_OPS

    @property
    def is_widened(self) -> bool:
        """Whether it is added in a wider type, and rounded at the end."""
        return self.accumulator != self.name

    @property
    def moves_as(self) -> str:
        """The first dtype of its size. Kernels that only move bytes are compiled for that one."""
        return next(each.name for each in DTYPES.values() if each.itemsize == self.itemsize)

    def identity(self, op: str) -> bytes:
        """Return the element that changes no result of a reduction."""
        if self.is_float:  # Not 0.0, which would turn a sum of -0.0 into 0.0.
            lowest, highest, zero = -np.inf, np.inf, -0.0
        else:
            lowest, highest, zero = np.iinfo(self.name).min, np.iinfo(self.name).max, 0
        value = {"sum": zero, "avg": zero, "min": highest, "max": lowest}[op]
        return np.array(value, numpy_dtype(self.name)).tobytes()


DTYPES = {
    row.name: row
    for row in (
        DType("float32", 4, "float32", "NCCL_FLOAT32", is_float=True),
        DType("float16", 2, "float32", "NCCL_FLOAT16", is_float=True),
        DType("bfloat16", 2, "float32", "NCCL_BFLOAT16", is_float=True, module="ml_dtypes"),
        DType("float64", 8, "float64", "NCCL_FLOAT64", is_float=True),
        DType("int32", 4, "int32", "NCCL_INT32"),
        DType("int64", 8, "int64", "NCCL_INT64"),
        DType("uint8", 1, "uint8", "NCCL_UINT8"),
    )
}
ITEMSIZES = {name: row.itemsize for name, row in DTYPES.items()}
FLOATS = tuple(name for name, row in DTYPES.items() if row.is_float)


def dtype_name(dtype: DTypeLike) -> str:
    """Return a dtype's key in `DTYPES`, or raise TypeError if it has none."""
    if type(dtype).__module__ == "torch" or (isinstance(dtype, str) and dtype in DTYPES):
        name = str(dtype).removeprefix("torch.")
    else:
        dtype = np.dtype(dtype)
        name = dtype.name
        if not dtype.isnative:
            raise TypeError(f"the byte order of {dtype.str} is not native; convert it with astype")
    if name not in DTYPES:
        raise TypeError(f"dtype {name} is not supported; use one of {', '.join(DTYPES)}")
    return name


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype of a name. Only now is `ml_dtypes` imported: that takes a second."""
    dtype: np.dtype[Any] = np.dtype(getattr(_module_of(name), name))
    return dtype


def float_limits(dtype: np.dtype[Any]) -> "np.finfo[Any]":
    limits: np.finfo[Any] = _module_of(dtype.name).finfo(dtype)
    return limits


def _module_of(name: str) -> Any:
    return importlib.import_module(DTYPES[name].module) if name in DTYPES else np
