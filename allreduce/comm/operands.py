"""Checks a call's arrays against each other, and cuts the call into tasks."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from allreduce.arrays import ArrayInfo
from allreduce.backends.rmsnorm import Norm
from allreduce.backends.select import PATHS
from allreduce.backends.task import WIRES, Task
from allreduce.comm.options import require_choice
from allreduce.comm.overlap import is_segment, overlaps
from allreduce.devices.parameter import MAX_LISTED_ARRAYS
from allreduce.dtypes import FLOATS, OPS

_WIRE_DTYPES = {"bf16": ("float32", "bfloat16"), "q8_0": ("float32", "float16", "bfloat16")}
_NORM_ARRAYS = ("x", "residual", "weight")
_NORM_DTYPES = ("float32", "float16", "bfloat16")
_ON_ONE_DEVICE = "the arrays of one call must be on one device"


class CollectiveCall(NamedTuple):
    """A call, but for its arrays. For allgather and reduce_scatter they are the part, then the
    whole."""

    collective: str
    op: str = "sum"
    path: str | None = None
    wire: str | None = None
    root: int = 0
    eps: float | None = None  # Of the norm that follows an allreduce of x, residual and weight.
    # A compiled function's calls. Peers may have fused otherwise, so its norms go unannounced.
    is_compiled: bool = False
    uses_pdl: bool = True
    # The package's own call on CPU arrays, which a path or transport for GPUs must not refuse.
    is_bookkeeping: bool = False

    def require_known(self) -> None:
        """Check all that does not depend on the arrays."""
        require_choice("op", self.op, OPS)
        if self.path is not None:
            require_choice("path", self.path, PATHS)
        if self.wire is not None:
            require_choice("wire", self.wire, WIRES)
            if self.op not in ("sum", "avg"):
                raise ValueError(f"a lossy wire takes op 'sum' or 'avg', not '{self.op}'")

    def writes(self, index: int, rank: int) -> bool:
        """Whether a rank writes one of the call's arrays, or only reads it."""
        if self.collective == "broadcast":
            return rank != self.root
        if self.eps is not None:
            return index < 2
        return index != {"allgather": 0, "reduce_scatter": 1}.get(self.collective)


def checked_root(root: Any, ranks: int) -> int:
    if isinstance(root, bool) or not hasattr(root, "__index__"):
        raise TypeError(f"root must be a rank's number, not {root!r}")
    if not 0 <= root < ranks:
        raise ValueError(f"root must be from 0 to {ranks - 1}, not {root}")
    return operator.index(root)


def norm_call(
    x: Any, residual: Any, weight: Any, eps: Any, path: str | None
) -> tuple[CollectiveCall, Sequence[Any]]:
    """Return the order and the arrays of an `allreduce_rmsnorm`."""
    if isinstance(eps, bool) or not isinstance(eps, numbers.Real):
        raise TypeError(f"eps must be a number, not {type(eps).__name__}")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps must be finite and not negative, but is {eps}")
    arrays = (x, residual) if weight is None else (x, residual, weight)
    return CollectiveCall("allreduce", path=path, eps=float(eps)), arrays


def make_norm(eps: float, arrays: Sequence[ArrayInfo], shapes: Sequence[Sequence[int]]) -> Norm:
    if len({array.gpu for array in arrays}) > 1:
        raise ValueError(_ON_ONE_DEVICE)
    for name, array in zip(_NORM_ARRAYS, arrays, strict=False):
        if array.dtype not in _NORM_DTYPES:
            raise TypeError(f"{name} must be one of {', '.join(_NORM_DTYPES)}, not {array.dtype}")
    shape, *others = map(list, shapes)
    if not shape:
        raise ValueError("x must have the axes [..., columns]")
    for name, given, wanted in zip(_NORM_ARRAYS[1:], others, (shape, shape[-1:]), strict=False):
        if given != wanted:
            raise ValueError(f"{name} must have the shape {wanted} to suit x, not {given}")
    return Norm(tuple(arrays), shape[-1], eps)


def listed(arrays: Any, name: str = "arrays") -> Sequence[Any]:
    if isinstance(arrays, list | tuple):
        return arrays
    # An array can be iterated too, but by its rows.
    if hasattr(arrays, "shape") or isinstance(arrays, str) or not hasattr(arrays, "__iter__"):
        raise TypeError(f"{name} must be a list, not {type(arrays).__name__}")
    return list(arrays)


def make_tasks(
    order: CollectiveCall, arrays: Sequence[ArrayInfo], ranks: int
) -> list[tuple[Task, Sequence[int]]]:
    """Return each task, and which of the arrays it takes. All ranks cut a call alike."""
    order.require_known()
    if len({array.gpu for array in arrays}) > 1:
        raise ValueError(_ON_ONE_DEVICE)
    wires = {array.dtype: _wire_for(order, array.dtype) for array in arrays}
    if order.op == "avg" and (integers := sorted(wires.keys() - FLOATS)):
        raise TypeError(f"op 'avg' needs a floating-point array, not {integers[0]}")
    if order.collective != "allreduce_many":
        if len(arrays) == 2:
            _require_part_of(order.collective, arrays[0], arrays[1], ranks)
        task = Task(order.collective, tuple(arrays), order.op, wires[arrays[0].dtype], order.root)
        return [(task, range(len(arrays)))]

    tasks: list[tuple[Task, Sequence[int]]] = []
    for dtype, wire in wires.items():
        indices = [index for index, array in enumerate(arrays) if array.dtype == dtype]
        for start in range(0, len(indices), MAX_LISTED_ARRAYS):
            batch = indices[start : start + MAX_LISTED_ARRAYS]
            members = tuple(arrays[index] for index in batch)
            tasks.append((Task(order.collective, members, order.op, wire), batch))
    return tasks


def require_apart(
    order: CollectiveCall, arrays: Sequence[ArrayInfo], addresses: Sequence[int], rank: int
) -> None:
    for first, second in overlaps(arrays, addresses) if len(arrays) > 1 else ():
        if order.collective == "allreduce_many":
            raise ValueError(f"arrays {first} and {second} of the list share memory")
        if order.eps is not None:
            raise ValueError(f"{_NORM_ARRAYS[first]} and {_NORM_ARRAYS[second]} share memory")
        if not is_segment(arrays[0], arrays[1], addresses, rank):
            raise ValueError("x and out share memory, and one is not this rank's part of the other")


def _wire_for(order: CollectiveCall, dtype: str) -> str:
    if order.wire is None:
        return "exact"
    if dtype not in _WIRE_DTYPES[order.wire]:
        taken = ", ".join(_WIRE_DTYPES[order.wire])
        raise TypeError(f"wire '{order.wire}' takes arrays of {taken}, not {dtype}")
    return "exact" if (order.wire, dtype) == ("bf16", "bfloat16") else order.wire


def _require_part_of(collective: str, part: ArrayInfo, whole: ArrayInfo, ranks: int) -> None:
    part_name, whole_name = ("x", "out") if collective == "allgather" else ("out", "x")
    if part.dtype != whole.dtype:
        raise TypeError(f"{part_name} is {part.dtype}, but {whole_name} is {whole.dtype}")
    if whole.count != ranks * part.count:
        raise ValueError(
            f"{whole_name} must have {ranks} x {part.count} elements, as many as {part_name} for "
            f"each rank, but has {whole.count}"
        )
