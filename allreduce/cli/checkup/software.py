"""Checks what is installed, and which GPUs it can see. It opens no GPU, which MPS may yet need."""

import os
import platform
import sys
from importlib import metadata

from allreduce.backends.nccl_link import nccl_problem, nccl_version
from allreduce.cli.checkup.report import Report
from allreduce.devices import discovery
from allreduce.launcher.mpirun import find_library

_PACKAGES = ("allreduce", "numpy", "ml_dtypes", "mpi4py", "cuda-bindings", "torch")
_GET_MPI = "load your cluster's MPI, or: pip install 'allreduce[mpich]'"


def check_versions(report: Report) -> None:
    report.ok(f"Python {platform.python_version()} on {platform.platform()}")
    versions = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    report.ok(", ".join(f"{name} {found.version}" for name, found in versions.items() if found))
    with report.step("MPI", _GET_MPI):
        if mpi := sys.modules.get("mpi4py.MPI"):
            vendor, version = mpi.get_vendor()
            report.ok(f"MPI: {vendor} {'.'.join(map(str, version))}")
        elif found := find_library():
            report.ok(f"MPI: {found[0]} ({found[1]})")
        else:
            report.note(
                "no MPI library: the ranks must be in one process (LocalPipeline)", _GET_MPI
            )


def check_gpus(report: Report, required: bool) -> bool:
    """Return whether this process can use a GPU."""
    gpus = discovery.visible_gpus()
    if not gpus:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        cause = "" if hidden is None else f" with CUDA_VISIBLE_DEVICES={hidden!r}"
        remedy = "if there should be one, see that `nvidia-smi` works here, and shows it"
        (report.fail if required else report.note)(f"no GPU is visible{cause}", remedy)
        return False
    report.ok("\n".join(f"GPU {index}: {uuid}" for index, uuid in enumerate(gpus)))
    install = f"pip install 'allreduce[{discovery.cuda_extra()}]'"
    if missing := discovery.missing_gpu_package():
        report.fail(f"the GPUs cannot be used: {missing.partition(';')[0]}", install)
        return False
    with report.step("CUDA's libraries", f"remove any other build of CuPy, then: {install}"):
        report.ok(_cuda_versions())
        if nccl_problem(1):
            report.note("NCCL is not installed; between nodes, GPU arrays then go by MPI", install)
        else:
            report.ok(f"NCCL {nccl_version()}")
    return report.last_error is None


def _cuda_versions() -> str:
    import cupy
    from cuda.bindings import driver, nvrtc

    major, minor = divmod(driver.cuDriverGetVersion()[1] // 10, 100)
    compiler = ".".join(map(str, nvrtc.nvrtcVersion()[1:]))
    return f"driver for CUDA {major}.{minor}, NVRTC {compiler}, CuPy {cupy.__version__}"
