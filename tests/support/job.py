"""A real MPI job that stays up, and runs the tests' functions on all its ranks."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing import connection
from pathlib import Path

from allreduce.cli.mpirun import find_launcher

TESTS = Path(__file__).parents[1]
DEADLINE = int(os.environ.get("TEST_DEADLINE", "120"))  # Seconds, for anything a test starts.
DIED = "died"

# NCCL must stay on loopback, and eight ranks need not start a BLAS pool each.
ENVIRONMENT = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "OMP_NUM_THREADS": "1",
}


class Job:
    def __init__(self, size, environment=None):
        self.size = size
        self.is_healthy = True
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        address = str(Path(self._folder.name, "socket"))
        launcher = find_launcher()
        variables = os.environ | ENVIRONMENT | launcher.environment() | (environment or {})
        command = [*launcher.command(size), sys.executable, "-m", "support.worker", address]
        self._links, self.pids = {}, {}
        with connection.Listener(address, backlog=size) as listener, self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=TESTS, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            listener._listener._socket.settimeout(DEADLINE)
            try:
                for _ in range(size):
                    link = listener.accept()
                    rank, pid = link.recv()
                    self._links[rank], self.pids[rank] = link, pid
            except TimeoutError:
                self._process.kill()
                raise AssertionError(f"the job did not start:\n{self._log.read_text()}") from None

    def run(self, function, *arguments, may_die=(), **keywords):
        """Return each rank's result. Any rank's exception, or the deadline, fails the test."""
        self.is_healthy = False
        for link in self._links.values():
            link.send((function, arguments, keywords))
        results, failures = {}, {}
        end = time.monotonic() + DEADLINE
        while waiting := {self._links[rank]: rank for rank in self._links if rank not in results}:
            ready = connection.wait(waiting, end - time.monotonic())
            if not ready:
                failures.update(dict.fromkeys(waiting.values(), "gave no answer"))
                break
            for link in ready:
                rank = waiting[link]
                try:
                    results[rank], failure = link.recv()
                except (EOFError, ConnectionError):
                    results[rank], failure = DIED, None if rank in may_die else DIED
                if failure:
                    failures[rank] = failure
                    end = min(end, time.monotonic() + 3)  # The others may be waiting for it.
        report = "\n".join(f"rank {rank}: {failure}" for rank, failure in sorted(failures.items()))
        assert not failures, f"{report}\noutput:\n{self._log.read_text()[-3000:]}"
        self.is_healthy = DIED not in map(str, results.values())
        return [results[rank] for rank in range(self.size)]

    def close(self):
        for link in self._links.values():
            link.close()
        for pid in self.pids.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
        try:
            self._process.wait(10 if self.is_healthy else 0)
        except subprocess.TimeoutExpired:
            self._process.terminate()
            self._process.wait(DEADLINE)
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
