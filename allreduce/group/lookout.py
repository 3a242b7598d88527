"""Warns of a rank that keeps its node waiting for a call, well before the deadline."""

import logging

from allreduce.errors import name_ranks
from allreduce.group.monitor import Monitor
from allreduce.group.waiting import AwakeClock

logger = logging.getLogger("allreduce")

WARNING_SECONDS = 60.0


class Lookout:
    """A ward of the watchdog. It reads the node's logs, so graph replays escape it."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._number = 0  # The first call that some rank has logged, and another has not.
        self._due: float | None = None
        self._clock = AwakeClock()

    def inspect(self) -> None:
        control, now = self._monitor.control, self._clock.read()
        number = control.common_calls() + 1
        late = control.yet_to_log(number)
        # Of the ranks that wait, the first speaks for all.
        if control.place != next((place for place in control.places if place not in late), None):
            return
        if number != self._number:
            self._number, self._due = number, now + WARNING_SECONDS
        elif self._due is not None and now > self._due:
            self._due = None
            logger.warning(
                "rank %d has waited %g s for %s to make call %d; the deadline is %g s",
                self._monitor.rank,
                WARNING_SECONDS,
                name_ranks(control.ranks[place] for place in late),
                number,
                self._monitor.group.timeout,
            )

    def abort(self) -> None:
        """There is no work to end."""
