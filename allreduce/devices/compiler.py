"""Compiles `csrc/gpu_entry.cu` with NVRTC, and keeps the results on disk. It needs no GPU."""

import functools
import hashlib
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from allreduce.devices.base import KernelSpec
from allreduce.devices.discovery import advise_install
from allreduce.devices.layout import SOURCES
from allreduce.errors import SetupError

logger = logging.getLogger("allreduce")

TEAMS_PER_BLOCK = 2
STAMPED_KERNELS = ("oneshot", "twoshot_stamped")
_DIGEST_BYTES = hashlib.sha256().digest_size


def team_size(kernel: str) -> int:
    # A stamped receive holds two lines from every peer, so its threads need twice the registers.
    return 256 if kernel in STAMPED_KERNELS else 512


def cubin(spec: KernelSpec, architecture: int) -> bytes:
    """Return a kernel's machine code, from the cache if it is there and whole."""
    options = _options(spec, architecture)
    key = hashlib.sha256("\0".join((_toolchain_digest(), *options)).encode()).hexdigest()
    entry = _cache_folder() / f"{spec.kernel}-{key[:32]}.cubin"
    try:
        stored = entry.read_bytes()
    except OSError:
        stored = b""
    code = stored[_DIGEST_BYTES:]
    if stored[:_DIGEST_BYTES] != hashlib.sha256(code).digest():
        _require_support(architecture)
        code = _compile([*options, f"--include-path={SOURCES}"])
        _store(entry, hashlib.sha256(code).digest() + code)
    return code


def _options(spec: KernelSpec, architecture: int) -> list[str]:
    macros = {
        "KERNEL": spec.kernel,
        "DTYPE": spec.dtype,
        "OP": spec.op,
        "RANKS": spec.ranks,
        "VIEW": "DenseView" if spec.dense else "StridedView",
        "TEAM_SIZE": team_size(spec.kernel),
        "BLOCK_SIZE": team_size(spec.kernel) * TEAMS_PER_BLOCK,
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


def _cache_folder() -> Path:
    if chosen := os.environ.get("ALLREDUCE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "allreduce").expanduser()


def _store(entry: Path, content: bytes) -> None:
    """Write an entry whole or not at all: many ranks may write the same one at once."""
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
            draft = Path(scratch, entry.name)
            draft.write_bytes(content)
            draft.replace(entry)
    except OSError as error:
        _warn_uncached(entry.parent, error.strerror)


@functools.cache
def _warn_uncached(folder: Path, reason: str | None) -> None:
    logger.warning(
        "cannot cache kernels in %s (%s), so every run compiles them; set ALLREDUCE_CACHE_DIR",
        folder,
        reason,
    )
