"""The collectives and paths that a team can take."""

import itertools

from allreduce.backends.select import OUR_PATHS
from allreduce.bench.context import BenchContext
from allreduce.diagnostics.soak.calls import COLLECTIVES


def find_ways(context: BenchContext, only_auto: bool) -> tuple[list[tuple[str, str]], str | None]:
    """Collective. Return each collective with each path, and why NCCL is left out, if it is."""
    collectives = [name for name in COLLECTIVES if hasattr(context.pipe, name)]
    paths, nccl_problem = (["auto"], None) if only_auto else _find_paths(context)
    return list(itertools.product(collectives, paths)), nccl_problem


def _find_paths(context: BenchContext) -> tuple[list[str], str | None]:
    options = context.first.options
    path = options.path if context.on_gpu else options.cpu_path
    if path != "auto":
        return [path], None
    paths = ["auto"]
    if context.default_choice().transport:
        paths += [path for path in OUR_PATHS if path != "ring" or not options.reproducible]
    if options.transport != "auto":  # The other paths would go round it.
        return paths, None
    if not context.on_gpu:
        return [*paths, "mpi"], None
    problem = context.connect_nccl()
    return [*paths, "mpi"] if problem else [*paths, "nccl", "mpi"], problem
