"""Checks the installed packages, the visible GPUs, the variables and the tuning file.

It opens no GPU, which MPS may yet need.
"""

import contextlib
import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata

from allreduce.backends.nccl_link import nccl_problem, nccl_version
from allreduce.comm import tuning
from allreduce.comm.options import make_options
from allreduce.comm.tuning import DamagedFileError, TuningFileError
from allreduce.devices import discovery
from allreduce.diagnostics.doctor.findings import Findings
from allreduce.launcher.mpirun import find_library

_PACKAGES = ("allreduce", "numpy", "ml_dtypes", "mpi4py", "cuda-bindings", "torch")
_GET_MPI = "load your cluster's MPI, or: pip install 'allreduce[mpich]'"

# The builds of each library. Those of NCCL and of CuPy install the same files.
_BUILDS = {
    "NCCL": ("nvidia-nccl-cu11", "nvidia-nccl-cu12", "nvidia-nccl-cu13"),
    "CuPy": ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x"),
    "cuda-bindings": ("cuda-bindings",),
}

_PREFIX = "ALLREDUCE_"
_NAMES = (
    "PATH",
    "TRANSPORT",
    "TIMEOUT",
    "REPRODUCIBLE",
    "MAX_BLOCKS",
    "LOG",
    "TRACE",
    "CACHE_DIR",
    "NODE_NAME",
    "CALIBRATE",
    "COPY_ENGINES",
    "PULL",
    "TORCH",
)
_KNOWN = (*(_PREFIX + name for name in _NAMES), tuning.VARIABLE)
_NO_FILE = f"{os.devnull}/none"


def check_versions(findings: Findings) -> None:
    findings.ok(f"Python {platform.python_version()} on {platform.platform()}")
    # A kernel's full release may name whoever built it.
    linux = re.split(r"[^\d.]", platform.release())[0]
    findings.report.versions |= {
        "Python": platform.python_version(),
        "Linux": f"{linux} on {platform.machine()}",
    }
    packages = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    _show_versions(findings, {name: found.version for name, found in packages.items() if found})
    with findings.checking("MPI", _GET_MPI):
        if mpi := sys.modules.get("mpi4py.MPI"):
            vendor, version = mpi.get_vendor()
            _show_versions(findings, {"MPI": f"{vendor} {'.'.join(map(str, version))}"})
        elif found := find_library():
            findings.ok(f"MPI {found[0]} ({found[1]})")
            findings.report.versions["MPI"] = found[0]
        else:
            findings.note(
                "no MPI library: the ranks must be in one process (LocalPipeline)", _GET_MPI
            )


def check_gpus(findings: Findings, required: bool) -> bool:
    """Return whether this process can use a GPU."""
    gpus = discovery.visible_gpus()
    if not gpus:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        cause = "" if hidden is None else f" with CUDA_VISIBLE_DEVICES={hidden!r}"
        remedy = "if there should be one, see that `nvidia-smi` works here, and shows it"
        (findings.fail if required else findings.note)(f"no GPU is visible{cause}", remedy)
        return False
    findings.ok("\n".join(f"GPU {index}: {uuid}" for index, uuid in enumerate(gpus)))
    install = f"pip install 'allreduce[{discovery.cuda_extra()}]'"
    if missing := discovery.missing_gpu_package():
        findings.fail(f"the GPUs cannot be used: {missing.partition(';')[0]}", install)
        return False
    with findings.checking("CUDA's libraries", f"remove any other build of CuPy, then: {install}"):
        _show_versions(findings, _cuda_versions())
        if nccl_problem(1):
            findings.note(
                "NCCL is not installed; between nodes, GPU arrays then go by MPI", install
            )
        else:
            _show_versions(findings, {"NCCL": nccl_version()})
    return findings.last_error is None


def _show_versions(findings: Findings, versions: dict[str, str]) -> None:
    findings.ok(", ".join(f"{name} {version}" for name, version in versions.items()))
    findings.report.versions |= versions


def _cuda_versions() -> dict[str, str]:
    import cupy
    from cuda.bindings import driver, nvrtc

    major, minor = divmod(driver.cuDriverGetVersion()[1] // 10, 100)
    compiler = ".".join(map(str, nvrtc.nvrtcVersion()[1:]))
    return {"driver for CUDA": f"{major}.{minor}", "NVRTC": compiler, "CuPy": cupy.__version__}


def check_clashes(findings: Findings) -> None:
    """Find packages that overwrite each other's files, or are for different CUDAs."""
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
    findings.fail("\n".join(problems), remedy)


def _cuda_major(name: str, version: str) -> int | None:
    """Return the CUDA that a package is for. A CuPy from source or from conda does not tell."""
    number = re.search(r"\d+", version if name == "cuda-bindings" else name)
    return int(number[0]) if number else None


@contextlib.contextmanager
def sound_settings(findings: Findings) -> Iterator[None]:
    """Check the settings. Inside, the bad ones are left out, so that they spoil no other check."""
    sound: dict[str, str] = {}
    for name, value in _our_variables().items():
        if problem := _problem_with(sound | {name: value}):
            findings.fail(f"{name}={value}: {problem}", f"change or unset {name}")
            continue
        sound[name] = value
        if name.upper() in _KNOWN:
            findings.ok(f"{name}={value}")
        else:
            findings.note(f"{name} means nothing to this release", f"use {', '.join(_KNOWN)}")
    if not _check_tuning_file(findings):
        sound[tuning.VARIABLE] = _NO_FILE
    with _only(sound):
        yield


def _check_tuning_file(findings: Findings) -> bool:
    try:
        path = tuning.tuning_path()
        count = len(tuning.read_entries(path))
        findings.ok(f"tuning file {path}: {count} {'entry' if count == 1 else 'entries'}")
    except DamagedFileError as error:
        findings.note(f"{error}; it is ignored", "run `allreduce tune`, which keeps a copy of it")
    except TuningFileError as error:
        findings.note(f"{error}; it is ignored", f"move it away, or set {tuning.VARIABLE}")
    else:
        return True
    return False


def _problem_with(variables: Mapping[str, str]) -> str | None:
    with _only(variables):
        try:
            make_options()
        except ValueError as error:
            return str(error)
    return None


def _our_variables() -> dict[str, str]:
    names = sorted(name for name in os.environ if name.upper().startswith(_PREFIX))
    return {name: os.environ[name] for name in names}


@contextlib.contextmanager
def _only(variables: Mapping[str, str]) -> Iterator[None]:
    before = _our_variables()
    _replace_ours(variables)
    try:
        yield
    finally:
        _replace_ours(before)


def _replace_ours(variables: Mapping[str, str]) -> None:
    for name in _our_variables():
        del os.environ[name]
    os.environ.update(variables)
