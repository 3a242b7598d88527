"""Checks a call's arrays against each other, and cuts the call into tasks."""

import itertools
import operator
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from allreduce.arrays import FLOATS, ArrayInfo
from allreduce.core.options import require_choice
from allreduce.devices.parameter import MOST_LISTED_ARRAYS
from allreduce.paths.select import OPS
from allreduce.paths.task import WIRES, Task

_WIRE_DTYPES = {"bf16": ("float32", "bfloat16"), "q8_0": ("float32", "float16", "bfloat16")}


class Order(NamedTuple):
    """A call, but for its arrays. For allgather and reduce_scatter they are the part, then the
    whole."""

    collective: str
    op: str = "sum"
    path: str | None = None
    wire: str | None = None
    root: int = 0

    def writes(self, index: int, rank: int) -> bool:
        """Whether a rank writes one of the call's arrays, or only reads it."""
        if self.collective == "broadcast":
            return rank != self.root
        return index != {"allgather": 0, "reduce_scatter": 1}.get(self.collective)


def checked_root(root: Any, ranks: int) -> int:
    if isinstance(root, bool) or not hasattr(root, "__index__"):
        raise TypeError(f"root must be a rank's number, not {root!r}")
    if not 0 <= root < ranks:
        raise ValueError(f"root must be from 0 to {ranks - 1}, not {root}")
    return operator.index(root)


def listed(arrays: Any, name: str = "arrays") -> Sequence[Any]:
    if isinstance(arrays, list | tuple):
        return arrays
    # An array can be iterated too, but by its rows.
    if hasattr(arrays, "shape") or isinstance(arrays, str) or not hasattr(arrays, "__iter__"):
        raise TypeError(f"{name} must be a list, not {type(arrays).__name__}")
    return list(arrays)


def make_tasks(
    order: Order, arrays: Sequence[ArrayInfo], ranks: int
) -> list[tuple[Task, Sequence[int]]]:
    """Return each task, and which of the arrays it takes. All ranks cut a call alike."""
    require_choice("op", order.op, OPS)
    if len({array.gpu for array in arrays}) > 1:
        raise ValueError("the arrays of one call must be on one device")
    wires = {array.dtype: _wire_for(order, array.dtype) for array in arrays}
    if order.op == "avg" and (integers := sorted(wires.keys() - FLOATS)):
        raise TypeError(f"op 'avg' needs a floating-point array, not {integers[0]}")
    if order.collective != "allreduce_many":
        if len(arrays) == 2:
            _require_part_of(order.collective, arrays[0], arrays[1], ranks)
        task = Task(order.collective, tuple(arrays), order.op, wires[arrays[0].dtype], order.root)
        return [(task, range(len(arrays)))]

    # Every task carries the whole list's digest, so that the first already catches any difference.
    digest = zlib.crc32(repr([(array.dtype, array.count) for array in arrays]).encode())
    tasks: list[tuple[Task, Sequence[int]]] = []
    for dtype, wire in wires.items():
        indices = [index for index, array in enumerate(arrays) if array.dtype == dtype]
        for start in range(0, len(indices), MOST_LISTED_ARRAYS):
            batch = indices[start : start + MOST_LISTED_ARRAYS]
            members = tuple(arrays[index] for index in batch)
            tasks.append((Task(order.collective, members, order.op, wire, digest), batch))
    return tasks


def find_overlap(arrays: Sequence[ArrayInfo], addresses: Sequence[int]) -> list[int]:
    """Return the indices of two arrays that surely share memory, or none.

    Strided arrays may interleave, so only their first elements count.
    """
    spans = sorted(
        (address, address + (array.nbytes if array.contiguous else 1), index)
        for index, (array, address) in enumerate(zip(arrays, addresses, strict=True))
        if array.count
    )
    for (_, end, first), (start, _, second) in itertools.pairwise(spans):
        if start < end:
            return sorted((first, second))
    return []


def require_apart_or_in_place(
    part: ArrayInfo, whole: ArrayInfo, addresses: Sequence[int], rank: int
) -> None:
    offset = addresses[0] - addresses[1]
    overlaps = part.contiguous and whole.contiguous and -part.nbytes < offset < whole.nbytes
    if overlaps and part.count and offset != rank * part.nbytes:
        raise ValueError("x and out share memory, and one is not this rank's part of the other")


def _wire_for(order: Order, dtype: str) -> str:
    if order.wire is None:
        return "exact"
    require_choice("wire", order.wire, WIRES)
    if order.op not in ("sum", "avg"):
        raise ValueError(f"a lossy wire takes op 'sum' or 'avg', not '{order.op}'")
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
