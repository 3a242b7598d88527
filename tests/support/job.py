"""The package's test job, with the suite's deadline and environment, and ranks that may die."""

import atexit
import gc
import os
import signal
from pathlib import Path

from allreduce import testing
from allreduce.testing import shipping
from support import seeds

TESTS = Path(__file__).parents[1]
DEADLINE = int(os.environ.get("TEST_DEADLINE", "120"))  # Seconds, for anything a test starts.
DIED = "died"

# NCCL and Gloo must stay on loopback, and eight ranks need not start a BLAS pool each.
ENVIRONMENT = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


class Job(testing.Job):
    """A job of the suite. By default it has no MPS, which a killed client can upset."""

    def __init__(self, size, environment=None, *, nodes=1, deadline=DEADLINE, mps=False):
        environment = ENVIRONMENT | (environment or {})
        super().__init__(size, nodes=nodes, deadline=deadline, environment=environment, mps=mps)
        self.pids = self._ranks.pids
        self.processes = self._ranks._job.ranks.values()

    def run(self, function, /, *arguments, may_die=(), **keywords):
        """Return each rank's result, or DIED for a rank in `may_die` that did."""
        __tracebackhide__ = True
        results = self._call(shipping.pack_call(function, *arguments, **keywords), may_die)
        return [results.get(rank, DIED) for rank in range(self.size)]


class PooledJob(Job):
    """A job that serves many tests. Its ranks skip the search of their heaps for cycles at exit."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self._is_paused = False
        self._test = None
        self.run(_freeze_at_exit)

    def pause(self):
        """Stop the ranks until the next call. All their watchdogs take a fifth of a core."""
        self._is_paused = True
        self._signal_ranks(signal.SIGSTOP)

    def _call(self, *arguments):
        __tracebackhide__ = True
        if self._is_paused:
            self._is_paused = False
            self._signal_ranks(signal.SIGCONT)
        if self._test != seeds.current_test:
            self._test = seeds.current_test
            self.run(seeds.start_test, self._test)
        return super()._call(*arguments)

    def _signal_ranks(self, number):
        for rank in self.processes:
            rank.send_signal(number)


def _freeze_at_exit():
    atexit.register(gc.freeze)
