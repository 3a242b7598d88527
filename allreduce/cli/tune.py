"""Time every path and size on this machine, and save the crossovers for `auto`.

The table serves jobs with the same hardware, nodes and number of ranks, started the same way. It
replaces the one that the first pipeline measures in a few seconds.

examples:
  allreduce tune -n 4
  allreduce tune -n 4 --transport pinned --device gpu
  allreduce tune -n 4 --check
"""

import argparse

from allreduce.cli.flags import UsageError, add_size_flags, read_sizes
from allreduce.cli.ranks import (
    add_rank_flags,
    find_ranks,
    read_options,
    run_on_ranks,
    settle_device,
)
from allreduce.diagnostics.tune import check_auto, run_tuner, tuning_file_problem
from allreduce.transport.table import TRANSPORT_CHOICES

_ITEM_BYTES = 4  # Of the widest type that is timed.


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_rank_flags(parser)
    add_size_flags(parser, "1K", "64M", 2)
    parser.add_argument(
        "--transport",
        type=str.lower,
        choices=TRANSPORT_CHOICES,
        help="(ALLREDUCE_TRANSPORT, or auto)",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="only show how far `auto` is behind the quickest path, also between the sizes",
    )


def execute(flags: argparse.Namespace) -> int:
    sizes = sorted({size - size % _ITEM_BYTES for size in read_sizes(flags)})
    _, options = read_options(path="auto", transport=flags.transport, reproducible=False)
    ranks = find_ranks(flags)
    if ranks.count == 1:
        raise UsageError("there is nothing to tune for one rank; use -n 2 or more")
    settle_device(flags, options, {})
    if ranks.role != "rank" and not flags.check and (problem := tuning_file_problem()):
        raise UsageError(problem)

    def work() -> int:
        (check_auto if flags.check else run_tuner)(ranks, flags.device, options.transport, sizes)
        return 0

    return run_on_ranks(flags, ranks, work)
