"""A job of two ranks, started as a shell would, whose end is watched from outside."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from allreduce.bootstrap.processes import birth_of
from allreduce.launcher.mpirun import find_launcher
from support.commands import ALLREDUCE, write_script
from support.job import DEADLINE, ENVIRONMENT

PROMISED_SECONDS = 5

# Every script has this. Each rank calls `report` once, just before what the test is about.
PRELUDE = """
import json, os, re, signal, sys, time

def report(rank):
    with open("/proc/self/maps") as maps:
        files = re.findall(r"/dev/shm/(?:mpich|vader|sm)_\\S+", maps.read())
    with open(f"draft-{rank}", "w") as draft:
        json.dump({"pid": os.getpid(), "files": files}, draft)
    os.rename(f"draft-{rank}", f"report-{rank}")
    while not os.path.exists("seen"):
        time.sleep(0.005)
"""


def wait_until(condition, end):
    while not condition() and time.monotonic() < end:
        time.sleep(0.01)
    return condition()


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


class WatchedJob:
    """`launcher` is "run" or "mpirun". Entering waits until both ranks have reported."""

    def __init__(self, folder, launcher, script, *arguments):
        self._folder = folder
        self._births = {}  # Of the ranks, and of every process between them and us.
        self.mpi_files = set()
        if launcher == "run":
            command, variables = [*ALLREDUCE, "run", "-n", "2", "--no-mps"], {}
        else:
            mpirun = find_launcher()
            command, variables = [*mpirun.command(2), sys.executable], mpirun.environment()
        with (folder / "errors").open("w") as errors:
            self.process = subprocess.Popen(
                [*command, write_script(folder, PRELUDE + textwrap.dedent(script)), *arguments],
                cwd=folder,
                env=os.environ | ENVIRONMENT | variables,
                stdin=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            self._await_reports()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for pid in self.survivors():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        for file in self.mpi_files:  # A plain launcher leaves them.
            file.unlink(missing_ok=True)

    @property
    def errors(self):
        return (self._folder / "errors").read_text()

    def survivors(self):
        return [pid for pid, birth in self._births.items() if birth_of(pid) == birth]

    def signal_group(self, number):
        """As a terminal does for Ctrl-C."""
        self._began = time.monotonic()
        os.killpg(self.process.pid, number)

    def signal_command(self, number):
        self._began = time.monotonic()
        self.process.send_signal(number)

    def exit_code_in_time(self):
        """Every process must be gone 5 s after the signal, or after the ranks left `report`."""
        wait_until(lambda: not self.survivors(), self._began + PROMISED_SECONDS)
        assert not self.survivors(), self.errors
        return self.process.wait()

    def leftovers(self):
        return [file for file in self.mpi_files if file.exists()]

    def _await_reports(self):
        reports = [self._folder / f"report-{rank}" for rank in range(2)]
        wait_until(
            lambda: all(map(Path.exists, reports)) or self.process.poll() is not None,
            time.monotonic() + DEADLINE,
        )
        assert all(map(Path.exists, reports)), self.errors
        self.pids = []
        for report in (json.loads(file.read_text()) for file in reports):
            self.mpi_files.update(map(Path, report["files"]))
            self.pids.append(pid := report["pid"])
            while pid != os.getpid():
                assert pid > 1, "a rank is no descendant of its launcher"
                self._births[pid] = birth_of(pid)
                pid = parent_of(pid)
        self._began = time.monotonic()
        (self._folder / "seen").touch()
