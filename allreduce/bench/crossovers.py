"""Turns the times of each way at each size into bands. A lead must be clear to make one."""

import math
from collections.abc import Mapping, Sequence

from allreduce.backends.tuning import Algorithm, Band

Times = Mapping[Algorithm, float]

_CLEAR_LEAD = 1.05  # It counts if the next size bears it out.
_WIDE_LEAD = 1.3  # It counts by itself.
# Below the first, latency alone decides, and above the second, bandwidth: no ranking changes there.
_LATENCY_BYTES = 1 << 10
_BANDWIDTH_BYTES = 64 << 20

_HOPELESS_BYTES = 4 << 20
_HOPELESS_LAG = 2.5


def find_bands(times: Mapping[int, Times]) -> list[Band]:
    """`times` goes by rising size. A way that is no longer timed keeps its place behind."""
    sizes = list(times)
    ranking = tuple(sorted(times[sizes[0]], key=times[sizes[0]].__getitem__))
    first = sizes[0]
    bands = [Band(0, ranking)] if first <= _LATENCY_BYTES else [Band(0, ()), Band(first, ranking)]
    for before, size, after in zip(sizes, sizes[1:], [*sizes[2:], sizes[-1]], strict=False):
        ranking = _reranked(ranking, times[size], times[after])
        if ranking != bands[-1].ranking:
            bands.append(Band(max(before + 1, math.isqrt(before * size)), ranking))
    if sizes[-1] < _BANDWIDTH_BYTES:
        bands.append(Band(sizes[-1] + 1, ()))
    return bands


def is_hopeless(way: Algorithm, size: int, times: Times, earlier: Times) -> bool:
    """Whether a way is far behind at a large size, and has stopped catching up."""
    lag, earlier_lag = (each[way] / min(each.values()) for each in (times, earlier))
    return size >= _HOPELESS_BYTES and lag > _HOPELESS_LAG and lag * _CLEAR_LEAD > earlier_lag


def _reranked(
    ranking: Sequence[Algorithm], times: Times, next_times: Times
) -> tuple[Algorithm, ...]:
    def overtakes(way: Algorithm, other: Algorithm) -> bool:
        lead = times.get(other, math.inf) / times.get(way, math.inf)  # NaN if neither is timed.
        holds = next_times.get(way, math.inf) < next_times.get(other, math.inf)
        return lead > _WIDE_LEAD or (lead > _CLEAR_LEAD and holds)

    remaining, result = list(ranking), []
    while remaining:
        # The quickest way is never overtaken, so there is always one.
        best = next(
            way for way in remaining if not any(overtakes(rival, way) for rival in remaining)
        )
        remaining.remove(best)
        result.append(best)
    return tuple(result)
