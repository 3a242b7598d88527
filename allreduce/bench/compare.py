"""Reads saved sweeps, and shows the speed-ups between them as a table or a plot."""

import dataclasses
import itertools
import json
import reprlib
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from allreduce.bench.report import (
    FORMAT_VERSION,
    SPREAD_NOTE,
    BenchReport,
    Column,
    TextTable,
    describe_ratios,
    json_key,
    spread_columns,
)
from allreduce.bench.sweep import SweepRow
from allreduce.comm.samples import Timing
from allreduce.devices.files import read_at_most

_MAX_MEBIBYTES = 16  # Some 60,000 rows.
_MIN_US = 1e-9  # With a bound on both sides, no ratio of two times is 0 or infinite.

_COLUMNS = (
    Column("size (B)", 12),
    Column("type", 13),
    Column("redop", 6),
    Column("A (us)", 12),
    Column("B (us)", 12),
    Column("speed-up", 9),
)
_NOISE_COLUMNS = (*spread_columns("A", "B"), Column("difference", 11))
_VERDICTS = {True: "noise", False: "clear", None: "unknown"}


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
        method = _read(document, "method", str)
        # Rows did not always name their collective.
        usual = "allreduce_many" if "allreduce_many" in method else "allreduce"
        return BenchReport(
            "bench",
            ranks=_read(document, "ranks", int),
            hardware=_read(document, "hardware", str),
            method=method,
            baseline=_read(document, "peer", str | None),
            rows=[_read_row(record, usual) for record in _read(document, "rows", list)],
        )
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _read_row(record: object, usual_collective: str) -> SweepRow:
    if not isinstance(record, dict):
        raise ValueError("a row is not an object")
    record, fields = {"collective": usual_collective} | record, dataclasses.fields(SweepRow)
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


class SavedTime(NamedTuple):
    """A time in microseconds, and its spread if the file has one."""

    median: float
    spread: float | None


@dataclass(frozen=True)
class Speedup:
    """The times of one case in two runs, or for a baseline and for us."""

    collective: str
    size: int
    dtype: str
    op: str
    before: SavedTime
    after: SavedTime

    @property
    def ratio(self) -> float:
        return self.before.median / self.after.median

    @property
    def is_noise(self) -> bool | None:
        """Whether the difference is within the noise, or None if a spread is missing."""
        (before, before_spread), (after, after_spread) = self.before, self.after
        if before_spread is None or after_spread is None:
            return None
        return Timing(before, before_spread).is_within_noise_of(Timing(after, after_spread))


def between_runs(before: BenchReport[SweepRow], after: BenchReport[SweepRow]) -> list[Speedup]:
    """Pair the rows of like collectives; or of unlike ones, if each run timed only one."""
    names = [{row.collective for row in report.rows} for report in (before, after)]
    is_one_each = all(len(each) == 1 for each in names)

    def case_of(row: SweepRow) -> tuple[object, ...]:
        return None if is_one_each else row.collective, row.size, row.dtype, row.op

    earlier = {case_of(row): row for row in before.rows}
    pairs = [(earlier[case_of(row)], row) for row in after.rows if case_of(row) in earlier]
    return [_speedup(row, SavedTime(old.time_us, old.spread), old.collective) for old, row in pairs]


def over_baseline(results: BenchReport[SweepRow]) -> list[Speedup]:
    return [
        _speedup(row, SavedTime(row.baseline_time_us, row.baseline_spread), row.collective)
        for row in results.rows
        if row.baseline_time_us is not None
    ]


def _speedup(row: SweepRow, before: SavedTime, of: str) -> Speedup:
    name = of if of == row.collective else f"{row.collective} against {of}"
    return Speedup(name, row.size, row.dtype, row.op, before, SavedTime(row.time_us, row.spread))


def speedup_table(speedups: Sequence[Speedup], labels: tuple[str, str]) -> str:
    lacking = {
        "A": any(each.before.spread is None for each in speedups),
        "B": any(each.after.spread is None for each in speedups),
    }
    has_spreads = not all(lacking.values())
    table = TextTable(*_COLUMNS, *(_NOISE_COLUMNS if has_spreads else ()))
    lines = [table.heading(f"A: {labels[0]}", f"B: {labels[1]}", SPREAD_NOTE * has_spreads)]
    for collective, rows in itertools.groupby(speedups, lambda each: each.collective):
        group = list(rows)
        lines += [f"# {collective}", *(table.line(_cells(each)) for each in group)]
        lines.append(describe_ratios("speed-up of B", [each.ratio for each in group]))
    if noisy := sum(bool(each.is_noise) for each in speedups):
        lines.append(f"# within the noise: {noisy} of {len(speedups)} differences")
    if names := " or ".join(filter(lacking.get, lacking)):
        lines.append(f"# no spread is known for {names}, so a difference may be noise")
    return "\n".join(lines)


def _cells(speedup: Speedup) -> Sequence[object]:
    times = speedup.before, speedup.after
    figures = *(float(time.median) for time in times), speedup.ratio
    spreads = ("-" if time.spread is None else 100.0 * time.spread for time in times)
    return speedup.size, speedup.dtype, speedup.op, *figures, *spreads, _VERDICTS[speedup.is_noise]


def plot_speedups(
    speedups: Sequence[Speedup], names: tuple[str, str], title: str, target: Path
) -> None:
    """Draw times and speed-ups against size. Raises ImportError without Matplotlib.

    A band shows a time's spread, and a cross a speed-up that is within the noise.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    times, ratios = figure.subplots(1, 2)
    series: dict[str, list[Speedup]] = {}
    for each in speedups:
        if each.size:
            series.setdefault(f"{each.collective} {each.dtype} {each.op}", []).append(each)
    for index, (label, points) in enumerate(series.items()):
        sizes, colour = [each.size for each in points], f"C{index}"
        sides = [each.before for each in points], [each.after for each in points]
        for side, style, name in zip(sides, ("--", "-"), names, strict=True):
            medians = np.array([time.median for time in side])
            times.plot(sizes, medians, style, color=colour, label=_literal(f"{label}: {name}"))
            half = medians * [time.spread or 0 for time in side] / 2
            times.fill_between(sizes, medians - half, medians + half, color=colour, alpha=0.2, lw=0)
        ratios.plot(
            sizes, [each.ratio for each in points], ".-", color=colour, label=_literal(label)
        )
    if noisy := [each for each in speedups if each.size and each.is_noise]:
        sizes = [each.size for each in noisy]
        ratios.plot(sizes, [each.ratio for each in noisy], "kx", label="within the noise")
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
