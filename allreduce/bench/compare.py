"""Reads saved sweeps, and shows the speed-ups between them as a table or a plot."""

import dataclasses
import json
import reprlib
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from allreduce.bench.report import (
    FORMAT_VERSION,
    BenchReport,
    Column,
    TextTable,
    describe_ratios,
    json_key,
)
from allreduce.bench.sweep import SweepRow
from allreduce.devices.files import read_at_most

_MAX_MEBIBYTES = 16  # Some 60,000 rows.
_MIN_US = 1e-9  # With a bound on both sides, no ratio of two times is 0 or infinite.

_TABLE = TextTable(
    Column("size (B)", 12),
    Column("type", 9),
    Column("redop", 6),
    Column("A (us)", 12),
    Column("B (us)", 12),
    Column("speed-up", 9),
)


def load_sweep(path: Path) -> BenchReport[SweepRow]:
    """Read a file of `allreduce bench --json`. Raises OSError, or ValueError with the cause."""
    try:
        document = json.loads(read_at_most(path, _MAX_MEBIBYTES))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON of a benchmark: {error}") from None
    if not isinstance(document, dict) or document.get("format") != "allreduce-bench":
        raise ValueError(f"{path} was not written by a sweep of `allreduce bench --json`")
    if (version := document.get("version")) != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version!r}; this release reads {FORMAT_VERSION}"
        )
    try:
        return BenchReport(
            "bench",
            ranks=_read(document, "ranks", int),
            hardware=_read(document, "hardware", str),
            method=_read(document, "method", str),
            baseline=_read(document, "peer", str | None),
            rows=list(map(_read_row, _read(document, "rows", list))),
        )
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _read_row(record: object) -> SweepRow:
    if not isinstance(record, dict):
        raise ValueError("a row is not an object")
    fields = dataclasses.fields(SweepRow)
    row = SweepRow(**{each.name: _read(record, json_key(each), each.type) for each in fields})
    if any(time is not None and time < _MIN_US for time in (row.time_us, row.baseline_time_us)):
        raise ValueError("a time is not a positive number")
    return row


def _read(record: dict[str, Any], key: str, expected: object) -> Any:
    """Return a value of a JSON object, if it is of the expected type or union, and in range."""
    value, types = record.get(key), typing.get_args(expected) or (expected,)
    is_whole_float = type(value) is int and float in types  # JSON tools may write 2.0 as 2.
    if not ((type(value) in types or is_whole_float) and _is_in_range(value)):
        raise ValueError(f"'{key}' is {'missing' if value is None else reprlib.repr(value)}")
    return value


def _is_in_range(value: object) -> bool:
    if isinstance(value, str):  # JSON can hold half a surrogate pair, which cannot be printed.
        return value.encode(errors="replace").decode() == value
    return not isinstance(value, int | float) or 0 <= value < 2**63


@dataclass(frozen=True)
class Speedup:
    """The times of one case in two runs, or for a baseline and for us."""

    size: int
    dtype: str
    op: str
    before_us: float
    after_us: float

    @property
    def ratio(self) -> float:
        return self.before_us / self.after_us


def between_runs(before: BenchReport[SweepRow], after: BenchReport[SweepRow]) -> list[Speedup]:
    earlier = {(row.size, row.dtype, row.op): row.time_us for row in before.rows}
    return [
        Speedup(*case, earlier[case], row.time_us)
        for row in after.rows
        if (case := (row.size, row.dtype, row.op)) in earlier
    ]


def over_baseline(results: BenchReport[SweepRow]) -> list[Speedup]:
    return [
        Speedup(row.size, row.dtype, row.op, row.baseline_time_us, row.time_us)
        for row in results.rows
        if row.baseline_time_us is not None
    ]


def speedup_table(speedups: Sequence[Speedup], labels: tuple[str, str]) -> str:
    lines = [_TABLE.heading(f"A: {labels[0]}", f"B: {labels[1]}")]
    for each in speedups:
        figures = float(each.before_us), float(each.after_us), each.ratio
        lines.append(_TABLE.line((each.size, each.dtype, each.op, *figures)))
    return "\n".join((*lines, describe_ratios("speed-up of B", [each.ratio for each in speedups])))


def plot_speedups(
    speedups: Sequence[Speedup], names: tuple[str, str], title: str, target: Path
) -> None:
    """Draw times and speed-ups against size. Raises ImportError without Matplotlib."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    times, ratios = figure.subplots(1, 2)
    series = dict.fromkeys((each.dtype, each.op) for each in speedups)
    for index, (dtype, op) in enumerate(series):
        points = [each for each in speedups if (each.dtype, each.op) == (dtype, op) and each.size]
        sizes, colour, label = [each.size for each in points], f"C{index}", f"{dtype} {op}"
        before, after = [each.before_us for each in points], [each.after_us for each in points]
        times.plot(sizes, before, "--", color=colour, label=_literal(f"{label}: {names[0]}"))
        times.plot(sizes, after, color=colour, label=_literal(f"{label}: {names[1]}"))
        ratios.plot(sizes, [each.ratio for each in points], ".-", color=colour, label=label)
    times.set(yscale="log", ylabel="microseconds a call")
    ratios.axhline(1, color="grey", linewidth=1)
    ratios.set(ylabel=_literal(f"speed-up of {names[1]}"), ylim=(0, None))
    for axes in (times, ratios):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("size on each rank")
        axes.xaxis.set_major_formatter(lambda size, _: _size_text(size))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.suptitle(_literal(title), fontsize="medium")
    figure.savefig(target, dpi=100)


def _literal(text: str) -> str:
    text = text.encode(errors="replace").decode()  # A file's name may hold bytes that are no text.
    return text.replace("$", r"\$")  # Matplotlib would read a pair as mathematics.


def _size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:g} {unit}"
        size /= 1024
    return f"{size:g} GiB"
