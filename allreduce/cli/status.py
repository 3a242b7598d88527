"""List your running jobs on this machine, and show what the ranks of one are doing.

For each rank it shows the call and its line, and for how long it has waited and for whom. It only
reads, and works while the ranks are stuck or stopped.

examples:
  allreduce status
  allreduce status 26951 --watch
  allreduce status --json
"""

import argparse
import contextlib
import time
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from allreduce.cli.flags import UsageError, at_least
from allreduce.diagnostics.status import report
from allreduce.diagnostics.status.discovery import Found, find_jobs
from allreduce.diagnostics.status.snapshot import take_snapshot

_WATCH_SECONDS = 1.0
_MAX_LOOKS_IN_VAIN = 3  # A job is not to be seen between two of its pipelines.


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job",
        metavar="JOB",
        type=at_least(1),
        nargs="?",
        help="the process id of any of its ranks, or of their launcher",
    )
    parser.add_argument("--watch", action="store_true", help="look again every second")
    parser.add_argument("--json", action="store_true", help="print JSON, a line for each look")


def execute(flags: argparse.Namespace) -> int:
    first = find_jobs() if flags.job is None else _job_of(flags.job)
    looks = _watch(first, is_of_all=flags.job is None) if flags.watch else [first]
    render = report.as_json if flags.json else report.as_text
    texts = (render(take_snapshot(found.jobs), found.of_other_builds) for found in looks)
    console = Console()
    if flags.watch and console.is_terminal and not flags.json:
        with Live(console=console, auto_refresh=False) as live:
            for text in texts:
                live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
    else:
        with contextlib.suppress(BrokenPipeError):  # The reader has seen enough.
            for text in texts:
                print(text, end="\n\n" if flags.watch and not flags.json else "\n", flush=True)
    return 0


def _job_of(pid: int) -> Found:
    found = find_jobs()
    if jobs := [job for job in found.jobs if job.has_process(pid)]:
        return Found(jobs, [])
    if pid in found.of_other_builds:
        raise UsageError(f"job {pid} runs another build of allreduce; use that one's `status`")
    raise UsageError(
        f"you have no job {pid} on this machine: it has ended, or has no open pipeline, "
        "as while one is being set up. `allreduce status` lists those that run"
    )


def _watch(found: Found, is_of_all: bool) -> Iterator[Found]:
    """Yield all jobs for ever, or else these until they have ended."""
    keys, looks_in_vain = set[object](), 0
    while looks_in_vain < _MAX_LOOKS_IN_VAIN:
        if is_of_all or found.jobs:
            keys.update(*(job.keys() for job in found.jobs))
            looks_in_vain = 0
            yield found
        else:
            looks_in_vain += 1
        time.sleep(_WATCH_SECONDS)
        found = find_jobs()
        if not is_of_all:
            found = Found([job for job in found.jobs if not keys.isdisjoint(job.keys())], [])
