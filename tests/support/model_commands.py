"""Runs the command line on the ranks of a running job, as their own mpiexec would have."""

import contextlib
import io
import os
from typing import NamedTuple
from unittest import mock

from allreduce.cli import main


class Outcome(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


def run_here(*arguments, **variables):
    with (
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        mock.patch.dict(os.environ, variables),
    ):
        code = main(list(map(str, arguments)))
    return Outcome(code, stdout.getvalue(), stderr.getvalue())


def run_on(job, *arguments, **variables):
    """Return rank 0's outcome. The others must end as it does, and say nothing."""
    first, *others = job.run(run_here, *arguments, **variables)
    assert others == [(first.returncode, "", "")] * len(others)
    return first


def assert_fails(outcome, code, cause):
    (line,) = outcome.stderr.splitlines()
    assert (outcome.returncode, outcome.stdout) == (code, "")
    assert line.startswith("allreduce: ")
    assert cause in line
