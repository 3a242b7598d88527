"""Notices a function that changes an array by itself, behind an op that has yet to read it."""

import ctypes
import dataclasses
import functools
from typing import Any

from allreduce.arrays import NUMPY, PYTORCH, ArrayInfo, describe
from allreduce.tracing_state import Line, TraceError

_SAMPLE_BYTES = 64 << 10


class Watch:
    def __init__(self, waits_for_gpu: bool) -> None:
        self._waits_for_gpu = waits_for_gpu
        self._seen: list[tuple[Any, int, Any, object, Line]] = []

    def add(self, array: Any, address: int, meta: Any, line: Line) -> None:
        """An op on this line takes an array that is no argument."""
        if (state := self._state(array, address, meta)) is not None:
            self._seen.append((array, address, meta, state, line))

    def check(self) -> None:
        for array, address, meta, state, line in self._seen:
            if state != self._state(array, address, meta):
                raise TraceError(
                    f"{line.quoted()}\nthe function changed an array after this op had taken it, "
                    "but ops run only once it returns\nPass the array as an argument and write it "
                    "with ops, as by ops.copy(value, out=array), or make a new one each time."
                )

    def _state(self, array: Any, address: int, meta: Any) -> object:
        """Return what a write would change, or None if that is too slow to read."""
        library, device, *_ = meta
        if library is PYTORCH and not array.is_inference():
            return array._version
        if not self._waits_for_gpu and library.gpu_index(device) is not None:
            return None
        if library is NUMPY and array.nbytes <= _SAMPLE_BYTES:
            return array.tobytes()
        return [_contents(info, address + offset, library) for info, offset in _ends(meta)]


@functools.lru_cache(256)
def _ends(meta: Any) -> set[tuple[ArrayInfo, int]]:
    info = describe(meta[:-1], writes=False)
    return {_end_of(info, is_last) for is_last in (False, True) if info.count}


def _end_of(info: ArrayInfo, is_last: bool) -> tuple[ArrayInfo, int]:
    """Halve an array until it is small, and return that with its offset."""
    offset = 0
    while info.span[1] - info.span[0] > _SAMPLE_BYTES:
        axes = list(info.axes)
        extent, stride = widest = max(axes, key=lambda axis: abs((axis[0] - 1) * axis[1]))
        axes[axes.index(widest)] = extent // 2, stride
        offset += is_last * (extent - extent // 2) * stride
        info = dataclasses.replace(info, axes=tuple(axes))
    return info, offset


def _contents(info: ArrayInfo, address: int, library: Any) -> bytes | None:
    if info.gpu is not None:
        from allreduce.ops.gpu import gpu_at

        gpu, stream = gpu_at(info.gpu), library.current_stream(info.gpu)
        if gpu.is_capturing(stream):
            return None
        low, high = info.span
        copy = ctypes.create_string_buffer(gpu.read(address + low, high - low, stream))
        address = ctypes.addressof(copy) - low
    return bytes(info.in_numpy(address).tobytes())
