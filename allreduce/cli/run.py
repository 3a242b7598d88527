"""Run a script on several ranks of this machine.

It finds the launcher that matches mpi4py's MPI, ends the whole job when one rank raises, and runs
a private MPS daemon while ranks share a GPU.
"""

import argparse
from pathlib import Path

from allreduce.cli.flags import UsageError, add_launch_flags
from allreduce.launcher.job import run_script


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_launch_flags(parser, ranks_required=True)
    parser.add_argument(
        "command",
        metavar="SCRIPT [ARGS]",
        nargs=argparse.REMAINDER,
        help="the Python script that each rank runs, and its arguments",
    )


def execute(flags: argparse.Namespace) -> int:
    command = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    if not command:
        raise UsageError("name the script to run (see `allreduce run --help`)")
    try:
        Path(command[0]).open("rb").close()
    except OSError as error:
        raise UsageError(f"cannot read the script {command[0]}: {error.strerror}") from None
    return run_script(flags.ranks, command, mps=not flags.no_mps)
