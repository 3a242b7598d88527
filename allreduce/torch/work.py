"""The `Work` that a call returns to PyTorch. Each method raises a fault that is known by then."""

import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allreduce.bootstrap.waiting import becomes_true, polls
from allreduce.comm.handles import Handle
from allreduce.errors import PeerTimeoutError, name_ranks
from allreduce.fault.monitor import Monitor
from allreduce.torch.futures import Futures
from allreduce.torch.side_stream import SideStream
from allreduce.torch.staging import Staging
from allreduce.torch.untraced import untraced
from allreduce.torch.waiters import COLLECTIVES, MAX_POLLED_THREADS, Channel, Waiters

_NO_TIMEOUT = timedelta(days=3650)
_NAP_SECONDS = 0.01  # Between two looks for a fault.
_LAST_WORDS_SECONDS = 0.5  # For what a rank sent just before it left.
_POINT_TO_POINT = "a send or a receive"


@untraced
class _Ended(dist.Work):  # type: ignore[misc]
    def is_completed(self) -> bool:
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


# For every call without `async_op`, which has run or is queued on the caller's own stream.
ENDED = _Ended()


@untraced
class Work(dist.Work):  # type: ignore[misc]
    def __init__(self, outputs: Any, monitor: Monitor) -> None:
        super().__init__()
        self._outputs = outputs
        self._monitor = monitor

    def is_success(self) -> bool:
        return self._monitor.fault() is None

    def exception(self) -> Exception | None:
        return self._monitor.fault()

    def result(self) -> Any:
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def _require_end_within(self, timeout: timedelta | None) -> None:
        """None and 0 both leave it to the group's deadline."""
        if timeout and not becomes_true(self.is_completed, timeout.total_seconds()):
            late = self._late_ranks()
            raise PeerTimeoutError(
                f"{name_ranks(late)} did not answer within the {timeout.total_seconds():g} s "
                "that this wait was given. The call goes on.",
                late,
            )

    def _late_ranks(self) -> list[int]:
        monitor = self._monitor
        return monitor.diagnosis.likeliest(set(monitor.control.ranks) - {monitor.rank})


@untraced
class GpuWork(Work):
    """A call that has just been queued on the side stream, after what `origin` held."""

    def __init__(
        self, outputs: Any, monitor: Monitor, side: SideStream, origin: Any, used: Sequence[Any]
    ) -> None:
        super().__init__(outputs, monitor)
        self._side = side
        self._origin = origin
        self._used = used
        with side.selected():
            self._ended = side.stream.record_event()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # This module's names, and PyTorch's, may be gone.
            return
        with self._side.selected():
            # Unless their own stream has waited, the allocator must, and so reuses them later.
            for tensor in self._used:
                tensor.record_stream(self._side.stream)
            self._ended = None

    def is_completed(self) -> bool:
        with self._side.selected():
            has_ended: bool = self._ended.query()
        self._monitor.check()
        return has_ended

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Order the current stream after the call. Only with a timeout does the host wait."""
        self._require_end_within(timeout)
        if self._side.join(self._ended) == self._origin:
            self._used = ()
        self._monitor.check()
        return True

    def block_current_stream(self) -> None:
        self.wait()

    def get_future(self) -> Any:
        """It is complete at once, and orders the streams of those who use it."""
        self._monitor.check()
        future = torch.futures.Future(devices=[self._side.device])
        self._side.run(future.set_result, self._outputs)
        return future


@untraced
class CpuWork(Work):
    """Calls on the pipeline's thread, of which `last` ends last."""

    def __init__(self, outputs: Any, monitor: Monitor, last: Handle, futures: Futures) -> None:
        super().__init__(outputs, monitor)
        self._last = last
        self._futures = futures

    def is_completed(self) -> bool:
        return self._last.done()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._require_end_within(timeout)
        self._last.wait()
        return True

    def get_future(self) -> Any:
        return self._futures.of(self)


@untraced
class GlooWork(Work):
    """A call of Gloo's, which a waiter's thread finishes whatever becomes of this handle.

    A fault of the group ends a wait for it, and explains an error of Gloo's.
    """

    def __init__(
        self,
        start: Callable[[], Any],
        staging: Staging,
        channel: Channel,
        has_future: bool,
        monitor: Monitor,
        waiters: Waiters,
    ) -> None:
        """`has_future`: whether Gloo's work has one, and that holds the caller's own tensors."""
        super().__init__(staging.outputs, monitor)
        self._channel = channel
        self._has_future = has_future
        self._waiters = waiters
        self._has_raised = False
        self._alone_since: float | None = None
        try:
            self._work = work = start()
        except RuntimeError as error:
            self._explain(error)
            raise

        def finish() -> None:
            with torch.inference_mode():  # A reduce-scatter writes its output in the wait.
                work.wait(_NO_TIMEOUT)
            staging.deliver()

        self._completion = waiters.add(channel, finish)

    def is_settled(self) -> bool:
        """Whether it has ended, and has no error that the program has yet to see."""
        return self._completion.is_done and (self._has_raised or not self._completion.error)

    def is_completed(self) -> bool:
        self._waiters.serve(self._channel, MAX_POLLED_THREADS)
        return self._has_ended(0)

    def wait(self, timeout: timedelta | None = None) -> bool:
        monitor = self._monitor
        self._waiters.serve(self._channel, None)
        self._require_end_within(timeout)
        if self._channel == COLLECTIVES:
            monitor.wait(self._has_ended)
        elif not any(self._has_ended() for _ in polls(monitor.bootstrap.timeout)):
            monitor.time_out(self._peers(), _POINT_TO_POINT)
            monitor.check()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._monitor.fault() or self._completion.error

    def get_future(self) -> Any:
        return self._work.get_future() if self._has_future else Futures().of(self)

    def result(self) -> Any:
        return self._work.result() if self._has_future else self._outputs

    def source_rank(self) -> int:
        return int(self._work._source_rank())

    _source_rank = source_rank

    def _has_ended(self, seconds: float = _NAP_SECONDS) -> bool:
        """Wait a moment for the end. Raises whatever has kept the call from ending well."""
        completion = self._completion
        is_done = completion.wait(seconds)
        if is_done and not completion.error:
            return True
        self._monitor.check()
        if self._waiters.is_closed:
            raise RuntimeError("the process group was destroyed before this call had ended")
        if is_done and completion.error:
            self._has_raised = True
            self._explain(completion.error)
            raise completion.error
        if self._channel.is_from_any_rank:
            self._require_a_sender()
        return False

    def _peers(self) -> list[int]:
        monitor, peer = self._monitor, self._channel.peer
        others = [rank for rank in range(monitor.bootstrap.size) if rank != monitor.rank]
        return others if peer is None else [peer]

    def _late_ranks(self) -> list[int]:
        return super()._late_ranks() if self._channel == COLLECTIVES else self._peers()

    def _require_a_sender(self) -> None:
        """Gloo goes on waiting for any rank when all have closed their connections."""
        monitor = self._monitor
        left = list(filter(monitor.control.has_departed, monitor.control.local_ranks))
        if len(left) < monitor.bootstrap.size - 1:
            return
        self._alone_since = self._alone_since or time.monotonic()
        if time.monotonic() - self._alone_since > _LAST_WORDS_SECONDS:
            monitor.declare(monitor.diagnosis.departure(left, _POINT_TO_POINT))
            monitor.check()

    def _explain(self, error: Exception) -> None:
        """Raise the fault behind an error of Gloo's, which names an address at best."""
        monitor, control, peer = self._monitor, self._monitor.control, self._channel.peer
        monitor.look_for_deaths()
        if self._channel == COLLECTIVES:
            number = control.last_call(control.local_rank)
            places, activity = control.yet_to_log(number), f"call {number}"
        else:
            places = [place for place in control.local_ranks if control.ranks[place] == peer]
            activity = _POINT_TO_POINT
        if left := list(filter(control.has_departed, places)):
            monitor.declare(monitor.diagnosis.departure(left, activity))
        if monitor.spans_nodes and "gloo/transport" in str(error):
            # A rank on another node that has failed says why before it closes its connections.
            monitor.wait_for_own_work(lambda: False, _LAST_WORDS_SECONDS)
            if peer is not None and peer not in control.ranks:
                monitor.declare(monitor.diagnosis.broken_link([peer], activity, str(error)))
        monitor.check()
