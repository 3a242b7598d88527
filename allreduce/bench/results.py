"""A benchmark's results, and the JSON file that stores them."""

import dataclasses
import json
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from allreduce.devices.files import read_at_most

FORMAT = "allreduce-bench"
VERSION = 1

_MAX_MEBIBYTES = 16  # Some 60,000 rows.
_SHORTEST_US = 1e-9  # With a bound on both sides, no ratio of two times is 0 or infinite.


@dataclass(frozen=True)
class Row:
    size: int  # In bytes, on each rank.
    count: int
    dtype: str
    op: str
    path: str
    time_us: float
    algbw: float  # In GB/s, as nccl-tests defines these two.
    busbw: float
    wrong: int | None  # Over all ranks; None if results were not checked.
    peer_time_us: float | None
    copy_engines: bool | None = None  # A file may leave it out.


@dataclass(frozen=True)
class Setting:
    """What every kind of benchmark says of itself."""

    ranks: int
    hardware: str
    method: str
    peer: str | None

    def _as_json(self, name: str, version: int) -> str:
        document = {"format": name, "version": version, **dataclasses.asdict(self)}
        return json.dumps(document, indent=1) + "\n"


@dataclass(frozen=True)
class Results(Setting):
    rows: list[Row]

    def to_json(self) -> str:
        return self._as_json(FORMAT, VERSION)


def load_results(path: Path) -> Results:
    """Read a file of `allreduce bench --json`. Raises OSError, or ValueError with the cause."""
    try:
        document = json.loads(read_at_most(path, _MAX_MEBIBYTES))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON of a benchmark: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by a sweep of `allreduce bench --json`")
    if document.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {document.get('version')!r}; this release reads {VERSION}"
        )
    try:
        fields = _fields_of(Results, document)
        rows = [Row(**_fields_of(Row, row)) for row in fields["rows"]]
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    times = [time for row in rows for time in (row.time_us, row.peer_time_us) if time is not None]
    if not all(time >= _SHORTEST_US for time in times):
        raise ValueError(f"{path} is damaged: a time is not a positive number")
    return Results(**{**fields, "rows": rows})


def _fields_of(kind: type[Row | Results], record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError("a row is not an object")
    fields = {}
    for field in dataclasses.fields(kind):
        value = record.get(field.name)
        expected: Any = list if field.name == "rows" else field.type
        if not (_is_instance(value, expected) and _is_in_range(value)):
            shown = "missing" if value is None else reprlib.repr(value)
            raise ValueError(f"'{field.name}' is {shown}")
        fields[field.name] = value
    return fields


def _is_instance(value: object, expected: Any) -> bool:
    if isinstance(value, bool):  # Python takes it for an int.
        return not isinstance(0, expected) and isinstance(value, expected)
    # JSON tools may write 2.0 as 2.
    return isinstance(value, expected) or (isinstance(value, int) and isinstance(0.0, expected))


def _is_in_range(value: object) -> bool:
    if isinstance(value, str):  # JSON can hold half a surrogate pair, which cannot be printed.
        return value.encode(errors="replace").decode() == value
    return not isinstance(value, int | float) or 0 <= value < 2**63
