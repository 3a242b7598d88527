"""Time and verify allreduce over a range of sizes.

It takes the flags of nccl-tests. It starts the ranks itself, or runs as one under your mpirun.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from allreduce.arrays import DTYPES, FLOATS
from allreduce.bench import tables
from allreduce.bench.peers import PEERS, describe_peer
from allreduce.bench.results import Results
from allreduce.bench.sweep import Sweep, describe_hardware, run_sweep
from allreduce.cli import flags as types
from allreduce.cli.flags import UsageError, at_least
from allreduce.cli.job import run_job
from allreduce.core.options import make_options
from allreduce.devices import discovery
from allreduce.errors import SetupError
from allreduce.group.world import launcher_and_size
from allreduce.paths.select import PATHS, Request, choose_path
from allreduce.pipeline import Pipeline, parts_of

_STDOUT = Path("-")


def add_flags(parser: argparse.ArgumentParser) -> None:
    types.add_launch_flags(parser, ranks_required=False)
    add = parser.add_argument
    add("-b", "--minbytes", type=types.size, metavar="SIZE", help="the first size (8)")
    add("-e", "--maxbytes", type=types.size, metavar="SIZE", help="the last size (64M)")
    add("-f", "--stepfactor", type=at_least(2), default=2, metavar="N", help="between sizes (2)")
    add("-d", "--datatype", type=types.dtypes, default=["float32"], help="a list, or all (float)")
    add("-o", "--op", type=types.ops, default=["sum"], help="sum, avg, min, max; a list, or all")
    add("-w", "--warmup_iters", type=at_least(0), default=5, metavar="N", help="untimed calls (5)")
    add("--iters", type=at_least(1), metavar="N", help="calls in a timing (3 to 200, by size)")
    add("-c", "--check", type=at_least(0), default=1, metavar="N", help="verified calls (1)")
    add("-G", "--cudagraph", type=at_least(0), default=0, metavar="N", help="time N graph launches")
    add("--path", type=str.lower, choices=PATHS, default="auto")
    add("--vs", type=str.lower, choices=PEERS, help="time a peer in the same run")
    add("--empty", action="store_true", help="reduce arrays from pipe.empty")
    add("--device", type=str.lower, choices=("auto", "cpu", "gpu"), default="auto")
    add(
        "--json",
        type=types.output_file,
        nargs="?",
        const=_STDOUT,
        metavar="FILE",
        help="save the results; with no FILE, print them in place of the table",
    )
    add("--as-rank", choices=("terminal", "plain"), help=argparse.SUPPRESS)


def execute(flags: argparse.Namespace) -> int:
    sweep = _read_sweep(flags)
    _, started = launcher_and_size() or (None, 0)
    on_terminal = sys.stdout.isatty() and sys.stderr.isatty()
    if flags.as_rank or started > 1 or (started == 1 and flags.ranks in (None, 1)):
        if not flags.as_rank and flags.ranks not in (None, started):
            raise UsageError(f"-n is {flags.ranks}, but the launcher started {started} ranks")
        return _run_as_rank(flags, sweep, flags.as_rank == "terminal" or on_terminal)
    ranks = flags.ranks or max(2, len(discovery.visible_gpus()))
    # The ranks write to the launcher, so they cannot tell whether there is a terminal.
    role = f"--as-rank={'terminal' if on_terminal else 'plain'}"
    mps = not flags.no_mps and flags.device != "cpu"
    return run_job(ranks, ["-m", "allreduce", *flags.command_line, role], mps=mps)


def _read_sweep(flags: argparse.Namespace) -> Sweep:
    sizes = list(_sizes(flags.minbytes, flags.maxbytes, flags.stepfactor))
    cases = dict.fromkeys(
        (dtype, op, size - size % DTYPES[dtype].itemsize)
        for dtype in flags.datatype
        for op in flags.op
        for size in sizes
        if op != "avg" or dtype in FLOATS
    )
    if not cases:
        raise UsageError("-o avg needs a floating-point type")
    if flags.vs == "mpi" and {"float16", "bfloat16"} & set(flags.datatype):
        raise UsageError("--vs mpi cannot take float16 or bfloat16: MPI has no such types")
    if flags.cudagraph and "mpi" in (flags.vs, flags.path):
        raise UsageError("-G cannot be used with mpi: a CUDA graph cannot capture it")
    _require_gpu_if_needed(flags)
    try:
        make_options()
    except ValueError as error:
        raise UsageError(str(error)) from None
    return Sweep(
        cases=list(cases),
        path=flags.path,
        peer=flags.vs,
        iterations=flags.iters,
        warmups=flags.warmup_iters,
        checks=flags.check,
        graph_launches=flags.cudagraph,
        symmetric=flags.empty,
    )


def _sizes(first: int | None, last: int | None, factor: int) -> Iterator[int]:
    if last is None:
        last = max(64 << 20, first or 0)
    size = min(8, last) if first is None else first
    if size > last:
        raise UsageError(f"-b ({size} bytes) is larger than -e ({last} bytes)")
    while size <= last:
        yield size
        size = max(1, size * factor)


def _require_gpu_if_needed(flags: argparse.Namespace) -> None:
    needs = {
        "--device gpu": flags.device == "gpu",
        "-G": flags.cudagraph,
        "--path nccl": flags.path == "nccl",
        "--vs nccl": flags.vs == "nccl",
    }
    for flag in filter(needs.get, needs):
        if flags.device == "cpu":
            raise UsageError(f"{flag} needs a GPU, but --device is cpu")
        if not discovery.visible_gpus():
            raise UsageError(f"{flag} needs a GPU, and there is none")
        if missing := discovery.missing_gpu_package():
            raise UsageError(f"{flag} needs a GPU: {missing}")


def _run_as_rank(flags: argparse.Namespace, sweep: Sweep, on_terminal: bool) -> int:
    with Pipeline(device="cpu" if flags.device == "cpu" else None) as pipe:
        is_first = pipe.rank == 0
        try:
            results = _measure(pipe, sweep, is_first and flags.json != _STDOUT, on_terminal)
        except SetupError:
            if is_first or parts_of(pipe).monitor.fault():
                raise
            return 1  # Every rank has the same error, and one line is enough.
    if is_first and flags.json:
        _save(results, flags.json)
    return int(any(row.wrong for row in results.rows))


def _measure(pipe: Pipeline, sweep: Sweep, prints: bool, on_terminal: bool) -> Results:
    request = Request(0, "float32", pipe.device != "cpu", path=sweep.path)
    if choose_path(request, parts_of(pipe).topology).path == "mpi" and sweep.graph_launches:
        raise SetupError("-G cannot run: only the mpi path works here, and no graph can capture it")
    peer = sweep.peer and describe_peer(sweep.peer, pipe)
    results = Results(pipe.size, describe_hardware(pipe), sweep.describe_method(), peer, [])
    console = Console(quiet=not prints, force_terminal=on_terminal, soft_wrap=True)
    console.out(tables.sweep_heading(results, sweep.peer), highlight=False)
    # No refresh thread: it would disturb the timing.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not (prints and on_terminal)
    ) as progress:
        task = progress.add_task("measuring", total=len(sweep.cases))
        for row in run_sweep(pipe, sweep):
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
