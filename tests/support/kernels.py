"""Lists and compiles GPU kernels."""

import os
from concurrent.futures import ThreadPoolExecutor

from allreduce.backends.tiling import one_pass_lanes
from allreduce.devices import compiler, discovery, layout
from allreduce.devices.base import LL_KERNELS, KernelSpec
from allreduce.dtypes import DTYPES
from allreduce.transport.geometry import gpu_geometry, pinned_geometry

NAMES = layout.Kernel.__members__.keys() - {"kEnd"}  # That one only counts the others.
COLLECTIVES = ("oneshot_ll", "oneshot_simple", "twoshot_ll", "twoshot_simple", "ring")


def as_compiled(reductions):
    """Return the dtypes and ops of the kernels that make these reductions."""
    rows = ((DTYPES[dtype], op) for dtype, op in reductions)
    return list(dict.fromkeys((row.computes_as, row.kernel_op(op)) for row, op in rows))


def collective_specs(reductions, rank_counts, views=("dense", "ragged", "strided"), **fields):
    return [
        KernelSpec(kernel, dtype, op, ranks, view, **fields)
        for kernel in COLLECTIVES
        for dtype, op in as_compiled(reductions)
        for ranks in rank_counts
        for view in views
    ]


def as_planned(specs, pulls):
    """Return the variants of these kernels that most calls take."""
    planned = []
    for spec in specs:
        if spec.kernel not in LL_KERNELS:
            planned.append(spec._replace(pulls=pulls and spec.kernel != "ring" and not spec.pinned))
            continue
        geometry = pinned_geometry(spec.ranks, 1) if spec.pinned else gpu_geometry(spec.ranks, 1, 1)
        units = geometry.ll_slice_bytes // layout.GPU_PACK_BYTES
        planned.append(spec._replace(one_pass_lanes=one_pass_lanes(units, spec.ranks)))
    return planned


def compile_ahead(specs):
    """Compile on all cores what calls would compile one kernel at a time."""
    from allreduce.devices.cuda import Gpu

    compile_all(as_planned(specs, pulls=len(discovery.visible_gpus()) == 1), Gpu(0).architecture)


def compile_all(specs, architecture, build=compiler.cubin):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda spec: build(spec, architecture), specs))
