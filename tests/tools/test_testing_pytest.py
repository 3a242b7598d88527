"""Skips, asserts, warnings and coverage work on a rank as they do in the test's own process."""

import json
import sys
import unittest
import warnings

import pytest
from support.commands import run, write_script
from support.job import Job
from support.marks import slow_except
from support.ranks import world

from allreduce.testing import RankError


def skip_as_unittest(reason):
    raise unittest.SkipTest(reason)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (pytest.skip, pytest.skip.Exception),
        (pytest.importorskip, pytest.skip.Exception),
        (pytest.xfail, pytest.xfail.Exception),
        (skip_as_unittest, unittest.SkipTest),
    ],
)
def test_a_skip_on_all_ranks_reaches_the_caller_and_keeps_the_job(job, function, kind):
    ranks = job(2)
    with pytest.raises(kind, match="no_such_thing") as caught:
        ranks.run_with_pipeline(lambda pipe: function("no_such_thing"), device="cpu")
    assert caught.type is kind
    assert ranks.run_with_pipeline(lambda pipe: pipe.allreduce(1), device="cpu") == [2, 2]


def skip_alone(pipe):
    if pipe.rank == 0:
        pytest.skip("only here")
    pipe.barrier() if pipe.rank == 1 else world().Barrier()


def test_a_skip_on_one_rank_ends_those_that_wait_for_it():
    with Job(3) as job:
        with pytest.raises(pytest.skip.Exception, match="only here"):
            job.run_with_pipeline(skip_alone, device="cpu")
        assert not job.is_healthy


def skip_or_fail():
    warnings.warn("careful", stacklevel=1)
    pytest.fail("wrong") if world().rank else pytest.skip("never mind")


@pytest.mark.filterwarnings("error:careful")
def test_neither_a_skip_nor_a_warning_hides_a_failure():
    with Job(2) as job, pytest.raises(pytest.fail.Exception) as caught:
        job.run(skip_or_fail)
    report, warning = caught.value.__notes__
    assert caught.value.msg == "wrong"
    assert report.startswith("rank 1 raised")
    assert "careful" in warning


def compare():
    shares = {"a": "5%", "b": world().rank}
    assert shares == {"a": "5%", "b": 0}


def test_a_failed_assert_shows_the_difference_and_is_the_cause():
    with Job(2) as job, pytest.raises(RankError, match=r"{'b': 1} != {'b': 0}") as caught:
        job.run(compare)
    assert caught.value.ranks == [1]
    assert type(caught.value.__cause__) is AssertionError


class OldWarning(DeprecationWarning):
    pass


def warn():
    warnings.warn("going away", OldWarning, stacklevel=1)


def test_a_warning_is_issued_once_for_each_call(job):
    for _ in range(2):
        with pytest.warns(OldWarning, match="going away") as caught:
            job(2).run(warn)
        places = [(each.category, each.filename, each.lineno) for each in caught]
        assert places == [(OldWarning, __file__, warn.__code__.co_firstlineno + 1)]


def test_the_callers_filters_decide(job):
    ranks = job(2)
    with warnings.catch_warnings(action="error"):
        with pytest.raises(OldWarning):
            ranks.run(warn)
        warnings.filterwarnings("ignore", module=__name__)
        assert ranks.run(warn) == [None, None]


def test_the_ranks_own_filters_come_first():
    variables = {"PYTHONWARNINGS": "error:going away"}
    with Job(1, environment=variables) as job, pytest.raises(RankError, match="going away"):
        job.run(warn)


# Whole sessions of a user's project.

CONFTEST = """
    import pytest

    pytest.register_assert_rewrite("checks")

    def in_conftest(x):
        assert x == 1

    @pytest.fixture
    def check():
        return in_conftest
"""

CHECKS = """
    def registered(x):
        assert x == 2
"""

ASSERTS = """
    import pytest, warnings

    def in_module(x):
        assert [x] == [3]

    def on_rank(check):
        from checks import registered  # The caller never imports it.

        warnings.warn("from a rank")
        for function in (check, registered, in_module):
            try:
                function(40 + 2)
            except AssertionError as error:
                print("shown:", error)

    def test_asserts(allreduce_job, check):
        allreduce_job(1, mps=False).run(on_rank, check)

    def test_skip(allreduce_job):
        allreduce_job(1, mps=False).run(pytest.skip, "not today")

    def test_xfail(allreduce_job):
        allreduce_job(1, mps=False).run(pytest.xfail, "known")
"""

PYTEST = ["-m", "pytest", "-p", "allreduce"]


def run_python(folder, *arguments):
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(folder / "src")}
    outcome = run([sys.executable, "-P", *arguments], folder, **variables)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    return outcome.stdout


@pytest.fixture
def project(tmp_path):
    for name in ("src", "tests"):
        (tmp_path / name).mkdir()
    return tmp_path


@pytest.mark.parametrize("mode", slow_except(["prepend", "append", "importlib"], "importlib"))
def test_a_session_shows_values_warnings_and_skips(project, mode):
    write_script(project / "src", CHECKS, "checks.py")
    write_script(project / "tests", CONFTEST, "conftest.py")
    write_script(project / "tests", ASSERTS, "named.py")  # Rewritten only for being named.
    output = run_python(project, *PYTEST, "-s", f"--import-mode={mode}", "tests/named.py")
    for words in (
        "shown: assert 42 == 1",
        "shown: assert 42 == 2",
        "At index 0 diff: 42 != 3",
        "named.py:10: UserWarning: from a rank",
        "1 passed, 1 skipped, 1 xfailed, 1 warning",
    ):
        assert words in output


MEASURED = """
    from mpi4py import MPI

    def succeed():
        if MPI.COMM_WORLD.rank:
            return 1
        return 0

    def fail():
        if MPI.COMM_WORLD.rank:
            raise KeyError
        MPI.COMM_WORLD.Barrier()

    def unused():
        return None
"""

MEASURING = """
    import pytest
    from allreduce.testing import RankError

    def call(name):
        import measured
        return getattr(measured, name)()

    def test_ended_job(allreduce_job):
        with pytest.raises(RankError):
            allreduce_job(2, mps=False).run(call, "fail")

    def test_lasting_job(allreduce_job, monkeypatch, tmp_path):
        monkeypatch.chdir(tmp_path)
        assert allreduce_job(2, mps=False).run(call, "succeed") == [0, 1]
"""


@pytest.mark.parametrize("tool", slow_except(["pytest-cov", "coverage"], "pytest-cov"))
def test_lines_count_on_ranks_that_return_raise_or_are_stuck(project, tool):
    pytest.importorskip("pytest_cov")
    write_script(project / "src", MEASURED, "measured.py")
    write_script(project / "tests", MEASURING, "test_it.py")
    if tool == "pytest-cov":
        flags = ["--cov=src", "--cov-branch", "--cov-context=test"]
        run_python(project, *PYTEST, "-p", "pytest_cov", *flags)
    else:
        write_script(project, "[run]\nrelative_files = true\ninclude = src/*", ".coveragerc")
        run_python(project, "-m", "coverage", "run", *PYTEST)
    report = run_python(project, "-m", "coverage", "json", "--show-contexts", "-o", "-")
    ((name, measured),) = json.loads(report)["files"].items()
    assert (name, measured["missing_lines"]) == ("src/measured.py", [15])
    if tool == "pytest-cov":
        assert measured["missing_branches"] == []
        assert measured["contexts"]["6"] == ["tests/test_it.py::test_lasting_job|run"]
