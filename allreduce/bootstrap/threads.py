"""The bootstrap of a `LocalPipeline`, whose ranks are threads of one process."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

from allreduce.bootstrap.base import Bootstrap

_NAP_SECONDS = 0.01


class _Gathering:
    """One `gather` that is under way, with the values that have come so far."""

    def __init__(self, size: int) -> None:
        self.values: list[Any] = [None] * size
        self.missing = size
        self.is_complete = threading.Event()


class ThreadBootstrap(Bootstrap):
    """A bootstrap whose ranks hand each other objects in memory. `create` makes them all."""

    in_one_process = True

    def __init__(
        self,
        rank: int,
        size: int,
        timeout: float,
        gatherings: dict[int, _Gathering],
        lock: threading.Lock,
    ) -> None:
        super().__init__(rank, size, timeout)
        self._gatherings = gatherings
        self._lock = lock
        self._numbers = itertools.count()

    @classmethod
    def create(cls, size: int, timeout: float) -> list["ThreadBootstrap"]:
        """Return the bootstrap of each of `size` new ranks."""
        gatherings: dict[int, _Gathering] = {}
        lock = threading.Lock()
        return [cls(rank, size, timeout, gatherings, lock) for rank in range(size)]

    def gather(self, value: Any) -> list[Any]:
        number = next(self._numbers)
        with self._lock:
            gathering = self._gatherings.setdefault(number, _Gathering(self.size))
            gathering.values[self.rank] = value
            gathering.missing -= 1
            if not gathering.missing:
                del self._gatherings[number]
                gathering.is_complete.set()
        self.wait(lambda: gathering.is_complete.wait(_NAP_SECONDS), "an exchange")
        return gathering.values.copy()

    def all_to_all(self, outgoing: memoryview, incoming: memoryview) -> None:
        for peer, theirs in enumerate(self.gather(outgoing)):
            incoming[self._slice(incoming, peer)] = theirs[self._slice(theirs, self.rank)]
        self.gather(None)

    def all_to_all_v(
        self,
        outgoing: memoryview,
        incoming: memoryview,
        sent: Sequence[range],
        received: Sequence[range],
    ) -> None:
        own = [outgoing[each.start : each.stop] for each in sent]
        for each, theirs in zip(received, self.gather(own), strict=True):
            incoming[each.start : each.stop] = theirs[self.rank]
        self.gather(None)

    def allgather_slices(self, buffer: memoryview) -> None:
        for peer, theirs in enumerate(self.gather(buffer)):
            if peer != self.rank:
                buffer[self._slice(buffer, peer)] = theirs[self._slice(theirs, peer)]
        self.gather(None)

    def broadcast(self, buffer: memoryview, root: int) -> None:
        source = self.gather(buffer)[root]
        if self.rank != root:
            buffer[:] = source
        self.gather(None)

    def _slice(self, buffer: memoryview, rank: int) -> slice:
        length = len(buffer) // self.size
        return slice(rank * length, (rank + 1) * length)
