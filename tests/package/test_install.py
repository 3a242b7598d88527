"""What the extras resolve to, the clashes that `doctor` names, and conda-forge's Python."""

import json
import os
import re
import site
import sys
from pathlib import Path

import pytest
from support.commands import run, write_script
from support.job import TESTS

import allreduce
from allreduce.cli import main
from allreduce.devices import discovery
from allreduce.diagnostics.doctor.findings import Findings
from allreduce.diagnostics.doctor.installation import check_clashes
from allreduce.launcher.mpirun import find_library


def resolve_with_uv(requirement, folder):
    """It reads only each wheel's metadata."""
    (folder / "wanted.in").write_text(requirement)
    command = [sys.executable, "-m", "uv", "pip", "compile", "--no-cache", "wanted.in"]
    return run([*command, "--python-platform=x86_64-manylinux_2_28"], folder)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    pytest.importorskip("uv")
    if resolve_with_uv("cloudpickle", tmp_path_factory.mktemp("index")).returncode:
        pytest.skip("no package index can be reached")


def assert_has_one_cuda(versions, major):
    assert "torch" in versions
    assert [name for name in versions if "nccl" in name] == [f"nvidia-nccl-cu{major}"]
    assert [name for name in versions if "cupy" in name] == [f"cupy-cuda{major}x"]
    libraries = r"cuda-bindings|nvidia-(cublas|cuda-nvrtc|cuda-runtime)(-cu\d+)?"
    found = [version for name, version in versions.items() if re.fullmatch(libraries, name)]
    assert [version.partition(".")[0] for version in found] == [str(major)] * 4, versions


@pytest.mark.slow
@pytest.mark.parametrize("major", [12, 13])
def test_uv_takes_one_cuda_and_one_nccl(index, tmp_path, major):
    outcome = resolve_with_uv(f"allreduce[cuda{major},torch] @ {TESTS.parent.as_uri()}", tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    assert_has_one_cuda(dict(re.findall(r"^(\S+)==(\S+)", outcome.stdout, re.MULTILINE)), major)


@pytest.mark.huge
@pytest.mark.parametrize("major", [12, 13])
def test_pip_takes_one_cuda_and_one_nccl(index, tmp_path, major):
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed"]
    command += ["--use-feature=fast-deps", "--no-build-isolation", "--report=report.json"]
    outcome = run([*command, f"{TESTS.parent}[cuda{major},torch]"], tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    chosen = json.loads((tmp_path / "report.json").read_bytes())["install"]
    versions = {each["metadata"]["name"]: each["metadata"]["version"] for each in chosen}
    assert_has_one_cuda(versions, major)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out packages as pip does, less their code."""

    def lay_out(torch_cuda, packages):
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch/__init__.py").write_text("raise SystemExit('too slow to import')")
        (tmp_path / "torch/version.py").write_text(f"cuda = {torch_cuda!r}")
        for name, version in (package.split("==") for package in packages.split()):
            (folder := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.delitem(sys.modules, "torch", raising=False)
        monkeypatch.setattr(discovery, "_driver", lambda: None)

    return lay_out


def clashes_in(folder, monkeypatch):
    report = Findings(1)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(folder), str(Path(os.__file__).parent)])
        check_clashes(report)
    return report.failures


@pytest.mark.parametrize(
    ("torch_cuda", "packages", "cause", "removed", "extras"),
    [
        (
            "12.8",
            "nvidia-nccl-cu12==2.27.5 nvidia-nccl-cu13==2.32.7 cupy-cuda13x==14.2.0",
            "nvidia-nccl-cu12 2.27.5 and nvidia-nccl-cu13 2.32.7 are builds of NCCL",
            "nvidia-nccl-cu12 nvidia-nccl-cu13 cupy-cuda13x",
            "cuda12,torch",
        ),
        (None, "cupy==14.0 cupy-cuda12x==14.3", "builds of CuPy", "cupy cupy-cuda12x", "cuda13"),
        ("13.0", "cupy-cuda12x==14.3", "14.3 for CUDA 12", "cupy-cuda12x", "cuda13,torch"),
        ("12.8", "cuda-bindings==13.5", "13.5 for CUDA 13", "cuda-bindings", "cuda12,torch"),
        ("11.8", "cupy-cuda13x==14.2", "is for CUDA 11", "cupy-cuda13x torch", "cuda13,torch"),
    ],
)
def test_a_clash_is_named_with_its_remedy(
    install, tmp_path, monkeypatch, torch_cuda, packages, cause, removed, extras
):
    install(torch_cuda, packages)
    ((problem, remedy),) = clashes_in(tmp_path, monkeypatch).items()
    assert cause in problem
    assert remedy == f"pip uninstall -y {removed} && pip install 'allreduce[{extras}]'"


@pytest.mark.parametrize("torch_cuda", [None, "12.6"])
def test_one_cuda_is_no_clash(install, tmp_path, monkeypatch, torch_cuda):
    install(torch_cuda, "nvidia-nccl-cu12==2.27.5 cupy==14.0 cuda-bindings==12.9.4")
    assert not clashes_in(tmp_path, monkeypatch)


def test_doctor_fails_on_a_clash(install, tmp_path, monkeypatch, capsys):
    install(None, "nvidia-nccl-cu12==2.27.5 nvidia-nccl-cu13==2.32.7")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["doctor", "--local", "-n", "1"]) == 1
    assert "-> pip uninstall -y nvidia-nccl-cu12 nvidia-nccl-cu13" in capsys.readouterr().out


SUMS = """
    import os, sys
    import numpy as np
    import allreduce, allreduce.testing

    def total(pipe):
        assert os.path.isdir(f"{sys.prefix}/conda-meta")
        shared = pipe.empty(2, "float32")
        shared[:] = pipe.rank + 1
        return pipe.allreduce(shared).tolist()

    print(allreduce.testing.run_on_ranks(total, 2, device="cpu", transport="shared"))
    with allreduce.LocalPipeline(["cpu"] * 2) as pipe:
        print([each.tolist() for each in pipe.allreduce([np.ones(1), np.full(1, 4.0)])])
"""


def test_conda_forges_python(tmp_path):
    if not (python := os.getenv("TEST_CONDA_PYTHON")):
        pytest.skip("TEST_CONDA_PYTHON names no Python from conda-forge")
    path = os.pathsep.join([str(Path(allreduce.__file__).parents[1]), *site.getsitepackages()])
    borrowed = {"PYTHONPATH": path, "MPI4PY_LIBMPI": find_library()[1]}
    outcome = run([python, write_script(tmp_path, SUMS)], tmp_path, **borrowed)
    assert outcome.stdout == "[[3.0, 3.0], [3.0, 3.0]]\n[[5.0], [5.0]]\n", outcome.stderr
    bench = ["-m", "allreduce", "bench", "-n", 2, "--device=cpu", "-b", "1K", "-e", "1M", "-f", 32]
    outcome = run([python, *bench], tmp_path, **borrowed)
    assert outcome.stdout.endswith("# wrong elements: 0 OK\n"), outcome.stderr
