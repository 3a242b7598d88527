"""Verify random calls of every collective, type, op and path for a while.

It times nothing. It exits with 1 at the first wrong result, or if memory, descriptors or threads
keep growing. The same seed and flags give the same calls.

examples:
  allreduce soak 600 -n 4
  allreduce soak 60 --seed 7 -d bf16 --path ring -e 64K --json soak.json
"""

import argparse
import sys

from allreduce.bench.ranks import NO_MPI_NOTE
from allreduce.cli.flags import (
    STDOUT,
    AddFlag,
    add_json_flag,
    add_reduction_flags,
    add_size_range_flags,
    at_least,
    pair_up,
    read_size_range,
    save_json,
    seconds,
    size,
)
from allreduce.cli.ranks import (
    add_path_flags,
    add_rank_flags,
    find_ranks,
    path_needs,
    read_options,
    run_on_ranks,
    settle_device,
)
from allreduce.diagnostics.soak.run import Soak, run_soak
from allreduce.dtypes import ITEMSIZES, OPS

_SMALLEST, _LARGEST = "0", "4M"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SECONDS [options]"
    add_own_flags(parser.add_argument, "soak")
    add_rank_flags(parser)
    add_size_range_flags(parser, _SMALLEST, _LARGEST)
    add_reduction_flags(parser, "all", "all")
    add_path_flags(parser)
    add_json_flag(parser)


def add_own_flags(add: AddFlag, duration: str) -> None:
    """Add the flags that a sweep lacks. `duration` is the spelling of the first."""
    add(duration, type=seconds, metavar="SECONDS", help="for how long to make calls")
    add("--seed", type=at_least(0), metavar="S", help="of the calls (a random one)")


def execute(flags: argparse.Namespace) -> int:
    soak = Soak(
        pair_up(flags.datatype or ITEMSIZES, flags.op or OPS),
        read_size_range(flags, (size(_SMALLEST), size(_LARGEST))),
        seconds=flags.soak,
        seed=flags.seed,
        only_auto=flags.path == "auto",
    )
    given, options = read_options(path=flags.path, transport=flags.transport)
    ranks = find_ranks(flags)
    settle_device(flags, options, path_needs(flags, options))
    # Beside JSON too, since a run that breaks off must have told its seed.
    output = sys.stderr if flags.json == STDOUT else sys.stdout

    def work() -> int:
        def show(text: str) -> None:
            if context.leads:
                print(text, file=output, flush=True)

        with ranks.open_context(flags.device, **given) as context:
            if ranks.lacks_mpi:
                show(f"# {NO_MPI_NOTE}")
            report = run_soak(context, soak, show)
            show(report.summary())
        save_json(flags, report.to_json(), context.leads)
        return int(report.has_failed)

    return run_on_ranks(flags, ranks, work)
