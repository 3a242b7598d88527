"""Lists and compiles GPU kernels."""

import os
from concurrent.futures import ThreadPoolExecutor

from allreduce.devices import compiler, layout
from allreduce.devices.base import KernelSpec

NAMES = layout.Kernel.__members__.keys() - {"kEnd"}  # That one only counts the others.
COLLECTIVES = ("oneshot_ll", "oneshot_simple", "twoshot_ll", "twoshot_simple", "ring")


def collective_specs(reductions, rank_counts, views=("dense", "ragged", "strided"), **fields):
    return [
        KernelSpec(kernel, dtype, op, ranks, view, **fields)
        for kernel in COLLECTIVES
        for dtype, op in reductions
        for ranks in rank_counts
        for view in views
    ]


def compile_all(specs, architecture, build=compiler.cubin):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda spec: build(spec, architecture), specs))
