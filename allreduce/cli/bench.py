"""Time and verify allreduce over a range of sizes.

It takes the flags of nccl-tests. It starts the ranks itself, runs as one under your mpirun, or with
--local or no MPI holds them all. With --soak it times nothing, and verifies random calls instead.
With --torch or --ddp it goes through PyTorch, whose own backends are then the peers. With --ops
it times the op library and ops.compile instead, and with --model a language model.
"""

import argparse
import functools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from allreduce.arrays import NUMPY, describe
from allreduce.backends.task import WIRES
from allreduce.bench import tables
from allreduce.bench.baselines import GPU_PEERS, PEERS, open_peer
from allreduce.bench.context import BenchContext
from allreduce.bench.model import llama_cpp
from allreduce.bench.results import Results
from allreduce.bench.sweep import Sweep, describe_hardware, run_sweep
from allreduce.bench.trial import Method
from allreduce.bootstrap.world import NO_MPI
from allreduce.cli import bench_model, bench_ops, bench_torch
from allreduce.cli import flags as types
from allreduce.cli.flags import Noted, UsageError, at_least
from allreduce.cli.ranks import (
    NO_MPI_NOTE,
    Ranks,
    add_rank_flags,
    add_way_flags,
    read_options,
    settle_device,
)
from allreduce.comm.operands import CollectiveCall, make_tasks
from allreduce.diagnostics.soak.run import Soak, run_soak
from allreduce.dtypes import FLOATS, ITEMSIZES, OPS, numpy_dtype
from allreduce.errors import SetupError

_STDOUT = Path("-")
_SOAK_SIZES = (0, 4 << 20)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_rank_flags(parser)
    types.add_size_flags(parser, "8", "64M", 2)
    add = parser.add_argument
    timed = functools.partial(add, action=Noted)  # These make no sense in a soak.
    add("-d", "--datatype", type=types.dtypes, help="a list, or all (float)")
    add("-o", "--op", type=types.ops, help="sum, avg, min, max; a list, or all")
    count = functools.partial(timed, metavar="N")
    count("-w", "--warmup_iters", type=at_least(0), default=5, help="untimed calls (5)")
    count("--iters", type=at_least(1), help="calls in a timing (3 to 200, by size)")
    count("-c", "--check", type=at_least(0), default=1, help="verified calls (1)")
    count("-G", "--cudagraph", type=at_least(0), default=0, help="time N graph launches")
    add_way_flags(parser)
    timed("--wire", type=str.lower, choices=WIRES, help="send a lossy format")
    count("--many", type=at_least(1), help="call allreduce_many on N arrays of the size")
    peers = dict.fromkeys([*PEERS, *bench_torch.BACKENDS, llama_cpp.NAME])
    timed("--vs", type=str.lower, choices=peers, help="time a peer in the same run")
    bench_torch.add_flags(parser)
    bench_ops.add_flags(parser)
    add("--empty", action="store_true", help="reduce arrays from pipe.empty")
    add(
        "--json",
        type=types.output_file,
        nargs="?",
        const=_STDOUT,
        metavar="FILE",
        help="save the results; with no FILE, print them in place of the table",
    )
    add(
        "--soak",
        type=types.seconds,
        metavar="SECONDS",
        help="verify random calls of every type, op and path, up to 4M, for this long",
    )
    add("--seed", type=at_least(0), metavar="S", help="of a soak's calls (a random one)")
    bench_model.add_flags(parser)


def execute(flags: argparse.Namespace) -> int:
    if flags.model is not None:
        return _time_model(flags)
    bench_model.refuse_without_model(flags)
    if flags.ops:
        return _time_ops(flags)
    torch_flag = bench_torch.read_mode(flags)
    job = None if flags.ddp else _read_soak(flags) if flags.soak else _read_sweep(flags)
    given, options = read_options(path=flags.path, transport=flags.transport)
    _check_peer(flags)
    if flags.cudagraph and "mpi" in (flags.vs, options.path):
        raise UsageError("-G cannot be used with mpi: a CUDA graph cannot capture it")
    ranks = Ranks.find(flags)
    if flags.vs == "mpi" and ranks.lacks_mpi:
        raise UsageError(f"--vs mpi cannot run: {NO_MPI}")
    if torch_flag and ranks.lacks_mpi:
        raise UsageError(f"{torch_flag} needs torchrun or MPI, and {NO_MPI}")
    needs = {
        "-G": flags.cudagraph,
        f"{'--path' if flags.path else 'ALLREDUCE_PATH'} nccl": options.path == "nccl",
        f"--vs {flags.vs}": flags.vs in GPU_PEERS,
    }
    settle_device(flags, options, needs)
    if job is None:
        return ranks.run(flags, lambda: _train(flags, ranks, given))
    if isinstance(job, Soak):
        return ranks.run(flags, lambda: _soak(flags, ranks, given, job))
    return ranks.run(flags, lambda: _sweep(flags, ranks, given, job))


def _read_soak(flags: argparse.Namespace) -> Soak:
    if unfit := types.noted(flags) + ["--empty"] * flags.empty:
        raise UsageError(f"{unfit[0]} cannot be used with --soak, which chooses its own calls")
    return Soak(
        _reductions(flags.datatype or ITEMSIZES, flags.op or OPS),
        types.read_size_range(flags, _SOAK_SIZES),
        seconds=flags.soak,
        seed=flags.seed,
        only_auto=flags.path == "auto",
    )


def _read_sweep(flags: argparse.Namespace) -> Sweep:
    if flags.seed is not None:
        raise UsageError("--seed needs --soak")
    sizes = list(types.read_sizes(flags))
    cases = dict.fromkeys(
        (dtype, op, size - size % ITEMSIZES[dtype])
        for dtype, op in _reductions(flags.datatype or ["float32"], flags.op or ["sum"])
        for size in sizes
    )
    try:
        for dtype, op, _ in cases:
            array = describe(NUMPY.inspect(np.empty(0, numpy_dtype(dtype)))[1])
            make_tasks(CollectiveCall("allreduce", op, wire=flags.wire), [array], 1)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
    method = Method(flags.iters, flags.warmup_iters, flags.cudagraph, flags.wire, flags.many)
    return Sweep(list(cases), method, flags.check, flags.empty, flags.torch)


def _reductions(dtypes: Iterable[str], ops: Iterable[str]) -> list[tuple[str, str]]:
    pairs = [(dtype, op) for dtype in dtypes for op in ops if op != "avg" or dtype in FLOATS]
    if not pairs:
        raise UsageError("-o avg needs a floating-point type")
    return pairs


def _check_peer(flags: argparse.Namespace) -> None:
    if flags.vs == "mpi" and {"float16", "bfloat16"} & set(flags.datatype or ()):
        raise UsageError("--vs mpi cannot take float16 or bfloat16: MPI has no such types")
    if flags.vs == "mpi" and flags.local:
        raise UsageError("--vs mpi cannot be used with --local: MPI needs a process for each rank")
    if flags.vs == "exact" and not flags.wire:
        raise UsageError("--vs exact needs --wire")
    if flags.vs == "calls" and not flags.many:
        raise UsageError("--vs calls needs --many")


def _soak(flags: argparse.Namespace, ranks: Ranks, options: dict[str, Any], soak: Soak) -> int:
    # Beside JSON too, since a run that breaks off must have told its seed.
    output = sys.stderr if flags.json == _STDOUT else sys.stdout

    def show(text: str) -> None:
        if context.leads:
            print(text, file=output, flush=True)

    with ranks.context(flags.device == "cpu", **options) as context:
        if ranks.lacks_mpi:
            show(f"# {NO_MPI_NOTE}")
        report = run_soak(context, soak, show)
        show(report.summary())
    if context.leads and flags.json:
        _save(report.to_json(), flags.json)
    return int(report.has_failed)


def _train(flags: argparse.Namespace, ranks: Ranks, options: dict[str, Any]) -> int:
    with ranks.context(flags.device == "cpu", through_torch=True, **options) as context:
        report = bench_torch.train(flags, context, prints=context.leads and flags.json != _STDOUT)
    if context.leads and flags.json:
        _save(report.to_json(), flags.json)
    return int(any(row.wrong for row in report.rows))


def _time_ops(flags: argparse.Namespace) -> int:
    if flags.as_rank:
        return bench_ops.measure_as_rank(flags)
    report = bench_ops.measure(flags, prints=flags.json != _STDOUT)
    if flags.json:
        _save(report.to_json(), flags.json)
    return int(report.wrong > 0)


def _time_model(flags: argparse.Namespace) -> int:
    from allreduce.cli import time_model
    from allreduce.cli.model_ranks import find_ranks

    def work() -> int:
        with ranks.context(flags.device == "cpu", **given) as context:
            report = time_model.measure_cases(flags, context, ranks.on_terminal)
        try:
            if context.leads and flags.vs:
                report = time_model.with_peer(flags, report, context.on_gpu)
        finally:  # Our own figures outlast a peer's failure.
            if context.leads and flags.json != _STDOUT:
                print(report.table(), flush=True)
            if context.leads and flags.json:
                _save(report.to_json(), flags.json)
        return int(report.wrong > 0)

    time_model.refuse_unfit(flags)
    ranks, given = find_ranks(flags)
    if ranks.role == "starter":
        time_model.open_model(flags)  # A download happens here, once.
    return ranks.run(flags, work)


def _sweep(flags: argparse.Namespace, ranks: Ranks, options: dict[str, Any], sweep: Sweep) -> int:
    with ranks.context(flags.device == "cpu", sweep.through_torch, **options) as context:
        results = _measure(context, sweep, flags, ranks)
    if context.leads and flags.json:
        _save(results.to_json(), flags.json)
    return int(any(row.wrong for row in results.rows))


def _measure(
    context: BenchContext, sweep: Sweep, flags: argparse.Namespace, ranks: Ranks
) -> Results:
    if context.default_choice().path == "mpi" and flags.cudagraph:
        raise SetupError("-G cannot run: only the mpi path works here, and no graph can capture it")
    if sweep.through_torch:
        peer = bench_torch.open_peer(flags, context)
    else:
        peer = open_peer(flags.vs, context) if flags.vs else None
    description = peer.description if peer else None
    results = Results(
        context.size, describe_hardware(context), sweep.describe(context), description, []
    )
    prints = context.leads and flags.json != _STDOUT
    console = Console(quiet=not prints, force_terminal=ranks.on_terminal, soft_wrap=True)
    note = NO_MPI_NOTE if ranks.lacks_mpi else None
    console.out(tables.sweep_heading(results, flags.vs, note), highlight=False)
    shows = prints and ranks.on_terminal
    # No refresh thread: it would disturb the timing.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not shows
    ) as progress:
        task = progress.add_task("measuring", total=len(sweep.cases))
        for row in run_sweep(context, sweep, peer):
            results.rows.append(row)
            console.out(tables.sweep_row(row), highlight=False)
            progress.update(task, advance=1, refresh=True)
    console.out(tables.sweep_summary(results.rows), highlight=False)
    return results


def _save(document: str, target: Path) -> None:
    if target == _STDOUT:
        sys.stdout.write(document)
        return
    try:
        target.write_text(document, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {target}: {error.strerror}") from None
