"""The `Work` that an asynchronous call returns to PyTorch, and the side stream of GPU calls.

Each method of a work raises a fault that is known by then.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist

from allreduce._native import Handle, SideStreams, add_side_stream
from allreduce.arrays import PYTORCH, Stream, library_of_type
from allreduce.bootstrap.waiting import becomes_true
from allreduce.errors import PeerTimeoutError, name_ranks
from allreduce.fault.monitor import Monitor
from allreduce.torch.compat import runtime
from allreduce.torch.compat.dispatcher import untraced
from allreduce.torch.futures import CpuFutures
from allreduce.torch.tensors import Tensors

Result = TypeVar("Result")

# What a work returns: PyTorch's lists, or for a hook of DDP's the one tensor of its bucket.
Outputs: TypeAlias = Tensors | torch.Tensor
Callback = Callable[[], None] | None  # What must follow a call, if anything.


@untraced
class _CompletedWork(dist.Work):  # type: ignore[misc]
    """The work of a call for which the caller need not wait."""

    def is_completed(self) -> bool:
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


# For every call without `async_op`, which has run or is queued on the caller's own stream.
COMPLETED = _CompletedWork()


@untraced
class JointWork(dist.Work):  # type: ignore[misc]
    """Several of NCCL's works as one."""

    def __init__(self, works: Sequence[dist.Work]) -> None:
        super().__init__()
        self._works = works

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self._works:
            work.wait(timeout or timedelta(0))
        return True

    def synchronize(self) -> None:
        self.wait()


@untraced
class BaseWork(dist.Work):  # type: ignore[misc]
    """What the works of GPU, CPU and Gloo calls share: their outputs, and the group's faults."""

    def __init__(self, outputs: Outputs, monitor: Monitor) -> None:
        super().__init__()
        self._outputs = outputs
        self._monitor = monitor

    def is_success(self) -> bool:
        return self._monitor.fault() is None

    def exception(self) -> Exception | None:
        return self._monitor.fault()

    def result(self) -> Outputs:
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def _require_end_within(self, timeout: timedelta | None) -> None:
        """Raise if the call does not end in time. None and 0 leave it to the group's deadline."""
        if timeout and not becomes_true(self.is_completed, timeout.total_seconds()):
            late = self._late_ranks()
            raise PeerTimeoutError(
                f"{name_ranks(late)} did not answer within the {timeout.total_seconds():g} s "
                "that this wait was given. The call goes on.",
                late,
            )

    def _late_ranks(self) -> list[int]:
        monitor = self._monitor
        return monitor.diagnosis.likeliest_at_fault(set(monitor.control.ranks) - {monitor.rank})


class SideStream:
    """The CUDA stream on which asynchronous calls run beside the caller's work.

    It is PyTorch's, and never destroyed, since its allocator may use it after the group's end. As
    `streams`, it is forked and joined as a pipeline's own side stream is.

    It is used only while its GPU is selected. Otherwise PyTorch would end by selecting the one
    before, and so create a context there: on GPU 0, in a rank that never selected its own.
    """

    def __init__(self, gpu: int) -> None:
        from allreduce.devices.driver import primary_context

        library_of_type(torch.Tensor)  # By that, handles can find the current stream.
        self._gpu = gpu
        self.device = torch.device("cuda", gpu)
        self.current_stream = functools.partial(PYTORCH.current_stream, gpu)
        with torch.accelerator.device_index(gpu):
            self.stream = torch.Stream(self.device, priority=-1)
        self._handle: Stream = self.run(self.current_stream)
        self.streams = SideStreams(primary_context(gpu).handle, adopted=self._handle)

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function while this stream, and its GPU, are the current ones."""
        gpu, stream = runtime.current_gpu(), runtime.current_stream(self._gpu)
        try:
            runtime.select_stream(self.stream)
            return function(*arguments)
        finally:
            try:
                runtime.select_stream(stream)
            finally:  # Also if Ctrl-C comes just then.
                if gpu != self._gpu:
                    runtime.restore_gpu(gpu)

    def hold(self, tensors: Tensors) -> None:
        """Keep the allocator from reusing these tensors' memory before this stream's work ends."""
        if runtime.current_gpu() != self._gpu:
            self.run(self.hold, tensors)
            return
        for tensor in tensors:
            tensor.record_stream(self.stream)

    def extend(self, handle: Handle, queue: Callable[[], object]) -> None:
        """Call `queue` on this stream, and have a handle wait for that work too."""
        self.run(queue)
        add_side_stream(handle, self.streams, self._handle, torch.Tensor, self._gpu)

    def start(
        self, monitor: Monitor, outputs: Outputs, used: Tensors, queue: Callable[[], object]
    ) -> "GpuWork":
        """Fork this stream, call `queue` on it, and return the work that joins it again."""
        self.streams.fork(self.current_stream(), self.streams)
        self.extend(handle := Handle(monitor), queue)
        return GpuWork(outputs, monitor, handle, self, used)


@untraced
class HandleWork(BaseWork):
    """A pipeline's `Handle` as a work."""

    def __init__(self, outputs: Outputs, monitor: Monitor, handle: Handle) -> None:
        super().__init__(outputs, monitor)
        self._handle = handle

    def is_completed(self) -> bool:
        return self._handle.done()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._require_end_within(timeout)
        self._handle.wait()
        return True


@untraced
class GpuWork(HandleWork):
    """The work of a call that has just been forked from the current stream to a side stream."""

    def __init__(
        self, outputs: Outputs, monitor: Monitor, handle: Handle, side: SideStream, used: Tensors
    ) -> None:
        """`used` are the tensors whose memory the call needs until it ends."""
        self._used = used
        self._side = side
        self._origin = side.current_stream()
        super().__init__(outputs, monitor, handle)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._used and not is_finalizing():  # At exit, this module's names may be gone.
            self._side.hold(self._used)  # Their own stream has not waited, so the allocator must.

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Order the current stream after the call. Only with a timeout does the host wait."""
        super().wait(timeout)
        if self._side.current_stream() == self._origin:
            self._used = ()
        return True

    def block_current_stream(self) -> None:
        self.wait()

    def get_future(self) -> torch.futures.Future:
        """Return a future that is complete at once, and orders the streams of those who use it."""
        self._monitor.check()
        future = torch.futures.Future(devices=[self._side.device])
        self._side.run(future.set_result, self._outputs)
        return future


@untraced
class CpuWork(HandleWork):
    """The work of calls on the communicator's background thread, of which `last` ends last."""

    def __init__(
        self, outputs: Outputs, monitor: Monitor, last: Handle, futures: CpuFutures
    ) -> None:
        super().__init__(outputs, monitor, last)
        self._futures = futures

    def get_future(self) -> torch.futures.Future:
        return self._futures.of(self)
