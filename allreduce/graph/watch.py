"""Notices a function that changes an array by itself, behind an op that has yet to read it."""

import ctypes
from typing import Any, NamedTuple

from allreduce.arrays import describe
from allreduce.recording import Line, TraceError

_LARGEST_BYTES = 1 << 20  # Above this, copying every weight would cost more than compiling.


class _Seen(NamedTuple):
    address: int
    form: Any
    contents: bytes | None
    line: Line


class Watch:
    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}

    def add(self, buffer: int, address: int, form: Any, line: Line) -> None:
        """An op on this line takes one of the caller's arrays."""
        if buffer not in self._seen:
            self._seen[buffer] = _Seen(address, form, _contents(address, form), line)

    def check(self) -> None:
        for address, form, contents, line in self._seen.values():
            if contents != _contents(address, form):
                raise TraceError(
                    f"{line.quoted()}\nthe function changed an array after this op had taken it, "
                    "but ops run only once it returns\nWrite the array with ops too, as by "
                    "ops.copy(value, out=array), or before the first op takes it."
                )


def _contents(address: int, form: Any) -> bytes | None:
    info = describe(form[:-1], writes=False)
    low, high = info.span
    if not info.count or high - low > _LARGEST_BYTES:
        return None
    if info.gpu is not None:
        from allreduce.ops.gpu import gpu_at

        gpu, stream = gpu_at(info.gpu), form[0].current_stream(info.gpu)
        if gpu.is_capturing(stream):
            return None
        copy = ctypes.create_string_buffer(gpu.read(address + low, high - low, stream))
        address = ctypes.addressof(copy) - low
    return bytes(info.in_numpy(address).tobytes())
