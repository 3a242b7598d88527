"""What a soak has done and found, as text and as JSON."""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from allreduce.diagnostics.soak.calls import Call
from allreduce.diagnostics.soak.resources import GROWS, Trend

FORMAT = "allreduce-soak"
VERSION = 1

_LABELS = {
    "resident_bytes": "private resident memory",
    "shared_bytes": "shared memory",
    "gpu_bytes": "GPU memory",
}


@dataclass
class Report:
    seed: int
    ranks: int
    hardware: str
    method: str
    seconds: float = 0.0
    calls: int = 0
    by_collective: Counter[str] = field(default_factory=Counter)
    by_path: Counter[str] = field(default_factory=Counter)
    by_launch: Counter[str] = field(default_factory=Counter)
    bytes: int = 0  # On each rank.
    wrong: int = 0  # Calls that are wrong on any rank.
    first_wrong: str | None = None
    resources: dict[str, Trend] = field(default_factory=dict)

    @property
    def has_failed(self) -> bool:
        return self.wrong > 0 or any(trend.verdict == GROWS for trend in self.resources.values())

    def count(self, calls: Sequence[Call], launch: str) -> None:
        self.calls += len(calls)
        self.by_collective.update(call.kind.collective for call in calls)
        self.by_path.update(call.kind.path for call in calls)
        self.by_launch[launch] += len(calls)
        self.bytes += sum(call.nbytes for call in calls)

    def heading(self) -> str:
        title = f"allreduce soak: seed {self.seed}, {self.ranks} ranks on {self.hardware}"
        return f"# {title}\n# {self.method}"

    def progress(self) -> str:
        work = f"{self.calls:>13,} calls {self.bytes / 1e9:>10,.1f} GB"
        return f"{self.seconds:>8.0f} s {work} {self.wrong:>6} wrong"

    def summary(self) -> str:
        lines = [
            f"calls: {self.calls:,} in {self.seconds:.1f} s",
            f"  by collective: {_listed(self.by_collective)}",
            f"  by path: {_listed(self.by_path)}",
            f"  by launch: {_listed(self.by_launch)}",
            f"bytes: {self.bytes:,} on each rank",
            *(_describe(name, trend) for name, trend in self.resources.items()),
            *([f"first wrong: {self.first_wrong}"] if self.first_wrong else []),
            f"wrong calls: {self.wrong}",
            f"seed {self.seed}: {'FAILED' if self.has_failed else 'OK'}",
        ]
        return "\n".join(f"# {line}" for line in lines)

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": VERSION, **vars(self), "failed": self.has_failed}
        return json.dumps(document, indent=1, default=dataclasses.asdict) + "\n"


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()))


def _describe(name: str, trend: Trend) -> str:
    def amount(number: int) -> str:
        return f"{number / (1 << 20):,.1f} MiB" if name.endswith("bytes") else str(number)

    warm = "" if trend.warm is None else f"{amount(trend.warm)} after warm-up, "
    end = f"{amount(trend.end)} at the end (rank {trend.rank})"
    return f"{_LABELS.get(name, name)}: {warm}{end}: {trend.verdict}"
