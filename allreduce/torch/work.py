"""The `Work` that a call returns to PyTorch. Each method raises a fault that is known by then."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allreduce.core.handles import Handle
from allreduce.errors import PeerTimeoutError, name_ranks
from allreduce.group.monitor import Monitor
from allreduce.group.waiting import becomes_true
from allreduce.torch.futures import Futures
from allreduce.torch.side_stream import SideStream
from allreduce.torch.untraced import untraced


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
            monitor = self._monitor
            late = monitor.diagnosis.likeliest(set(monitor.control.ranks) - {monitor.rank})
            raise PeerTimeoutError(
                f"{name_ranks(late)} did not answer within the {timeout.total_seconds():g} s "
                "that this wait was given. The call goes on.",
                late,
            )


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
        self._ended = side.stream.record_event()

    def __del__(self) -> None:
        # Unless their own stream has waited, the allocator must, and so reuses them later.
        for tensor in self._used:
            tensor.record_stream(self._side.stream)

    def is_completed(self) -> bool:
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
    """Gloo's own work, but for a fault of the group, which ends the wait and explains an error."""

    def __init__(
        self, start: Callable[[], Any], monitor: Monitor, can_be_polled: bool, peer: int | None
    ) -> None:
        """`peer` is that of a send or a receive."""
        super().__init__(None, monitor)
        self._peer = peer
        self._work = self._explained(start)
        self._can_be_polled = can_be_polled

    def is_completed(self) -> bool:
        self._monitor.check()
        return bool(self._work.is_completed())

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._can_be_polled:
            self._require_end_within(timeout)
            self._monitor.wait(self._work.is_completed)
        return bool(self._explained(lambda: self._work.wait(timeout or timedelta(0))))

    def get_future(self) -> Any:
        return self._work.get_future()

    def result(self) -> Any:
        return self._work.result()

    def source_rank(self) -> int:
        return int(self._work._source_rank())

    _source_rank = source_rank

    def _explained(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except RuntimeError:
            monitor, control = self._monitor, self._monitor.control
            monitor.look_for_deaths()
            places = [place for place in control.places if control.ranks[place] == self._peer]
            if any(map(control.has_departed, places)):
                monitor.declare(monitor.diagnosis.departure(places, "a send or a receive"))
            monitor.check()
            raise
