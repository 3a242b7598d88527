"""Makes a pipeline's calls as PyTorch means them: on the caller's stream, or beside it."""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch

from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.comm.communicator import Communicator
from allreduce.comm.operands import CollectiveCall
from allreduce.devices import discovery
from allreduce.errors import PeerLostError
from allreduce.fault.monitor import Monitor
from allreduce.pipeline import Pipeline
from allreduce.torch.futures import Futures
from allreduce.torch.side_stream import SideStream
from allreduce.torch.untraced import untraced
from allreduce.torch.work import ENDED, CpuWork, GpuWork

Call = tuple[CollectiveCall, Sequence[Any]]
Unpack = Callable[[], None] | None

_monitors: weakref.WeakSet[Monitor] = weakref.WeakSet()


class ArgumentError(ValueError, TypeError, RuntimeError):
    """Bad arguments, for which NCCL's backend raises one of the first two, and Gloo's the third."""


@untraced
class Runner:
    def __init__(self, pipe: Pipeline) -> None:
        self.pipe = pipe
        self._comm = Communicator.of(pipe)
        self._monitor = self._comm.monitor
        self._has_gpus = not self._comm.topology.ranks_without_gpu
        self._futures = Futures()
        _monitors.add(self._monitor)

    def run(
        self, calls: Sequence[Call], outputs: Any, is_async: bool, unpack: Unpack = None
    ) -> Any:
        """Make some calls on one device, or one and `unpack`. The work holds `outputs`."""
        if self._futures.callbacks:
            self._futures.let_callbacks_end()
        first = calls[0][1][0]
        try:
            if not is_async:
                self._queue(calls, unpack)
                return ENDED
            if first.is_cuda and first.get_device() == self._comm.device:
                return self._queue_aside(calls, outputs, unpack)
            for order, tensors in calls:
                last = self._comm.call(self._comm.start, order, tensors, None, unpack)
            return CpuWork(outputs, self._monitor, last, self._futures)
        except (TypeError, ValueError) as error:
            raise ArgumentError(self._wrong_gpu(first) or str(error)) from None

    def allreduce(self, tensor: Any, order: CollectiveCall) -> None:
        """Like a blocking `run`, with the fewest steps: a small call takes no longer than they."""
        if self._futures.callbacks:
            self._futures.let_callbacks_end()
        try:
            self._comm.call(self._comm.allreduce, tensor, order, None)
        except (TypeError, ValueError) as error:
            raise ArgumentError(self._wrong_gpu(tensor) or str(error)) from None

    def barrier(self, is_async: bool, timeout: timedelta | None) -> Any:
        """As with NCCL, the current stream's work comes before it."""
        self._futures.let_callbacks_end()
        comm = self._comm
        if self._has_gpus and torch.cuda.is_initialized():
            stream = torch.cuda.current_stream(comm.device).cuda_stream
            comm.call(lambda: comm.finish_stream(stream))
        if not is_async and not timeout:
            self.pipe.barrier()
            return ENDED
        work = CpuWork([], self._monitor, comm.call(comm.start_barrier), self._futures)
        if not is_async:
            work.wait(timeout)
        return work

    def log_fallback(self, collective: str) -> None:
        self._futures.let_callbacks_end()
        self._comm.call(self._comm.log_fallback, collective)

    def refuse(self, message: str) -> NoReturn:
        """Peers that make the call all the same get a MismatchError."""
        self._futures.let_callbacks_end()
        self._comm.call(self._comm.refuse, ArgumentError(message))
        raise AssertionError("a refusal always raises")

    def refuse_device(self, tensor: Any) -> NoReturn:
        self.refuse(self._wrong_gpu(tensor) or f"tensors on '{tensor.device}' are not supported")

    def close(self) -> None:
        """Finish our calls, and raise a fault that is news. No other rank is awaited."""
        monitor = self._monitor
        try:
            if isinstance(monitor.fault(), PeerLostError) and _has_raised_a_loss():
                monitor.note_raised()
            if error := sys.exception():
                exit_policy.leave_for(error, self._comm.leave)
            elif self._comm.is_open and not monitor.was_raised:
                self._futures.let_callbacks_end()
                self.pipe.synchronize()
        finally:
            self._comm.leave("destroyed its process group", False)

    def abort(self) -> None:
        """Close at once. Calls that have not ended are broken off."""
        self._comm.leave("aborted its process group", True)
        self._monitor.note_raised()

    @functools.cached_property
    def _side(self) -> SideStream:
        return SideStream(int(self._comm.device))

    def _queue(self, calls: Sequence[Call], unpack: Unpack) -> None:
        comm = self._comm
        for order, tensors in calls:
            if order.collective == "allreduce":
                comm.call(comm.allreduce, tensors[0], order, None)
            else:
                comm.call(comm.collective, order, tensors, None)
        if unpack:
            unpack()

    def _queue_aside(self, calls: Sequence[Call], outputs: Any, unpack: Unpack) -> GpuWork:
        origin = self._side.fork()
        self._side.run(self._queue, calls, unpack)
        used = [tensor for _, tensors in calls for tensor in tensors]
        return GpuWork(
            outputs, self._monitor, self._side, origin, [*used, *outputs] if unpack else used
        )

    def _wrong_gpu(self, tensor: Any) -> str | None:
        device = self.pipe.device
        if not tensor.is_cuda or tensor.device.index == device:
            return None
        if device == "cpu":
            cause = discovery.missing_gpu_package() or "its options ask for that"
            return f"the tensor is on {tensor.device}, but the group is on the CPU: {cause}"
        return (
            f"the tensor is on {tensor.device}, but the group is on cuda:{device}; "
            "pass `device_id=` to init_process_group to choose another"
        )


def _has_raised_a_loss() -> bool:
    """A death fails each of the rank's groups, and the program need hear of it only once."""
    return any(each.was_raised and isinstance(each.fault(), PeerLostError) for each in _monitors)
