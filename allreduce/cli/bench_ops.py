"""Time and verify the op library and ops.compile.

Each op is timed against a plain copy, and against PyTorch if that is installed.

examples:
  allreduce bench ops --json ops.json
  allreduce bench ops matvec,attention -d half
  allreduce bench ops elementwise -e 16K -d float --eager --tensors
"""

import argparse

from allreduce.bench.ops.cases import COMPARISONS, DTYPES, FAMILIES, FULL_SIZE, OpCase, list_cases
from allreduce.bootstrap.world import launcher_and_size
from allreduce.cli.flags import (
    UsageError,
    add_json_flag,
    at_least,
    dtypes,
    refuse_given,
    save_json,
    size,
    some_of,
    table_printer,
)
from allreduce.cli.ranks import (
    add_device_flags,
    find_ranks,
    read_options,
    run_on_ranks,
    settle_device,
)
from allreduce.devices import discovery
from allreduce.dtypes import ITEMSIZES
from allreduce.errors import SetupError

ALL_FAMILIES = [*FAMILIES, *COMPARISONS]
read_families = some_of(ALL_FAMILIES, "family")

_CPU_SIZE = 1 << 20
_MIN_SIZE = 1 << 10


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FAMILIES] [options]"
    add = parser.add_argument
    names = ", ".join(ALL_FAMILIES)
    add(
        "ops",
        type=read_families,
        nargs="?",
        default=ALL_FAMILIES,
        metavar="FAMILIES",
        help=f"a list, of {names} (all)",
    )
    add_device_flags(parser)
    add("-e", "--maxbytes", type=size, metavar="SIZE", help="of an array (256M; 1M on the CPU)")
    add("-d", "--datatype", type=dtypes, metavar="TYPES", help="of float, half, bf16 (all)")
    add("--iters", type=at_least(1), metavar="N", help="calls in a timing (up to 128, by size)")
    add("--eager", action="store_true", help="on a GPU, time calls from Python and not a graph")
    add("--tensors", action="store_true", help="pass our ops PyTorch tensors")
    add_json_flag(parser)
    parser.set_defaults(ranks=None, nodes=1, local=False, transport=None)


def execute(flags: argparse.Namespace, command: str = "bench ops") -> int:
    if flags.as_rank:
        return _execute_as_rank(flags)
    if flags.maxbytes is not None and flags.maxbytes < _MIN_SIZE:
        raise UsageError(f"-e must be at least 1K with {command}")
    launcher, started = launcher_and_size() or (None, 1)
    if started > 1:
        raise UsageError(f"{command} is one process, but {launcher} started {started}")
    on_gpu = _uses_gpu(flags)
    nbytes = flags.maxbytes or (FULL_SIZE if on_gpu else _CPU_SIZE)
    cases, comparisons = _read_cases(flags, nbytes, command)
    if not cases:
        given = {"--eager": flags.eager, "--tensors": flags.tensors}
        refuse_given(given, f"is for single ops, and does not apply to {' or '.join(comparisons)}")

    from allreduce.bench.ops.run import OpsBench, run_ops  # It loads the op library.

    bench = OpsBench(cases, comparisons, on_gpu, nbytes, flags.iters, flags.eager, flags.tensors)
    try:
        report = run_ops(bench, table_printer(flags))
    except MemoryError as error:
        raise SetupError(f"{command} ran out of memory; use a smaller -e. {error}") from None
    save_json(flags, report.to_json())
    return int(report.wrong > 0)


def _execute_as_rank(flags: argparse.Namespace) -> int:
    """Be a rank of the job that the benchmark starts for allreduce_rmsnorm."""
    from allreduce.bench.ops.run import write_rmsnorm_rows

    def work() -> int:
        with ranks.open_context(flags.device) as context:
            write_rmsnorm_rows(context, flags.iters, flags.json)
        return 0

    ranks = find_ranks(flags)
    return run_on_ranks(flags, ranks, work)


def _uses_gpu(flags: argparse.Namespace) -> bool:
    settle_device(flags, read_options(transport="auto")[1], {})
    if flags.device == "cpu":
        return False
    return bool(discovery.visible_gpus()) and not discovery.missing_gpu_package()


def _read_cases(
    flags: argparse.Namespace, nbytes: int, command: str
) -> tuple[list[OpCase], list[str]]:
    """Return the cases of single ops, and the families of comparisons."""
    wanted = DTYPES if flags.datatype in (None, list(ITEMSIZES)) else flags.datatype
    if unfit := [dtype for dtype in wanted if dtype not in DTYPES]:
        raise UsageError(f"-d {unfit[0]} cannot be used with {command}; use {', '.join(DTYPES)}")
    cases = [
        case for family in flags.ops if family in FAMILIES for case in list_cases(family, nbytes)
    ]
    chosen = [case for case in cases if case.dtype in wanted]
    compared = [family for family in flags.ops if COMPARISONS.get(family) in wanted]
    if chosen or compared:
        return chosen, compared
    raise UsageError(f"{command} {','.join(flags.ops)} has no case in {' or '.join(wanted)}")
