"""Turns measured times into the rankings and crossovers of a tuning table."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from allreduce.backends.select import Algorithm, Band
from allreduce.comm.samples import Timing

Times = Mapping[Algorithm, Timing]  # Microseconds a call, at one size.
Ranking = tuple[Algorithm, ...]  # The quickest first. An empty one means the built-in rule.

_MIN_LEAD = 1.03  # A smaller one changes no order, however steady it is.
# A crossover is looked for more closely, if missing it costs this much. Interpolating is not
# enough: a time jumps where a kernel changes its protocol.
_COSTLY_LAG = 1.05
_SIZE_UNIT = 64  # Such sizes get the kernels that most arrays get.
# Below the first, latency alone decides, and above the second, bandwidth: no ranking changes there.
_LATENCY_BYTES = 1 << 10
_BANDWIDTH_BYTES = 64 << 20
_BANDWIDTH_SLOWDOWN = 8  # On a slow link, bandwidth decides once calls take this much longer.

_HOPELESS_BYTES = 4 << 20
_HOPELESS_LAG = 2.5


class Race(NamedTuple):
    """What was measured at one size."""

    times: Times
    built_in: Algorithm  # What `auto` takes with no table.

    def lag(self, algorithm: Algorithm) -> float:
        """Return its time over the quickest one's. It is infinite if it was not timed."""
        timing = self.times.get(algorithm)
        return timing.median / min(self.times.values()).median if timing else math.inf


Races = Mapping[int, Race]  # By rising size.


def judge(races: Races) -> dict[int, Ranking]:
    """Rank the algorithms at each size.

    The order starts as at the size before, with the built-in choice in front. A lead changes it if
    it is beyond the noise, or if the same algorithm is the quicker at a neighbouring size.
    """
    rankings, listed = {}, list(races.values())
    ranking = tuple(listed[0].times) if listed else ()
    for index, (size, race) in enumerate(races.items()):
        neighbours = listed[max(0, index - 1) : index] + listed[index + 1 : index + 2]
        start = sorted(ranking, key=lambda algorithm: algorithm != race.built_in)
        rankings[size] = ranking = _reranked(start, race, neighbours)
    return rankings


def find_bands(races: Races, *, may_extend: bool = False) -> list[Band]:
    """Return the bands of a tuning table. Beyond the sizes measured, the built-in rule stays.

    With `may_extend`, the last band has no end if the link is so slow that bandwidth decides there.
    """
    rankings: dict[int, Ranking] = judge(races)
    by_start: dict[int, Ranking] = {0: ()}
    if races:
        first, last = min(races), max(races)
        by_start[0 if first <= _LATENCY_BYTES else first] = rankings[first]
        for low, high in itertools.pairwise(races):
            by_start[_crossover(races, rankings, low, high)] = rankings[high]
        latency, longest = (min(races[size].times.values()).median for size in (first, last))
        is_slow = may_extend and longest > _BANDWIDTH_SLOWDOWN * latency
        if last < _BANDWIDTH_BYTES and not is_slow:
            by_start[last + 1] = ()
    runs = itertools.groupby(by_start, by_start.__getitem__)
    return [Band(next(run), ranking) for ranking, run in runs]


def doubtful_sizes(races: Races, closeness: float) -> dict[int, float]:
    """Return a size near each costly crossover, and what is at stake there.

    None lies between sizes that are within a factor of `closeness`.
    """
    rankings, stakes = judge(races), {}
    for low, high in itertools.pairwise(races):
        before, after = rankings[low][0], rankings[high][0]
        lag = max(races[low].lag(after), races[high].lag(before))
        middle = math.isqrt(low * high) // _SIZE_UNIT * _SIZE_UNIT
        if before != after and lag > _COSTLY_LAG and high > low * closeness and middle > low:
            stakes[middle] = (lag - 1) * math.log2(high / low)
    return stakes


def contenders(smaller: Races) -> list[Algorithm]:
    """Return what is worth timing after some sizes: all but what is far behind, and stays so."""
    *earlier, (size, last) = smaller.items()
    if not earlier or size < _HOPELESS_BYTES:
        return list(last.times)
    best, before = min(last.times.values()), earlier[-1][1]
    return [
        algorithm
        for algorithm, timing in last.times.items()
        if last.lag(algorithm) <= _HOPELESS_LAG
        or last.lag(algorithm) * _COSTLY_LAG < before.lag(algorithm)
        or timing.is_within_noise_of(best)
    ]


def _crossover(races: Races, rankings: Mapping[int, Ranking], low: int, high: int) -> int:
    """Return the size at which two rankings change over. Times rise linearly with the size."""
    changes = [pair for pair in zip(rankings[low], rankings[high], strict=True) if len({*pair}) > 1]
    below, above = races[low].times, races[high].times
    if changes and {*changes[0]} <= below.keys() & above.keys():
        before, after = changes[0]
        behind = max(0.0, below[after].median - below[before].median)
        ahead = max(0.0, above[before].median - above[after].median)
        if behind + ahead:
            return max(low + 1, low + int((high - low) * behind / (behind + ahead)))
    return max(low + 1, math.isqrt(low * high))


def _reranked(ranking: Sequence[Algorithm], race: Race, neighbours: Sequence[Race]) -> Ranking:
    def overtakes(algorithm: Algorithm, other: Algorithm) -> bool:
        if race.lag(algorithm) * _MIN_LEAD >= race.lag(other):
            return False
        is_borne_out = any(each.lag(algorithm) < each.lag(other) for each in neighbours)
        times = race.times
        return (
            is_borne_out
            or other not in times
            or not times[algorithm].is_within_noise_of(times[other])
        )

    remaining, result = list(ranking), []
    while remaining:
        # The quickest algorithm is never overtaken, so there is always one.
        best = next(
            algorithm
            for algorithm in remaining
            if not any(overtakes(rival, algorithm) for rival in remaining)
        )
        remaining.remove(best)
        result.append(best)
    return tuple(result)
