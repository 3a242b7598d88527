"""The part of `allreduce bench` that times the op library: --ops."""

import argparse
import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from allreduce.bench.ops.cases import COMPARISONS, DTYPES, FAMILIES, FULL_SIZE, Case, list_cases
from allreduce.bench.ops.report import Comparison, Report
from allreduce.bootstrap.world import launcher_and_size
from allreduce.cli import flags as types
from allreduce.cli.flags import UsageError
from allreduce.cli.ranks import Ranks, read_options, settle_device
from allreduce.devices import discovery
from allreduce.dtypes import ITEMSIZES
from allreduce.errors import SetupError
from allreduce.launcher.job import run_job
from allreduce.launcher.mpirun import find_library

_CPU_SIZE = 1 << 20
_LEAST_SIZE = 1 << 10
_NAMES = (*FAMILIES, *COMPARISONS)
_RANK_COUNTS = (2, 4)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ops",
        type=lambda text: types.choices(text, {name: name for name in _NAMES}, "family"),
        nargs="?",
        const=list(_NAMES),
        metavar="FAMILIES",
        help=f"time the op library: {', '.join(_NAMES)}; a list, or all",
    )


def measure(flags: argparse.Namespace, prints: bool) -> Report:
    def show(text: str) -> None:
        if prints:
            print(text, flush=True)

    def add(comparisons: Iterable[Comparison]) -> None:
        for comparison in comparisons:
            report.comparisons.append(comparison)
            show(comparison.line())

    _refuse_unfit(flags)
    on_gpu = _uses_gpu(flags)
    size = flags.maxbytes or (FULL_SIZE if on_gpu else _CPU_SIZE)
    cases, compared = _read_cases(flags, size)

    from allreduce.bench.ops.comparisons import compare_compiled
    from allreduce.bench.ops.run import open_bench, why_no_peer

    try:
        with open_bench(on_gpu, size, flags.iters) as bench:
            report = bench.empty_report()
            show(report.title())
            if cases:
                show(report.heading(why_no_peer(on_gpu)))
            for timing in map(bench.measure, cases):
                report.rows.append(timing)
                show(timing.line())
            if compared:
                show(Comparison.heading())
            if "compile" in compared:
                add(compare_compiled(bench.device, size, flags.iters))
                bench.device.release()
    except MemoryError as error:
        raise SetupError(f"--ops ran out of memory; use a smaller -e. {error}") from None
    if "allreduce_rmsnorm" in compared:
        for ranks in _RANK_COUNTS:
            add(_compare_in_a_job(flags, ranks, on_gpu, show))
    show(report.summary())
    return report


def measure_as_rank(flags: argparse.Namespace) -> int:
    """A rank of `_compare_in_a_job`."""
    from allreduce.bench.ops.rmsnorm import compare_rmsnorm

    def work() -> int:
        with ranks.context(flags.device == "cpu") as context:
            no_nccl = context.connect_nccl() if context.on_gpu else None
            rows = [dataclasses.asdict(row) for row in compare_rmsnorm(context, flags.iters)]
        if context.leads:
            flags.json.write_text(json.dumps({"no_nccl": no_nccl, "rows": rows}), encoding="utf-8")
        return 0

    ranks = Ranks.find(flags)
    return ranks.run(flags, work)


def _compare_in_a_job(
    flags: argparse.Namespace, ranks: int, on_gpu: bool, show: Callable[[str], None]
) -> list[Comparison]:
    if find_library() is None or launcher_and_size():
        why = "--ops must start them itself" if launcher_and_size() else "no MPI is installed"
        show(f"# allreduce_rmsnorm is not timed on {ranks} ranks: {why}")
        return []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.json")
        arguments = ["-m", "allreduce", "bench", "--ops", "--as-rank=plain", f"--json={file}"]
        arguments += [f"--device={'gpu' if on_gpu else 'cpu'}"]
        arguments += [f"--iters={flags.iters}"] if flags.iters else []
        if code := run_job(ranks, arguments, mps=on_gpu):
            raise SetupError(
                f"the {ranks} ranks that time allreduce_rmsnorm ended with code {code}"
            )
        found = json.loads(file.read_bytes())
    if found["no_nccl"]:
        show(f"# NCCL is not timed on {ranks} ranks: {found['no_nccl']}")
    return [Comparison(**row | {"shape": tuple(row["shape"])}) for row in found["rows"]]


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


def _read_cases(flags: argparse.Namespace, size: int) -> tuple[list[Case], list[str]]:
    """Return the cases of single ops, and the families of comparisons."""
    dtypes = DTYPES if flags.datatype in (None, list(ITEMSIZES)) else flags.datatype
    if unfit := [dtype for dtype in dtypes if dtype not in DTYPES]:
        raise UsageError(f"-d {unfit[0]} cannot be used with --ops; use {', '.join(DTYPES)}")
    cases = [
        case for family in flags.ops if family in FAMILIES for case in list_cases(family, size)
    ]
    chosen = [case for case in cases if case.dtype in dtypes]
    compared = [family for family in flags.ops if COMPARISONS.get(family) in dtypes]
    if chosen or compared:
        return chosen, compared
    raise UsageError(f"--ops {','.join(flags.ops)} has no case in {' or '.join(dtypes)}")
