"""Compiles `csrc/gpu_entry.cu` with NVRTC. It needs no GPU."""

import functools
import hashlib
import os
from typing import Any

from allreduce.devices import cache
from allreduce.devices.base import KernelSpec
from allreduce.devices.discovery import advise_install
from allreduce.devices.layout import SOURCES, WARP_SIZE
from allreduce.devices.parameter import VIEWS
from allreduce.errors import SetupError

TEAMS_PER_BLOCK = 2
STAMPED_KERNELS = ("oneshot_stamped", "twoshot_stamped")
_PACKS_IN_FLIGHT_A_BLOCK = 4096  # More would spill registers.


def team_size(spec: KernelSpec) -> int:
    if spec.kernel == "meet":
        return WARP_SIZE
    # Two lines from every peer, or a block of values, take a thread twice the registers.
    return 256 if spec.kernel in STAMPED_KERNELS or spec.wire == "q8_0" else 512


def cubin(spec: KernelSpec, architecture: int) -> bytes:
    """Return a kernel's machine code, from the cache if it is there and whole."""
    options = _options(spec, architecture)
    key = hashlib.sha256("\0".join((_toolchain_digest(), *options)).encode()).hexdigest()

    def compile_kernel() -> bytes:
        _require_support(architecture)
        return _compile([*options, f"--include-path={SOURCES}"])

    return cache.load_or_compile(f"{spec.kernel}-{key[:32]}.cubin", compile_kernel)


def _options(spec: KernelSpec, architecture: int) -> list[str]:
    block_size = team_size(spec) * TEAMS_PER_BLOCK
    packs_a_unit = {"exact": 1, "bf16": 2, "q8_0": 8}[spec.wire]
    macros = {
        "KERNEL": spec.kernel,
        "COLLECTIVE": spec.collective,
        "DTYPE": spec.dtype,
        "OP": spec.op,
        "WIRE": spec.wire,
        "RANKS": spec.ranks,
        "PINNED": int(spec.pinned),
        "VIEW": VIEWS[spec.view].name,
        "ARRAY_BYTES": VIEWS[spec.view].array_bytes,
        "TEAM_SIZE": team_size(spec),
        "BLOCK_SIZE": block_size,
        "PACKS_IN_FLIGHT": _PACKS_IN_FLIGHT_A_BLOCK // block_size // packs_a_unit,
    }
    return [
        f"--gpu-architecture=sm_{architecture}",
        "--std=c++17",
        "--device-as-default-execution-space",
        "--fmad=false",
        *(f"-DALLREDUCE_{name}={value}" for name, value in macros.items()),
    ]


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # Loads the library.
    except (ImportError, RuntimeError) as error:
        raise SetupError(advise_install("NVRTC")) from error
    return nvrtc


@functools.cache
def _toolchain_digest() -> str:
    digest = hashlib.sha256(repr(_nvrtc().nvrtcVersion()[1:]).encode())
    for source in sorted(SOURCES.rglob("*.*")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _require_support(architecture: int) -> None:
    known = _nvrtc().nvrtcGetSupportedArchs()[1]
    if architecture not in known:
        remedy = "install 'allreduce[cuda12]'" if architecture < min(known) else "upgrade it"
        version = ".".join(map(str, _nvrtc().nvrtcVersion()[1:]))
        raise SetupError(
            f"NVRTC {version} cannot compile for this GPU (sm_{architecture}); {remedy}"
        )


def _compile(options: list[str]) -> bytes:
    nvrtc = _nvrtc()
    source = (SOURCES / "gpu_entry.cu").read_bytes()
    _, program = nvrtc.nvrtcCreateProgram(source, b"gpu_entry.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        if status:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            text = log.rstrip(b"\0").decode(errors="replace")
            raise SetupError(f"NVRTC failed with {' '.join(options)}:\n{text}")
        code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
