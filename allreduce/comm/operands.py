"""Checks a call's arguments and arrays, before anything is sent."""

import math
import numbers
import operator
import sys
from collections.abc import Sequence
from typing import Any

from allreduce._native import register_op_constant
from allreduce.arrays import Array, ArrayInfo
from allreduce.backends.call import CallKey, CollectiveCall
from allreduce.backends.select import PATHS
from allreduce.collectives import COLLECTIVES
from allreduce.comm.counts import GivenCounts
from allreduce.comm.options import require_choice
from allreduce.comm.overlap import is_segment, overlaps
from allreduce.dtypes import DTYPES, OPS
from allreduce.wires import EXACT, LOSSY_WIRES, wire_for

_MAX_AXES = 64  # NumPy's limit, and CuPy's.
_NORM_DTYPES = ("float32", "float16", "bfloat16")


def listed(arrays: Any, name: str = "arrays") -> Sequence[Any]:
    if isinstance(arrays, (list, tuple)):  # A union would be built on every call.
        return arrays
    # An array can be iterated too, but by its rows.
    if hasattr(arrays, "shape") or isinstance(arrays, str) or not hasattr(arrays, "__iter__"):
        raise TypeError(f"{name} must be a list, not {type(arrays).__name__}")
    return list(arrays)


def checked_root(root: Any, ranks: int) -> int:
    if isinstance(root, bool) or not hasattr(root, "__index__"):
        raise TypeError(f"root must be a rank's number, not {root!r}")
    if not 0 <= root < ranks:
        raise ValueError(f"root must be from 0 to {ranks - 1}, not {root}")
    return operator.index(root)


def checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be an integer or a sequence of them, not {shape!r}") from None
    if any(extent < 0 for extent in extents):
        raise ValueError(f"shape must not be negative, but is {extents}")
    if len(extents) > _MAX_AXES or math.prod(max(extent, 1) for extent in extents) >> 56:
        raise ValueError(f"shape {extents} is too large")
    return extents


def checked_call(key: CallKey, ranks: int, counts: GivenCounts) -> CollectiveCall:
    """Return a call whose op is a name, and whose root and eps are checked and plain numbers."""
    call = CollectiveCall(*key)
    eps: Any = call.eps
    if isinstance(eps, bool) or not isinstance(eps, numbers.Real):
        raise TypeError(f"eps must be a number, not {type(eps).__name__}")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps must be finite and not negative, but is {eps}")
    if any(each is not None for each in counts):
        call = call._replace(collective=call.row.with_counts or call.collective)
    return call._replace(op=op_name(call.op), root=checked_root(call.root, ranks), eps=float(eps))


def op_name(op: Any) -> Any:
    """Return our name for a constant of mpi4py or PyTorch, and anything else as it is."""
    if isinstance(op, str):
        return op
    mpi, torch = sys.modules.get("mpi4py.MPI"), sys.modules.get("torch.distributed")
    if mpi and isinstance(op, mpi.Op):
        library, names = mpi, {row.mpi_name: name for name, row in OPS.items() if row.mpi_name}
    elif torch and type(op).__module__.startswith("torch") and "Op" in type(op).__name__:
        library = torch.ReduceOp
        names = {row.torch_name: name for name, row in OPS.items() if row.torch_name}
    else:
        return op
    for theirs, ours in names.items():
        if op == (constant := getattr(library, theirs)):
            register_op_constant(constant)
            return ours
    raise TypeError(f"op must be one of {', '.join(names)} of {library.__name__}, not {op!r}")


def with_feedback(call: CollectiveCall, given: Sequence[Any]) -> CollectiveCall:
    """Return a call that knows of its feedback, which an allreduce is given after `out` and `x`."""
    if call.collective != "allreduce" or len(given) < 3 or given[2] is None:
        return call
    return call._replace(feedback_index=1 if given[0] is None else 2)


def without_absent(call: CollectiveCall, given: Sequence[Any], rank: int) -> Sequence[Array]:
    """Return a rank's arrays, without those that are optional and None, or only the root's."""
    row = call.row
    if row.has_norm and given[-1] is None:
        return given[:2]
    if call.collective == "allreduce" and len(given) > 1:
        return given[int(given[0] is None) : 3 if call.has_feedback else 2]
    if not row.operands[-1].is_roots_only:
        return given
    if rank == call.root and given[-1] is None:
        raise TypeError(f"{row.operands[-1].name} must be an array on the root, not None")
    return given if rank == call.root else given[:1]


def require_known(call: CollectiveCall) -> None:
    """Check all that does not depend on the arrays."""
    require_choice("collective", call.collective, tuple(COLLECTIVES))
    require_choice("op", call.op, tuple(OPS))
    if call.path is not None:
        require_choice("path", call.path, PATHS)
    if call.wire is not None:
        require_choice("wire", call.wire, LOSSY_WIRES)
        if call.op not in ("sum", "avg"):
            raise ValueError(f"a lossy wire takes op 'sum' or 'avg', not '{call.op}'")


def require_valid(call: CollectiveCall, arrays: Sequence[ArrayInfo]) -> None:
    """Check that a call can be made on arrays of these devices and dtypes."""
    require_known(call)
    if len({array.gpu for array in arrays}) > 1:
        raise ValueError("the arrays of one call must be on one device")
    row = call.row
    sent = [(row.operand(i).name, x) for i, x in enumerate(arrays) if row.operand(i).is_sent]
    dtypes = dict.fromkeys(x.dtype for _, x in sent)
    for dtype in dtypes:
        wire_for(call.wire, dtype)
    if unfit := sorted(dtype for dtype in dtypes if call.op not in DTYPES[dtype].ops):
        raise TypeError(f"op '{call.op}' needs {OPS[call.op].needs} array, not {unfit[0]}")
    if not row.is_list and len({(x.dtype, x.opaque) for _, x in sent}) > 1:
        raise TypeError(", but ".join(f"{name} is {x.opaque or x.dtype}" for name, x in sent))


def require_feedback(
    call: CollectiveCall, arrays: Sequence[ArrayInfo], shapes: Sequence[Sequence[int]]
) -> None:
    """Check the feedback of an allreduce, which follows its `x`."""
    *_, x, feedback = arrays
    if call.wire is None:
        raise ValueError(f"feedback needs a lossy wire: pass one of {', '.join(LOSSY_WIRES)}")
    if wire_for(call.wire, x.dtype) is EXACT:
        raise ValueError(
            f"feedback needs a lossy wire, but '{call.wire}' carries {x.dtype} exactly"
        )
    if feedback.dtype != "float32":
        raise TypeError(f"feedback must be float32, not {feedback.dtype}")
    wanted, given = map(list, shapes[-2:])
    if given != wanted:
        raise ValueError(f"feedback must have the shape {wanted} of x, not {given}")


def norm_columns(
    call: CollectiveCall, arrays: Sequence[ArrayInfo], shapes: Sequence[Sequence[int]]
) -> int:
    """Check the arrays of an `allreduce_rmsnorm`, and return the length of its rows."""
    names = [operand.name for operand in call.row.operands]
    for name, array in zip(names, arrays, strict=False):
        if array.dtype not in _NORM_DTYPES:
            raise TypeError(f"{name} must be one of {', '.join(_NORM_DTYPES)}, not {array.dtype}")
    shape, *others = map(list, shapes)
    if not shape:
        raise ValueError("x must have the axes [..., columns]")
    for name, given, wanted in zip(names[1:], others, (shape, shape[-1:]), strict=False):
        if given != wanted:
            raise ValueError(f"{name} must have the shape {wanted} to suit x, not {given}")
    return shape[-1]


def require_apart(
    call: CollectiveCall, arrays: Sequence[ArrayInfo], addresses: Sequence[int], own_start: int
) -> None:
    """Refuse arrays that share memory, unless one is this rank's own part of the other.

    That part begins at element `own_start` of the whole.
    """
    for first, second in overlaps(arrays, addresses):
        if call.row.is_list:
            raise ValueError(f"arrays {first} and {second} of the list share memory")
        one, other = call.row.operands[first], call.row.operands[second]
        if (
            call.collective == "allreduce"
            and other.is_sent
            and is_segment(arrays[0], arrays[1], addresses, 0)
        ):
            continue
        if one.is_whole or not other.is_whole:
            raise ValueError(f"{one.name} and {other.name} share memory")
        if not is_segment(arrays[first], arrays[second], addresses, own_start):
            raise ValueError("x and out share memory, and one is not this rank's part of the other")
