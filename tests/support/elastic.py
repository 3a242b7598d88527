"""Runs a script as an elastic job."""

import textwrap

from support.commands import ALLREDUCE, run, write_script

# A script's first argument is its device. `say` writes a whole line at once.
PRELUDE = """
import os, signal, sys, time
from pathlib import Path
import numpy as np, pytest, allreduce

device = "cpu" if sys.argv[1] == "cpu" else None
xp = np if device else __import__("cupy")

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.01)

def elastic(**options):
    return allreduce.Pipeline(**{"device": device, "timeout": 60, "elastic": True, **options})
"""


def write_elastic_script(folder, text):
    prelude = PRELUDE if "pytest." in text else PRELUDE.replace("pytest, ", "")
    return write_script(folder, prelude + textwrap.dedent(text))


def run_elastic(folder, ranks, text, *flags, device="cpu", **variables):
    script = write_elastic_script(folder, text)
    command = [*ALLREDUCE, "run", "--elastic", "-n", ranks, *flags, script, device]
    return run(command, folder, **variables)


def said(outcome):
    """Return the lines of a job that must have succeeded, sorted."""
    assert outcome.returncode == 0, outcome.stderr
    assert "Traceback" not in outcome.stderr, outcome.stderr
    return sorted(outcome.stdout.splitlines())
