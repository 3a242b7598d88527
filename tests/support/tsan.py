"""Builds and runs C++ programs under ThreadSanitizer."""

import functools
import os
import shutil
import subprocess

from support.commands import CXX, run
from support.job import DEADLINE

_COMPILER = [*CXX, "-fsanitize=thread", "-pthread"]
_FLAGS = ["-std=c++17", "-O1", "-g1", "-Wall", "-Wextra", "-Wno-psabi"]


def why_missing(folder):
    """Say why no program can be built here, if none can."""
    if shutil.which(_COMPILER[0]) is None:
        return f"there is no C++ compiler '{_COMPILER[0]}'; set CXX"
    (folder / "empty.cpp").write_text("int main() {}")
    outcome = run([*_COMPILER, "empty.cpp"], folder)
    return (
        f"the C++ compiler has no ThreadSanitizer: {outcome.stderr}" if outcome.returncode else None
    )


def build(output, *arguments):
    command = [*_COMPILER, *_FLAGS, *arguments, "-o", output]
    outcome = run(command, output.parent, deadline=5 * DEADLINE)
    assert outcome.returncode == 0, outcome.stderr
    return output


def run_until_race(program, *arguments):
    command = [*without_random_addresses(), program, *arguments]
    return run(command, program.parent, TSAN_OPTIONS="halt_on_error=1")


@functools.cache
def without_random_addresses():
    """Where they are very random, older sanitizers stop at an "unexpected memory mapping"."""
    prefix = ["setarch", os.uname().machine, "--addr-no-randomize"]
    if shutil.which("setarch") is None:
        return []
    is_allowed = subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if is_allowed else []
