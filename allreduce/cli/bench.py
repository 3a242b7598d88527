"""Time and verify allreduce over a range of sizes.

It takes the flags of nccl-tests. It starts the ranks itself, runs as one under your mpirun, or with
--local or no MPI holds them all.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from allreduce.arrays import FLOATS, ITEMSIZES, NUMPY, describe, numpy_dtype
from allreduce.bench import tables
from allreduce.bench.peers import GPU_PEERS, PEERS, open_peer
from allreduce.bench.results import Results
from allreduce.bench.sweep import Sweep, describe_hardware, run_sweep
from allreduce.bench.team import Team
from allreduce.bench.trial import Method
from allreduce.cli import flags as types
from allreduce.cli.flags import UsageError, at_least
from allreduce.cli.ranks import NO_MPI_NOTE, Ranks, add_rank_flags, read_options, settle_device
from allreduce.core.operands import Order, make_tasks
from allreduce.errors import SetupError
from allreduce.group.world import NO_MPI
from allreduce.paths.select import PATHS, TRANSPORTS
from allreduce.paths.task import WIRES

_STDOUT = Path("-")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_rank_flags(parser)
    types.add_size_flags(parser, "8", "64M", 2)
    add = parser.add_argument
    add("-d", "--datatype", type=types.dtypes, default=["float32"], help="a list, or all (float)")
    add("-o", "--op", type=types.ops, default=["sum"], help="sum, avg, min, max; a list, or all")
    add("-w", "--warmup_iters", type=at_least(0), default=5, metavar="N", help="untimed calls (5)")
    add("--iters", type=at_least(1), metavar="N", help="calls in a timing (3 to 200, by size)")
    add("-c", "--check", type=at_least(0), default=1, metavar="N", help="verified calls (1)")
    add("-G", "--cudagraph", type=at_least(0), default=0, metavar="N", help="time N graph launches")
    add("--path", type=str.lower, choices=PATHS, help="(ALLREDUCE_PATH, or auto)")
    add("--transport", type=str.lower, choices=TRANSPORTS, help="(ALLREDUCE_TRANSPORT, or auto)")
    add("--wire", type=str.lower, choices=WIRES, help="send a lossy format")
    add("--many", type=at_least(1), metavar="N", help="call allreduce_many on N arrays of the size")
    add("--vs", type=str.lower, choices=PEERS, help="time a peer in the same run")
    add("--empty", action="store_true", help="reduce arrays from pipe.empty")
    add(
        "--json",
        type=types.output_file,
        nargs="?",
        const=_STDOUT,
        metavar="FILE",
        help="save the results; with no FILE, print them in place of the table",
    )


def execute(flags: argparse.Namespace) -> int:
    sweep = _read_sweep(flags)
    given, options = read_options(path=flags.path, transport=flags.transport)
    _check_peer(flags)
    if flags.cudagraph and "mpi" in (flags.vs, options.path):
        raise UsageError("-G cannot be used with mpi: a CUDA graph cannot capture it")
    ranks = Ranks.find(flags)
    if flags.vs == "mpi" and ranks.lacks_mpi:
        raise UsageError(f"--vs mpi cannot run: {NO_MPI}")
    needs = {
        "-G": flags.cudagraph,
        f"{'--path' if flags.path else 'ALLREDUCE_PATH'} nccl": options.path == "nccl",
        f"--vs {flags.vs}": flags.vs in GPU_PEERS,
    }
    settle_device(flags, options, needs)
    return ranks.run(flags, lambda: _work(flags, ranks, given, sweep))


def _read_sweep(flags: argparse.Namespace) -> Sweep:
    sizes = list(types.read_sizes(flags))
    cases = dict.fromkeys(
        (dtype, op, size - size % ITEMSIZES[dtype])
        for dtype in flags.datatype
        for op in flags.op
        for size in sizes
        if op != "avg" or dtype in FLOATS
    )
    if not cases:
        raise UsageError("-o avg needs a floating-point type")
    try:
        for dtype, op, _ in cases:
            array = describe(NUMPY.inspect(np.empty(0, numpy_dtype(dtype)))[1])
            make_tasks(Order("allreduce", op, wire=flags.wire), [array], 1)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
    method = Method(flags.iters, flags.warmup_iters, flags.cudagraph, flags.wire, flags.many)
    return Sweep(list(cases), method, flags.check, flags.empty)


def _check_peer(flags: argparse.Namespace) -> None:
    if flags.vs == "mpi" and {"float16", "bfloat16"} & set(flags.datatype):
        raise UsageError("--vs mpi cannot take float16 or bfloat16: MPI has no such types")
    if flags.vs == "mpi" and flags.local:
        raise UsageError("--vs mpi cannot be used with --local: MPI needs a process for each rank")
    if flags.vs == "exact" and not flags.wire:
        raise UsageError("--vs exact needs --wire")
    if flags.vs == "calls" and not flags.many:
        raise UsageError("--vs calls needs --many")


def _work(flags: argparse.Namespace, ranks: Ranks, options: dict[str, Any], sweep: Sweep) -> int:
    with ranks.team(flags.device == "cpu", **options) as team:
        results = _measure(team, sweep, flags, ranks)
    if team.leads and flags.json:
        _save(results, flags.json)
    return int(any(row.wrong for row in results.rows))


def _measure(team: Team, sweep: Sweep, flags: argparse.Namespace, ranks: Ranks) -> Results:
    if team.default_choice().path == "mpi" and flags.cudagraph:
        raise SetupError("-G cannot run: only the mpi path works here, and no graph can capture it")
    peer = open_peer(flags.vs, team) if flags.vs else None
    description = peer.description if peer else None
    results = Results(team.size, describe_hardware(team), sweep.describe(team), description, [])
    prints = team.leads and flags.json != _STDOUT
    console = Console(quiet=not prints, force_terminal=ranks.on_terminal, soft_wrap=True)
    note = NO_MPI_NOTE if ranks.lacks_mpi else None
    console.out(tables.sweep_heading(results, flags.vs, note), highlight=False)
    shows = prints and ranks.on_terminal
    # No refresh thread: it would disturb the timing.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not shows
    ) as progress:
        task = progress.add_task("measuring", total=len(sweep.cases))
        for row in run_sweep(team, sweep, peer):
            results.rows.append(row)
            console.out(tables.sweep_row(row), highlight=False)
            progress.update(task, advance=1, refresh=True)
    console.out(tables.sweep_summary(results.rows), highlight=False)
    return results


def _save(results: Results, target: Path) -> None:
    if target == _STDOUT:
        sys.stdout.write(results.to_json())
        return
    try:
        target.write_text(results.to_json(), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {target}: {error.strerror}") from None
