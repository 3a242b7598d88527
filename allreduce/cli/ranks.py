"""The flags that say where a command's ranks run, on what device, and by which path."""

import argparse
import functools
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

from allreduce.backends.select import PATHS
from allreduce.bench.ranks import RankCountError, RankRequest, Ranks, ToldByRankZeroError
from allreduce.cli.flags import (
    IN_JSON,
    UsageError,
    add_launch_flags,
    as_usage_error,
    require_ranks_for_nodes,
)
from allreduce.comm.options import Options, make_options
from allreduce.devices import discovery
from allreduce.launcher.job import run_job
from allreduce.transport.table import TRANSPORT_CHOICES


def add_rank_flags(parser: argparse.ArgumentParser, *, may_be_local: bool = True) -> None:
    add_launch_flags(parser, ranks_required=False)
    parser.set_defaults(local=False)
    if may_be_local:
        parser.add_argument(
            "--local", action="store_true", help="run every rank in this process, with no MPI"
        )
    add_device_flags(parser)


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    devices = ("auto", "cpu", "gpu")
    add("--device", type=str.lower, choices=devices, default="auto", help="(a GPU, if any)")
    add("--as-rank", choices=("terminal", "plain"), help=argparse.SUPPRESS)  # See `start_job`.


def add_path_flags(parser: argparse.ArgumentParser) -> None:
    add = functools.partial(parser.add_argument, type=str.lower)
    add("--path", choices=PATHS, help="(ALLREDUCE_PATH, or auto)")
    add("--transport", choices=TRANSPORT_CHOICES, help="(ALLREDUCE_TRANSPORT, or auto)")


def is_on_terminal(flags: argparse.Namespace) -> bool:
    outputs = sys.stdout, sys.stderr  # None if closed.
    return flags.as_rank == "terminal" or all(each and each.isatty() for each in outputs)


def rank_request(flags: argparse.Namespace) -> RankRequest:
    require_ranks_for_nodes(flags)
    return RankRequest(
        flags.ranks, flags.local, is_restarted=bool(flags.as_rank), nodes=flags.nodes
    )


def find_ranks(flags: argparse.Namespace) -> Ranks:
    """Decide where the ranks run. Call this before anything starts CUDA."""
    with as_usage_error(RankCountError):
        return Ranks.find(rank_request(flags))


def run_on_ranks(
    flags: argparse.Namespace, ranks: Ranks, work: Callable[[], int], on_terminal: bool = False
) -> int:
    """Do `work` here, or start the ranks that do it. Return the exit code."""
    if ranks.role == "starter":
        return start_job(flags, ranks, on_terminal=on_terminal)
    try:
        return work()
    except ToldByRankZeroError:
        return 1


def start_job(
    flags: argparse.Namespace,
    ranks: Ranks,
    *,
    on_terminal: bool = False,
    device: str | None = None,
    seconds: float | None = None,
) -> int:
    """Run this command again on each rank of a new job, and return the job's exit code.

    The ranks write to the launcher, so they must be told whether to draw progress `on_terminal`.
    `device` overrides the flag, and `seconds` limits the job.
    """
    command, *others = flags.command_line
    words = [command, f"--as-rank={'terminal' if on_terminal else 'plain'}", *others]
    if device:
        words.append(f"--device={device}")
    arguments = ["-m", "allreduce", IN_JSON, json.dumps(words, ensure_ascii=False)]
    mps = not flags.no_mps and (device or flags.device) != "cpu"
    return run_job(ranks.count, arguments, mps=mps, nodes=flags.nodes, seconds=seconds)


def read_options(**flags: object) -> tuple[dict[str, Any], Options]:
    """Return the pipeline's arguments that were given, and what they and the environment make."""
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    with as_usage_error(ValueError):
        return given, make_options(**given)


def path_needs(flags: argparse.Namespace, options: Options) -> dict[str, bool]:
    """Return the entry of `settle_device`'s `needs` for the path, from its flag or variable."""
    return {f"{'--path' if flags.path else 'ALLREDUCE_PATH'} nccl": options.path == "nccl"}


def settle_device(flags: argparse.Namespace, options: Options, needs: Mapping[str, object]) -> None:
    """Refuse what needs a GPU where none is used. `needs` says which such flags were given."""
    source = "--transport" if flags.transport else "ALLREDUCE_TRANSPORT"
    needs = {
        "--device gpu": flags.device == "gpu",
        f"{source} {options.transport}": options.transport in ("peer", "pinned"),
        **needs,
    }
    for flag in filter(needs.get, needs):
        if flags.device == "cpu":
            raise UsageError(f"{flag} needs a GPU, but --device is cpu")
        if options.transport == "shared":
            raise UsageError(f"{flag} needs a GPU, but {source} is shared, which is for the CPU")
        if not discovery.visible_gpus():
            raise UsageError(f"{flag} needs a GPU, and there is none")
        if missing := discovery.missing_gpu_package():
            raise UsageError(f"{flag} needs a GPU: {missing}")
    if options.transport == "shared":
        flags.device = "cpu"
