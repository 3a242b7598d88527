"""The results of `--ddp`, as a table and as JSON."""

from dataclasses import dataclass

from allreduce.bench import tables
from allreduce.bench.results import Setting

FORMAT = "allreduce-ddp"
VERSION = 1

_COLUMNS = "{:>8} {:>12} {:>10} {:>10} {:>7}"


@dataclass(frozen=True)
class Step:
    model: str
    parameters: int
    time_ms: float
    alone_time_ms: float  # With no communication.
    wrong: int  # Tensors, over all ranks.
    peer_time_ms: float | None

    def line(self) -> str:
        times = (f"{time:.2f}" for time in (self.time_ms, self.alone_time_ms))
        text = _COLUMNS.format(self.model, self.parameters, *times, self.wrong)
        return text + tables.peer_cells(self.peer_time_ms, self.time_ms)


@dataclass(frozen=True)
class Report(Setting):
    rows: list[Step]

    def heading(self, peer_label: str | None) -> str:
        names = _COLUMNS.format("model", "parameters", "step", "alone", "#wrong")
        units = _COLUMNS.format("", "", "(ms)", "(ms)", "")
        note = "alone: the same step with no communication"
        return tables.heading(self, note, names, units, peer_label, "(ms)")

    def summary(self) -> str:
        return tables.verdict("tensors", sum(row.wrong for row in self.rows))

    def to_json(self) -> str:
        return self._as_json(FORMAT, VERSION)
