"""Results as text. As in nccl-tests, every line but a row of figures starts with '#'."""

import itertools
import statistics
from collections.abc import Sequence

from allreduce.backends.tuning import Algorithm
from allreduce.bench.crossovers import Times
from allreduce.bench.results import Results, Row, Setting
from allreduce.bench.speedups import Speedup
from allreduce.comm.tuning_file import Table, name_of

_COLUMNS = "{:>12} {:>12} {:>9} {:>6} {:>10} {:>8} {:>8} {:>7} {:>10}"
_PEER_COLUMNS = " {:>10} {:>8}"
_COMPARE_COLUMNS = "{:>12} {:>9} {:>6} {:>12} {:>12} {:>9}"


def heading(
    setting: Setting, note: str | None, names: str, units: str, peer_label: str | None, unit: str
) -> str:
    """`names` and `units` are those of our columns, and `unit` is that of the peer's time."""
    lines = [f" allreduce bench: {setting.ranks} ranks on {setting.hardware}", f" {setting.method}"]
    if note:
        lines.append(f" {note}")
    if peer_label:
        lines.append(f" ratio: the time of {setting.peer} over ours")
        names += _PEER_COLUMNS.format(peer_label, "ratio")
        units += _PEER_COLUMNS.format(unit, "")
    return "\n".join(f"#{line}".rstrip() for line in (*lines, names[1:], units[1:]))


def peer_cells(peer_time: float | None, time: float) -> str:
    if peer_time is None:
        return ""
    return _PEER_COLUMNS.format(f"{peer_time:.2f}", f"{peer_time / time:.2f}")


def verdict(things: str, wrong: int) -> str:
    return f"# wrong {things}: {wrong} {'FAILED' if wrong else 'OK'}"


def sweep_heading(results: Results, peer_label: str | None, note: str | None) -> str:
    names = _COLUMNS.format(
        "size", "count", "type", "redop", "time", "algbw", "busbw", "#wrong", "path"
    )
    units = _COLUMNS.format("(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", "", "")
    return heading(results, note, names, units, peer_label, "(us)")


def sweep_row(row: Row) -> str:
    figures = (f"{figure:.2f}" for figure in (row.time_us, row.algbw, row.busbw))
    wrong = "N/A" if row.wrong is None else row.wrong
    path = name_of(Algorithm(row.path, bool(row.copy_engines)))
    text = _COLUMNS.format(row.size, row.count, row.dtype, row.op, *figures, wrong, path)
    return text + peer_cells(row.peer_time_us, row.time_us)


def sweep_summary(rows: Sequence[Row]) -> str:
    lines = []
    if ratios := [row.peer_time_us / row.time_us for row in rows if row.peer_time_us]:
        lines.append(_spread("ratio", ratios))
    if all(row.wrong is not None for row in rows):
        lines.append(verdict("elements", sum(row.wrong or 0 for row in rows)))
    return "\n".join(lines) or "# results were not checked"


def comparison(speedups: Sequence[Speedup], labels: tuple[str, str]) -> str:
    names = _COMPARE_COLUMNS.format("size (B)", "type", "redop", "A (us)", "B (us)", "speed-up")
    lines = [f"# A: {labels[0]}", f"# B: {labels[1]}", f"#{names[1:]}"]
    for each in speedups:
        figures = (f"{figure:.2f}" for figure in (each.before_us, each.after_us, each.ratio))
        lines.append(_COMPARE_COLUMNS.format(each.size, each.dtype, each.op, *figures))
    return "\n".join((*lines, _spread("speed-up of B", [each.ratio for each in speedups])))


def tuning_heading(ways: Sequence[Algorithm]) -> str:
    return "#" + _tuning_line("size (B)", "type", *map(name_of, ways))[1:]


def tuning_row(dtype: str, size: int, ways: Sequence[Algorithm], times: Times) -> str:
    return _tuning_line(
        size, dtype, *(f"{times[way]:.2f}" if way in times else "-" for way in ways)
    )


def crossovers(table: Table) -> str:
    lines = []
    for dtype, bands in table.items():
        winners = itertools.groupby(bands, lambda band: band.ranking[:1])
        phrases = (
            f"{name_of(best[0]) if best else 'the built-in rule'} from {next(run).from_bytes} B"
            for best, run in winners
        )
        lines.append(f"# {dtype}: {', '.join(phrases)}")
    return "\n".join(lines)


def _tuning_line(*cells: object) -> str:
    return "".join(f"{cell:>12}" for cell in cells)


def _spread(name: str, ratios: Sequence[float]) -> str:
    mean = statistics.geometric_mean(ratios)
    return f"# {name}: geometric mean {mean:.2f}, from {min(ratios):.2f} to {max(ratios):.2f}"
