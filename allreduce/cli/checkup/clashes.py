"""Finds installed packages that overwrite each other's files, or are for different CUDAs."""

import re
from importlib import metadata

from allreduce.cli.checkup.report import Report
from allreduce.devices import discovery

# The builds of each library. Those of NCCL and of CuPy install the same files.
_BUILDS = {
    "NCCL": ("nvidia-nccl-cu11", "nvidia-nccl-cu12", "nvidia-nccl-cu13"),
    "CuPy": ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x"),
    "cuda-bindings": ("cuda-bindings",),
}


def check_clashes(report: Report) -> None:
    torch_major = discovery.torch_cuda_major()
    problems: list[str] = []
    unwanted: list[str] = []
    for library, names in _BUILDS.items():
        versions = {
            name: found.version for name in names for found in metadata.distributions(name=name)
        }
        listed = " and ".join(f"{name} {version}" for name, version in versions.items())
        majors = {_cuda_major(name, version) for name, version in versions.items()}
        if len(versions) > 1:
            problems.append(f"{listed} are builds of {library} that overwrite each other's files")
        elif torch_major and (others := majors - {torch_major, None}):
            problems.append(
                f"PyTorch is for CUDA {torch_major}, but {listed} for CUDA {others.pop()}"
            )
        else:
            continue
        unwanted += versions  # All of them, since removing one takes the shared files with it.
    if not problems:
        return
    if torch_major and torch_major not in discovery.CUDA_MAJORS:
        unwanted.append("torch")
    # With its extra, PyTorch gets back the very NCCL that it pins.
    extras = discovery.cuda_extra() + (",torch" if torch_major else "")
    remedy = f"pip uninstall -y {' '.join(unwanted)} && pip install 'allreduce[{extras}]'"
    report.fail("\n".join(problems), remedy)


def _cuda_major(name: str, version: str) -> int | None:
    """A CuPy from source or from conda does not tell."""
    number = re.search(r"\d+", version if name == "cuda-bindings" else name)
    return int(number[0]) if number else None
