"""The allreduce of a number, which travels as an array of one element on the CPU."""

from typing import Any

import numpy as np

from allreduce.arrays import HostArray
from allreduce.backends.call import CallKey, CollectiveCall
from allreduce.comm.operands import op_name
from allreduce.dtypes import OpLike

SCALARS = (int, float, complex, np.generic)

_MAX_INT = np.iinfo(np.int64).max
_BOOKKEEPING = tuple(CollectiveCall("allreduce", is_bookkeeping=True))[
    CollectiveCall._fields.index("root") : CollectiveCall._fields.index("arrays")
]


def call_key(op: OpLike, path: str | None, wire: str | None) -> CallKey:
    """Return a scalar's call, to which a pipeline's path for GPUs does not apply."""
    return ("allreduce", op, path, wire) if path else ("allreduce", op, path, wire, *_BOOKKEEPING)


def as_array(scalar: Any, op: OpLike, ranks: int, out: object = None) -> HostArray:
    """Return the array that is reduced for a scalar. Python's follow Python's arithmetic."""
    if out is not None:
        raise TypeError("the result for a scalar is returned, so it takes no `out`")
    if not isinstance(scalar, int):
        return np.array(scalar)
    op = op_name(op)
    if op == "avg":
        return np.array(scalar, np.float64)
    if isinstance(scalar, bool) and op not in ("sum", "prod"):
        return np.array(scalar)
    size = abs(scalar)
    if (
        size > _MAX_INT
        or (size**ranks if op == "prod" else size * ranks * (op == "sum")) > _MAX_INT
    ):
        raise ValueError(
            f"an int travels as int64, which one of {size.bit_length()} bits could overflow in "
            f"'{op}' over {ranks} ranks; pass a float, or np.int64 to let it wrap"
        )
    return np.array(scalar, np.int64)


def as_scalar(result: HostArray, given: Any) -> Any:
    """Return a result as NumPy's scalar or as Python's, whichever was given."""
    return result[()] if isinstance(given, np.generic) else result.item()
