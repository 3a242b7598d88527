"""Turns the tuner's times into rankings, in which no order is left to noise."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from allreduce.backends.select import Algorithm, Band
from allreduce.bench.samples import Timing

Times = Mapping[Algorithm, Timing]  # Microseconds a call, at one size.
Ranking = tuple[Algorithm, ...]  # The quickest first. An empty one means the built-in rule.

_CLEAR_LEAD = 1.05  # It counts if the next size bears it out.
_WIDE_LEAD = 1.3  # It counts by itself.
# Below the first, latency alone decides, and above the second, bandwidth: no ranking changes there.
_LATENCY_BYTES = 1 << 10
_BANDWIDTH_BYTES = 64 << 20

_HOPELESS_BYTES = 4 << 20
_HOPELESS_LAG = 2.5


class Race(NamedTuple):
    """What was measured at one size."""

    times: Times
    built_in: Algorithm  # What `auto` takes with no table.


class Verdict(NamedTuple):
    """What is saved for one size."""

    ranking: Ranking
    tied: Ranking  # The first and those within its noise, if there are any.


def judge(races: Mapping[int, Race]) -> dict[int, Verdict]:
    """Rank the algorithms at rising sizes.

    The order begins with the built-in choice, and only a lead beyond the noise changes it. An
    algorithm that is no longer timed stays behind.
    """
    first, *later = races.values()
    ranking = tuple(sorted(first.times, key=lambda algorithm: algorithm != first.built_in))
    verdicts = {}
    for (size, (times, built_in)), after in zip(races.items(), [*later, None], strict=True):
        ranking = _reranked(ranking, times, after.times if after else times)
        best = times[ranking[0]]
        tied = tuple(each for each in times if times[each].is_within_noise_of(best))
        if len(tied) == 1:
            verdicts[size] = Verdict(ranking, ())
        elif built_in in times and not _leads(best, times[built_in]):
            verdicts[size] = Verdict((), tied)
        else:  # The built-in choice would be worse than any of them.
            verdicts[size] = Verdict(ranking, tied)
    return verdicts


def find_bands(rankings: Mapping[int, Ranking]) -> list[Band]:
    """Turn the rankings at rising sizes into bands. A crossover lies between two sizes."""
    sizes = list(rankings)
    starts = [0 if sizes[0] <= _LATENCY_BYTES else sizes[0]]
    starts += [max(low + 1, math.isqrt(low * high)) for low, high in itertools.pairwise(sizes)]
    by_start = {0: (), **dict(zip(starts, rankings.values(), strict=True))}
    if sizes[-1] < _BANDWIDTH_BYTES:
        by_start[sizes[-1] + 1] = ()
    runs = itertools.groupby(by_start, by_start.__getitem__)
    return [Band(next(run), ranking) for ranking, run in runs]


def is_hopeless(algorithm: Algorithm, size: int, times: Times, earlier: Times) -> bool:
    """Whether an algorithm is far behind at a large size, and has stopped catching up."""
    lag, earlier_lag = (
        each[algorithm].median / min(each.values()).median for each in (times, earlier)
    )
    is_behind = lag > _HOPELESS_LAG and _leads(min(times.values()), times[algorithm])
    return size >= _HOPELESS_BYTES and is_behind and lag * _CLEAR_LEAD > earlier_lag


def _leads(timing: Timing, other: Timing) -> bool:
    return timing.median < other.median and not timing.is_within_noise_of(other)


def _reranked(ranking: Sequence[Algorithm], times: Times, next_times: Times) -> Ranking:
    def overtakes(algorithm: Algorithm, other: Algorithm) -> bool:
        if algorithm not in times or other not in times:
            return algorithm in times
        lead = times[other].median / times[algorithm].median
        then, other_then = (
            next_times.get(each, Timing(math.inf, 0)) for each in (algorithm, other)
        )
        is_borne_out = lead > _CLEAR_LEAD and then.median < other_then.median
        return _leads(times[algorithm], times[other]) and (lead > _WIDE_LEAD or is_borne_out)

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
