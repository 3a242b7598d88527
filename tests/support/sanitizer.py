"""Runs a test module's function under compute-sanitizer."""

import os
import shutil
import sys

import pytest

from allreduce.testing import shipping
from support.commands import run

_SANITIZER = shutil.which("compute-sanitizer") or shutil.which(
    "compute-sanitizer", path="/usr/local/cuda/bin"
)
NEEDS_SANITIZER = [
    pytest.mark.gpu,
    pytest.mark.skipif(_SANITIZER is None, reason="compute-sanitizer is not installed"),
]


def under_sanitizer(tool, function, *arguments):
    """The command that calls a function, with allocations of exact sizes."""
    module = function.__module__
    program = (
        "import cupy, sys; cupy.cuda.set_allocator(None); "  # The pool would round them up.
        f"import {module}; {module}.{function.__name__}(*sys.argv[1:])"
    )
    # Set-up tries calls of the driver that may fail, and handles that.
    flags = ["--tool", tool, "--error-exitcode", 1, "--report-api-errors", "no"]
    return [_SANITIZER, *flags, "--print-limit", 10, sys.executable, "-c", program, *arguments]


def run_with_our_imports(command, folder, **variables):
    return run(command, folder, PYTHONPATH=os.pathsep.join(shipping.search_path()), **variables)
