"""The CPU libraries that the package build compiles from `csrc/`."""

import ctypes
import functools
from ctypes import c_bool, c_char_p, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

from allreduce.devices.files import installed


def _load(name: str, **functions: tuple[Any, ...]) -> ctypes.PyDLL:
    """Load a library, given each function's result type and argument types."""
    # A PyDLL keeps the GIL, which is quicker for short calls; `run_kernel` lets go of it itself.
    library = ctypes.PyDLL(str(installed("lib") / f"lib{name}.so"))
    for function, (result, *arguments) in functions.items():
        getattr(library, function).restype = result
        getattr(library, function).argtypes = arguments
    return library


@functools.cache
def control() -> ctypes.PyDLL:
    return _load(
        "control",
        read_flag=(c_uint32, c_void_p),
        write_flag=(None, c_void_p, c_uint32),
        log_post=(c_uint64, c_void_p, c_char_p),
        log_read=(c_bool, c_void_p, c_uint64, c_void_p),
        log_common=(c_uint64, c_void_p, c_uint32),
        log_find_mismatch=(c_uint64, c_void_p, c_uint32, c_uint64, c_uint64, c_bool),
        has_avx2=(c_bool,),
    )


def best_instruction_set() -> str:
    return "avx2" if control().has_avx2() else "baseline"


@functools.cache
def kernels(instruction_set: str) -> ctypes.PyDLL:
    return _load(
        f"kernels_{instruction_set}",
        find_kernel=(c_void_p, c_uint8, c_uint8, c_uint8),
        run_kernel=(None, c_void_p, c_void_p),
    )
