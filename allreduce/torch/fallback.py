"""PyTorch's own backends, which make the calls that a pipeline lacks: NCCL's and Gloo's."""

import functools
import logging
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.gloo import connect_gloo, disconnect_gloo
from allreduce.bootstrap.waiting import DaemonTask, becomes_true
from allreduce.comm.communicator import Communicator
from allreduce.errors import name_ranks
from allreduce.torch import callers
from allreduce.torch.runner import ArgumentError, Runner
from allreduce.torch.side_stream import SideStream
from allreduce.torch.staging import Staging, tensors_in
from allreduce.torch.tensors import as_bits, fill, joined
from allreduce.torch.untraced import untraced
from allreduce.torch.waiters import COLLECTIVES, Channel, Waiters
from allreduce.torch.work import ENDED, GlooWork, GpuWork

logger = logging.getLogger("allreduce")

_THREADS_SECONDS = 1.0  # For the waiters to end, once Gloo's connections are closed.


@untraced
class FallbackBackend:
    """Passes calls to Gloo and NCCL, each through a `Staging`. A ward of the watchdog."""

    def __init__(
        self, runner: Runner, store: Any, name: str, global_ranks: Sequence[int], nccl_options: Any
    ) -> None:
        """Collective. Gloo connects now, since only two ranks would come to a first send."""
        comm = Communicator.of(runner.pipe)
        bootstrap = comm.bootstrap
        self._runner = runner
        self._monitor = comm.monitor
        self._batch: list[tuple[Callable[[], object], Staging]] | None = None
        self._unfinished: list[Any] = []
        self._unlogged: list[Any] = []
        self._waiters = Waiters()
        self._streams: dict[tuple[int, int | None], SideStream] = {}
        self._pid = os.getpid()
        self.gloo = connect_gloo(bootstrap, dist.PrefixStore("gloo", store))
        self.nccl: Any = None
        if not comm.topology.ranks_without_gpu and dist.is_nccl_available():
            options = nccl_options or dist.ProcessGroupNCCL.Options()
            options._timeout = timedelta(seconds=bootstrap.timeout)
            options.group_name, options.global_ranks_in_group = name, list(global_ranks)
            nccl_store = dist.PrefixStore("nccl", store)
            self.nccl = dist.ProcessGroupNCCL(nccl_store, bootstrap.rank, bootstrap.size, options)
        comm.watchdog.health_checks.append(self)
        exit_policy.watch(self.leave)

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
        try:
            staging = self._stage(method, arguments, self._needs_host_copy(tensor))
        except ArgumentError as error:
            self._runner.refuse(str(error))
        self._runner.log_fallback(name)
        work = self._call(method, tensor, staging, COLLECTIVES)
        if not _is_captured(tensor):
            self._unfinished = [each for each in self._unfinished if not _is_settled(each)]
            self._unfinished.append(work)
        return work

    def unlogged(self, group: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Call a `method` of a group that holds our backends, outside the order of our calls."""
        tensor = next(tensors_in(arguments))
        staging = self._stage(method, arguments, root=keywords.get("root"))
        start = functools.partial(getattr(group, method), *staging.arguments, **keywords)
        if tensor.is_cuda:
            return self._call_nccl(start, staging, None) if self.nccl else start()
        if _has_future(method, staging) and not self.is_batching:
            work = start()  # Gloo's own, which also serves callers that keep only a C++ half.
            self._unlogged = [*(each for each in self._unlogged if not each.is_completed()), work]
            return work
        return self._call_gloo(start, method, staging, COLLECTIVES)

    def finish_collectives(self) -> None:
        """For a barrier, after which PyTorch's backends have ended their earlier calls."""
        while self._unfinished:
            if not _is_settled(work := self._unfinished.pop()):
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

    def point_to_point(self, kind: str, tensors: Sequence[Any], peer: int | None, tag: int) -> Any:
        """Make a "send" or a "recv". With no `peer`, that is from any rank.

        On the GPU the first call of a batch makes them all, and the others return no work.
        """
        self._monitor.check()
        batch = callers.unsent_batch() if tensors[0].is_cuda and self.nccl else None
        if batch is None:
            return self._transfer(Channel(kind, peer, tag), tensors)
        if not batch:
            return None
        self.begin_batch()
        try:
            for each in batch:
                kind = "send" if each.op is dist.isend else "recv"
                self._transfer(Channel(kind, each.group_peer, each.tag), [as_bits(each.tensor)])
        except BaseException:
            self._batch = None
            raise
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
            for start, _ in calls:
                start()
        finally:
            work = self.nccl._end_coalescing()
        return self._delivering(work, [staging for _, staging in calls], None)

    def close(self) -> None:
        """For a rank that has left the pipeline."""
        error = sys.exception()
        self.leave(
            "destroyed its process group", error is not None and not isinstance(error, SystemExit)
        )
        if self.nccl and not self._monitor.fault():
            self.nccl.shutdown()

    def inspect(self) -> None:
        """The backends keep their own deadlines."""

    def abort(self) -> None:
        self._monitor.bootstrap.keep_for_ever(self.gloo)  # Its end would wait for a stuck call.
        if self.nccl:
            DaemonTask(self.nccl.abort)

    def leave(self, reason: str, hurry: bool) -> None:
        """End Gloo's calls and their threads: one that wakes as Python exits aborts the process."""
        exit_policy.forget(self.leave)
        waiters, monitor = self._waiters, self._monitor
        if waiters.is_closed or os.getpid() != self._pid:
            return
        try:
            if not hurry:
                becomes_true(
                    lambda: monitor.fault() or not self._is_needed(), monitor.bootstrap.timeout
                )
        finally:
            waiters.close()
            self._unfinished, self._unlogged = [], []
            disconnect_gloo(self.gloo)
            # Nothing can wake the wait for a receive from any rank.
            if not becomes_true(self._waits_only_for_any_rank, _THREADS_SECONDS) or monitor.fault():
                monitor.bootstrap.keep_for_ever(self.gloo)
            if peers := {each.peer for each in waiters.failed if each.kind == "send"}:
                unsent = name_ranks(rank for rank in peers if rank is not None)
                logger.warning("rank %d: its sends to %s were not received", monitor.rank, unsent)

    def _is_needed(self) -> bool:
        """Whether a peer may still want this rank's part of a collective, or its send."""
        control = self._monitor.control
        gone = [
            control.ranks[place]
            for place in control.local_ranks
            if control.has_departed(place) or control.has_died(place)
        ]
        channels = self._waiters.unfinished()
        for channel in channels:
            if channel.kind == "send" and channel.peer not in gone:
                self._waiters.serve(channel, None)
                return True
        return COLLECTIVES in channels or not all(each.is_completed() for each in self._unlogged)

    def _waits_only_for_any_rank(self) -> bool:
        return all(each.is_from_any_rank for each in self._waiters.unfinished())

    def _require_device(self, tensor: Any) -> None:
        if not tensor.is_cpu and not (tensor.is_cuda and self._runner.pipe.device != "cpu"):
            self._runner.refuse_device(tensor)

    def _needs_host_copy(self, tensor: Any) -> bool:
        """Gloo cannot send from a GPU, and its other calls would end on a waiter's stream."""
        return bool(tensor.is_cuda) and not self.nccl

    def _stage(
        self, method: str, arguments: Sequence[Any], on_host: bool = False, root: Any = None
    ) -> Staging:
        writes = method != "send"
        if method in ("broadcast", "reduce"):
            given = arguments[1] if len(arguments) > 1 else root or 0
            is_root = getattr(given, "rootRank", given) == self._monitor.rank
            writes = is_root == (method == "reduce")
        try:
            return Staging(arguments, writes, on_host)
        except ValueError as error:
            raise ArgumentError(str(error)) from None

    def _transfer(self, channel: Channel, tensors: Sequence[Any]) -> Any:
        tensor, group = tensors[0], self._monitor.bootstrap
        on_host = self._needs_host_copy(tensor)
        if channel.peer is None and group.size == 2 and (tensor.is_cpu or on_host):
            channel = channel._replace(peer=1 - group.rank)  # Gloo then notices if it is gone.
        if channel.peer is None:
            method, arguments = "recv_anysource", [tensors, channel.tag]
        else:
            method, arguments = channel.kind, [tensors, channel.peer, channel.tag]
        return self._call(method, tensor, self._stage(method, arguments, on_host), channel)

    def _call(self, method: str, tensor: Any, staging: Staging, channel: Channel) -> Any:
        if not (tensor.is_cuda and self.nccl):
            start = functools.partial(getattr(self.gloo, method), *staging.arguments)
            return self._call_gloo(start, method, staging, channel)
        start = functools.partial(getattr(self.nccl, method), *staging.arguments)
        return self._call_nccl(start, staging, channel.peer)

    def _call_gloo(
        self, start: Callable[[], Any], method: str, staging: Staging, channel: Channel
    ) -> GlooWork:
        has_future = channel == COLLECTIVES and _has_future(method, staging)
        work = GlooWork(start, staging, channel, has_future, self._monitor, self._waiters)
        if self.is_batching and channel == COLLECTIVES:
            work.wait()
        return work

    def _call_nccl(self, start: Callable[[], Any], staging: Staging, peer: int | None) -> Any:
        if self._batch is None:
            return self._delivering(start(), [staging], peer)
        self._batch.append((start, staging))
        return ENDED

    def _delivering(self, work: Any, stagings: Sequence[Staging], peer: int | None) -> Any:
        """Queue the copies into views behind NCCL's work, which is None on the current stream."""
        delivering = [each for each in stagings if each.must_deliver]
        if not delivering:
            return work or ENDED

        def deliver() -> None:
            if work:
                work.wait()
            for staging in delivering:
                staging.deliver()

        if not work:
            deliver()
            return ENDED
        # A stream for each of NCCL's, so that no call waits for one that NCCL would let it pass.
        gpu = delivering[0].outputs[0].get_device()
        if (gpu, peer) not in self._streams:
            self._streams[gpu, peer] = SideStream(gpu)
        side = self._streams[gpu, peer]
        origin = side.fork()
        side.run(deliver)
        outputs = [tensor for each in stagings for tensor in each.outputs]
        used = [tensor for each in stagings for tensor in each.memory()]
        return GpuWork(outputs, self._monitor, side, origin, used)


def _has_future(method: str, staging: Staging) -> bool:
    """Whether a collective of Gloo's ends by itself, in the caller's own tensors."""
    return "reduce_scatter" not in method and not staging.must_deliver


def _is_settled(work: Any) -> bool:
    return bool(work.is_settled() if isinstance(work, GlooWork) else work.is_completed())


def _is_captured(tensor: Any) -> bool:
    if not tensor.is_cuda:
        return False
    with torch.cuda.device(tensor.device):
        return bool(torch.cuda.is_current_stream_capturing())
