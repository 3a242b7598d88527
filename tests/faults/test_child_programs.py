"""Programs that a rank starts inherit the launcher's variables, but are no ranks of its job."""

import json
import shlex
import subprocess
import sys

import pytest
from support.commands import ALLREDUCE, run, run_script, write_script
from support.job import DEADLINE
from support.model_zoo import gguf_of
from support.ranks import world

from allreduce.bootstrap.world import environment_for_new_job
from allreduce.launcher.mpirun import find_launcher
from allreduce.testing import run_on_ranks

BENCH = [*ALLREDUCE, "bench", "--device", "cpu", "-b", "1K", "-e", "1K", "--json"]
SUM = """
import allreduce, numpy
with allreduce.Pipeline(device="cpu") as pipe:
    total = pipe.allreduce(numpy.ones(1))
    if pipe.rank == 0:
        print(total)
"""


def generate(*flags):
    model = str(gguf_of("llama"))
    return [*ALLREDUCE, "generate", "--device=cpu", "--max-tokens=2", "--raw", *flags, model, "AB"]


def from_first_rank(job, command, folder, **keywords):
    def start():
        if world().rank == 0:
            return subprocess.run(
                command, cwd=folder, capture_output=True, text=True, timeout=DEADLINE, **keywords
            )
        return None

    outcome = job(2).run(start)[0]
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    return outcome


def under_launcher(command, folder):
    launcher = find_launcher()
    return run([*launcher.command(2), *command], folder, **launcher.environment())


def ranks_of(outcome):
    results = json.loads(outcome.stdout)
    assert [row["wrong"] for row in results["rows"]] == [0]
    return results["ranks"]


@pytest.mark.parametrize("closes_descriptors", [True, False])
def test_generate_has_one_rank(job, tmp_path, closes_descriptors):
    through_a_shell = ["sh", "-c", f"{shlex.join(generate())} && true"]
    outcome = from_first_rank(job, through_a_shell, tmp_path, close_fds=closes_descriptors)
    assert "on 1 CPU rank\n" in outcome.stderr


def test_one_rank_by_name_starts_no_mpi_under_any_variables(tmp_path):
    (tmp_path / "mpi4py.py").write_text("import os; os.abort()")
    variables = dict.fromkeys(["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE"], "4")
    outcome = run(generate("-n", "1"), tmp_path, **variables)
    assert outcome.returncode == 0, outcome.stderr
    assert "on 1 CPU rank\n" in outcome.stderr


@pytest.mark.parametrize("flags", [["-n", "1"], ["-n", "3", "--local"]], ids=" ".join)
def test_bench_has_ranks_of_its_own(job, tmp_path, flags):
    assert ranks_of(from_first_rank(job, [*BENCH, *flags], tmp_path)) == int(flags[1])


@pytest.mark.slow
def test_doctor_has_ranks_of_its_own(job, tmp_path):
    outcome = from_first_rank(job, [*ALLREDUCE, "doctor", "--device", "cpu", "-n", "2"], tmp_path)
    assert "mpi: sum verified" in outcome.stdout


def test_run_starts_a_job_smaller_than_the_ranks(job, tmp_path):
    command = [*ALLREDUCE, "run", "-n", "1", "--no-mps", write_script(tmp_path, SUM)]
    assert from_first_rank(job, command, tmp_path).stdout == "[1.]\n"


def test_a_rank_starts_a_test_job(job):
    def start():
        return world().rank or run_on_ranks(lambda pipe: pipe.size, 1, device="cpu")

    assert job(2).run(start) == [[1], 1]


def test_a_pipeline_is_a_world_of_one_and_says_so(job, tmp_path):
    outcome = from_first_rank(job, [sys.executable, "-c", SUM], tmp_path)
    assert outcome.stdout == "[1.]\n"
    assert "world of one" in outcome.stderr


@pytest.mark.slow
def test_a_rank_of_torchrun_starts_bench(tmp_path, with_torch):
    script = f"""
        import os, subprocess, torch
        if os.environ["RANK"] == "0":
            subprocess.run({[*BENCH, "-n", "2"]}, check=True)
    """
    # As torchrun starts a rank, which spares the import of its agent.
    variables = {"RANK": "0", "WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "none"}
    outcome = run([sys.executable, write_script(tmp_path, script)], tmp_path, **variables)
    assert outcome.returncode == 0, outcome.stderr
    assert ranks_of(outcome) == 2


def test_a_wrapper_leaves_its_rank_to_the_command(tmp_path):
    outcome = under_launcher(["sh", "-c", f"{shlex.join(BENCH)} && true"], tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    assert ranks_of(outcome) == 2


@pytest.mark.slow
def test_a_wrapper_that_has_loaded_mpi_but_not_started_it_is_no_rank(tmp_path):
    script = """
        import mpi4py, subprocess, sys
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        subprocess.run([sys.executable, "-c", sys.argv[1]], close_fds=False, check=True)
    """
    outcome = run_script(tmp_path, 2, script, SUM)
    assert outcome.stdout == "[2.]\n", outcome.stderr


def test_a_wrapper_that_closes_the_launchers_socket_sums_nothing(tmp_path):
    if find_launcher().is_open_mpi:
        pytest.skip("Open MPI's ranks inherit no socket")
    script = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"
    outcome = run_script(tmp_path, 2, script, SUM)
    assert outcome.stdout == ""
    assert "(PMI_FD), through which MPI joins them" in outcome.stderr


def test_new_ranks_keep_the_users_settings(monkeypatch):
    settings = {"OMPI_MCA_btl": "self,sm", "PMIX_MCA_gds": "hash", "MASTER_PORT": "1234"}
    for name, value in {**settings, "PMIX_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert environment_for_new_job().items() >= settings.items()
    monkeypatch.setenv("RANK", "1")
    assert not {"PMIX_RANK", "RANK", "MASTER_PORT"} & environment_for_new_job().keys()
