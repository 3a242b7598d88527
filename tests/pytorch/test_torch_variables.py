"""Which of torchrun's variables a rank gets from those of `mpirun` and `srun`."""

import os
from unittest import mock

import pytest

from allreduce.bootstrap import torch_variables

ONE_NODE = (
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 "
    "OMPI_COMM_WORLD_LOCAL_RANK=3 OMPI_COMM_WORLD_LOCAL_SIZE=4"
)
TWO_NODES = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
SRUN = (
    "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_NUM_NODES=3 "
    "SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_STEP_NODELIST=gpu[03,08-09] SLURM_JOB_ID=123456"
)
OF_SRUN = "RANK=9 WORLD_SIZE=11 LOCAL_RANK=1 LOCAL_WORLD_SIZE=3 GROUP_RANK=2 GROUP_WORLD_SIZE=3"
OF_TWO_NODES = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_PORT=29500"


def parse(text):
    return dict(word.split("=") for word in text.split())


def added_to(text):
    with mock.patch.dict(os.environ, given := parse(text), clear=True):
        torch_variables.fill_in()
        return {name: value for name, value in os.environ.items() - given.items() if name[0] != "_"}


@pytest.mark.parametrize(
    ("given", "added"),
    [
        (
            ONE_NODE,
            "RANK=3 WORLD_SIZE=4 LOCAL_RANK=3 LOCAL_WORLD_SIZE=4 GROUP_RANK=0 GROUP_WORLD_SIZE=1 "
            "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500",
        ),
        (TWO_NODES, OF_TWO_NODES),
        (f"{TWO_NODES} {SRUN}", OF_TWO_NODES),
        (SRUN, f"{OF_SRUN} MASTER_ADDR=gpu03 MASTER_PORT=23456"),
        (f"{SRUN} PMI_RANK=9 PMI_SIZE=11 MASTER_ADDR=head MASTER_PORT=7", OF_SRUN),
        (f"{SRUN} TORCHELASTIC_RUN_ID=none", ""),
        ("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4", ""),
        ("", ""),
    ],
    ids=[
        "mpirun",
        "mpirun on two nodes",
        "mpirun in Slurm",
        "srun",
        "srun with an address",
        "torchrun under srun",
        "a batch script",
        "no launcher",
    ],
)
def test_what_is_missing_is_added(given, added):
    assert added_to(given) == parse(added)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("a1,b[1-2]", "a1"), ("r[1-2]n[007,9]-ib,c", "r1n007-ib"), ("n[10-12]", "n10")],
)
def test_sruns_address_is_its_first_node(nodes, first):
    assert added_to(f"{SRUN} SLURM_STEP_NODELIST={nodes}")["MASTER_ADDR"] == first


@pytest.mark.parametrize("has_terminal", [True, False], ids=["the shell", "its srun"])
def test_of_an_interactive_shells_programs_only_sruns_are_ranks(has_terminal):
    with mock.patch("os.isatty", return_value=has_terminal):
        assert added_to(f"{SRUN} SLURM_PTY_PORT=4000") == ({} if has_terminal else added_to(SRUN))


def test_the_steps_of_a_job_have_different_ports():
    ports = {added_to(f"{SRUN} SLURM_STEP_ID={step}")["MASTER_PORT"] for step in range(100)}
    assert len(ports) == 100


@pytest.mark.parametrize(
    ("change", "rank", "size", "expected"),
    [
        ("", "3", "4", True),
        ("", "3", "8", False),
        ("", "0", "4", False),
        ("MASTER_PORT=12355", "3", "4", False),
        ("TORCHELASTIC_RUN_ID=none", "3", "4", False),
    ],
)
def test_only_mpiruns_own_ranks_meet_through_mpi(change, rank, size, expected):
    with mock.patch.dict(os.environ, parse(ONE_NODE), clear=True):
        torch_variables.fill_in()
        os.environ.update(parse(change))
        assert torch_variables.can_meet_through_mpi(rank, size) == expected
