"""`allreduce doctor`, on this machine and on broken ones."""

import dataclasses
import os
import re
import sys

import pytest
from support.commands import ALLREDUCE, run

from allreduce import LocalPipeline, SetupError
from allreduce.bench import ranks
from allreduce.bootstrap.topology import Member, Topology
from allreduce.cli import main
from allreduce.devices import discovery
from allreduce.diagnostics.doctor import installation, pipelines
from allreduce.diagnostics.doctor.findings import Findings
from allreduce.diagnostics.doctor.pipelines import PipelineChecks, link_matrix
from allreduce.transport.table import OpenTransports
from allreduce.transport.workspace import Workspace

OURS = ("oneshot", "twoshot", "ring")


def doctor(capsys, code, *arguments):
    assert main(["doctor", *(arguments or ("--local", "--device", "cpu"))]) == code
    output = capsys.readouterr().out
    assert all("-> " in failure for failure in re.findall(r"  FAIL .*(?:\n {8}.*)*", output))
    assert output.endswith("FAILED.\n") == bool(code)
    return output


@pytest.fixture(autouse=True)
def quick_mpi_question(monkeypatch):
    monkeypatch.setattr(installation, "find_library", lambda: ("MPICH", "libmpi.so"))


@pytest.mark.parametrize(
    ("device", "how"),
    [("cpu", []), *(pytest.param("gpu", how, marks=pytest.mark.gpu) for how in ([], ["--local"]))],
)
def test_a_sound_machine(tmp_path, request, device, how):
    if device == "gpu":
        request.getfixturevalue("warm_kernels")
    outcome = run([*ALLREDUCE, "doctor", "-n", 2, "--device", device, *how], tmp_path)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    for transport in ("shared", "pinned") if device == "gpu" else ("shared",):
        assert all(f"{transport}, {path}: sum verified" in outcome.stdout for path in OURS)
    for once in ("Python", "links", "mpi: sum verified", "nccl: ", "No check failed."):
        assert outcome.stdout.count(once) == 1
    assert ("NUMA node" in outcome.stdout) == (device == "gpu")


def test_no_gpu_and_no_mpi_are_no_failure(capsys, monkeypatch):
    monkeypatch.setattr(discovery, "visible_gpus", list)
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    for module in (ranks, installation):
        monkeypatch.setattr(module, "find_library", lambda: None)
    output = doctor(capsys, 0, "-n", "3")
    for told in ("no GPU is visible", "allreduce[mpich]", "shared, ring: sum verified"):
        assert told in output
    assert "FAIL  no GPU" in doctor(capsys, 1, "--device", "gpu")


@pytest.mark.parametrize("missing", ["CuPy is not installed; install it", None])
def test_a_gpu_without_a_working_cupy(capsys, monkeypatch, missing):
    monkeypatch.setattr(discovery, "visible_gpus", lambda: ["GPU-0"])
    monkeypatch.setattr(discovery, "missing_gpu_package", lambda: missing)
    monkeypatch.setitem(sys.modules, "cupy", None)
    output = doctor(capsys, 1, "--local")
    assert "pip install 'allreduce[cuda1" in output
    assert "shared, ring: sum verified" in output


def test_each_bad_variable_is_named_and_the_checks_go_on(capsys, monkeypatch):
    variables = {"PATH": "ring", "REPRODUCIBLE": "1", "TIMEOUT": "soon", "TRANSPORT": "peer"}
    for name, value in {**variables, "PAHT": "ring"}.items():
        monkeypatch.setenv(f"ALLREDUCE_{name}", value)
    output = doctor(capsys, 1)
    for told in (
        "FAIL  ALLREDUCE_REPRODUCIBLE=1",
        "FAIL  ALLREDUCE_TIMEOUT=soon",
        "transport 'peer' needs a GPU",
        "ALLREDUCE_PAHT means nothing",
        "mpi: sum verified",
    ):
        assert told in output
    assert os.environ["ALLREDUCE_TIMEOUT"] == "soon"


def test_a_damaged_tuning_file_is_told_once(capsys, caplog, monkeypatch, tmp_path):
    (tmp_path / "tuning.json").write_text("{")
    monkeypatch.setenv("ALLREDUCE_TUNING_FILE", str(tmp_path / "tuning.json"))
    assert "is damaged" in doctor(capsys, 0)
    assert not caplog.records


def test_a_failed_proof(capsys, monkeypatch):
    monkeypatch.setattr(Workspace, "_write_probes", lambda *arguments: None)
    assert "did not arrive" in doctor(capsys, 1)


@pytest.mark.gpu
def test_a_failed_proof_of_the_peer_transport(capsys, monkeypatch, warm_kernels):
    right = OpenTransports._open

    def wrong(transports, transport, *arguments):
        if transport.name == "peer":
            raise SetupError("writes did not arrive")
        right(transports, transport, *arguments)

    monkeypatch.setattr(OpenTransports, "_open", wrong)
    monkeypatch.setattr(pipelines.BenchContext, "connect_nccl", lambda context: "not tried here")
    output = doctor(capsys, 1, "--local", "-n", "2")
    if "have no peer access" not in output:
        assert "ALLREDUCE_TRANSPORT=pinned" in output
    assert "pinned, ring: sum verified" in output


def test_a_wrong_sum_and_a_crash_are_reported(capsys, monkeypatch):
    right = LocalPipeline.allreduce

    def wrong(pipe, arrays, op="sum", *, wire=None, path=None):
        if path == "ring":
            raise OSError("gone")
        return path == "twoshot" or right(pipe, arrays, op, path=path)

    monkeypatch.setattr(LocalPipeline, "allreduce", wrong)
    output = doctor(capsys, 1)
    for told in ("oneshot: sum verified", "FAIL  shared, twoshot", "OSError: gone", "mpi: sum"):
        assert told in output


def test_what_the_hardware_rules_out_is_a_note(capsys, monkeypatch):
    members = (Member("node", "a", unreachable=("b",)), Member("node", "a"), Member("node", "b"))
    topology = Topology(members, nccl_problem="ranks share a GPU, which needs NCCL 2.30")
    tried = []
    monkeypatch.setattr(
        PipelineChecks, "_describe", lambda self, context: setattr(self, "_topology", topology)
    )
    monkeypatch.setattr(PipelineChecks, "_verify", lambda self, name, *rest: tried.append(name))
    output = doctor(capsys, 0)
    assert tried == ["pinned", "shared", "mpi"]
    assert "note  peer: the GPUs of ranks 0, 2 have no peer access" in output
    assert "pip install --upgrade nvidia-nccl-cu1" in output
    apart = dataclasses.replace(topology, members=(*members, Member("other", "c")))
    assert link_matrix(apart).splitlines()[1].split() == ["0", "-", "same", "host", "network"]


def test_a_stuck_check_ends_the_process(capsys, monkeypatch):
    read, write = os.pipe()
    monkeypatch.setattr(os, "_exit", lambda code: os.write(write, bytes([code])))
    with Findings(0.01).checking("the driver", "restart it"):
        assert os.read(read, 1) == b"\1"
    os.close(read)
    os.close(write)
    assert "FAIL  the driver: stuck" in capsys.readouterr().out


def test_a_job_that_never_starts_is_ended(tmp_path):
    code = (
        "from allreduce.launcher import job; "
        "job.run_job(1, ['-c', 'import time; time.sleep(600)'], mps=False, seconds=0.2)"
    )
    assert "did not end within 0.2 s" in run([sys.executable, "-c", code], tmp_path).stderr


def test_bad_flags_are_usage_errors(capsys, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    assert main(["doctor", "--local"]) == 2
    assert "--local is one process" in capsys.readouterr().err
