"""The results of `--model`, as a table and as JSON."""

from dataclasses import dataclass

from allreduce.bench import tables
from allreduce.bench.results import Setting

FORMAT = "allreduce-model"
VERSION = 1

_COLUMNS = "{:>8} {:>6} {:>6} {:>22} {:>10} {:>9} {:>5}"
_PEER_COLUMNS = " {:>10} {:>6}"


@dataclass(frozen=True)
class Case:
    test: str  # "prefill" or "decode"
    tokens: int
    depth: int  # The tokens that the cache holds before.
    without: str | None = None  # A switch of `ops.compile` that is off.


@dataclass(frozen=True)
class Speed(Case):
    tokens_per_second: float = 0
    wrong: bool = False
    peer_tokens_per_second: float | None = None

    def line(self) -> str:
        way = f"{self.without}=False" if self.without else "-"
        figures = f"{self.tokens_per_second:.1f}", f"{1e6 / self.tokens_per_second:.1f}"
        check = "WRONG" if self.wrong else "ok"
        text = _COLUMNS.format(self.test, self.tokens, self.depth, way, *figures, check)
        if (peer := self.peer_tokens_per_second) is None:
            return text
        return text + _PEER_COLUMNS.format(f"{peer:.1f}", f"{self.tokens_per_second / peer:.2f}")


@dataclass(frozen=True)
class Report(Setting):
    model: str
    weights: str  # The dtypes and formats of its matrices.
    dtype: str
    rows: list[Speed]

    @property
    def wrong(self) -> int:
        return sum(row.wrong for row in self.rows)

    def table(self) -> str:
        names = _COLUMNS.format("test", "tokens", "depth", "switch", "speed", "time", "check")
        units = _COLUMNS.format("", "", "", "", "(tokens/s)", "(us)", "")
        if self.peer:
            names += _PEER_COLUMNS.format("llama.cpp", "ratio")
            units += _PEER_COLUMNS.format("(tokens/s)", "")
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        lines = (
            f" allreduce bench --model with {ranks} on {self.hardware}",
            f" {self.model}: weights in {self.weights}, activations and cache in {self.dtype}",
            f" {self.method}",
            *([f" ratio: our speed over that of {self.peer}"] if self.peer else []),
            names[1:],
            units[1:],
        )
        heading = (f"#{line}".rstrip() for line in lines)
        rows = (row.line() for row in self.rows)
        return "\n".join((*heading, *rows, tables.verdict("cases", self.wrong)))

    def to_json(self) -> str:
        return self._as_json(FORMAT, VERSION)
