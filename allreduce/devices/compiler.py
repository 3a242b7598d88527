"""Compiles the kernels of `csrc/` with NVRTC. It needs no GPU."""

import functools
import hashlib
import importlib.util
import os
from pathlib import Path
from typing import Any

from allreduce.devices import cache
from allreduce.devices.base import FUSED_GROUP_KERNELS, LL_KERNELS, KernelSpec, OpKernel
from allreduce.devices.discovery import advise_install
from allreduce.devices.layout import SOURCES, WARP_SIZE
from allreduce.devices.parameter import PAIR_BYTES, VIEWS
from allreduce.errors import SetupError
from allreduce.wires import WIRES

THREAD_GROUPS_PER_BLOCK = 2
MAX_BLOCK_THREADS = 1024
_LONE_KERNELS = ("exchange", *FUSED_GROUP_KERNELS)  # A block of theirs is one thread group.
_PACKS_IN_FLIGHT_A_BLOCK = 4096  # More would spill registers.


def thread_group_size(spec: KernelSpec) -> int:
    if spec.kernel in ("barrier", "group_barrier", "ping"):
        return WARP_SIZE
    if spec.one_pass_lanes:
        return spec.one_pass_lanes
    if spec.kernel in _LONE_KERNELS:
        return MAX_BLOCK_THREADS
    # Two lines from every peer, or a block of values, take a thread twice the registers.
    return 256 if spec.kernel in LL_KERNELS or WIRES[spec.wire].block else 512


def cubin(spec: KernelSpec, architecture: int) -> bytes:
    """Return a kernel's machine code, from the cache if it is there and whole."""
    if not spec.norm:
        return _build(spec.kernel, "gpu_entry.cu", _macros(spec), architecture)
    residual, weight = spec.norm
    more = {"RESIDUAL": residual, "WEIGHT": weight, "IS_DENSE": int(spec.view == "dense rows")}
    return _build(spec.kernel, "rmsnorm_entry.cu", _macros(spec) | more, architecture)


def op_cubin(kernel: OpKernel, architecture: int) -> bytes:
    macros = {
        "KERNEL": kernel.name,
        "THREADS": kernel.threads,
        "OPERANDS": kernel.operands,
        "AXES": kernel.axes,
        "CLUSTER": kernel.cluster,
    }
    options = [f"--pre-include={header}" for header in kernel.headers]
    if kernel.needs_cub:
        options += _cub_options()
    return _build(kernel.name.partition("<")[0], "ops/entry.cu", macros, architecture, *options)


def _build(name: str, entry: str, macros: dict[str, Any], architecture: int, *more: str) -> bytes:
    options = [
        f"--gpu-architecture=sm_{architecture}",
        "--std=c++17",
        "--device-as-default-execution-space",
        "--fmad=false",
        *(f"-DALLREDUCE_{macro}={value}" for macro, value in macros.items()),
        *more,
    ]
    key = hashlib.sha256("\0".join((_toolchain_digest(), *options)).encode()).hexdigest()

    def compile_kernel() -> bytes:
        _require_support(architecture)
        return _compile(entry, [*options, f"--include-path={SOURCES}"])

    return cache.load_or_compile(f"{name}-{key[:32]}.cubin", compile_kernel)


def _macros(spec: KernelSpec) -> dict[str, Any]:
    is_one_pass = bool(spec.one_pass_lanes)
    is_lone = is_one_pass or spec.kernel in _LONE_KERNELS
    block_size = thread_group_size(spec) * (1 if is_lone else THREAD_GROUPS_PER_BLOCK)
    in_flight = _PACKS_IN_FLIGHT_A_BLOCK // block_size // WIRES[spec.wire].packs_a_unit
    return {
        "KERNEL": spec.kernel,
        "COLLECTIVE": spec.collective,
        "DTYPE": spec.dtype,
        "OP": spec.op,
        "WIRE": spec.wire,
        "RANKS": spec.ranks,
        "PINNED": int(spec.pinned),
        "PULLS": int(spec.pulls),
        "OUT_OF_PLACE": int(spec.out_of_place),
        "FEEDBACK": int(spec.view == "feedback"),
        "HAS_L2_POLICY": int(spec.kernel != "ring"),  # It only slows a ring.
        "ONE_PASS": int(is_one_pass),
        "VIEW": VIEWS[spec.view].name,
        "ARRAY_BYTES": VIEWS[spec.view].array_bytes + spec.pairs * PAIR_BYTES,
        "THREAD_GROUP_SIZE": thread_group_size(spec),
        "BLOCK_SIZE": block_size,
        "PACKS_IN_FLIGHT": 1 if is_one_pass else in_flight,
    }


@functools.cache
def _cub_options() -> list[str]:
    """CuPy carries a copy of CUB, and so does the CUDA toolkit."""
    from cuda.pathfinder import find_nvidia_header_directory

    cupy = importlib.util.find_spec("cupy")
    folders = (
        list(Path(cupy.origin or "").parent.glob("_core/include/cupy/_cccl/*/")) if cupy else []
    )
    if not folders and (toolkits := find_nvidia_header_directory("cccl")):
        folders = [Path(toolkits)]
    if not folders:
        raise SetupError(advise_install("CUB"))
    return [f"--include-path={folder}" for folder in sorted(folders)]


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
        if source.parent.name != "host":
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


def _compile(entry: str, options: list[str]) -> bytes:
    nvrtc = _nvrtc()
    source = (SOURCES / entry).read_bytes()
    _, program = nvrtc.nvrtcCreateProgram(source, entry.encode(), 0, [], [])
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
