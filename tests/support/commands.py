"""Runs the command line as a user would, away from the checkout."""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
import textwrap
from typing import NamedTuple
from unittest import mock

from allreduce.cli import main
from support.job import DEADLINE, ENVIRONMENT

ALLREDUCE = [sys.executable, "-m", "allreduce"]
ON_LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *ON_LOOPBACK]
CXX = shlex.split(os.environ.get("CXX", "c++"))


def run(command, folder, *, deadline=DEADLINE, **variables):
    return subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=os.environ | ENVIRONMENT | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=deadline,
    )


def write_script(folder, text, name="script.py"):
    script = folder / name
    script.write_text(textwrap.dedent(text))
    return script


def with_module(folder, name, text):
    """Return variables under which a module of this text is found first."""
    write_script(folder, text, f"{name}.py")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def without_mpi(folder):
    """Return variables under which mpi4py cannot be imported."""
    return with_module(folder, "mpi4py", "raise ImportError('there is no MPI')")


def run_script(folder, ranks, text, *arguments):
    """On the CPU, so with no MPS."""
    script = write_script(folder, text)
    return run([*ALLREDUCE, "run", "-n", ranks, "--no-mps", script, *arguments], folder)


def printed(outcome):
    """Return what a program printed, without the lines of the Gloo in PyTorch 2.9."""
    return re.sub(r"\[Gloo\] Rank \d+ is connected .*\n", "", outcome.stdout)


def figures(output):
    """Return the cells of a table's rows, without its comments."""
    return [line.split() for line in output.splitlines() if not line.startswith("#")]


def assert_refused(capsys, arguments, cause):
    """The command must end with code 2, and one line that names the cause."""
    assert main(list(map(str, arguments))) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


# Commands in this process, or on the ranks of a running job as their own mpiexec would start them.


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
