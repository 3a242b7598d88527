"""Where the ops run: a CPU with NumPy, or a GPU with CuPy. Each times a round of calls."""

import contextlib
from typing import Any

import numpy as np

from allreduce.bench.timers import Call, GpuClock, HostClock
from allreduce.comm.tuning_file import processor_name

_ROTATION_BYTES = 256 << 20  # Five times the L2 of an H100.


class Cpu:
    gpu: int | None = None
    module: Any = np
    way = "eager calls"

    def __init__(self, size: int) -> None:
        self.name = f"CPU: {processor_name()}"
        self.clock = HostClock()
        self.rotation_bytes = size

    def copy(self, source: Any, target: Any) -> None:
        np.copyto(target, source)

    def replay(self, call: Call) -> Call:
        return call

    def release(self) -> None:
        """NumPy keeps no freed memory."""


class Gpu:
    way = "graph replay"
    rotation_bytes = _ROTATION_BYTES

    def __init__(self, stack: contextlib.ExitStack) -> None:
        """The current GPU. Its stream, which can be captured, is current until `stack` closes."""
        import cupy

        self.module: Any = cupy
        self.gpu: int = cupy.cuda.Device().id
        self.name: str = cupy.cuda.runtime.getDeviceProperties(self.gpu)["name"].decode()
        self.clock = GpuClock([self.gpu], lambda: None, stack)

    def copy(self, source: Any, target: Any) -> None:
        target.data.copy_from_device_async(source.data, source.nbytes, self.clock.rank_streams[0])

    def replay(self, call: Call) -> Call:
        return self.clock.captured(call, 1)

    def release(self) -> None:
        self.clock.synchronize()
        self.module.get_default_memory_pool().free_all_blocks()


Device = Cpu | Gpu
