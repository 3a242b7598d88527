"""What the commands share that run a model."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import Any

from rich import progress as bars
from rich.console import Console

from allreduce.bench.team import Team
from allreduce.cli.flags import UsageError
from allreduce.cli.ranks import Ranks, is_on_terminal, read_options, settle_device
from allreduce.group.world import NO_MPI, launcher_and_size
from allreduce.models.checkpoint import Progress
from allreduce.pipeline import Pipeline


def find_ranks(flags: argparse.Namespace) -> tuple[Ranks, dict[str, Any]]:
    """Also return their pipeline's arguments. Without -n or a launcher, this is the only rank."""
    given, options = read_options(path=flags.path, transport=flags.transport)
    is_alone = flags.ranks in (None, 1) and not launcher_and_size()
    ranks = Ranks("rank", 1, is_on_terminal(flags)) if is_alone else Ranks.find(flags)
    settle_device(flags, options, {"the path nccl": options.path == "nccl"})
    if ranks.lacks_mpi:
        raise UsageError(f"-n {flags.ranks} cannot run: {NO_MPI}")
    if ranks.role == "starter":  # Or each rank's BLAS would spin on every core.
        cores = len(os.sched_getaffinity(0))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // ranks.count)))
    return ranks, given


def pipeline_of(team: Team) -> Pipeline:
    assert isinstance(team.pipe, Pipeline)
    return team.pipe


@contextlib.contextmanager
def progress_bar(activity: str, shows: bool) -> Iterator[Progress]:
    columns = (
        bars.TextColumn(activity),
        bars.BarColumn(),
        bars.DownloadColumn(binary_units=True),
        bars.TimeRemainingColumn(),
    )
    console = Console(stderr=True, force_terminal=shows, quiet=not shows)
    with bars.Progress(*columns, console=console, transient=True, disable=not shows) as bar:
        task = bar.add_task(activity, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
