"""What the commands that run a model share: their default of one rank, and progress bars."""

import argparse
import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

from rich import progress as bars
from rich.console import Console

from allreduce.bench.ranks import Ranks
from allreduce.bootstrap.world import NO_MPI
from allreduce.cli.flags import UsageError
from allreduce.cli.ranks import (
    find_ranks,
    is_on_terminal,
    rank_request,
    read_options,
    settle_device,
)
from allreduce.models.checkpoint import Progress

_SECONDS_A_LINE = 3.0


def find_model_ranks(flags: argparse.Namespace) -> tuple[Ranks, dict[str, Any]]:
    """Return the ranks and their pipeline's arguments. Without -n or a launcher there is one."""
    given, options = read_options(path=flags.path, transport=flags.transport)
    request = rank_request(flags)
    is_alone = (request.count or request.nodes) == 1 and not request.launcher()
    ranks = Ranks("rank", 1) if is_alone else find_ranks(flags)
    if flags.as_rank:  # On Ctrl-C the starter ends them all, and none should report a lost peer.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    settle_device(flags, options, {"the path nccl": options.path == "nccl"})
    if ranks.lacks_mpi:
        raise UsageError(f"-n {ranks.count} cannot run: {NO_MPI}")
    if ranks.role == "starter":  # Or each rank's BLAS would spin on every core.
        cores = len(os.sched_getaffinity(0))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // ranks.count)))
    return ranks, given


def has_progress_terminal(flags: argparse.Namespace) -> bool:
    """Whether standard error, where progress goes whatever takes the results, is a terminal."""
    return is_on_terminal(flags) or bool(sys.stderr and sys.stderr.isatty())


@contextlib.contextmanager
def showing_progress(activity: str, shows: bool, on_terminal: bool) -> Iterator[Progress]:
    """Yield a function that shows the bytes done of a total: as a bar, as lines, or not at all."""
    if not (shows and on_terminal):
        yield _in_lines(activity) if shows else lambda done, total: None
        return
    columns = (
        bars.TextColumn(activity),
        bars.BarColumn(),
        bars.DownloadColumn(binary_units=True),
        bars.TimeRemainingColumn(),
    )
    console = Console(stderr=True, force_terminal=True)
    with bars.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(activity, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _in_lines(activity: str) -> Progress:
    """Return a function that prints a line now and then, for a log or a launcher's pipe."""
    last = time.monotonic()

    def tell(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_A_LINE:
            last = time.monotonic()
            line = f"allreduce: {activity}: {done >> 20:,} of {total >> 20:,} MiB"
            print(line, file=sys.stderr, flush=True)

    return tell
