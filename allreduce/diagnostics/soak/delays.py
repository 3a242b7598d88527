"""Random delays of one process, which put the ranks out of step."""

import random
import time

from allreduce.bench.context import BenchContext

_CHANCE = 1 / 64  # For each call.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 1e-6, 1e-3
_SHORTEST_SLEEP_SECONDS = 1e-4  # A shorter one would overshoot.
_BALLAST_BYTES = 64 << 20  # Clearing them keeps a GPU's stream busy for tens of microseconds.
_MAX_CLEARINGS = 4


class Delays:
    def __init__(self, context: BenchContext, seed: int) -> None:
        """Collective."""
        self._generator = random.Random(f"delays {seed} {context.first.bootstrap.rank}")
        self._ballast = context.allocate(_BALLAST_BYTES)[0] if context.on_gpu else None

    def sometimes(self) -> None:
        if self._generator.random() < _CHANCE:
            self.now()

    def now(self) -> None:
        """Hold up the host, or the current stream."""
        generator = self._generator
        if self._ballast is not None and generator.random() < 0.5:
            for _ in range(generator.randint(1, _MAX_CLEARINGS)):
                self._ballast.data.memset_async(0, _BALLAST_BYTES)
            return
        seconds = _SHORTEST_SECONDS * (_LONGEST_SECONDS / _SHORTEST_SECONDS) ** generator.random()
        end = time.perf_counter() + seconds
        if seconds >= _SHORTEST_SLEEP_SECONDS:
            time.sleep(seconds)
        while time.perf_counter() < end:
            pass
