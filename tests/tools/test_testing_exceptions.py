"""An exception arrives from a rank, whatever pickle makes of it."""

import sys
import threading

import pytest
from support.commands import run, write_script

from allreduce.testing import shipping


class TwoArgumentsError(LookupError):
    def __init__(self, table, key):
        super().__init__(f"no {key} in {table}")
        self.key = key


class FormattingError(ValueError):
    def __init__(self, key):
        super().__init__(f"bad {key}")
        self.key = key


class LockedError(Exception):
    def __init__(self, key):
        self.key, self.lock = key, threading.Lock()

    def __str__(self):
        return f"locked: {self.lock.locked()}"


def sent(error):
    return shipping.unpack(shipping.pack(shipping.PackedException.of(error))).unpack()


@pytest.mark.parametrize("error", [TwoArgumentsError("t", 7), FormattingError(7), LockedError(7)])
def test_class_text_and_attributes_arrive(error):
    arrived = sent(error)
    assert isinstance(arrived, type(error))
    assert (type(arrived).__name__, str(arrived), arrived.key) == (
        type(error).__name__,
        str(error),
        7,
    )


def test_what_pickles_arrives_whole():
    arrived = sent(FileNotFoundError(2, "gone", "file"))
    assert (type(arrived), arrived.errno, arrived.filename) == (FileNotFoundError, 2, "file")


def test_a_class_that_cannot_travel_keeps_its_name_and_its_base():
    class LocalError(KeyError):
        lock = threading.Lock()

    arrived = sent(LocalError("key"))
    assert isinstance(arrived, KeyError)
    assert (type(arrived).__name__, str(arrived)) == ("LocalError", "'key'")


def test_a_group_with_a_member_that_cannot_travel_keeps_its_text():
    error = ExceptionGroup("several", [ValueError(threading.Lock())])
    assert str(sent(error)) == str(error)


def test_a_script_gets_warnings_and_causes_without_pytest_coverage_or_mpi(tmp_path):
    for name in ("pytest", "_pytest", "coverage"):
        write_script(tmp_path, "raise ImportError('not installed')", f"{name}.py")
    script = """
        import sys, warnings
        from allreduce.testing import Job, RankError

        def send_to_nobody():
            from mpi4py import MPI
            MPI.COMM_WORLD.send(None, 9)

        with Job(1, mps=False) as job:
            for _ in range(2):
                job.run(lambda: warnings.warn("old", DeprecationWarning))
            try:
                job.run(send_to_nobody)
            except RankError as error:
                cause = error.__cause__
        print(isinstance(cause, RuntimeError), "rank" in str(cause), "mpi4py.MPI" in sys.modules)
    """
    outcome = run([sys.executable, write_script(tmp_path, script)], tmp_path)
    assert outcome.stdout == "True True False\n", outcome.stderr
    assert outcome.stderr.count("script.py:11: DeprecationWarning: old") == 1
