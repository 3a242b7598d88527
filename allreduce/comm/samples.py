"""Takes timers' samples in turns, and says how far they scatter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Timer = Callable[[], float]  # Takes one sample. A clock's timers give microseconds a call.

SAMPLES = 7
MIN_TIME = 1e-3  # Ratios divide by times.
_QUANTILES = (1 / 6, 1 / 2, 5 / 6)  # Of 7 samples, the second, the fourth and the sixth.


class Timing(NamedTuple):
    """The samples of one timer, in short."""

    median: float
    spread: float  # The range of the middle two thirds of the samples, over the median.

    def is_within_noise_of(self, other: "Timing") -> bool:
        """Whether the two ranges overlap, each centred on its median."""
        noise = (self.median * self.spread + other.median * other.spread) / 2
        return abs(self.median - other.median) <= noise

    def less(self, time: float) -> "Timing":
        """Return the timing with a time taken off each sample. The range keeps its width."""
        median = max(MIN_TIME, self.median - time)
        return Timing(median, self.spread * self.median / median)


def race(
    timers: Sequence[Timer],
    samples: int,
    prepare: Callable[[int], None] = lambda sample: None,
    gather: Callable[[Any], list[Any]] = lambda times: [times],
) -> list[Timing]:
    """Return each timer's timing over some samples.

    `prepare` gets the sample's number before each timing. `gather` collects the times of a job's
    processes, of which the slowest counts in each sample.
    """
    times = np.empty((samples, len(timers)))
    # The contenders take turns, so that a drift of the machine touches all alike.
    for sample, contender in np.ndindex(times.shape):
        prepare(sample)
        times[sample, contender] = timers[contender]()
    slowest = np.max(gather(times.tolist()), axis=0).clip(min=MIN_TIME)
    quantiles = np.quantile(slowest, _QUANTILES, axis=0).T.tolist()
    return [Timing(median, (high - low) / median) for low, median, high in quantiles]
