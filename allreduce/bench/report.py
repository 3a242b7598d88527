"""A benchmark's results, as a table and as JSON.

As in nccl-tests, every line of a table but a row of figures starts with '#'.
"""

import dataclasses
import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

FORMAT_VERSION = 1
SPREAD_NOTE = "±: the spread of a time, from its second quickest sample to its second slowest"

Show = Callable[[str], None]  # Prints some lines, or on a process that is to be silent, nothing.


class ReportRow(Protocol):
    """A dataclass whose fields are a row's JSON. See `json_key`."""

    @property
    def wrong(self) -> int | None:
        """How much was wrong, or None if nothing was checked."""

    def cells(self) -> Sequence[object]:
        """Return what the table shows."""


RowT = TypeVar("RowT", bound=ReportRow)


@dataclass
class BenchReport(Generic[RowT]):
    """What a benchmark measured, on what hardware, and how."""

    kind: str  # Its JSON has the format "allreduce-<kind>".
    ranks: int
    hardware: str
    method: str
    baseline: str | None
    details: dict[str, str | float] = field(default_factory=dict)  # Keys that only this kind has.
    rows: list[RowT] = field(default_factory=list)
    more_tables: dict[str, Sequence[ReportRow]] = field(default_factory=dict)  # By their keys.

    @property
    def wrong(self) -> int:
        return sum(row.wrong or 0 for rows in self._tables().values() for row in rows)

    def title(self) -> str:
        return f"allreduce bench: {self.ranks} ranks on {self.hardware}"

    def ratio_note(self) -> str | None:
        return self.baseline and f"ratio: the time of {self.baseline} over ours"

    def verdict(self, things: str) -> str:
        """Return the last line of the table. `things` are what `wrong` counts."""
        return f"# wrong {things}: {self.wrong} {'FAILED' if self.wrong else 'OK'}"

    def to_json(self) -> str:
        document = {
            "format": f"allreduce-{self.kind}",
            "version": FORMAT_VERSION,
            "ranks": self.ranks,
            "hardware": self.hardware,
            "method": self.method,
            "peer": self.baseline,
            **self.details,
            **{key: list(map(_json_object, rows)) for key, rows in self._tables().items()},
        }
        return json.dumps(document, indent=1) + "\n"

    def _tables(self) -> dict[str, Sequence[ReportRow]]:
        return {"rows": self.rows, **self.more_tables}


def json_key(row_field: dataclasses.Field[Any]) -> str:
    """Return a field's key in the JSON: its name, unless its metadata has a "key".

    The released formats call a baseline "peer".
    """
    return str(row_field.metadata.get("key", row_field.name))


def _json_object(row: Any) -> dict[str, object]:
    return {json_key(each): getattr(row, each.name) for each in dataclasses.fields(row)}


class Column(NamedTuple):
    name: str
    width: int
    unit: str = ""
    decimals: int = 2  # Of a float.


class TextTable:
    """Formats right-aligned columns a line at a time, so that each row shows once it is known."""

    def __init__(self, *columns: Column) -> None:
        self._columns = columns

    def heading(self, *comments: str | None) -> str:
        """Return the comments that are not None, then the columns' names and units."""
        names = self.line([column.name for column in self._columns])
        units = self.line([column.unit and f"({column.unit})" for column in self._columns])
        lines = [f"# {comment}" for comment in comments if comment]
        return "\n".join(
            lines + [f"#{line[1:]}".rstrip() for line in (names, units) if line.strip()]
        )

    def line(self, cells: Sequence[object]) -> str:
        """Return a row. It may lack its last cells, as where a baseline has no figure."""
        return " ".join(map(_aligned, cells, self._columns))


def _aligned(cell: object, column: Column) -> str:
    text = f"{cell:.{column.decimals}f}" if isinstance(cell, float) else str(cell)
    return text.rjust(column.width)


def baseline_columns(name: str | None, unit: str) -> list[Column]:
    """Return the columns of a baseline's time and of its ratio to ours, if there is a baseline."""
    return [Column(name, max(10, len(name)), unit), Column("ratio", 8)] if name else []


def baseline_cells(baseline_time: float | None, time: float) -> list[float]:
    return [] if baseline_time is None else [baseline_time, baseline_time / time]


def spread_columns(*names: str | None) -> list[Column]:
    """Return a column for the spread of each of these times that the table has."""
    return [Column(f"±{name}", max(6, len(name) + 1), "%", decimals=1) for name in names if name]


def spread_cells(*spreads: float | None) -> list[float]:
    return [100 * spread for spread in spreads if spread is not None]


def check_cell(is_wrong: bool) -> str:
    return "WRONG" if is_wrong else "ok"


def describe_ratios(name: str, ratios: Sequence[float]) -> str:
    mean = statistics.geometric_mean(ratios)
    return f"# {name}: geometric mean {mean:.2f}, from {min(ratios):.2f} to {max(ratios):.2f}"
