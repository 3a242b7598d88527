"""Lists and compiles GPU kernels."""

import os
from concurrent.futures import ThreadPoolExecutor

from allreduce.devices import compiler
from allreduce.devices.base import KernelSpec

COLLECTIVES = ("oneshot", "twoshot_stamped", "twoshot_flagged", "ring")


def collective_specs(reductions, rank_counts, views=(True, False)):
    return [
        KernelSpec(kernel, dtype, op, ranks, dense)
        for kernel in COLLECTIVES
        for dtype, op in reductions
        for ranks in rank_counts
        for dense in views
    ]


def compile_all(specs, architecture):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda spec: compiler.cubin(spec, architecture), specs))
