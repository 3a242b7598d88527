"""The flags of a sweep over sizes, which `allreduce bench` and `allreduce bench torch` share."""

import argparse
import functools
import importlib.util
from collections.abc import Collection

import numpy as np

from allreduce.arrays import NUMPY, describe
from allreduce.backends.call import CollectiveCall
from allreduce.bench.baselines import GPU_BASELINES, TORCH_BASELINES
from allreduce.bench.collectives import ALLREDUCE, TIMED_COLLECTIVES, TimedCollective
from allreduce.bench.ranks import NO_MPI_NOTE, Ranks
from allreduce.bench.reductions import reduction_problem
from allreduce.bench.rivals.limits import CASE_PROBLEMS, placement_problem
from allreduce.bench.sweep import Sweep, run_sweep
from allreduce.bench.trial import USUAL_LIST, TrialCase, TrialMethod
from allreduce.bootstrap.world import NO_MPI
from allreduce.cli.flags import (
    STDOUT,
    Noted,
    UsageError,
    add_json_flag,
    add_reduction_flags,
    add_size_flags,
    at_least,
    pair_up,
    read_sizes,
    refuse_given,
    save_json,
    some_of,
)
from allreduce.cli.ranks import (
    add_path_flags,
    find_ranks,
    is_on_terminal,
    path_needs,
    read_options,
    run_on_ranks,
    settle_device,
)
from allreduce.comm.operands import require_valid
from allreduce.dtypes import DTYPES, OPS, numpy_dtype


def add_sweep_flags(parser: argparse.ArgumentParser, collectives: Collection[str]) -> None:
    parser.add_argument(
        "--collective",
        action=Noted,
        type=some_of(collectives, "collective"),
        metavar="NAMES",
        help=f"a list, of {', '.join(collectives)}; or all (allreduce)",
    )
    add_size_flags(parser, "8", "64M", 2)
    add_reduction_flags(parser, "float", "sum")
    count = functools.partial(parser.add_argument, action=Noted, metavar="N")
    count("-w", "--warmup_iters", type=at_least(0), default=5, help="untimed calls (5)")
    count("--iters", type=at_least(1), help="calls in a timing (3 to 200, by size)")
    count("-c", "--check", type=at_least(0), default=1, help="verified calls (1)")
    add_path_flags(parser)
    parser.add_argument("--empty", action="store_true", help="reduce arrays from pipe.empty")
    add_json_flag(parser)


def execute_sweep(flags: argparse.Namespace, torch_command: str | None = None) -> int:
    """Run a sweep; through PyTorch if there is a `torch_command`, which errors then name."""
    rows = _read_collectives(flags)
    sweep = _read_sweep(flags, rows, through_torch=torch_command is not None)
    given, options = read_options(path=flags.path, transport=flags.transport)
    _check_baseline(flags, rows)
    if flags.tensors:
        require_torch("--tensors")
    if flags.cudagraph and "mpi" in (flags.vs, options.path):
        raise UsageError("-G cannot be used with mpi: a CUDA graph cannot capture it")
    ranks = find_ranks(flags)
    if flags.vs == "mpi" and ranks.lacks_mpi:
        raise UsageError(f"--vs mpi cannot run: {NO_MPI}")
    if torch_command:
        require_processes(ranks, torch_command)
    if flags.stream_per_rank and ranks.role != "local":
        raise UsageError(
            "--stream-per-rank needs --local: a process of one rank has its own stream"
        )
    if flags.vs in CASE_PROBLEMS:
        _check_rival(flags.vs, sweep, ranks)
    needs = {
        "--after-write": flags.after_write,
        "--stream-per-rank": flags.stream_per_rank,
        "-G": flags.cudagraph,
        **path_needs(flags, options),
        f"--vs {flags.vs}": flags.vs in GPU_BASELINES,
    }
    settle_device(flags, options, needs)
    if any(row.is_scalar for row in rows):
        _check_scalar(flags)
    on_terminal, note = is_on_terminal(flags), NO_MPI_NOTE if ranks.lacks_mpi else None

    def work() -> int:
        if flags.vs in TORCH_BASELINES and ranks.role == "rank" and _has_torch():
            # Before CuPy, so that PyTorch loads the CUDA libraries that it was built for.
            importlib.import_module("torch")
        with ranks.open_context(
            flags.device, sweep.through_torch, sweep.tensors, **given
        ) as context:
            prints = context.leads and flags.json != STDOUT
            report = run_sweep(context, sweep, prints, on_terminal, note)
        save_json(flags, report.to_json(), context.leads)
        return int(report.wrong > 0)

    return run_on_ranks(flags, ranks, work, on_terminal)


def require_torch(command: str) -> None:
    if not _has_torch():
        raise UsageError(f"{command} needs PyTorch: pip install 'allreduce[torch]'")


def require_processes(ranks: Ranks, command: str) -> None:
    """Refuse ranks in one process, which `torch.distributed` cannot have."""
    if ranks.lacks_mpi:
        raise UsageError(f"{command} needs torchrun or MPI, and {NO_MPI}")


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _read_collectives(flags: argparse.Namespace) -> list[TimedCollective]:
    names = flags.collective or ["allreduce_many" if flags.many else "allreduce"]
    rows = [TIMED_COLLECTIVES[name] for name in names]
    if names == list(TIMED_COLLECTIVES):  # A scalar can be used with too few of the other flags.
        rows = [row for row in rows if not row.is_scalar]
    if flags.many and not any(row.is_list for row in rows):
        raise UsageError("--many is for allreduce_many, which --collective does not name")
    for row in rows:
        if flags.wire and not row.takes_wire:
            raise UsageError(f"--wire cannot be used with {row.name}, which has no lossy wire")
    return rows


def _read_sweep(
    flags: argparse.Namespace, rows: list[TimedCollective], through_torch: bool
) -> Sweep:
    sizes = list(read_sizes(flags))
    cases = [
        TrialCase(dtype, op, size, row.name)
        for row in rows
        for dtype, op in _read_reductions(flags, row, through_torch)
        for size in sizes
    ]
    method = TrialMethod(
        flags.iters,
        flags.warmup_iters,
        flags.cudagraph,
        flags.wire,
        flags.many or USUAL_LIST,
        flags.stream_per_rank,
        flags.after_write,
    )
    return Sweep(cases, method, flags.check, flags.empty, flags.vs, through_torch, flags.tensors)


def _read_reductions(
    flags: argparse.Namespace, row: TimedCollective, through_torch: bool
) -> list[tuple[str, str]]:
    """Return the pairs of -d and -o that a collective can take.

    What the wire or the baseline cannot take is left out of "all", and is an error if it is named.
    """
    dtypes = flags.datatype or row.dtypes[:1]
    ops = flags.op if flags.op and row.movement.reduces else ["sum"]
    pairs = [
        (dtype, op) for dtype, op in pair_up(dtypes, ops) if dtype in row.dtypes and op in row.ops
    ]
    if not pairs:
        raise UsageError(f"{row.name} takes only -o {','.join(row.ops)} -d {','.join(row.dtypes)}")
    if not row.movement.reduces:
        return pairs
    problems = {
        pair: _wire_problem(flags.wire, *pair) or reduction_problem(flags.vs, *pair, through_torch)
        for pair in pairs
    }

    def as_named(dtype: str, op: str) -> tuple[str, str]:
        return "all" if dtypes == list(DTYPES) else dtype, "all" if ops == list(OPS) else op

    served = {as_named(*pair) for pair in pairs if not problems[pair]}
    for pair in pairs:
        if as_named(*pair) not in served:
            raise UsageError(problems[pair])
    return [pair for pair in pairs if not problems[pair]]


def _wire_problem(wire: str | None, dtype: str, op: str) -> str | None:
    array = describe(NUMPY.inspect(np.empty(0, numpy_dtype(dtype)))[1])
    try:  # The pipeline knows what each wire can carry.
        require_valid(CollectiveCall("allreduce", op, wire=wire), [array])
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def _check_scalar(flags: argparse.Namespace) -> None:
    if flags.device != "cpu":
        raise UsageError("allreduce_scalar needs --device cpu")
    unfit = {
        f"--vs {flags.vs}": flags.vs not in (None, "mpi"),
        "--tensors": flags.tensors,
        "--empty": flags.empty,
    }
    refuse_given(unfit, "cannot be used with allreduce_scalar, which has no array")


def _check_baseline(flags: argparse.Namespace, rows: list[TimedCollective]) -> None:
    if flags.vs == "mpi" and flags.local:
        local = f"-g {flags.ngpus}" if (flags.ngpus or 0) > 1 else "--local"
        raise UsageError(f"--vs mpi cannot be used with {local}: MPI needs a process for each rank")
    if flags.vs == "exact" and not flags.wire:
        raise UsageError("--vs exact needs --wire")
    if flags.vs == "calls" and not all(row.is_list for row in rows):
        raise UsageError("--vs calls needs --many, and no collective but allreduce_many")
    for row in rows:
        if flags.vs == "pcie" and row.movement.name != ALLREDUCE.name:
            raise UsageError(f"--vs pcie is the floor of an allreduce, and not of {row.name}")


def _check_rival(name: str, sweep: Sweep, ranks: Ranks) -> None:
    if problem := placement_problem(ranks.count, in_one_process=ranks.role == "local"):
        raise UsageError(f"--vs {name} cannot run: {problem}")
    for case in sweep.cases:
        if problem := CASE_PROBLEMS[name](case.fitted(ranks.count), ranks.count):
            raise UsageError(
                f"--vs {name} cannot take {case.size} bytes of {case.dtype}: {problem}"
            )
    if name in TORCH_BASELINES:
        require_torch(f"--vs {name}")
