"""The fallback backend: PyTorch's own Gloo and NCCL, which make the calls that a pipeline lacks."""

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
from allreduce.torch import compat
from allreduce.torch.compat import untraced
from allreduce.torch.gloo_work import COLLECTIVES, GlooWork, WaiterPool, WorkChannel
from allreduce.torch.runner import ArgumentError, Runner
from allreduce.torch.tensors import (
    StagedArguments,
    Tensors,
    as_bits,
    flatten,
    tensors_in,
    unflatten_into,
)
from allreduce.torch.work import COMPLETED, SideStream

logger = logging.getLogger("allreduce")

_THREADS_SECONDS = 1.0  # For the waiters to end, once Gloo's connections are closed.


@untraced
class FallbackBackend:
    """Passes a group's calls to NCCL if they are on the GPU and it has one, and else to Gloo.

    It is also a health check of the watchdog, which aborts it after a fault.
    """

    def __init__(
        self,
        runner: Runner,
        store: dist.Store,
        name: str,
        global_ranks: Sequence[int],
        nccl_options: "dist.ProcessGroupNCCL.Options | None",
    ) -> None:
        """Connect Gloo. Collective, and done now since only two ranks come to a first send."""
        comm = Communicator.of(runner.pipe)
        bootstrap = comm.bootstrap
        self._runner = runner
        self._monitor = comm.monitor
        self._batch: list[tuple[Callable[[], object], StagedArguments]] | None = None
        self._unfinished: list[dist.Work] = []
        self._unlogged: list[dist.Work] = []
        self._waiters = WaiterPool()
        self._streams: dict[tuple[int, int | None], SideStream] = {}
        self._pid = os.getpid()
        self.gloo = connect_gloo(bootstrap, dist.PrefixStore("gloo", store))
        self.nccl: dist.ProcessGroupNCCL = None  # Unless all ranks have GPUs.
        if not comm.topology.ranks_without_gpu and dist.is_nccl_available():
            options = nccl_options or dist.ProcessGroupNCCL.Options()
            compat.set_timeout(options, timedelta(seconds=bootstrap.timeout))
            options.group_name, options.global_ranks_in_group = name, list(global_ranks)
            nccl_store = dist.PrefixStore("nccl", store)
            self.nccl = dist.ProcessGroupNCCL(nccl_store, bootstrap.rank, bootstrap.size, options)
        comm.watchdog.health_checks.append(self)
        exit_policy.watch(self.leave)

    @property
    def is_batching(self) -> bool:
        return self._batch is not None

    def register_with(self, group: dist.ProcessGroup) -> None:
        compat.register_backends(group, self.gloo, self.nccl)

    def collective(
        self, name: str, method: str, tensor: torch.Tensor, *arguments: Any
    ) -> dist.Work:
        """Call a `method` of the backend for `tensor`. It is recorded as collective `name`."""
        self._require_device(tensor)
        try:
            staged = self._stage(method, arguments, self._needs_host_copy(tensor))
        except ArgumentError as error:
            self._runner.reject(str(error))
        self._runner.log_fallback(name)
        work = self._call(method, tensor, staged, COLLECTIVES)
        if not _is_captured(tensor):
            self._unfinished = [each for each in self._unfinished if not _is_retired(each)]
            self._unfinished.append(work)
        return work

    def unlogged(
        self, group: dist.ProcessGroup, method: str, *arguments: Any, **keywords: Any
    ) -> dist.Work:
        """Call a `method` of a group that holds our backends, outside the order of our calls."""
        tensor = next(tensors_in(arguments))
        staged = self._stage(method, arguments, root=keywords.get("root"))
        start = functools.partial(getattr(group, method), *staged.arguments, **keywords)
        if tensor.is_cuda:
            return self._call_nccl(start, staged, None) if self.nccl else start()
        if _has_future(method, staged) and not self.is_batching:
            work = start()  # Gloo's own, which also serves callers that keep only a C++ half.
            self._unlogged = [*(each for each in self._unlogged if not each.is_completed()), work]
            return work
        return self._call_gloo(start, method, staged, COLLECTIVES)

    def finish_collectives(self) -> None:
        """Wait for the earlier collectives, as a barrier of PyTorch's own backends does."""
        while self._unfinished:
            if not _is_retired(work := self._unfinished.pop()):
                work.wait()

    def alltoall_lists(self, outputs: Tensors, tensors: Tensors, *opts: Any) -> dist.Work:
        """Make an all-to-all of lists.

        Gloo takes none in PyTorch 2.11, so for it they become one tensor, and this blocks.
        """
        first = tensors[0]
        if first.is_cuda and self.nccl:
            return self.collective("alltoall", "alltoall", first, outputs, tensors, *opts)
        taken, given = ([each.numel() for each in side] for side in (outputs, tensors))
        received, sent = first.new_empty(sum(taken)), flatten(tensors)
        work = self.collective("alltoall", "alltoall_base", first, received, sent, taken, given)
        work.wait()
        unflatten_into(outputs, received)
        return work

    def point_to_point(
        self, kind: str, tensors: Tensors, peer: int | None, tag: int
    ) -> dist.Work | None:
        """Make a "send" or a "recv". With no `peer`, that is from any rank.

        On the GPU the first call of a batch makes them all, and the others return no work.
        """
        self._monitor.check()
        batch = compat.unsent_batch() if tensors[0].is_cuda and self.nccl else None
        if batch is None:
            return self._transfer(WorkChannel(kind, peer, tag), tensors)
        if not batch:
            return None
        self.begin_batch()
        try:
            for each in batch:
                kind = "send" if each.op is dist.isend else "recv"
                self._transfer(WorkChannel(kind, each.group_peer, each.tag), [as_bits(each.tensor)])
        except BaseException:
            self._batch = None
            raise
        return self.end_batch()

    def begin_batch(self) -> None:
        """Hold back NCCL's calls until `end_batch`."""
        self._batch = []

    def end_batch(self) -> dist.Work:
        """Give NCCL the held calls at once, or two ranks that both begin with a send would hang."""
        calls, self._batch = self._batch, None
        if not calls:
            return COMPLETED
        compat.start_coalescing(self.nccl)
        try:
            for start, _ in calls:
                start()
        finally:
            work = compat.end_coalescing(self.nccl)
        return self._with_copy_back(work, [staged for _, staged in calls], None)

    def close(self) -> None:
        """Shut both backends down, once this rank has left the pipeline."""
        error = sys.exception()
        self.leave(
            "destroyed its process group", error is not None and not isinstance(error, SystemExit)
        )
        if self.nccl and not self._monitor.fault():
            self.nccl.shutdown()

    def inspect(self) -> None:
        """Do nothing, since Gloo and NCCL keep their own deadlines."""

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
            control.ranks[local_rank]
            for local_rank in control.local_ranks
            if control.has_departed(local_rank) or control.has_died(local_rank)
        ]
        channels = self._waiters.unfinished()
        for channel in channels:
            if channel.kind == "send" and channel.peer not in gone:
                self._waiters.serve(channel, None)
                return True
        return COLLECTIVES in channels or not all(each.is_completed() for each in self._unlogged)

    def _waits_only_for_any_rank(self) -> bool:
        return all(each.is_from_any_rank for each in self._waiters.unfinished())

    def _require_device(self, tensor: torch.Tensor) -> None:
        if not tensor.is_cpu and not (tensor.is_cuda and self._runner.pipe.device != "cpu"):
            self._runner.reject_device(tensor)

    def _needs_host_copy(self, tensor: torch.Tensor) -> bool:
        """Whether a GPU tensor must reach Gloo as a copy on the CPU.

        Gloo cannot send from a GPU, and its other calls would end on a waiter thread's stream.
        """
        return bool(tensor.is_cuda) and not self.nccl

    def _stage(
        self, method: str, arguments: Sequence[Any], on_host: bool = False, root: int | None = None
    ) -> StagedArguments:
        writes = method != "send"
        if method in ("broadcast", "reduce"):
            given = arguments[1] if len(arguments) > 1 else root or 0
            is_root = getattr(given, "rootRank", given) == self._monitor.rank
            writes = is_root == (method == "reduce")
        try:
            return StagedArguments(arguments, writes, on_host)
        except ValueError as error:
            raise ArgumentError(str(error)) from None

    def _transfer(self, channel: WorkChannel, tensors: Tensors) -> dist.Work:
        tensor, bootstrap = tensors[0], self._monitor.bootstrap
        on_host = self._needs_host_copy(tensor)
        if channel.peer is None and bootstrap.size == 2 and (tensor.is_cpu or on_host):
            channel = channel._replace(peer=1 - bootstrap.rank)  # So Gloo notices if it is gone.
        if channel.peer is None:
            method, arguments = "recv_anysource", [tensors, channel.tag]
        else:
            method, arguments = channel.kind, [tensors, channel.peer, channel.tag]
        return self._call(method, tensor, self._stage(method, arguments, on_host), channel)

    def _call(
        self, method: str, tensor: torch.Tensor, staged: StagedArguments, channel: WorkChannel
    ) -> dist.Work:
        if not (tensor.is_cuda and self.nccl):
            start = functools.partial(getattr(self.gloo, method), *staged.arguments)
            return self._call_gloo(start, method, staged, channel)
        start = functools.partial(getattr(self.nccl, method), *staged.arguments)
        return self._call_nccl(start, staged, channel.peer)

    def _call_gloo(
        self,
        start: Callable[[], dist.Work],
        method: str,
        staged: StagedArguments,
        channel: WorkChannel,
    ) -> GlooWork:
        has_future = channel == COLLECTIVES and _has_future(method, staged)
        work = GlooWork(start, staged, channel, has_future, self._monitor, self._waiters)
        if self.is_batching and channel == COLLECTIVES:
            work.wait()
        return work

    def _call_nccl(
        self, start: Callable[[], dist.Work], staged: StagedArguments, peer: int | None
    ) -> dist.Work:
        if self._batch is None:
            return self._with_copy_back(start(), [staged], peer)
        self._batch.append((start, staged))
        return COMPLETED

    def _with_copy_back(
        self, work: dist.Work | None, staged_calls: Sequence[StagedArguments], peer: int | None
    ) -> dist.Work:
        """Queue the copies into views behind NCCL's work, which is None on the current stream."""
        with_views = [each for each in staged_calls if each.needs_copy_back]
        if not with_views:
            return work or COMPLETED

        def copy_back() -> None:
            if work:
                work.wait()
            for staged in with_views:
                staged.copy_back()

        if not work:
            copy_back()
            return COMPLETED
        # A stream for each of NCCL's, so that no call waits for one that NCCL would let it pass.
        gpu = with_views[0].outputs[0].get_device()
        if (gpu, peer) not in self._streams:
            self._streams[gpu, peer] = SideStream(gpu)
        outputs = [tensor for each in staged_calls for tensor in each.outputs]
        used = [tensor for each in staged_calls for tensor in each.memory()]
        return self._streams[gpu, peer].start(self._monitor, outputs, used, copy_back)


def _has_future(method: str, staged: StagedArguments) -> bool:
    """Whether a collective of Gloo's ends by itself, in the caller's own tensors."""
    return "reduce_scatter" not in method and not staged.needs_copy_back


def _is_retired(work: dist.Work) -> bool:
    return bool(work.is_retired() if isinstance(work, GlooWork) else work.is_completed())


def _is_captured(tensor: torch.Tensor) -> bool:
    if not tensor.is_cuda:
        return False
    with torch.cuda.device(tensor.device):
        return bool(torch.cuda.is_current_stream_capturing())
