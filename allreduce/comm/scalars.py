"""The allreduce of a number, which travels as an array of one element on the CPU."""

from typing import Any

import numpy as np

from allreduce.arrays import HostArray
from allreduce.backends.call import CallKey, CollectiveCall
from allreduce.comm.operands import op_name
from allreduce.dtypes import OpLike

SCALARS = (int, float, complex, np.generic)

_INT64 = range(-(1 << 63), 1 << 63)
_BOOKKEEPING = CollectiveCall("allreduce", is_bookkeeping=True).key[4:]  # What follows the wire.


def call_key(op: OpLike, path: str | None, wire: str | None) -> CallKey:
    """Return a scalar's call, to which a pipeline's path for GPUs does not apply."""
    return ("allreduce", op, path, wire) if path else ("allreduce", op, path, wire, *_BOOKKEEPING)


def as_array(
    scalar: Any, op: OpLike, ranks: int, out: object = None, feedback: object = None
) -> HostArray:
    """Return the array that is reduced for a scalar. Python's follow Python's arithmetic."""
    if out is not None:
        raise TypeError("the result for a scalar is returned, so it takes no `out`")
    if feedback is not None:
        raise TypeError("a scalar takes no `feedback`; pass an array")
    if not isinstance(scalar, int):
        return np.array(scalar)
    op = op_name(op)
    if op == "avg":
        return np.array(scalar, np.float64)
    if isinstance(scalar, bool) and op not in ("sum", "prod"):
        return np.array(scalar)
    scalar = int(scalar)
    worst = scalar * ranks if op == "sum" else abs(scalar) ** ranks if op == "prod" else scalar
    if worst not in _INT64:
        raise ValueError(
            f"an int travels as int64, which one of {scalar.bit_length()} bits could overflow in "
            f"'{op}' over {ranks} ranks; pass a float, or np.int64 to let it wrap"
        )
    return np.array(scalar, np.int64)


def as_scalar(result: HostArray, given: Any) -> Any:
    """Return a result as NumPy's scalar or as Python's, whichever was given."""
    return result[()] if isinstance(given, np.generic) else result.item()
