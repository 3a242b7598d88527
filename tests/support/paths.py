"""The pairs of device and path that exist, as pytest parameters."""

import pytest

from support import pinned
from support.marks import slow_except
from support.ranks import can_run, kept_pipe

OURS = ("oneshot", "twoshot", "ring")
NO_NCCL = "NCCL cannot run here"


def on_devices(*paths, quick=None):
    """Run a test on each path of each device. If one is named `quick`, the others are `slow`."""
    cpu = [pytest.param("cpu", path) for path in paths if path != "nccl"]
    gpu = [pytest.param("gpu", path, marks=pytest.mark.gpu) for path in paths]
    rows = slow_except(cpu + gpu, quick) if quick else cpu + gpu
    return pytest.mark.parametrize(("device", "path"), rows)


def _pinned(*paths):
    return [
        pytest.param(kind, path, marks=() if kind.startswith("cpu") else pytest.mark.gpu)
        for kind in pinned.KINDS
        for path in paths
    ]


def on_pinned(*paths):
    return pytest.mark.parametrize(("device", "path"), _pinned(*paths))


# Ranks that share a GPU pull, and these do as those with their own would.
_PUSHING = [pytest.param("gpu-push", path, marks=pytest.mark.gpu) for path in OURS[:2]]
every_path_and_transport = pytest.mark.parametrize(
    ("device", "path"),
    [*on_devices("auto", *OURS, "nccl", "mpi").args[1], *_pinned(*OURS), *_PUSHING],
)
every_path_most_of_them_slow = pytest.mark.parametrize(
    ("device", "path"), slow_except(every_path_and_transport.args[1], "auto", "mpi")
)
every_path = on_devices("auto", *OURS, "nccl", "mpi")
our_paths = on_devices(*OURS)


def require_torch(device):
    torch = pytest.importorskip("torch")
    if device == "gpu" and not torch.backends.cuda.is_built():
        pytest.skip("this PyTorch has no CUDA")


def skip_without_nccl(job, path):
    if path == "nccl" and not all(job.run(_has_nccl)):
        pytest.skip(NO_NCCL)


def _has_nccl():
    return can_run(kept_pipe("gpu"), "nccl")


def run_on_path(job, function, device, path, *arguments):
    """Run `function(pipe, path, ...)` on the kept pipeline. All ranks must return the same."""
    results = job.run(_with_pipe, function, device, path, arguments)
    if results[0] == NO_NCCL:
        pytest.skip(NO_NCCL)
    assert all(result == results[0] for result in results), "the ranks got different bits"
    return results[0]


def _with_pipe(function, device, path, arguments):
    pipe = kept_pipe(device)
    return function(pipe, path, *arguments) if can_run(pipe, path) else NO_NCCL
