"""Makes a pipeline's calls as PyTorch means them: on the caller's stream, or beside it."""

import sys
import weakref
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist

from allreduce._native import Handle, SideStreams, WarmTorchCalls
from allreduce.backends.call import CallKey
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.comm.communicator import Communicator
from allreduce.devices import discovery
from allreduce.errors import PeerLostError
from allreduce.fault.monitor import Monitor
from allreduce.interrupts import guarded
from allreduce.pipeline import Pipeline
from allreduce.torch.compat.dispatcher import WATCHERS, untraced
from allreduce.torch.futures import CpuFutures
from allreduce.torch.tensors import Tensors, as_stored
from allreduce.torch.work import COMPLETED, Callback, CpuWork, GpuWork, Outputs, SideStream

Result = TypeVar("Result")

# A call and its tensors. A plain pair, since making a named tuple would cost a Python frame.
BoundCall = tuple[CallKey, Tensors]
Counts = tuple[Sequence[int] | None, ...]  # An item for each of a call's arguments of counts.

SHRANK = "shrank its process group"  # What a survivor tells the peers of a group that it leaves.

_NO_TIMEOUT = dist.AllreduceOptions().timeout

_monitors: weakref.WeakSet[Monitor] = weakref.WeakSet()


class ArgumentError(ValueError, TypeError, RuntimeError):
    """Bad arguments, for which NCCL's backend raises one of the first two, and Gloo's the third."""


@untraced
class Runner(WarmTorchCalls):
    """Runs the collectives of a process group or a hook on a pipeline, and returns their works."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe = pipe
        self._comm = Communicator.of(pipe)
        self._warm, self._monitor = self._comm.warm, self._comm.monitor
        self._has_gpus = not self._comm.topology.ranks_without_gpu
        self._futures = CpuFutures(orders_calls=True)
        self.let_callbacks_end = self._futures.let_callbacks_end
        super().__init__(
            self._warm,
            self._futures.callbacks,
            COMPLETED,
            _NO_TIMEOUT,
            torch.is_grad_enabled,
            WATCHERS,
        )
        self._side: SideStream | None = None  # Until the first asynchronous call on the GPU.
        self.timeout = self._monitor.bootstrap.timeout  # For the calls that have none of their own.
        self.processes = self._monitor.control.processes
        self._comm.dependents.add(self)
        _monitors.add(self._monitor)

    def run(
        self,
        calls: Sequence[BoundCall],
        outputs: Outputs,
        is_async: bool,
        unpack: Callback = None,
        counts: Counts = (),
    ) -> dist.Work:
        """Make some calls on one device, and then `unpack`. The work holds `outputs`."""
        if self._futures.callbacks:
            self.let_callbacks_end()
        given = calls[0][1]
        first = given[given[0] is None]  # The hook's call has no `out`.
        try:
            if not is_async:
                for call, tensors in calls:
                    if not self._warm.run(call, tensors, None, counts):
                        self._comm.call(self._comm.collective, call, tensors, None, counts)
                if unpack:
                    unpack()
                return COMPLETED
            if first.is_cuda and first.get_device() == self._comm.device:
                return self._start_on_gpu(calls, outputs, unpack, counts)
            for call, tensors in calls[:-1]:
                self._start(call, tensors, None, None, counts)
            last = self._start(*calls[-1], None, unpack, counts)
            return CpuWork(outputs, self._monitor, last, self._futures)
        except (TypeError, ValueError) as error:
            raise ArgumentError(self._wrong_gpu(first) or str(error)) from None

    def barrier(self, is_async: bool, timeout: timedelta | None, then: Callback) -> dist.Work:
        """Make a barrier. As with NCCL, the current stream's work comes before it."""
        self.let_callbacks_end()
        comm = self._comm
        if self._has_gpus and torch.cuda.is_initialized():
            stream = torch.cuda.current_stream(comm.device).cuda_stream
            comm.call(lambda: comm.finish_stream(stream))
        if not is_async and not timeout and not then:
            self.pipe.barrier()
            return COMPLETED
        last = comm.call(comm.start_barrier)
        if then:
            last = comm.call(comm.start_after_calls, then)
        work = CpuWork([], self._monitor, last, self._futures)
        if not is_async:
            work.wait(timeout)
        return work

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        self._comm.call(self._monitor.set_timeout, seconds)

    def with_timeout(self, seconds: float, make: Callable[[], Result]) -> Result:
        """Make a call with a timeout of its own, which holds from its turn until it has ended."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return make()  # A replay has the group's.
        self.let_callbacks_end()
        comm, set_timeout = self._comm, self._monitor.set_timeout
        comm.call(comm.start_after_calls, lambda: set_timeout(seconds))
        try:
            return make()
        finally:
            if not self._monitor.fault():
                comm.call(comm.start_after_calls, lambda: set_timeout(self.timeout))

    def log_fallback(self) -> None:
        """Enter a call of the fallback backend into the flight recorder."""
        self.let_callbacks_end()
        self._comm.call(self._comm.log_fallback)

    def reject(self, message: str) -> NoReturn:
        """Raise an argument error. Peers that make the call all the same get a MismatchError."""
        self.let_callbacks_end()
        error = ArgumentError(message)
        error.__suppress_context__ = True  # An error that is being handled has the same message.
        self._comm.call(self._comm.reject, error)
        raise AssertionError("an argument error always raises")

    def close(self) -> None:
        """Finish our calls, and raise a fault that is still unseen. No other rank is awaited."""
        monitor = self._monitor
        try:
            self.release()
            if isinstance(monitor.fault(), PeerLostError) and _has_raised_a_loss():
                monitor.note_raised()
            if error := sys.exception():
                exit_policy.leave_for(error, self._comm.leave)
            elif self._comm.is_open and not monitor.was_raised:
                self.let_callbacks_end()
                self.pipe.synchronize()
        finally:
            self._comm.leave("destroyed its process group", False)

    def abort(self) -> None:
        """Close at once. Calls that have not ended are broken off."""
        self._comm.leave("aborted its process group", True)
        self._monitor.note_raised()

    # Shrinking. The fault that a shrink answers or causes still fails calls, but not the process.

    def is_busy(self) -> bool:
        """Whether a call may be running that no fault has ended."""
        comm = self._comm
        return (
            comm.is_open and not self._monitor.control.is_aborted() and not guarded(comm.is_unused)
        )

    def break_off(self) -> None:
        """Fail the pipeline if it is busy, which ends the calls of all ranks."""
        if self.is_busy():
            message = f"rank {self.pipe.rank} {SHRANK}, and broke off the calls that were pending"
            self._monitor.declare(PeerLostError(message, [self.pipe.rank]))

    def retire(self, hurry: bool) -> None:
        """Close, once our calls have ended, and raise no fault."""
        self._excuse()
        if not hurry:
            self.let_callbacks_end()
        self._comm.leave(SHRANK, hurry)

    def excuse_loss_of(self, ranks: Collection[int]) -> None:
        """Count the fault as seen, if it is the loss of some of these ranks."""
        if self._comm.is_open:
            self._monitor.look_for_deaths()
            fault = self._monitor.fault()
            if isinstance(fault, PeerLostError) and fault.ranks and set(fault.ranks) <= set(ranks):
                self._excuse()

    def release(self) -> None:
        """Count a peer's shrink as seen, before the pipeline closes.

        An excluded rank would else exit with an error, for which its launcher ends the survivors.
        """
        if SHRANK in str(self._monitor.fault()):
            self._excuse()

    def _excuse(self) -> None:
        self._monitor.was_raised = True
        _monitors.discard(self._monitor)  # A later death is news again.

    def _start_if_warm(
        self, call: CallKey, tensors: Tensors, outputs: Tensors, counts: Counts
    ) -> dist.Work | None:
        """Begin a call for `run_if_warm`."""
        side = self._side
        if self._has_gpus and not side:
            return None
        handle = self._warm.start(call, tensors, None, None, side.streams if side else None, counts)
        if not handle:
            return None
        if side and tensors[0].is_cuda:
            return GpuWork(list(outputs), self._monitor, handle, side, tuple(tensors))
        return CpuWork(list(outputs), self._monitor, handle, self._futures)

    def _start(
        self,
        call: CallKey,
        tensors: Tensors,
        streams: SideStreams | None,
        then: Callback,
        counts: Counts,
    ) -> Handle:
        comm = self._comm
        handle = None if then else self._warm.start(call, tensors, None, None, streams, counts)
        return handle or comm.call(comm.start, call, tensors, None, streams, then, counts)

    def _start_on_gpu(
        self, calls: Sequence[BoundCall], outputs: Outputs, unpack: Callback, counts: Counts
    ) -> GpuWork:
        side = self._side = self._side or SideStream(int(self._comm.device))
        used: list[torch.Tensor] = []
        for call, tensors in calls:
            last = self._start(call, tensors, side.streams, None, counts)
            used += (tensor for tensor in tensors if tensor is not None)
        if unpack:
            side.extend(last, unpack)
            used += map(as_stored, outputs)
        return GpuWork(outputs, self._monitor, last, side, used)

    def _wrong_gpu(self, tensor: torch.Tensor) -> str | None:
        """Return the error message for a tensor on a GPU that is not the group's, or None."""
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
    """Whether any group has raised a death. It fails them all, but need be raised only once."""
    return any(each.was_raised and isinstance(each.fault(), PeerLostError) for each in _monitors)
