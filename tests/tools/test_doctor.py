"""`allreduce doctor`, on this machine and on broken ones."""

import dataclasses
import getpass
import json
import os
import re
import socket
import sys
from pathlib import Path

import pytest
from support.commands import ALLREDUCE, run, write_script
from support.job import TESTS

from allreduce import LocalPipeline, SetupError
from allreduce.bench import ranks
from allreduce.bootstrap.processes import boot_id
from allreduce.bootstrap.topology import Member, Topology
from allreduce.cli import main
from allreduce.devices import discovery
from allreduce.diagnostics.doctor import installation, pipelines, timings
from allreduce.diagnostics.doctor.findings import Findings
from allreduce.diagnostics.doctor.pipelines import PipelineChecks, link_matrix
from allreduce.diagnostics.doctor.report import anonymous, describe_topology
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


def test_every_variable_of_the_manual_is_known():
    manual = (TESTS.parent / "docs/api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"ALLREDUCE_[A-Z_]+", manual)) == set(installation._KNOWN)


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


def test_a_stuck_check_ends_the_process(capsys, monkeypatch, tmp_path):
    read, write = os.pipe()
    monkeypatch.setattr(os, "_exit", lambda code: os.write(write, bytes([code])))
    with Findings(0.01, tmp_path / "report").checking("the driver", "restart it"):
        assert os.read(read, 1) == b"\1"
    os.close(read)
    os.close(write)
    assert "FAIL  the driver: stuck" in capsys.readouterr().out
    assert "the driver: stuck" in (tmp_path / "report").read_text()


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
    assert main(["doctor", "--report", os.devnull]) == 2
    assert "needs a plain file" in capsys.readouterr().err


# The report

UUID = "GPU-5f3c1a2e-77b0-4c1d-9e2f-0123456789ab"
SHORT_DOCTOR = (
    "import sys; from allreduce.cli import main; from allreduce.diagnostics.doctor import timings; "
    "timings.SIZES[1:] = []; sys.exit(main(sys.argv[1:]))"
)


def read_report(file, *secrets):
    text = file.read_text()
    for secret in (*secrets, str(file.parent), socket.gethostname(), getpass.getuser()):
        assert not re.search(rf"(?<!\w){re.escape(secret)}(?!\w)", text), text
    report = json.loads(text)
    assert (report["format"], report["version"]) == ("allreduce-doctor", 1)
    return report


def test_a_report_of_two_nodes(tmp_path, device):
    script = write_script(tmp_path, SHORT_DOCTOR)
    job = [*ALLREDUCE, "run", "-n", 3, "--nodes", 2, *["--no-mps"] * (device == "cpu"), script]
    file = tmp_path / "report.json"
    outcome = run([*job, "doctor", "--device", device, "--report", file], tmp_path)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    report = read_report(file, "node0", "node1", boot_id())
    assert [rank["node"] for rank in report["topology"]["ranks"]] == [0, 0, 1]
    assert report["topology"]["links"][2] == "network network -"
    assert {"Python", "allreduce", "MPI"} <= report["versions"].keys()
    assert {"hierarchical", "mpi"} <= set(report["verified"])
    assert not report["failures"]
    library = "nccl" if device == "gpu" else "mpi"
    if report["baseline"] or device == "cpu":  # An old NCCL cannot share a GPU.
        assert {"hierarchical", library, "auto", "baseline"} == report["timings"][0]["times"].keys()


def test_a_report_has_the_findings_of_the_command_and_of_its_ranks(capsys, monkeypatch, tmp_path):
    def job_that_crashes_at_last(flags, ranks, **settings):
        assert main(["doctor", "--local", "--device", "cpu", "--report", str(file)]) == 0
        return 9

    file = tmp_path / "report.json"
    monkeypatch.setattr(timings, "SIZES", [1024])
    monkeypatch.setattr("allreduce.cli.doctor.start_job", job_that_crashes_at_last)
    monkeypatch.setenv("ALLREDUCE_TIMEOUT", "soon")
    doctor(capsys, 1, "-n", "2", "--device", "cpu", "--report", str(file))
    report = read_report(file)
    assert [text.split()[0] for text in report["failures"]] == ["ALLREDUCE_TIMEOUT=soon:", "the"]
    assert "shared, ring" in report["verified"]
    assert [row["times"].keys() for row in report["timings"]] == [{*OURS, "mpi"}] * 2


@pytest.mark.parametrize("folder", ["{}/plans", "plans/of bob"])
def test_a_report_names_nobody_in_its_errors_or_variables(capsys, monkeypatch, tmp_path, folder):
    def fail(*arguments):
        raise OSError(f"{getpass.getuser()} lost {UUID} of {socket.gethostname()} in west wing")

    monkeypatch.setattr(Workspace, "_write_probes", fail)
    monkeypatch.chdir(tmp_path)
    damaged = Path(folder.format(tmp_path), "tuning.json")
    damaged.parent.mkdir(parents=True)
    damaged.write_text("{")
    variables = {"TUNING_FILE": damaged, "NODE_NAME": "west wing", "TIMEOUT": 9}
    for name, value in variables.items():
        monkeypatch.setenv(f"ALLREDUCE_{name}", str(value))
    monkeypatch.setenv("NCCL_COMM_ID", "headnode:29500")
    file = tmp_path / "report.json"
    assert UUID in doctor(capsys, 1, "--local", "--device", "cpu", "--report", str(file))
    report = read_report(file, UUID, "west wing", "headnode", "plans", "bob")
    assert "<name> lost <uuid> of <name> in <name>" in report["failures"][0]
    assert any("the tuning file <path> is damaged" in note for note in report["notes"])
    assert report["variables"]["ALLREDUCE_TIMEOUT"] == "9"


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("rank 1: no memory (on far-away)", "rank 1: no memory (on <host>)"),
        ("rank 1: process 77 on n1 of far", "rank 1: process 77 on <host>"),
        ("ranks 0-20: on far", "ranks 0-20: on <host>"),
        ("the store at far:29500, or far.lab.example", "the store at <host>:29500, or <host>"),
        ("ssh bob@far failed", "ssh <host> failed"),
        (
            "connect to [192.0.2.7]:80, [2001:db8::7]:80",
            "connect to [<address>]:80, [<address>]:80",
        ),
        ("0000:3b:00.0 has 02:42:ac:11:00:02", "<address> has <address>"),
        ("open '/home/bob/x': no ~bob/y or /u/Ada L/z.", "open '<path>': no <path> or <path>."),
        ("DGX7 and ada_dgx7, not adapter 3", "<name> and <name>_<name>, not adapter 3"),
        (f"CUDA_VISIBLE_DEVICES='{UUID},GPU-5f3c'", "CUDA_VISIBLE_DEVICES='<uuid>,<uuid>'"),
        ("NCCL 2.28.9 is on GPU 0: 5 GB/s", "NCCL 2.28.9 is on GPU 0: 5 GB/s"),
    ],
)
def test_what_a_text_loses(text, told):
    assert anonymous(text, ["dgx7.lab.example", "ada", "/u/Ada L", "3", ""]) == told


def test_a_topology_is_told_by_numbers():
    members = [Member(f"boot/{i // 2}", f"GPU-{i}", pci_path=(f"0000:{i % 2}",)) for i in range(4)]
    told = describe_topology(Topology(tuple(members)), "", ["H100"] * 4)
    assert told["ranks"][3] == {
        "node": 1,
        "gpu": 3,
        "device": "H100",
        "socket": None,
        "bridges": [1],
    }
    assert told["links"][0] == "- pcie network network"
