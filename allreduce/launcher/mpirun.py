"""Finds the launcher that belongs to mpi4py's MPI library. Another MPI's would start lone ranks."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from allreduce.bootstrap.world import NO_MPI
from allreduce.errors import SetupError

_QUERY_SECONDS = 60


@dataclass(frozen=True)
class Launcher:
    """An MPI's `mpiexec` or `mpirun`, and the flags and variables that it needs."""

    program: str
    is_open_mpi: bool

    def command(self, ranks: int) -> list[str]:
        # Open MPI refuses more ranks than cores, and binds a rank and all its threads to one.
        flags = ["--oversubscribe", "--bind-to", "none"] if self.is_open_mpi else []
        return [self.program, *flags, "-n", str(ranks)]

    def command_with(
        self, variables: Sequence[Mapping[str, str]], program: Sequence[str]
    ) -> list[str]:
        """Return the command that runs a program on as many ranks, each with its own variables."""
        words: list[str] = []
        for own, ranks in itertools.groupby(variables):
            count = len(list(ranks))
            words += [":", "-n", str(count)] if words else self.command(count)
            for name, value in own.items():
                words += ["-x", f"{name}={value}"] if self.is_open_mpi else ["-env", name, value]
            words += program
        return words

    def environment(self) -> dict[str, str]:
        if self.is_open_mpi and os.geteuid() == 0:
            return {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        return {}


def find_library() -> tuple[str, str | None] | None:
    """Return the vendor and the file of mpi4py's MPI, or None if there is no MPI."""
    # In another process, so that this one never loads MPI.
    answer = _query([sys.executable, "-P", str(Path(__file__).with_name("which_mpi.py"))])
    if answer.returncode:
        return None
    vendor, library = json.loads(answer.stdout.splitlines()[-1])
    return vendor, library


def find_launcher() -> Launcher:
    if (found := find_library()) is None:
        raise SetupError(NO_MPI)
    vendor, library = found
    is_open_mpi = vendor == "Open MPI"
    for program in _candidates(library, is_open_mpi):
        version = _query([program, "--version"])
        is_theirs = any(name in version.stdout for name in ("Open MPI", "OpenRTE", "open-mpi"))
        if version.returncode == 0 and is_theirs == is_open_mpi:
            return Launcher(program, is_open_mpi)
    raise SetupError(f"mpi4py uses {vendor} ({library}), but its mpiexec is not on the PATH")


def _candidates(library: str | None, is_open_mpi: bool) -> Iterator[str]:
    """Yield launchers, those installed with the library first."""
    names = ["mpiexec.openmpi"] if is_open_mpi else ["mpiexec.mpich", "mpiexec.hydra"]
    folders = [str(parent / "bin") for parent in Path(library).parents[:3]] if library else []
    for folder in (*folders, str(Path(sys.executable).parent), None):
        for name in (*names, "mpiexec", "mpirun"):
            if program := shutil.which(name, path=folder):
                yield program


def _query(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_QUERY_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"cannot run {command[0]}: {error}") from None
