"""Print the speed-ups between two saved benchmarks.

With one file, it compares that run with the baseline that it was timed against. It says which
differences are within the noise.

examples:
  allreduce compare before.json after.json --plot speedup.png
  allreduce compare four.json
"""

import argparse
from pathlib import Path

from allreduce.bench import compare
from allreduce.bench.report import BenchReport
from allreduce.bench.sweep import SweepRow
from allreduce.cli.flags import UsageError, as_text, output_file


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A.json", type=Path, help="from `allreduce bench --json`")
    parser.add_argument("second", metavar="B.json", type=Path, nargs="?")
    parser.add_argument(
        "--plot",
        type=output_file,
        nargs="?",
        const=Path("compare.png"),
        metavar="FILE",
        help="draw the times and speed-ups, as PNG, SVG or PDF (compare.png)",
    )


def execute(flags: argparse.Namespace) -> int:
    if flags.plot and flags.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"cannot draw {flags.plot}: its name must end in .png, .svg or .pdf")
    first = last = _load(flags.first)
    if flags.second:
        last = _load(flags.second)
        pairs = compare.between_runs(first, last)
        if not pairs:
            raise UsageError(
                f"{flags.first} and {flags.second} share no size, type and op of a collective"
            )
        names = (as_text(str(flags.first)), as_text(str(flags.second)))
    else:
        pairs = compare.over_baseline(first)
        if not pairs:
            raise UsageError(f"{flags.first} was run without --vs; name a second file")
        names = (str(first.baseline), "allreduce")
    labels = (f"{names[0]} ({_setting(first)})", f"{names[1]} ({_setting(last)})")
    print(compare.speedup_table(pairs, labels))
    if flags.plot:
        _plot(pairs, names, _setting(last), flags.plot)
    return 0


def _setting(report: BenchReport[SweepRow]) -> str:
    return f"{report.ranks} ranks on {report.hardware}"


def _load(path: Path) -> BenchReport[SweepRow]:
    try:
        return compare.load_sweep(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(str(error)) from None


def _plot(pairs: list[compare.Speedup], names: tuple[str, str], title: str, target: Path) -> None:
    if not any(pair.size for pair in pairs):
        raise UsageError(f"cannot draw {target}: every size is 0, and the axis is logarithmic")
    try:
        compare.plot_speedups(pairs, names, title, target)
    except ImportError:
        raise UsageError("--plot needs Matplotlib: pip install 'allreduce[plot]'") from None
    except OSError as error:
        raise UsageError(f"cannot draw {target}: {error}") from None
