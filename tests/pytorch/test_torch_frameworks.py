"""Trainer, Accelerate and Lightning run unedited scripts, to the figures of Gloo and of NCCL."""

import json
import re
import sys
from importlib.util import find_spec

import pytest
from support.commands import ALLREDUCE, TORCHRUN, run
from support.job import TESTS
from support.paths import NO_NCCL, require_torch

from allreduce.backends.nccl_link import nccl_problem
from allreduce.devices import discovery
from allreduce.launcher.mps import mps_if_sharing

# What each script needs, and how many parameters its model has.
FRAMEWORKS = {
    "trainer": (["transformers", "accelerate"], 1977),
    "accelerate": (["accelerate"], 66),
    "lightning": (["lightning"], 66),
}
CHANNELS = 7  # Of every batch norm.
NCCL_ON_ONE_GPU = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_MAX_CTAS": "8"}


def train(command, folder, variables):
    """Return the outcome of a job, and the figures that its script wrote."""
    folder.mkdir()
    outcome = run(command, folder, ALLREDUCE_LOG="debug", HF_HUB_OFFLINE="1", **variables)
    assert (folder / "result.json").exists(), outcome.stderr
    return outcome, json.loads((folder / "result.json").read_text())


def train_with_baseline(script, folder, variables, shares_gpu):
    """Its exit code is not ours to check: now and then Gloo's threads abort a rank as it exits."""
    if not shares_gpu:
        return train([*TORCHRUN, script], folder, variables)
    command = [*TORCHRUN, "--no-python", "env", "LOCAL_RANK=0", sys.executable, script]
    with mps_if_sharing(2) as mps:
        return train(command, folder, variables | mps | NCCL_ON_ONE_GPU)


def calls_in(log, rank, device):
    """Return the calls that a rank's pipeline planned on this device."""
    return set(re.findall(rf"allreduce DEBUG: rank {rank}: (.+?) on the {device.upper()}", log))


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_unedited_script_trains_as_with_pytorchs_backend(tmp_path, framework, device):
    require_torch(device)
    packages, parameters = FRAMEWORKS[framework]
    if missing := [name for name in packages if not find_spec(name)]:
        pytest.skip(f"there is no {missing[0]}")
    shares_gpu = device == "gpu" and len(discovery.visible_gpus()) == 1
    if device == "gpu" and nccl_problem(2 if shares_gpu else 1):
        pytest.skip(NO_NCCL)
    script = TESTS / "pytorch" / "scripts" / f"with_{framework}.py"
    assert "allreduce" not in script.read_text()
    variables = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    if shares_gpu:
        variables["LOCAL_RANK"] = "0"  # Frameworks take it for the index of the GPU.

    baseline, expected = train_with_baseline(script, tmp_path / "baseline", variables, shares_gpu)
    command = [*ALLREDUCE, "run", "--torch", "-n", 2, script]
    outcome, figures = train(command, tmp_path / "ours", variables)
    assert outcome.returncode == 0, outcome.stderr

    backend = "gloo" if device == "cpu" else "nccl"
    assert not re.search("allreduce(:| DEBUG)", baseline.stderr)
    assert outcome.stderr.count(f"allreduce: serving torch.distributed in place of {backend}") == 1
    calls = {f"allreduce sum float32[{parameters}]"}
    if device == "gpu":  # SyncBatchNorm's, forward and backward.
        calls.add(f"allgather float32[{2 * CHANNELS + 1}] a rank")
        calls.add(f"allreduce sum float32[{2 * CHANNELS}]")
    for rank in range(2):
        assert calls <= calls_in(outcome.stderr, rank, device)

    assert (figures["backend"], figures["ranks"]) == (backend, 2)
    assert (len(figures["losses"]), len(figures["eval_losses"])) == (12, 3)
    assert figures["losses"][-1] < figures["losses"][0] / 2
    assert figures["accuracies"][-1] > 0.8
    # A sum of two has one order, so only a GPU's own kernels can make the runs differ.
    tolerance = {"abs": 0} if device == "cpu" else {"rel": 1e-3, "abs": 1e-4}
    assert figures["restored_loss"] == pytest.approx(figures["eval_losses"][-1], **tolerance)
    assert figures == {name: pytest.approx(each, **tolerance) for name, each in expected.items()}
