"""argsort and top_k. On a GPU, runs of each row are sorted, and then merged two at a time."""

import numpy as np

from allreduce.arrays import Array, HostArray
from allreduce.ops.dispatch import apply
from allreduce.ops.op import OP_FLOATS, LocalOp, ResultSpec, require, require_axes
from allreduce.ops.plan import THREADS, WARP, OpPlan, template
from allreduce.ops.quantized import values_of
from allreduce.ops.reductions import MAX_INDEXED_COLUMNS
from allreduce.ops.settings import at_least, flag
from allreduce.ops.view import TensorView, ceil_power_of_two, counter

# For each length of run: the class of `ops/sort.h`, its threads, and the entries of each.
_SORTERS = {
    32: ("WarpSorter", 8, 4),
    128: ("WarpSorter", 8, 16),
    256: ("WarpSorter", 32, 8),
    512: ("BlockSorter", 64, 8),
    1024: ("BlockSorter", 128, 8),
    2048: ("BlockSorter", 128, 16),
    4096: ("BlockSorter", 256, 16),
    8192: ("BlockSorter", 512, 16),
}
_FEW_ROWS = 8  # For each multiprocessor. Up to this, a whole warp a row ends soonest.
_MERGE_THREADS, _MERGE_ENTRIES = 256, 7  # An odd count spreads the threads over the banks.


def _rule(x: TensorView, descending: bool, k: int | None = None) -> ResultSpec:
    require_axes(x, "x", "columns")
    *rows, columns = x.shape
    require(columns <= MAX_INDEXED_COLUMNS, "a row must have at most 2^31 - 1 elements")
    require(k is None or k <= columns, f"k is {k}, but a row has only {columns} elements")
    return ResultSpec("int64", (*rows, columns if k is None else k))


def _on_cpu(out: HostArray, x: HostArray, descending: bool, k: int | None = None) -> None:
    values = values_of(x)
    if descending:  # Reversed twice, equal elements keep their order.
        order = x.shape[-1] - 1 - np.argsort(values[..., ::-1], stable=True)[..., ::-1]
    else:
        order = np.argsort(values, stable=True)
    out[...] = order[..., :k]


def _on_gpu(
    plan: OpPlan, out: TensorView, x: TensorView, descending: bool, k: int | None = None
) -> None:
    columns, kept = x.shape[-1], out.shape[-1]
    run = min(each for each in _SORTERS if each >= min(ceil_power_of_two(columns), max(_SORTERS)))
    fields = {"columns": columns, "kept": kept, "descending": descending}
    target = out if run >= columns else plan.scratch("int64", x.shape)

    sorter, group_size, entries = _SORTERS[run]
    if sorter == "WarpSorter" and x.count <= columns * plan.multiprocessors * _FEW_ROWS:
        group_size, entries = WARP, run // WARP
    threads = THREADS if sorter == "WarpSorter" else group_size
    plan.launch(
        "sort",
        template("SortRuns", template(sorter, x.dtype, group_size, entries), target is out),
        [target.without_last(then=1), x.without_last(then=1), counter(range(0, columns, run))],
        ("SortSettings", {**fields, "steps": (target.strides[-1], x.strides[-1])}),
        threads=threads,
        items_per_block=threads // group_size,
    )

    spare = plan.scratch("int64", x.shape) if 2 * run < columns else out
    while run < columns:
        source, target = target, out if 2 * run >= columns else spare
        plan.launch(
            "merge",
            template("MergeRuns", _MERGE_ENTRIES, target is out),
            [
                target.without_last(then=2),
                source.without_last(then=2),
                counter(range(0, columns, 2 * run), then=1),
                counter(range(0, min(2 * run, kept), _MERGE_THREADS * _MERGE_ENTRIES)),
            ],
            ("SortSettings", {**fields, "run": run, "steps": (target.strides[-1],)}),
            threads=_MERGE_THREADS,
        )
        spare, run = source, 2 * run


ARGSORT = LocalOp(
    "argsort", {"x": OP_FLOATS}, _rule, _on_cpu, _on_gpu, settings={"descending": flag}
)
TOP_K = LocalOp(
    "top_k",
    {"x": OP_FLOATS},
    _rule,
    _on_cpu,
    _on_gpu,
    settings={"k": at_least(0), "descending": flag},
)


def argsort(x: Array, descending: bool = False, *, out: Array | None = None) -> Array:
    """Return the indices that sort each row. Equal elements keep their order; NaN is largest."""
    return apply(ARGSORT, (x,), out, descending)


def top_k(x: Array, k: int, descending: bool = True, *, out: Array | None = None) -> Array:
    """Return the first `k` indices of each row's `argsort`: by default, those of the largest."""
    return apply(TOP_K, (x,), out, k, descending)
