"""Time every path and size on this machine, and save the crossovers for `auto`.

The table serves jobs with the same hardware and number of ranks, started the same way.
"""

import argparse
import functools
from collections.abc import Sequence

from allreduce.bench import tables
from allreduce.bench.crossovers import Times, find_bands
from allreduce.bench.sweep import describe_hardware
from allreduce.bench.team import Team
from allreduce.bench.tuner import Tuner
from allreduce.cli.flags import UsageError, add_size_flags, read_sizes
from allreduce.cli.ranks import NO_MPI_NOTE, Ranks, add_rank_flags, read_options, settle_device
from allreduce.core import tuning_file
from allreduce.core.tuning_file import TUNED_DTYPES, TuningFileError
from allreduce.errors import SetupError
from allreduce.paths.select import TRANSPORTS

_ITEM_BYTES = 4  # Of the widest type that is timed.


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_rank_flags(parser)
    add_size_flags(parser, "1K", "64M", 2)
    parser.add_argument(
        "--transport", type=str.lower, choices=TRANSPORTS, help="(ALLREDUCE_TRANSPORT, or auto)"
    )


def execute(flags: argparse.Namespace) -> int:
    sizes = sorted({size - size % _ITEM_BYTES for size in read_sizes(flags)})
    _, options = read_options(path="auto", transport=flags.transport, reproducible=False)
    ranks = Ranks.find(flags)
    if ranks.count == 1:
        raise UsageError("there is nothing to tune for one rank; use -n 2 or more")
    settle_device(flags, options, {})
    if ranks.role != "rank" and (problem := _file_problem()):
        raise UsageError(problem)
    return ranks.run(flags, lambda: _work(flags, ranks, options.transport, sizes))


def _work(flags: argparse.Namespace, ranks: Ranks, transport: str, sizes: Sequence[int]) -> int:
    if ranks.lacks_mpi:
        print(f"# {NO_MPI_NOTE}")
    open_team = functools.partial(ranks.team, path="auto", reproducible=False)
    with open_team(flags.device == "cpu", transport=transport) as team:
        _tune(team, sizes)
    if team.on_gpu and flags.device != "gpu":
        with open_team(True, transport="auto") as team:
            _tune(team, sizes)
    return 0


def _tune(team: Team, sizes: Sequence[int]) -> None:
    def say(text: str) -> None:
        if team.leads:
            print(text, flush=True)

    _raise_on_all(team, _file_problem() if team.leads else None)
    if 0 < len(team.topology.ranks_without_gpu) < team.size:
        raise SetupError("only some ranks have a GPU; --device cpu tunes CPU arrays alone")
    tuner = Tuner(team)
    say(f"# allreduce tune: {team.size} ranks on {describe_hardware(team)}")
    how = "graph replay" if team.on_gpu else "eager calls"
    say(f"# transport {tuner.transport}, {how}, microseconds a call")
    if tuner.nccl_problem:
        say(f"# nccl is skipped: {tuner.nccl_problem}")
    say(tables.tuning_heading(tuner.ways))
    measured: dict[str, dict[int, Times]] = {dtype: {} for dtype in TUNED_DTYPES}
    for dtype, size, times in tuner.measure(sizes):
        measured[dtype][size] = times
        say(tables.tuning_row(dtype, size, tuner.ways, times))
    table = {dtype: find_bands(times) for dtype, times in measured.items()}
    say(tables.crossovers(table))
    problem = None
    if team.leads:
        path, key = tuning_file.tuning_path(), tuning_file.key_for(team.first, tuner.transport)
        try:
            if backup := tuning_file.save_entry(path, key, table):
                say(f"# the damaged file is now {backup}")
            say(f"# saved in {path}")
        except TuningFileError as error:
            problem = str(error)
    _raise_on_all(team, problem)


def _file_problem() -> str | None:
    try:
        tuning_file.require_writable(tuning_file.tuning_path())
    except TuningFileError as error:
        return str(error)
    return None


def _raise_on_all(team: Team, leaders_problem: str | None) -> None:
    if problem := team.gather(leaders_problem)[0]:
        raise SetupError(problem)
