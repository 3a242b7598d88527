"""Finds the GPUs that this process sees, without CuPy, so that its absence can be explained."""

import ctypes
import functools
import importlib.util
import runpy
import uuid
from pathlib import Path

CUDA_MAJORS = (12, 13)  # Each has an extra.


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def visible_gpus() -> list[str]:
    """Return the UUID of each GPU, by its index in this process."""
    driver, count = _driver(), ctypes.c_int()
    if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    uuids = []
    for index in range(count.value):
        raw = ctypes.create_string_buffer(16)
        driver.cuDeviceGetUuid_v2(raw, index)
        uuids.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return uuids


def bus_id(index: int) -> str:
    """Return a GPU's PCI address, such as "0000:4B:00.0"."""
    text = ctypes.create_string_buffer(32)
    if driver := _driver():
        driver.cuDeviceGetPCIBusId(text, len(text), index)
    return text.value.decode()


def can_access_peer(index: int, peer: int) -> bool:
    driver, can = _driver(), ctypes.c_int()
    if driver is not None:
        driver.cuDeviceCanAccessPeer(ctypes.byref(can), index, peer)
    return bool(can.value)


def torch_cuda_major() -> int | None:
    """Return the major of `torch.version.cuda`, without the slow import of PyTorch."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else None


def cuda_extra() -> str:
    """Return the extra of this package that suits PyTorch's CUDA, or else the driver."""
    if (major := torch_cuda_major()) in CUDA_MAJORS:
        return f"cuda{major}"
    driver, version = _driver(), ctypes.c_int(13_000)
    if driver is not None:
        driver.cuDriverGetVersion(ctypes.byref(version))
    return "cuda13" if version.value >= 13_000 else "cuda12"


def advise_install(what: str) -> str:
    return f"{what} is not installed; install the extra: pip install 'allreduce[{cuda_extra()}]'"


def missing_gpu_package() -> str | None:
    """Say what to install, if a package that GPU pipelines need is missing."""
    if importlib.util.find_spec("cupy") is None:
        return advise_install("CuPy")
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return advise_install("cuda-bindings")
    return None
