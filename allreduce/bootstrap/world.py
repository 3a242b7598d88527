"""Finds the job that this process belongs to: its launcher, and its MPI communicator."""

import contextlib
import json
import logging
import os
import re
import stat
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from allreduce.errors import SetupError

if TYPE_CHECKING:
    from mpi4py import MPI

logger = logging.getLogger("allreduce")

NO_MPI = (
    "no MPI library was found; load your cluster's MPI, or install the extra: "
    "pip install 'allreduce[mpich]' (or 'allreduce[openmpi]')"
)
# The TORCHELASTIC_RUN_ID of `allreduce run --torch`, whose ranks only look like torchrun's.
OWN_RUN_ID = "allreduce-run"
SEAT_VARIABLE = "_ALLREDUCE_SEAT"  # A `Seat`, as JSON.

# Each launcher's variable for the number of processes it started.
_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "PMI_SIZE": "an MPICH-style launcher",
    "MV2_COMM_WORLD_SIZE": "MVAPICH's launcher",
    "PALS_LOCAL_SIZE": "Cray's launcher",
    "WORLD_SIZE": "torchrun or its like",
    "SLURM_STEP_NUM_TASKS": "srun",
}
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "LOCAL_RANK",
    "SLURM_LOCALID",
)
_LOCAL_SIZES = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "LOCAL_WORLD_SIZE",
)
# Together these tell a rank from its launcher, and from the ranks of another job.
_IDENTITY = re.compile(
    r"PMI_(RANK|ID|PORT)|PMIX_(RANK|NAMESPACE)|(OMPI|MV2)_COMM_WORLD_RANK|PALS_RANKID"
    r"|SLURM_(STEP_ID|PROCID)|TORCHELASTIC_RUN_ID"
)
_STORE_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_TORCH_IDENTITY = re.compile("|".join(_STORE_VARIABLES))
# What launchers tell a rank about its job, as against the user's settings for MPI.
_MPI_JOB = re.compile(
    r"PMI_.*|HYDI_.*|MPI_LOCAL.*|(OMPI|MV2)_COMM_WORLD_.*|PALS_.*|PRTE_LAUNCHED"
    r"|PMIX_(RANK|ID|NAMESPACE|SERVER_.*|DSTORE_.*)|OMPI_(UNIVERSE_SIZE|APP_CTX_NUM_PROCS)"
    r"|OMPI_MCA_(ess.*|pmix|orte_(.*_uri|ess_.*|launch|.*_session_dir|precondition_transports))"
    r"|SLURM_(STEP_NUM_TASKS|LOCALID)"
)
_TORCH_JOB = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
)


class Seat(NamedTuple):
    """What `allreduce run --elastic` tells a process. A replacement gets the lost one's seat."""

    number: int
    seats: int
    folder: str  # The job's store.
    launcher: int  # Its process.


def own_seat() -> Seat | None:
    """Return this process's seat, if it has one. The programs that a rank starts have none."""
    seat = Seat(*json.loads(text)) if (text := os.getenv(SEAT_VARIABLE)) else None
    return seat if seat and seat.launcher == os.getppid() else None


def launcher_that_ends_jobs() -> str | None:
    """Return this process's launcher, if that ends all ranks when one dies."""
    if has_torchrun_id():
        return "torchrun"
    names = [name for name, size in _numbers_in(_LAUNCHERS) if size > 1 and name != "WORLD_SIZE"]
    # srun does so only if its tasks use MPI, as they must without a store.
    if not names or _is_child_of_rank() or ("SLURM_STEP_NUM_TASKS" in names and has_store()):
        return None
    return _LAUNCHERS[names[0]]


def has_store() -> bool:
    """Whether this process has been told where to find PyTorch's store."""
    return all(map(os.getenv, _STORE_VARIABLES))


def launcher_and_size() -> tuple[str, int] | None:
    """Return the launcher that started this process, if one did, and how many it started.

    A program that a rank started has the launcher's variables too, but is no rank.
    """
    return None if _is_child_of_rank() or _has_lost_launcher() else _launcher_in_environment()


def started_by_mpi() -> bool:
    """Whether a launcher that MPI can join started this process, and others."""
    sizes = [size for name, size in _numbers_in(_LAUNCHERS) if name != "WORLD_SIZE"]
    return max(sizes, default=1) > 1 and not _is_child_of_rank()


def started_by_torchrun() -> bool:
    """Whether torchrun or its like started this process, and has told it where to find a store."""
    if not has_store():
        return False
    if has_torchrun_id():  # It may run under srun, or a rank of it start mpirun.
        return not (started_by_mpi() and is_child_of_torch_rank())
    # A script under MPI's launcher often sets these variables itself.
    sizes = dict(_numbers_in(_LAUNCHERS))
    return sizes.pop("WORLD_SIZE", 0) > max(sizes.values(), default=0)


def has_torchrun_id() -> bool:
    """Whether torchrun itself started this process, or one above it."""
    return os.getenv("TORCHELASTIC_RUN_ID", OWN_RUN_ID) != OWN_RUN_ID


def is_child_of_torch_rank() -> bool:
    """Whether an ancestor has this process's rank under torchrun, and has loaded PyTorch."""
    return _has_ancestor_like_this(_TORCH_IDENTITY, [b"/libtorch"])


def launcher_local_rank() -> int | None:
    """Return this process's local rank within the whole job, if the launcher tells."""
    return next((rank for _, rank in _numbers_in(_LOCAL_RANKS)), None)


def launcher_local_size() -> int:
    """Return how many ranks of the whole job this node has, or 1 if the launcher does not tell."""
    return max([1, *(size for _, size in _numbers_in(_LOCAL_SIZES))])


def environment_for_new_job() -> dict[str, str]:
    """Return this process's environment, less what would tie new ranks to its own job."""
    # Without RANK, PyTorch's variables are the user's settings.
    jobs = [_MPI_JOB, _TORCH_JOB] if "RANK" in os.environ else [_MPI_JOB]
    inherited = {name for job in jobs for name in os.environ if job.fullmatch(name)}
    return {name: value for name, value in os.environ.items() if name not in inherited}


def find_communicator(comm: "MPI.Intracomm | None") -> "MPI.Intracomm | Any":
    """Return `comm`, checked, or by default MPI's world; None for a lone process without MPI.

    That None is typed as `Any`, since a caller that knows of a launcher need not check for it.
    """
    launcher, started = _launcher_in_environment() or (None, 1)
    if comm is None:
        if own_seat():
            raise SetupError(
                "`allreduce run --elastic` started this process, so its pipeline must be elastic "
                "too; pass `elastic=True`, or leave out `--elastic`"
            )
        if _is_child_of_rank() and not has_torchrun_id():
            if started > 1:
                logger.warning("a rank started this process, so its pipeline is a world of one")
            return None
        if _has_lost_launcher():
            if started == 1:
                return None
            raise SetupError(
                f"{launcher} started {started} processes, but the program that started this one "
                f"closed descriptor {os.environ['PMI_FD']} (PMI_FD), through which MPI joins "
                "them. Keep it open, as with `close_fds=False`."
            )
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            if started == 1:
                return None
            raise SetupError(f"{launcher} started {started} processes, but {NO_MPI}") from error
        comm = MPI.COMM_WORLD
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {type(comm).__name__}")
    if comm == mpi.COMM_NULL:
        raise ValueError("comm is MPI.COMM_NULL: this process is no member of it")
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise SetupError("MPI is not running: it was never initialised, or has been finalised")
    if started > 1 and mpi.COMM_WORLD.size == 1 and comm != mpi.COMM_SELF:
        raise SetupError(
            f"{launcher} started {started} processes, but mpi4py's MPI ({mpi.get_vendor()[0]}) did "
            "not join them, so each would sum alone. Start the job with `allreduce run` or that "
            "MPI's own mpirun; or pass MPI.COMM_SELF if alone is what you want."
        )
    return comm


def _launcher_in_environment() -> tuple[str, int] | None:
    """Return the launcher and its size; of nested ones, as torchrun under srun, the largest."""
    found = [(_LAUNCHERS[variable], size) for variable, size in _numbers_in(_LAUNCHERS)]
    return max(found, key=lambda launcher: launcher[1], default=None)


def _has_lost_launcher() -> bool:
    """Whether the socket to the launcher was closed on the way here, so that MPI would abort."""
    return "mpi4py.MPI" not in sys.modules and "PMI_FD" in os.environ and not _launcher_socket()


def _is_child_of_rank() -> bool:
    """Whether an ancestor has this process's rank in the job, which only one can take.

    A wrapper, such as a shell script or a profiler, has the same variables but has not started MPI,
    even if it has loaded it.
    """
    if "mpi4py.MPI" in sys.modules:
        return False
    # A running MPI has writable shared memory.
    signs = [b"/libtorch"] if has_torchrun_id() else [b"/libmpi", b" rw-s "]
    return _has_ancestor_like_this(_IDENTITY, signs, _launcher_socket())


def _has_ancestor_like_this(
    names: re.Pattern[str], signs: Iterable[bytes], own_socket: int | None = None
) -> bool:
    """Whether an ancestor has our values of some variables, and all `signs` in its memory map."""

    def identity(variables: Iterable[tuple[str, str]]) -> dict[str, str]:
        return {name: value for name, value in variables if names.fullmatch(name)}

    own, ancestor = identity(os.environ.items()), Path("/proc/self")
    # The search also ends at a process that has gone, or is outside our container.
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        while own:
            parent = (ancestor / "stat").read_bytes().rpartition(b")")[2].split()[1]
            ancestor = Path("/proc", parent.decode())
            entries = os.fsdecode((ancestor / "environ").read_bytes()).split("\0")
            if identity(entry.partition("=")[::2] for entry in entries) != own:
                break
            # The ranks of a job within a job may have the same numbers, but not the same socket.
            if own_socket and own_socket != (ancestor / "fd" / os.environ["PMI_FD"]).stat().st_ino:
                break
            if all(map((ancestor / "maps").read_bytes().__contains__, signs)):
                return True
    return False


def _launcher_socket() -> int | None:
    """Return the inode of the socket that PMI_FD names, if this process has it open."""
    for _, descriptor in _numbers_in(["PMI_FD"]):
        with contextlib.suppress(OSError):  # It is closed.
            status = os.fstat(descriptor)
            return status.st_ino if stat.S_ISSOCK(status.st_mode) else None
    return None


def _numbers_in(variables: Iterable[str]) -> list[tuple[str, int]]:
    return [(name, int(text)) for name in variables if (text := os.getenv(name, "")).isdecimal()]
