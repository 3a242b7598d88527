"""The CPU libraries that the package build compiles from `csrc/`."""

import ctypes
import functools
from ctypes import c_bool, c_char_p, c_int, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

from allreduce.devices.files import installed


def _load(name: str, *, keeps_gil: bool, **functions: tuple[Any, ...]) -> ctypes.CDLL:
    """Load a library, given each function's result type and argument types."""
    library = (ctypes.PyDLL if keeps_gil else ctypes.CDLL)(str(installed("lib") / f"lib{name}.so"))
    for function, (result, *arguments) in functions.items():
        getattr(library, function).restype = result
        getattr(library, function).argtypes = arguments
    return library


@functools.cache
def control() -> ctypes.CDLL:
    return _load(
        "control",
        keeps_gil=True,
        read_flag=(c_uint32, c_void_p),
        write_flag=(None, c_void_p, c_uint32),
        hold_lifeline=(c_bool, c_void_p),
        drop_lifeline=(None,),
        log_post=(c_uint64, c_void_p, c_char_p),
        log_post_all=(None, c_void_p, c_char_p, c_uint64),
        log_read=(c_bool, c_void_p, c_uint64, c_void_p),
        log_common=(c_uint64, c_void_p, c_uint32),
        log_find_mismatch=(c_uint64, c_void_p, c_uint32, c_uint64, c_uint64, c_bool),
        has_avx2=(c_bool,),
    )


@functools.cache
def clock() -> ctypes.CDLL:
    return _load(
        "control",
        keeps_gil=False,
        run_clock=(None, c_void_p, c_void_p),
        stop_clock=(None, c_void_p),
    )


@functools.cache
def queue() -> ctypes.CDLL:
    return _load(
        "queue",
        keeps_gil=False,  # A launch blocks while the stream is full, and the watchdog must run.
        record_event=(c_int, c_void_p, c_void_p, c_void_p),
        wait_event=(c_int, c_void_p, c_void_p, c_void_p),
        link_streams=(c_int, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
        query_event=(c_int, c_void_p, c_void_p),
        query_stream=(c_int, c_void_p, c_void_p),
        capture_status=(c_int, c_void_p, c_void_p, c_void_p),
        queue_enter=(c_int, c_void_p, c_void_p),
        queue_leave=(c_int, c_void_p, c_void_p),
        launch_kernel=(c_int, c_void_p),
        queue_kernel=(c_int, c_void_p, c_void_p, c_void_p),
        launch_op=(c_int, c_void_p, c_char_p, c_void_p),
    )


def best_instruction_set() -> str:
    return "avx2" if control().has_avx2() else "baseline"


@functools.cache
def kernels(instruction_set: str) -> ctypes.CDLL:
    return _load(
        f"kernels_{instruction_set}",
        keeps_gil=True,  # `run_kernel` lets go of it itself, and takes it to look for signals.
        find_kernel=(c_void_p, c_uint8, c_void_p),
        run_kernel=(None, c_void_p, c_void_p, c_uint32),
    )
