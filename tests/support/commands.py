"""Runs the command line as a user would, away from the checkout."""

import os
import subprocess
import sys
import textwrap

from support.job import DEADLINE, ENVIRONMENT

ALLREDUCE = [sys.executable, "-m", "allreduce"]


def run(command, folder, **variables):
    return subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=os.environ | ENVIRONMENT | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )


def write_script(folder, text, name="script.py"):
    script = folder / name
    script.write_text(textwrap.dedent(text))
    return script


def run_script(folder, ranks, text, *arguments):
    """On the CPU, so with no MPS."""
    script = write_script(folder, text)
    return run([*ALLREDUCE, "run", "-n", ranks, "--no-mps", script, *arguments], folder)
