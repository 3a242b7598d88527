"""Draws times and speed-ups against size. Importing this needs Matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from allreduce.bench.speedups import Speedup


def draw(speedups: Sequence[Speedup], names: tuple[str, str], title: str, target: Path) -> None:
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
