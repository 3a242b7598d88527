"""The tables of the dtypes that collectives take, and of their reductions.

A new dtype needs a row here and its name in `DType` of `csrc/layout.h`. Unless the kernels of
another serve it, it also needs its `Format` in `csrc/collectives/formats.h`. Elsewhere a dtype goes
by its name, which is NumPy's and PyTorch's.
"""

import functools
import importlib
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

# A dtype of NumPy or PyTorch, or anything that NumPy takes for one.
DTypeLike: TypeAlias = Any
OpLike: TypeAlias = Any  # A key of `OPS`, or the constant of mpi4py or PyTorch for one.
Kind: TypeAlias = Literal["float", "complex", "signed", "unsigned", "bool"]


class Op(NamedTuple):
    """A reduction."""

    member: str  # Of `Op` in `csrc/layout.h`.
    kinds: tuple[Kind, ...]  # Of the dtypes that have it.
    needs: str  # Those kinds in words.
    identity: float
    mpi_name: str | None
    torch_name: str | None


_INTEGERS: tuple[Kind, ...] = ("signed", "unsigned", "bool")
_ANY = (*_INTEGERS, "float", "complex"), "any"
_ORDERED = (*_INTEGERS, "float"), "a real"
_BITS = _INTEGERS, "an integer or bool"

OPS = {
    "sum": Op("sum", *_ANY, -0.0, "SUM", "SUM"),  # 0.0 would turn a sum of -0.0 into 0.0.
    # An average of integers would be rounded.
    "avg": Op("avg", ("float", "complex"), "a floating-point", -0.0, None, "AVG"),
    "min": Op("min", *_ORDERED, np.inf, "MIN", "MIN"),
    "max": Op("max", *_ORDERED, -np.inf, "MAX", "MAX"),
    "prod": Op("prod", *_ANY, 1, "PROD", "PRODUCT"),
    "and": Op("bit_and", *_BITS, -1, "BAND", "BAND"),
    "or": Op("bit_or", *_BITS, 0, "BOR", "BOR"),
    "xor": Op("bit_xor", *_BITS, 0, "BXOR", "BXOR"),
    "land": Op("logical_and", *_BITS, 1, "LAND", None),
    "lor": Op("logical_or", *_BITS, 0, "LOR", None),
    "lxor": Op("logical_xor", *_BITS, 0, "LXOR", None),
}

# Where the kernels must combine a kind's elements otherwise than those of its `computes_as`.
_KERNEL_OPS: dict[Kind, dict[str, str]] = {
    "signed": {"min": "signed_min", "max": "signed_max"},
    "complex": {"prod": "complex_prod"},
    "bool": {
        **dict.fromkeys(("sum", "max", "or"), "logical_or"),
        **dict.fromkeys(("prod", "min", "and"), "logical_and"),
        "xor": "logical_xor",
    },
}


@dataclass(frozen=True)
class DType:
    """What the collectives must know of an element type."""

    name: str
    itemsize: int
    kind: Kind
    nccl_name: str | None = None  # None if NCCL only carries its bytes.
    module: str = "numpy"  # Where its NumPy type is defined.

    @functools.cached_property
    def ops(self) -> tuple[str, ...]:
        return tuple(name for name, op in OPS.items() if self.kind in op.kinds)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_widened(self) -> bool:
        """Whether it is added in F32, and rounded at the end."""
        return self.is_float and self.itemsize < 4

    @property
    def accumulator(self) -> str:
        return "float32" if self.is_widened else self.name

    @property
    def widening(self) -> int:
        """How many times as large as an element its accumulator is."""
        return 4 // self.itemsize if self.is_widened else 1

    @property
    def computes_as(self) -> str:
        """The dtype whose kernels reduce it. A complex number is two of that one's elements."""
        if self.kind == "complex":
            return f"float{4 * self.itemsize}"
        return self.name if self.is_float else f"uint{8 * self.itemsize}"

    @property
    def word_bytes(self) -> int:
        """The size of what the kernels take for an element."""
        return DTYPES[self.computes_as].itemsize

    @property
    def moves_as(self) -> str:
        """The dtype of the kernels that only move its bytes."""
        return f"uint{8 * self.word_bytes}"

    def kernel_op(self, op: str) -> str:
        """Return the member of `Op` by which the kernels of `computes_as` reduce it."""
        return _KERNEL_OPS.get(self.kind, {}).get(op, OPS[op].member)

    def identity(self, op: str) -> bytes:
        """Return the element that changes no result of a reduction."""
        value: complex = OPS[op].identity
        dtype = numpy_dtype(self.name)
        if op in ("min", "max") and self.kind == "bool":
            value = op == "min"
        elif op in ("min", "max") and (not self.is_float or np.isnan(dtype.type(value))):
            limits = float_limits(dtype) if self.is_float else np.iinfo(dtype)  # It has no inf.
            value = limits.max if op == "min" else limits.min
        elif self.kind == "complex" and not value:
            value = complex(-0.0, -0.0)
        return np.array(value).astype(dtype).tobytes()


DTYPES = {
    row.name: row
    for row in (
        DType("float32", 4, "float", "NCCL_FLOAT32"),
        DType("float16", 2, "float", "NCCL_FLOAT16"),
        DType("bfloat16", 2, "float", "NCCL_BFLOAT16", module="ml_dtypes"),
        DType("float64", 8, "float", "NCCL_FLOAT64"),
        DType("int32", 4, "signed", "NCCL_INT32"),
        DType("int64", 8, "signed", "NCCL_INT64"),
        DType("uint8", 1, "unsigned", "NCCL_UINT8"),
        DType("bool", 1, "bool"),
        DType("int8", 1, "signed", "NCCL_INT8"),
        DType("int16", 2, "signed"),
        DType("uint16", 2, "unsigned"),
        DType("uint32", 4, "unsigned", "NCCL_UINT32"),
        DType("uint64", 8, "unsigned", "NCCL_UINT64"),
        DType("complex64", 8, "complex"),
        DType("complex128", 16, "complex"),
        DType("float8_e4m3fn", 1, "float", module="ml_dtypes"),
        DType("float8_e5m2", 1, "float", module="ml_dtypes"),
    )
}
ITEMSIZES = {name: row.itemsize for name, row in DTYPES.items()}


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


def opaque_name(dtype: DTypeLike) -> str:
    """Describe an array's dtype that `DTYPES` lacks, and so can only be moved. Else return ""."""
    is_numpy = isinstance(dtype, np.dtype)
    if is_numpy and dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds Python objects, which cannot be sent")
    name = str(dtype).removeprefix("torch.")
    return "" if name in DTYPES else name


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
