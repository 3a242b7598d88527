"""Pairs the times of two runs, or of a run and its peer."""

from dataclasses import dataclass

from allreduce.bench.results import Results


@dataclass(frozen=True)
class Speedup:
    size: int
    dtype: str
    op: str
    before_us: float
    after_us: float

    @property
    def ratio(self) -> float:
        return self.before_us / self.after_us


def between_runs(before: Results, after: Results) -> list[Speedup]:
    earlier = {(row.size, row.dtype, row.op): row.time_us for row in before.rows}
    return [
        Speedup(*case, earlier[case], row.time_us)
        for row in after.rows
        if (case := (row.size, row.dtype, row.op)) in earlier
    ]


def over_peer(results: Results) -> list[Speedup]:
    return [
        Speedup(row.size, row.dtype, row.op, row.peer_time_us, row.time_us)
        for row in results.rows
        if row.peer_time_us is not None
    ]
