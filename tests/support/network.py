"""Jobs whose nodes are network namespaces, as `launch/slow_link.sh` makes them.

MPI takes each for a host: it shares memory within one, and uses TCP over a link between them.
"""

import functools
import os
import subprocess
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from allreduce.launcher.mpirun import Launcher, find_launcher
from support.commands import run
from support.job import TESTS, Job

SLOW_LINK = TESTS.parent / "launch" / "slow_link.sh"


@functools.cache
def _why_no_network():
    outcome = run(["env", "MPIEXEC=true", SLOW_LINK, "1gbit", "1", "true"], TESTS)
    return outcome.stderr.strip() if outcome.returncode else None


def slow_link(counts, rate="10gbit"):
    """Return a launcher's command, for nodes with these counts of ranks. It may skip the test."""
    if problem := _why_no_network():
        pytest.skip(f"this machine cannot make a network of namespaces: {problem}")
    nodes = ",".join(map(str, counts))
    return ["env", f"MPIEXEC={find_launcher().program}", str(SLOW_LINK), rate, nodes]


class NetworkJob(Job):
    """A job of several such nodes, which take consecutive ranks."""

    def __init__(self, counts, rate="10gbit"):
        with mock.patch.object(Launcher, "command", return_value=slow_link(counts, rate)):
            super().__init__(sum(counts))

    def ends_by_itself(self):
        """Let the ranks exit as a script's would, and return whether they all did."""
        self._ranks.quit()
        return not any(rank.is_alive() for rank in self.processes)


# What a rank of such a job can call.


class Traffic(NamedTuple):
    """What a node has sent, with headers. Linux joins up to 64 KiB of a stream into one packet."""

    nbytes: int
    packets: int

    def __sub__(self, earlier):
        return Traffic(self.nbytes - earlier.nbytes, self.packets - earlier.packets)


def sent_by_node():
    counters = Path("/proc/self/net/dev").read_text().partition("eth0:")[2].split()
    return Traffic(*map(int, counters[8:10]))


def cut_links():
    """Have the switch drop, in silence, all that nodes send each other. The launcher stays."""
    for port in os.listdir("/run/netns"):  # noqa: PTH208
        if port != "switch":
            isolate = f"ip -n switch link set {port} type bridge_slave isolated on"
            subprocess.run(isolate.split(), check=True)
