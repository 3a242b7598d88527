"""The collectives and paths that a team can take."""

import itertools

from allreduce.bench.soak.calls import COLLECTIVES
from allreduce.bench.team import Team
from allreduce.paths.select import OUR_PATHS


def find_ways(team: Team, only_auto: bool) -> tuple[list[tuple[str, str]], str | None]:
    """Collective. Return each collective with each path, and why NCCL is left out, if it is."""
    collectives = [name for name in COLLECTIVES if hasattr(team.pipe, name)]
    paths, nccl_problem = (["auto"], None) if only_auto else _find_paths(team)
    return list(itertools.product(collectives, paths)), nccl_problem


def _find_paths(team: Team) -> tuple[list[str], str | None]:
    options = team.first.options
    path = options.path if team.on_gpu else options.cpu_path
    if path != "auto":
        return [path], None
    paths = ["auto"]
    if team.default_choice().transport:
        paths += [path for path in OUR_PATHS if path != "ring" or not options.reproducible]
    if options.transport != "auto":  # The other paths would go round it.
        return paths, None
    if not team.on_gpu:
        return [*paths, "mpi"], None
    problem = team.connect_nccl()
    return [*paths, "mpi"] if problem else [*paths, "nccl", "mpi"], problem
