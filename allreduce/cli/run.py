"""Run a script on several ranks of this machine.

It finds the launcher that matches mpi4py's MPI, ends the whole job when one rank raises, and runs
a private MPS daemon while ranks share a GPU.

With --elastic it needs no MPI, and the job goes on when a rank is lost.
"""

import argparse
import importlib.machinery
import importlib.util
from pathlib import Path

from allreduce.cli.flags import UsageError, add_launch_flags, at_least, require_ranks_for_nodes
from allreduce.launcher.job import run_script


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_launch_flags(parser, ranks_required=True)
    parser.add_argument(
        "--torch",
        action="store_true",
        help="run an unedited PyTorch script as torchrun would, with our backend in place of "
        "nccl and gloo",
    )
    parser.add_argument(
        "--elastic",
        action="store_true",
        help="let the other ranks go on when one is lost, for a Pipeline(elastic=True)",
    )
    parser.add_argument(
        "--respawn",
        type=at_least(0),
        metavar="K",
        help="with --elastic, replace up to K lost ranks (0)",
    )
    parser.add_argument(
        "-m", "--module", action="store_true", help="SCRIPT names a module, as for `python -m`"
    )
    parser.add_argument(
        "command",
        metavar="SCRIPT [ARGS]",
        nargs=argparse.REMAINDER,
        help="the Python script that each rank runs, and its arguments",
    )


def execute(flags: argparse.Namespace) -> int:
    command = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    if not command:
        kind = "module" if flags.module else "script"
        raise UsageError(f"name the {kind} to run (see `allreduce run --help`)")
    require_ranks_for_nodes(flags)
    if flags.respawn is not None and not flags.elastic:
        raise UsageError("--respawn needs --elastic")
    if flags.elastic and flags.torch:
        raise UsageError("--elastic cannot go with --torch, since a process group has no commit")
    if flags.module:
        _require_module(command[0])
    else:
        _require_script(command[0])
    return run_script(
        flags.ranks,
        command,
        mps=not (flags.no_mps or flags.elastic),  # Under MPS, one death can end every rank.
        nodes=flags.nodes,
        is_module=flags.module,
        for_torch=flags.torch,
        respawns=flags.respawn or 0 if flags.elastic else None,
    )


def _require_script(path: str) -> None:
    try:
        Path(path).open("rb").close()
    except OSError as error:
        raise UsageError(f"cannot read the script {path}: {error.strerror}") from None


def _require_module(name: str) -> None:
    """Look only for the outermost package, since finding what it holds would run its code."""
    outermost = name.partition(".")[0]
    is_here = importlib.machinery.PathFinder.find_spec(outermost, [str(Path.cwd())])
    if not outermost or not (is_here or importlib.util.find_spec(outermost)):
        raise UsageError(f"there is no module {name!r}")
