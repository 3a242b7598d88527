"""Tests marked `slow` run only with `--slow`, which CI and the GPU targets pass."""

import sys

import pytest
from support.commands import run, write_script
from support.job import TESTS

ROOT = TESTS.parent
SAMPLE = """
    import pytest

    @pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
    def test_size(size):
        pass
"""


def run_sample(folder, *flags):
    sample = write_script(folder, SAMPLE, "test_sample.py")
    settings = ["-c", ROOT / "pyproject.toml", "--rootdir", folder, "-p", "conftest"]
    command = [sys.executable, "-m", "pytest", "-q", *settings, *flags, sample]
    return run(command, folder, PYTHONPATH=str(TESTS), PYTEST_ADDOPTS="").stdout


def test_a_slow_test_is_skipped_with_the_name_of_the_flag(tmp_path):
    output = run_sample(tmp_path)
    assert "1 passed, 1 skipped" in output
    assert "needs --slow" in output


def test_the_flag_adds_it(tmp_path):
    assert "2 passed in" in run_sample(tmp_path, "--slow")


@pytest.mark.parametrize(
    ("file", "command", "count"), [(".ci/run", "make test ", 1), ("Makefile", "/pytest -m ", 2)]
)
def test_ci_and_the_gpu_targets_pass_it(file, command, count):
    lines = [line for line in (ROOT / file).read_text().splitlines() if command in line]
    assert ["--slow" in line for line in lines] == [True] * count
