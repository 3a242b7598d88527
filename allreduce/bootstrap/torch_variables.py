"""Gives a rank of `allreduce run --torch`, `mpirun` or `srun` the variables that torchrun would."""

import os
import re
import socket

from allreduce.bootstrap.world import OWN_RUN_ID, has_torchrun_id, launcher_and_size

_LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = "29500"  # torchrun's.
_SLURM_PORTS = range(20_000, 30_000)  # Below those that the kernel hands out.
# The address at which `env://` need not serve a store, since MPI joins the ranks.
_UNSERVED = "_ALLREDUCE_UNSERVED_ADDRESS"

# Each `mpirun`'s names for these. They win over Slurm's, whose tasks may be mpirun's daemons.
_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_MPIRUNS = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    [f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
)
_SRUN = {
    "RANK": "SLURM_PROCID",
    "WORLD_SIZE": "SLURM_STEP_NUM_TASKS",
    "LOCAL_RANK": "SLURM_LOCALID",
    "GROUP_RANK": "SLURM_NODEID",
    "GROUP_WORLD_SIZE": "SLURM_STEP_NUM_NODES",
}
_ONE_NODE = {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "MASTER_ADDR": _LOOPBACK}


def for_new_job(size: int) -> dict[str, str]:
    """Return what is the same for all ranks of a job on this machine. `rank_main` adds the rest."""
    port = str(_free_port())
    variables = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size))
    if size > 1:
        variables["OMP_NUM_THREADS"] = os.getenv("OMP_NUM_THREADS", "1")
    return {
        **variables,
        **_ONE_NODE,
        "MASTER_PORT": port,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": OWN_RUN_ID,  # Frameworks recognise torchrun by it.
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        _UNSERVED: f"{_LOOPBACK}:{port}",
    }


def fill_in() -> None:
    """Set the variables that are missing, if `mpirun` or `srun` started this process as a rank.

    It must not start MPI, since the process may be another launcher, as in `srun torchrun`.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ or launcher_and_size() is None:
        return
    if variables := _from_mpirun():
        _set_missing(variables)
        os.environ[_UNSERVED] = _address()
    elif not _is_in_slurm_shell():
        _set_missing(_from_srun())


def can_meet_through_mpi(rank: str | None, size: str | None) -> bool:
    """Whether these are the rank and the size that `mpirun` gave, and the address is unchanged."""
    if os.getenv(_UNSERVED) != _address() or has_torchrun_id() or launcher_and_size() is None:
        return False
    given = _from_mpirun()
    return (rank, size) == (given.get("RANK"), given.get("WORLD_SIZE"))


def _is_in_slurm_shell() -> bool:
    """Whether this is a program of `srun --pty bash`, and so no rank.

    The ranks of an `srun` in that shell inherit the variable, but not the terminal.
    """
    return "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, range(3)))


def _from_mpirun() -> dict[str, str]:
    for theirs in _MPIRUNS:
        if all(map(os.getenv, theirs)):
            variables = {name: os.environ[own] for name, own in zip(_NAMES, theirs, strict=True)}
            if variables["LOCAL_WORLD_SIZE"] == variables["WORLD_SIZE"]:
                variables |= _ONE_NODE  # Of several, it tells neither the order nor the names.
            return variables | {"MASTER_PORT": _DEFAULT_PORT}
    return {}


def _from_srun() -> dict[str, str]:
    variables = {name: os.environ[own] for name, own in _SRUN.items() if own in os.environ}
    if not {"RANK", "WORLD_SIZE"} <= variables.keys():
        return {}
    if tasks := _tasks_of_nodes(os.getenv("SLURM_STEP_TASKS_PER_NODE", "")):
        variables["LOCAL_WORLD_SIZE"] = tasks[int(variables.get("GROUP_RANK", 0))]
    if variables.get("GROUP_WORLD_SIZE") == "1":
        variables |= _ONE_NODE
    elif nodes := os.getenv("SLURM_STEP_NODELIST"):
        variables["MASTER_ADDR"] = _first_node(nodes)
    # Jobs, and the steps of one job, may share a node.
    job, step = (int(os.getenv(name, "0")) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return variables | {"MASTER_PORT": str(_SLURM_PORTS[(job + 997 * step) % len(_SLURM_PORTS)])}


def _tasks_of_nodes(counts: str) -> list[str]:
    """Expand Slurm's "4(x2),3" to 4, 4 and 3."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [tasks for tasks, nodes in runs for _ in range(int(nodes or 1))]


def _first_node(nodes: str) -> str:
    """Return "gpu03" of Slurm's "gpu[03-05,08],big1"."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]


def _set_missing(variables: dict[str, str]) -> None:
    os.environ.update({name: value for name, value in variables.items() if not os.getenv(name)})


def _address() -> str:
    return f"{os.getenv('MASTER_ADDR')}:{os.getenv('MASTER_PORT')}"


def _free_port() -> int:
    """Return a port for a script that serves a store itself. It is only bound, for a moment."""
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])
