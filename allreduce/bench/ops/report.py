"""The results of `--ops`, as a table and as JSON."""

from dataclasses import dataclass, field

from allreduce.bench import tables
from allreduce.bench.results import Setting

FORMAT = "allreduce-ops"
VERSION = 1

_COLUMNS = "{:>11} {:>8} {:>6} {:>19} {:>9} {:>7} {:>6} {:>5}"
_PEER_COLUMNS = " {:>9} {:>6} {}"
_COMPARED = "{:>17} {:>8} {:>9} {:>5} {:>13} {:>9} {:>9} {:>6} {:>5} {}"


@dataclass(frozen=True)
class Timing:
    op: str
    dtype: str
    format: str | None
    shape: tuple[int, ...]
    bytes: int  # Each input read once, and the result written once.
    time_us: float
    gbps: float
    percent_of_copy: float
    wrong: bool
    peer_time_us: float | None
    peer_call: str | None  # The quickest of PyTorch's ways.

    def line(self) -> str:
        case = (self.op, self.dtype, self.format or "-", "x".join(map(str, self.shape)))
        figures = (f"{self.time_us:.2f}", f"{self.gbps:.1f}", f"{self.percent_of_copy:.1f}")
        text = _COLUMNS.format(*case, *figures, "WRONG" if self.wrong else "ok")
        if self.peer_time_us is None:
            return text
        peer = (f"{self.peer_time_us:.2f}", f"{self.peer_time_us / self.time_us:.2f}")
        return text + _PEER_COLUMNS.format(*peer, self.peer_call)


@dataclass(frozen=True)
class Comparison:
    """Two ways to make the same call."""

    case: str
    dtype: str
    shape: tuple[int, ...]  # Of the first input.
    ranks: int
    way: str
    time_us: float
    baseline: str
    baseline_time_us: float
    wrong: bool

    @staticmethod
    def heading() -> str:
        names = (
            "case",
            "type",
            "shape",
            "ranks",
            "way",
            "time",
            "baseline",
            "ratio",
            "check",
            "against",
        )
        units = ("", "", "", "", "", "(us)", "(us)", "", "", "")
        return "\n".join(f"#{_COMPARED.format(*cells)[1:]}".rstrip() for cells in (names, units))

    def line(self) -> str:
        case = self.case, self.dtype, "x".join(map(str, self.shape)), self.ranks, self.way
        figures = self.time_us, self.baseline_time_us, self.baseline_time_us / self.time_us
        check = "WRONG" if self.wrong else "ok"
        return _COMPARED.format(*case, *(f"{each:.2f}" for each in figures), check, self.baseline)


@dataclass(frozen=True)
class Report(Setting):
    copy_gbps: float
    rows: list[Timing]
    comparisons: list[Comparison] = field(default_factory=list)

    @property
    def wrong(self) -> int:
        return sum(row.wrong for row in self.rows) + sum(row.wrong for row in self.comparisons)

    def title(self) -> str:
        return f"# allreduce bench --ops on {self.hardware}"

    def heading(self, why_no_peer: str | None) -> str:
        names = _COLUMNS.format("op", "type", "format", "shape", "time", "speed", "copy", "check")
        units = _COLUMNS.format("", "", "", "", "(us)", "(GB/s)", "(%)", "")
        if self.peer:
            names += _PEER_COLUMNS.format("torch", "ratio", "call")
            units += _PEER_COLUMNS.format("(us)", "", "")
        lines = (
            f" {self.method}",
            f" copy ceiling: {self.copy_gbps:.1f} GB/s, read and written",
            f" ratio: the time of {self.peer} over ours"
            if self.peer
            else f" no peer: {why_no_peer}",
            names[1:],
            units[1:],
        )
        return "\n".join(f"#{line}".rstrip() for line in lines)

    def summary(self) -> str:
        return tables.verdict("cases", self.wrong)

    def to_json(self) -> str:
        return self._as_json(FORMAT, VERSION)
