"""PyTorch's own backends, which make the calls that a pipeline lacks: NCCL's and Gloo's."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allreduce.group.gloo import connect_gloo
from allreduce.group.waiting import Errand
from allreduce.pipeline import parts_of
from allreduce.torch import callers
from allreduce.torch.runner import Runner
from allreduce.torch.tensors import as_bits, fill, joined, plain
from allreduce.torch.work import ENDED, GlooWork

_POINT_TO_POINT = ("send", "recv", "recv_anysource")
_ENDED_BY_WAIT = (*_POINT_TO_POINT, "reduce_scatter", "_reduce_scatter_base")  # In Gloo.


class Handover:
    """A ward of the pipeline's watchdog."""

    def __init__(
        self, runner: Runner, store: Any, name: str, global_ranks: Sequence[int], nccl_options: Any
    ) -> None:
        """Collective. Gloo connects now, since only two ranks would come to a first send."""
        parts = parts_of(runner.pipe)
        group = parts.group
        self._runner = runner
        self._monitor = parts.monitor
        self._batch: list[Callable[[], object]] | None = None
        self._unfinished: list[Any] = []
        self.gloo = connect_gloo(group, dist.PrefixStore("gloo", store))
        self.nccl: Any = None
        self._link = None if parts.topology.ranks_without_gpu else parts.nccl_link
        if self._link and dist.is_nccl_available():
            options = nccl_options or dist.ProcessGroupNCCL.Options()
            options._timeout = timedelta(seconds=group.timeout)
            options.group_name, options.global_ranks_in_group = name, list(global_ranks)
            nccl_store = dist.PrefixStore("nccl", store)
            self.nccl = dist.ProcessGroupNCCL(nccl_store, group.rank, group.size, options)
        parts.watchdog.wards.append(self)

    @property
    def is_batching(self) -> bool:
        return self._batch is not None

    def register_with(self, group: Any) -> None:
        kinds = dist.ProcessGroup.BackendType
        group._set_default_backend(kinds.GLOO)
        group._register_backend(torch.device("cpu"), kinds.GLOO, self.gloo)
        if self.nccl:
            group._register_backend(torch.device("cuda"), kinds.NCCL, self.nccl)

    def collective(self, name: str, method: str, tensor: Any, *arguments: Any) -> Any:
        """Call a `method` of the backend for `tensor`. `name` is the collective's in the logs."""
        self._require_device(tensor)
        self._runner.hand_over(name)
        work = self._call(method, tensor, arguments)
        if _can_be_polled(method, tensor):
            self._unfinished = [each for each in self._unfinished if not each.is_completed()]
            self._unfinished.append(work)
        return work

    def finish_collectives(self) -> None:
        """For a barrier, after which PyTorch's backends have ended their earlier calls."""
        while self._unfinished:
            if not (work := self._unfinished.pop()).is_completed():
                work.wait()

    def exchange_lists(self, outputs: Sequence[Any], tensors: Sequence[Any], *opts: Any) -> Any:
        """Gloo takes no lists in PyTorch 2.11. For it they become one tensor, and this blocks."""
        first = tensors[0]
        if first.is_cuda and self.nccl:
            return self.collective("alltoall", "alltoall", first, outputs, tensors, *opts)
        taken, given = ([each.numel() for each in side] for side in (outputs, tensors))
        received, sent = first.new_empty(sum(taken)), joined(tensors)
        work = self.collective("alltoall", "alltoall_base", first, received, sent, taken, given)
        work.wait()
        fill(outputs, received)
        return work

    def point_to_point(self, method: str, tensors: Sequence[Any], *arguments: Any) -> Any:
        """On the GPU the first call of a batch makes them all, and the others return no work."""
        self._monitor.check()
        batch = callers.unsent_batch() if tensors[0].is_cuda and self.nccl else None
        if batch is None:
            return self._call(method, tensors[0], (list(map(plain, tensors)), *arguments))
        if not batch:
            return None
        self.begin_batch()
        for each in batch:
            method, tensor = "send" if each.op is dist.isend else "recv", as_bits(each.tensor)
            self._call(method, tensor, ([tensor], each.group_peer, each.tag))
        return self.end_batch()

    def begin_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> Any:
        """NCCL must get its calls at once, or two ranks that both begin with a send would hang."""
        calls, self._batch = self._batch, None
        if not calls:
            return ENDED
        self.nccl._start_coalescing()
        try:
            for call in calls:
                call()
        finally:
            work = self.nccl._end_coalescing()
        return work or ENDED

    def close(self) -> None:
        self._unfinished = []
        if self._monitor.fault():
            self._monitor.group.keep_for_ever(self.gloo)
        elif self.nccl:
            self.nccl.shutdown()

    def inspect(self) -> None:
        """The backends keep their own deadlines."""

    def abort(self) -> None:
        self._monitor.group.keep_for_ever(self.gloo)  # Its end would wait for a stuck call.
        if self.nccl:
            Errand(self.nccl.abort)

    def _require_device(self, tensor: Any) -> None:
        if not tensor.is_cpu and not (tensor.is_cuda and self._runner.pipe.device != "cpu"):
            self._runner.refuse_device(tensor)

    def _call(self, method: str, tensor: Any, arguments: Sequence[Any]) -> Any:
        if not (tensor.is_cuda and self.nccl):
            start = functools.partial(getattr(self.gloo, method), *arguments)
            peer = arguments[1] if method in ("send", "recv") else None
            work = GlooWork(start, self._monitor, method not in _ENDED_BY_WAIT, peer)
            if self.is_batching and method not in _POINT_TO_POINT:
                work.wait()
            return work
        if self._link:
            self._link.allow_shared_gpus(beside_compute=True)
        call = functools.partial(getattr(self.nccl, method), *arguments)
        if self._batch is None:
            return call() or ENDED
        self._batch.append(call)
        return ENDED


def _can_be_polled(method: str, tensor: Any) -> bool:
    if tensor.is_cuda:
        return not torch.cuda.is_current_stream_capturing()
    return method not in _ENDED_BY_WAIT
