"""Watches what a process holds, and tells a leak from a cache that is warming up."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from allreduce.bench.context import BenchContext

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


@dataclass(frozen=True)
class Trend:
    rank: int
    warm: int | None  # None if the run ended while warming up.
    end: int
    verdict: str

    @property
    def severity(self) -> tuple[int, int, int]:
        rise = 0 if self.warm is None else self.end - self.warm
        return VERDICTS.index(self.verdict), rise, self.end


class Watch:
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

    def worst_trends(self) -> dict[str, Trend]:
        """Collective. Return each resource's trend on the rank where it is worst."""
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
            everyones = (Trend(*fields) for fields in self._context.gather(own))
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
        """By all processes, since CUDA does not tell them apart."""
        from cupy import cuda

        gpus = {rank.gpu.index for rank in self._context.ranks if rank.gpu}
        return sum(total - free for free, total in (cuda.Device(gpu).mem_info for gpu in gpus))


def judge(amounts: Sequence[int], noise: int) -> str:
    first, middle, last = amounts[0], amounts[len(amounts) // 2], amounts[-1]
    if last - first <= noise:
        return FLAT
    return GROWS if min(middle - first, last - middle) > noise / 2 else ROSE_ONCE
