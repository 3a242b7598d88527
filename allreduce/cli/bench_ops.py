"""The part of `allreduce bench` that times the op library: --ops."""

import argparse

from allreduce.arrays import ITEMSIZES
from allreduce.bench.ops.cases import DTYPES, FAMILIES, FULL_SIZE, Case, list_cases
from allreduce.bench.ops.report import Report
from allreduce.cli import flags as types
from allreduce.cli.flags import UsageError
from allreduce.cli.ranks import read_options, settle_device
from allreduce.devices import discovery
from allreduce.errors import SetupError
from allreduce.group.world import launcher_and_size

_CPU_SIZE = 1 << 20
_LEAST_SIZE = 1 << 10


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ops",
        type=lambda text: types.choices(text, {name: name for name in FAMILIES}, "family"),
        nargs="?",
        const=list(FAMILIES),
        metavar="FAMILIES",
        help=f"time the op library: {', '.join(FAMILIES)}; a list, or all",
    )


def measure(flags: argparse.Namespace, prints: bool) -> Report:
    def show(text: str) -> None:
        if prints:
            print(text, flush=True)

    _refuse_unfit(flags)
    on_gpu = _uses_gpu(flags)
    size = flags.maxbytes or (FULL_SIZE if on_gpu else _CPU_SIZE)
    cases = _read_cases(flags, size)

    from allreduce.bench.ops.run import open_bench, why_no_peer

    try:
        with open_bench(on_gpu, size, flags.iters) as bench:
            report = bench.empty_report()
            show(report.heading(why_no_peer(on_gpu)))
            for timing in map(bench.measure, cases):
                report.rows.append(timing)
                show(timing.line())
    except MemoryError as error:
        raise SetupError(f"--ops ran out of memory; use a smaller -e. {error}") from None
    show(report.summary())
    return report


def _refuse_unfit(flags: argparse.Namespace) -> None:
    given = {
        **{flag: flag != "--iters" for flag in types.noted(flags)},
        "-n": flags.ranks,
        "--no-mps": flags.no_mps,
        "--local": flags.local,
        "-b": flags.minbytes is not None,
        "-o": flags.op,
        "--path": flags.path,
        "--transport": flags.transport,
        "--torch": flags.torch,
        "--ddp": flags.ddp,
        "--empty": flags.empty,
        "--soak": flags.soak,
        "--seed": flags.seed is not None,
    }
    if unfit := list(filter(given.get, given)):
        raise UsageError(f"{unfit[0]} cannot be used with --ops")
    if flags.maxbytes is not None and flags.maxbytes < _LEAST_SIZE:
        raise UsageError("-e must be at least 1K with --ops")
    launcher, started = launcher_and_size() or (None, 1)
    if started > 1:
        raise UsageError(f"--ops is one process, but {launcher} started {started}")


def _uses_gpu(flags: argparse.Namespace) -> bool:
    settle_device(flags, read_options(transport="auto")[1], {})
    if flags.device == "cpu":
        return False
    return bool(discovery.visible_gpus()) and not discovery.missing_gpu_package()


def _read_cases(flags: argparse.Namespace, size: int) -> list[Case]:
    dtypes = DTYPES if flags.datatype in (None, list(ITEMSIZES)) else flags.datatype
    if unfit := [dtype for dtype in dtypes if dtype not in DTYPES]:
        raise UsageError(f"-d {unfit[0]} cannot be used with --ops; use {', '.join(DTYPES)}")
    cases = [case for family in flags.ops for case in list_cases(family, size)]
    if chosen := [case for case in cases if case.dtype in dtypes]:
        return chosen
    raise UsageError(f"--ops {','.join(flags.ops)} has no case in {' or '.join(dtypes)}")
