"""Drives the native executor's GPU side with no GPU, through the driver of fake_cuda.cpp.

All but `build` is for a process that has the built folder on its LD_LIBRARY_PATH.
"""

import collections
import ctypes
import functools
import sys
import types
from pathlib import Path
from typing import NamedTuple

import numpy as np

from allreduce import _native
from allreduce.backends.plan import Plan
from allreduce.comm.executor import RankCall
from allreduce.devices import layout
from support.commands import CXX, run


def build(folder):
    """One library has both names, so that the calls of both are written down in one order."""
    source = Path(__file__).with_suffix(".cpp")
    outcome = run([*CXX, "-std=c++17", "-shared", "-fPIC", source, "-o", "libcuda.so.1"], folder)
    assert outcome.returncode == 0, outcome.stderr
    (folder / "libnccl.so.2").symlink_to("libcuda.so.1")


class StatusError(Exception):
    """A call of the driver or of NCCL failed."""


def _raise_status(status):
    raise StatusError(status)


@functools.cache
def driver():
    # The package's own words for a status come from the real libraries.
    for name in ("allreduce.devices.driver", "allreduce.backends.nccl_link"):
        sys.modules[name] = module = types.ModuleType(name)
        module.require_success = module.raise_nccl_error = _raise_status
    library = ctypes.CDLL("libcuda.so.1")
    library.fake_take_calls.restype = ctypes.c_char_p
    return library


def current_context():
    context = ctypes.c_uint64()
    driver().cuCtxGetCurrent(ctypes.byref(context))
    return context.value


class DriverCall(NamedTuple):
    name: str
    stream: int
    argument: int  # The event, the kernel, or an address.


class Timeline:
    """The calls that have been queued since the last timeline, and the order that they impose."""

    def __init__(self):
        lines = map(str.split, driver().fake_take_calls().decode().splitlines())
        self.calls = [DriverCall(name, int(stream), int(other)) for name, stream, other in lines]
        self.names = [call.name for call in self.calls]
        self.streams = {}  # By kernel.
        self.before = {}  # By kernel, the kernels that must end before it starts.
        self.awaited = collections.defaultdict(set)  # By stream, those that new work would follow.
        events = {}
        for name, stream, argument in self.calls:
            if name == "record":
                events[argument] = set(self.awaited[stream])
            elif name == "wait":
                self.awaited[stream] |= events.get(argument, set())
            elif name == "launch":
                self.streams[argument], self.before[argument] = stream, set(self.awaited[stream])
                self.awaited[stream].add(argument)


def kernel(number, **keywords):
    call = _native.Parameter(b"").call
    return _native.LaunchKernel(_native.GpuLaunch(call, number, 1, 32, 1, False), **keywords)


def queue_own_work(number, stream):
    """Launch a kernel of the caller's."""
    driver().cuCtxPushCurrent_v2(ctypes.c_uint64(stream // 100))
    kernel(number).run([], stream)
    driver().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_uint64()))


class GpuArray(np.ndarray):
    """An array whose current stream, on each GPU, is that GPU's default one."""


class Monitor:
    """A monitor of one rank, with a control block in private memory."""

    def __init__(self):
        self._memory = np.zeros(128 + layout.Status.SIZE + _native.LOG_BYTES, np.uint8)
        start = self._memory.ctypes.data
        self.control = _native.ControlBlock(
            start, start + 128, start + 128 + layout.Status.SIZE, 1, 0
        )
        self.failures = []

    def fail_with(self, error):
        self.failures.append(type(error))

    def fail_and_defer(self, error):
        self.fail_with(error)
        return False


class Ranks:
    """The executors of one process, each in one of these contexts."""

    def __init__(self, *contexts):
        driver().fake_reset()
        _native.register_array_type(GpuArray, _native.Library.numpy, lambda gpu: 0)
        self.contexts, self.monitor = contexts, Monitor()
        self.executors = [_native.Executor(self.monitor, []) for _ in contexts]
        for executor, context in zip(self.executors, contexts, strict=True):
            executor._use_gpu(context - 1, context)

    def calls(self, streams, steps=None, first_kernel=1):
        """Return a call on these streams. By default each rank has a kernel, numbered in turn."""
        steps = steps or [[kernel(first_kernel + rank)] for rank in range(len(streams))]
        return [self._call(*each) for each in zip(self.executors, streams, steps, strict=True)]

    def warm_calls(self, key, calls):
        """Return a warm path that knows a call, and the operands that it knows it by."""
        warm = _native.WarmCalls(_native.Lock(), self.executors, is_local=True)
        operands = ([call.arrays[0] for call in calls],)
        warm.remember(key, operands, calls)
        return warm, operands

    def _call(self, executor, stream, steps):
        prepared = _native.PreparedCall([Plan(steps)], "call", True, [True], [], None)
        array = np.zeros(4).view(GpuArray)
        home = self.executors[self.contexts.index(stream // 100)] if stream > 1 else None
        return RankCall(executor, prepared, [array.ctypes.data], stream, [array], stream != 0, home)
