"""What the doctor found: a line each, printed at once, with a remedy under each problem."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from allreduce.bench.ranks import RankCountError
from allreduce.diagnostics.doctor.report import Report
from allreduce.errors import AllreduceError

# A check holds several waits that each have the deadline, and compiles kernels besides.
_DEADLINES_A_CHECK = 4


class Findings:
    """Prints each finding as it is made, and keeps the failures and the report."""

    def __init__(self, seconds: float, report_file: Path | None = None) -> None:
        self.seconds = seconds  # The deadline of a wait.
        self.prints = True  # Of a job's processes, only the first does.
        self.report = Report()
        self.report_file = report_file  # Only the first process has one.
        self.has_failed = False
        self.last_error: Exception | None = None
        self.failures: dict[str, str] = {}  # The remedy of each.
        self._shown: set[str] = set()

    def say(self, text: str) -> None:
        if self.prints:
            print(text, flush=True)

    def ok(self, text: str) -> None:
        self.say(_finding("ok", text))

    def note(self, text: str, remedy: str = "") -> None:
        """Tell of something that is missing or slow, but that the library can work without."""
        self.report.notes.append(text)
        self.say(_finding("note", text, remedy))

    def fail(self, text: str, remedy: str) -> None:
        self.has_failed = True
        self.failures[text] = remedy
        self.report.failures.append(text)
        if self.prints:
            self._shown.add(text)
            self.say(_finding("FAIL", text, remedy))

    def adopt(self, rank: int, failures: dict[str, str]) -> None:
        """Take on a rank's failures, but for those that were shown already."""
        for text, remedy in list(failures.items()):
            if text not in self._shown:
                self.fail(f"on rank {rank}: {text}", remedy)
                self._shown.add(text)

    def save_report(self) -> None:
        if self.report_file:
            self.report.save(self.report_file)

    @contextlib.contextmanager
    def checking(self, name: str, remedy: str, extra_seconds: float = 0) -> Iterator[None]:
        """Report whatever is raised inside as a failure. If it blocks, end the process."""
        seconds = min(_DEADLINES_A_CHECK * self.seconds + extra_seconds, threading.TIMEOUT_MAX)
        alarm = threading.Timer(
            seconds, self._give_up, (f"{name}: stuck for {seconds:g} s", remedy)
        )
        alarm.daemon = True
        alarm.start()
        self.last_error = None
        try:
            yield
        except RankCountError:  # A mistake in the flags, not in the machine.
            raise
        except AllreduceError as error:
            self.last_error = error
            self.fail(f"{name}: {error}", remedy)
        except Exception as error:  # The first process may know nothing of this one.
            self.last_error, self.has_failed = error, True
            self._fail_aloud(f"{name}: {type(error).__name__}: {error}", remedy)
        finally:
            alarm.cancel()

    def _fail_aloud(self, text: str, remedy: str) -> None:
        self.report.failures.append(text)
        print(_finding("FAIL", text, remedy), flush=True)

    def _give_up(self, text: str, remedy: str) -> None:
        try:
            self._fail_aloud(text, remedy)
            self.save_report()
        finally:
            os._exit(1)  # A thread that is stuck in a driver cannot be interrupted.


def _finding(status: str, text: str, remedy: str = "") -> str:
    lines = text.strip().splitlines() + ([f"-> {remedy}"] if remedy else [])
    return f"  {status:6}" + "\n        ".join(lines)
