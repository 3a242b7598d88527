"""What a soak has done and found: its counts, and its check for leaks, as text and as JSON."""

import dataclasses
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from allreduce.bench.context import BenchContext
from allreduce.diagnostics.soak.calls import SoakCall

WARM_UP_BATCHES = 128  # By then the plan cache is about full.
_MAX_READINGS = 64
# What may come and go without meaning anything.
_NOISE = {
    "resident_bytes": 16 << 20,
    "shared_bytes": 0,
    "gpu_bytes": 64 << 20,
    "descriptors": 2,
    "threads": 4,
}
_OUR_MAPPING = re.compile(rb"^(\w+)-(\w+) .*/memfd:allreduce", re.MULTILINE)
# From the best to the worst. A leak goes on, whereas a late connection is made only once.
VERDICTS = FLAT, ROSE_ONCE, TOO_SHORT, GROWS = "flat", "rose once", "too short to judge", "grows"

FORMAT = "allreduce-soak"
VERSION = 1

_LABELS = {
    "resident_bytes": "private resident memory",
    "shared_bytes": "shared memory",
    "gpu_bytes": "GPU memory",
}


@dataclass(frozen=True)
class ResourceTrend:
    """How much of one resource a rank held, after warming up and at the end."""

    rank: int
    warm: int | None  # None if the run ended while warming up.
    end: int
    verdict: str

    @property
    def severity(self) -> tuple[int, int, int]:
        rise = 0 if self.warm is None else self.end - self.warm
        return VERDICTS.index(self.verdict), rise, self.end


class LeakDetector:
    """Samples what this process holds, and tells a leak from a cache that is warming up."""

    def __init__(self, context: BenchContext) -> None:
        self._context = context
        self._batches = 0
        self._interval = 4
        self._readings: list[dict[str, int]] = []  # Evenly spaced, from the end of the warm-up.

    def note_batch(self) -> None:
        self._batches += 1
        since_warm = self._batches - WARM_UP_BATCHES
        if since_warm < 0 or since_warm % self._interval:
            return
        self._readings.append(self._read())
        if len(self._readings) > _MAX_READINGS:  # Or they would be a leak themselves.
            self._readings, self._interval = self._readings[::2], 2 * self._interval

    def worst_trends(self) -> dict[str, ResourceTrend]:
        """Return each resource's trend on the rank where it is worst. Collective."""
        is_long = self._batches >= 2 * WARM_UP_BATCHES
        trends = {}
        for name, end in self._read().items():
            amounts = [reading[name] for reading in self._readings]
            verdict = judge([*amounts, end], _NOISE[name]) if is_long else TOO_SHORT
            own = (
                self._context.first.bootstrap.rank,
                amounts[0] if amounts else None,
                end,
                verdict,
            )
            everyones = (ResourceTrend(*fields) for fields in self._context.gather(own))
            trends[name] = max(everyones, key=lambda trend: trend.severity)
        return trends

    def _read(self) -> dict[str, int]:
        process = Path("/proc/self")
        # Shared pages become resident as calls happen to touch them, so ours count by their size.
        resident, shared = map(int, (process / "statm").read_bytes().split()[1:3])
        mappings = _OUR_MAPPING.findall((process / "maps").read_bytes())
        return {
            "resident_bytes": (resident - shared) * os.sysconf("SC_PAGE_SIZE"),
            "shared_bytes": sum(int(end, 16) - int(start, 16) for start, end in mappings),
            **({"gpu_bytes": self._used_gpu_bytes()} if self._context.on_gpu else {}),
            "descriptors": len(list((process / "fd").iterdir())),
            "threads": len(list((process / "task").iterdir())),
        }

    def _used_gpu_bytes(self) -> int:
        """Return the GPU memory in use by all processes, which CUDA does not tell apart."""
        from cupy import cuda

        gpus = {rank.gpu.index for rank in self._context.ranks if rank.gpu}
        return sum(total - free for free, total in (cuda.Device(gpu).mem_info for gpu in gpus))


def judge(amounts: Sequence[int], noise: int) -> str:
    """Return the verdict on evenly spaced readings. Only growth in both halves is a leak."""
    first, middle, last = amounts[0], amounts[len(amounts) // 2], amounts[-1]
    if last - first <= noise:
        return FLAT
    return GROWS if min(middle - first, last - middle) > noise / 2 else ROSE_ONCE


@dataclass
class SoakReport:
    """The result of a soak. Its fields are those of the JSON format."""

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
    resources: dict[str, ResourceTrend] = field(default_factory=dict)

    @property
    def has_failed(self) -> bool:
        return self.wrong > 0 or any(trend.verdict == GROWS for trend in self.resources.values())

    def count(self, calls: Sequence[SoakCall], launch: str) -> None:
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


def _describe(name: str, trend: ResourceTrend) -> str:
    def amount(number: int) -> str:
        return f"{number / (1 << 20):,.1f} MiB" if name.endswith("bytes") else str(number)

    warm = "" if trend.warm is None else f"{amount(trend.warm)} after warm-up, "
    end = f"{amount(trend.end)} at the end (rank {trend.rank})"
    return f"{_LABELS.get(name, name)}: {warm}{end}: {trend.verdict}"
