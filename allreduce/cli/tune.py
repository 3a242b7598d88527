"""Time every path and size on this machine, and save the crossovers for `auto`.

The table serves jobs with the same hardware and number of ranks, started the same way.
"""

import argparse
import functools
from collections.abc import Sequence

from allreduce.backends.select import TRANSPORTS
from allreduce.bench import tables
from allreduce.bench.context import BenchContext
from allreduce.bench.crossovers import Times, find_bands
from allreduce.bench.sweep import describe_hardware
from allreduce.bench.tuner import Tuner
from allreduce.cli.flags import UsageError, add_size_flags, read_sizes
from allreduce.cli.ranks import NO_MPI_NOTE, Ranks, add_rank_flags, read_options, settle_device
from allreduce.comm import tuning_file
from allreduce.comm.tuning_file import TUNED_DTYPES, TuningFileError
from allreduce.errors import SetupError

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
    open_context = functools.partial(ranks.context, path="auto", reproducible=False)
    with open_context(flags.device == "cpu", transport=transport) as context:
        _tune(context, sizes)
    if context.on_gpu and flags.device != "gpu":
        with open_context(True, transport="auto") as context:
            _tune(context, sizes)
    return 0


def _tune(context: BenchContext, sizes: Sequence[int]) -> None:
    def say(text: str) -> None:
        if context.leads:
            print(text, flush=True)

    _raise_on_all(context, _file_problem() if context.leads else None)
    if 0 < len(context.topology.ranks_without_gpu) < context.size:
        raise SetupError("only some ranks have a GPU; --device cpu tunes CPU arrays alone")
    tuner = Tuner(context)
    say(f"# allreduce tune: {context.size} ranks on {describe_hardware(context)}")
    how = "graph replay" if context.on_gpu else "eager calls"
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
    if context.leads:
        path, key = tuning_file.tuning_path(), tuning_file.key_for(context.first, tuner.transport)
        try:
            if backup := tuning_file.save_entry(path, key, table):
                say(f"# the damaged file is now {backup}")
            say(f"# saved in {path}")
        except TuningFileError as error:
            problem = str(error)
    _raise_on_all(context, problem)


def _file_problem() -> str | None:
    try:
        tuning_file.require_writable(tuning_file.tuning_path())
    except TuningFileError as error:
        return str(error)
    return None


def _raise_on_all(context: BenchContext, leaders_problem: str | None) -> None:
    if problem := context.gather(leaders_problem)[0]:
        raise SetupError(problem)
