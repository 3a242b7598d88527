"""The fallback backend: PyTorch's own Gloo and NCCL, which make the calls that a pipeline lacks.

Those are sends, receives, the sums of sparse tensors, and all on a mixed group's other device.
"""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.gloo import NO_TIMEOUT, connect_gloo, disconnect_gloo, gloo_timeout
from allreduce.bootstrap.waiting import becomes_true
from allreduce.comm.communicator import Communicator
from allreduce.errors import name_ranks
from allreduce.torch.compat import dispatcher, groups
from allreduce.torch.compat.dispatcher import untraced
from allreduce.torch.gloo_work import (
    COLLECTIVES,
    GlooWork,
    WaiterPool,
    WorkChannel,
    WorkCompletion,
)
from allreduce.torch.matching import MessageMatcher
from allreduce.torch.nccl_backends import NcclBackends
from allreduce.torch.runner import ArgumentError, Runner
from allreduce.torch.tensors import StagedArguments, Tensors, for_nccl, tensors_in
from allreduce.torch.work import COMPLETED, Callback, JointWork, SideStream

logger = logging.getLogger("allreduce")

_HeldCall = tuple[Callable[[], object], StagedArguments]  # What starts it, and its tensors.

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
        self._batch: dict[int | None, list[_HeldCall]] = {}  # By peer, or None for collectives.
        self._unfinished: list[GlooWork] = []
        self._unlogged: list[dist.Work] = []
        self._waiters = WaiterPool(bootstrap.timeout)
        self._streams: dict[tuple[int, int | None], SideStream] = {}
        self._pid = os.getpid()
        self.gloo = connect_gloo(bootstrap, dist.PrefixStore("gloo", store))
        self._matcher = MessageMatcher(self.gloo, self._monitor, self._waiters)
        self.nccl: NcclBackends | None = None  # Unless all ranks have GPUs.
        if not comm.topology.ranks_without_gpu and dist.is_nccl_available():
            options = nccl_options or dist.ProcessGroupNCCL.Options()
            groups.put_timeout_in(options, timedelta(seconds=bootstrap.timeout))
            options.group_name, options.global_ranks_in_group = name, list(global_ranks)
            self.nccl = NcclBackends(dist.PrefixStore("nccl", store), bootstrap.rank, options)
        comm.watchdog.health_checks.append(self)
        exit_policy.watch(self.leave)

    def register_with(self, group: dist.ProcessGroup) -> None:
        groups.register_backends(group, self.gloo, self.nccl and self.nccl.whole)

    def set_timeout(self, seconds: float) -> None:
        self._waiters.timeout = seconds
        self.gloo.set_timeout(gloo_timeout(seconds))
        if self.nccl:
            self.nccl.set_timeout(timedelta(seconds=seconds))

    def sum_sparse(
        self, tensor: torch.Tensor, opts: dist.AllreduceOptions, then: Callback
    ) -> dist.Work:
        """Have Gloo sum a sparse tensor, which NCCL cannot. The flight recorder logs the call."""
        if opts.reduceOp != dist.ReduceOp.SUM:
            self._runner.reject("sparse tensors can only be reduced with ReduceOp.SUM")
        if not tensor.is_cpu and not tensor.is_cuda:
            self._runner.reject(f"tensors on '{tensor.device}' are not supported")
        staged = StagedArguments([[tensor]], writes=True, on_host=True)
        staged.then = then
        self._runner.log_fallback()
        given = dist.AllreduceOptions()
        given.timeout = opts.timeout
        start = functools.partial(self.gloo.allreduce, *staged.arguments, given)
        work = self._call_gloo(start, staged, has_own_timeout=opts.timeout > timedelta(0))
        self._unfinished = [*(each for each in self._unfinished if not each.is_retired()), work]
        return work

    def unlogged(
        self, group: dist.ProcessGroup, method: str, *arguments: Any, **keywords: Any
    ) -> dist.Work:
        """Call a `method` of a group that holds our backends, outside the order of our calls."""
        tensor = next(tensors_in(arguments))
        staged = _stage(arguments, self._writes(method, arguments, keywords))
        start = functools.partial(getattr(group, method), *staged.arguments, **keywords)
        if tensor.is_cuda:
            return self._call_nccl(start, staged, None) if self.nccl else start()
        if _has_future(method, staged) and not self._runner.is_batching:
            work = start()  # Gloo's own, which also serves callers that keep only a C++ half.
            running = (each for each in (*self._unlogged, work) if not each.is_completed())
            self._unlogged = [each for each in running if not isinstance(each, dispatcher.FakeWork)]
            return work
        return self._call_gloo(start, staged)

    def finish_collectives(self) -> None:
        """Wait for the earlier sparse sums, as a barrier of PyTorch's own backends does."""
        while self._unfinished:
            if not (work := self._unfinished.pop()).is_retired():
                work.wait()

    def point_to_point(
        self,
        channel: WorkChannel,
        tensors: Tensors,
        batch: Sequence[dist.P2POp] | None,
        then: Callback,
    ) -> dist.Work | None:
        """Make a send or a receive, which on the CPU `then` follows.

        The first call of a `batch` makes them all, and the others return no work.
        """
        self._monitor.check()
        if batch is None:
            return self._transfer(channel, tensors, then)
        if not batch:
            return None
        self.begin_batch()
        try:
            for each in batch:
                kind = "send" if each.op is dist.isend else "recv"
                self._transfer(WorkChannel(kind, each.group_peer, each.tag), [each.tensor], None)
        except BaseException:
            self._runner.is_batching = False
            raise
        return self.end_batch()

    def begin_batch(self) -> None:
        """Hold back NCCL's calls until `end_batch`."""
        self._batch, self._runner.is_batching = {}, True

    def end_batch(self) -> dist.Work:
        """Give NCCL the held calls at once, or two ranks that both begin with a send would hang."""
        calls, self._batch, self._runner.is_batching = self._batch, {}, False
        # In this order, no two ranks wait for each other to connect with a third.
        peers = sorted(calls, key=lambda peer: -1 if peer is None else peer)
        works = [self._coalesce(peer, calls[peer]) for peer in peers]
        return JointWork(works) if len(works) > 1 else next(iter(works), COMPLETED)

    def close(self, reason: str, hurry: bool) -> None:
        """Shut both backends down, once this rank has left the pipeline."""
        self.leave(reason, hurry)
        if self.nccl and not self._monitor.fault():
            self.nccl.shutdown()

    def inspect(self) -> None:
        """Do nothing, since Gloo and NCCL keep their own deadlines."""

    def abort(self) -> None:
        if self.nccl:
            self.nccl.abort()

    def leave(self, reason: str, hurry: bool) -> None:
        """End Gloo's calls and their threads: one that wakes as Python exits aborts the process."""
        exit_policy.forget(self.leave)
        waiters, monitor = self._waiters, self._monitor
        if waiters.is_closed or os.getpid() != self._pid:
            return
        try:
            if not hurry:
                becomes_true(lambda: monitor.fault() or not self._is_needed(), waiters.timeout)
        finally:
            waiters.close()
            disconnect_gloo(self.gloo)
            if not becomes_true(self._is_idle, _THREADS_SECONDS):
                monitor.bootstrap.keep_for_ever(self.gloo)  # Its end would wait for a stuck call.
            self._unfinished, self._unlogged = [], []
            if peers := {each.peer for each in waiters.failed if each.kind == "send"}:
                unsent = name_ranks(rank for rank in peers if rank is not None)
                logger.warning("rank %d: its sends to %s were not received", monitor.rank, unsent)

    def _is_idle(self) -> bool:
        """Whether all of Gloo's calls have ended."""
        return not self._waiters.unfinished() and all(
            each.is_completed() for each in self._unlogged
        )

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

    def _writes(self, method: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
        """Whether a collective writes this rank's first argument."""
        if method not in ("broadcast", "reduce"):
            return True
        root = arguments[1] if len(arguments) > 1 else keywords.get("root", 0)
        return bool(getattr(root, "rootRank", root) == self._monitor.rank) == (method == "reduce")

    def _transfer(self, channel: WorkChannel, tensors: Tensors, then: Callback) -> dist.Work:
        if len(tensors) != 1 or tensors[0].layout is not torch.strided:
            raise ArgumentError("a send or a receive takes one tensor, which must not be sparse")
        is_receive = channel.kind == "recv"
        if tensors[0].is_cuda and self.nccl:
            if channel.peer is None:
                raise ArgumentError("NCCL cannot receive from any rank; name the sender")
            staged = _stage(tensors, is_receive)
            backend, peer = self.nccl.whole, channel.peer
            if self._runner.is_batching:
                backend, peer = self.nccl.pair_with(peer), int(peer > self._monitor.rank)
            arguments = [for_nccl(*staged.arguments)], peer, channel.tag
            start = functools.partial(getattr(backend, channel.kind), *arguments)
            return self._call_nccl(start, staged, channel.peer)
        self._require_reachable(channel, tensors[0])
        staged = _stage(tensors, is_receive, on_host=True)  # Gloo cannot send from a GPU.
        staged.then = then
        post = self._matcher.receive if is_receive else self._matcher.send
        start = functools.partial(post, channel, staged)
        return GlooWork(start, staged.outputs, channel, self._monitor, self._waiters)

    def _require_reachable(self, channel: WorkChannel, tensor: torch.Tensor) -> None:
        """Check what would crash Gloo."""
        rank, size = self._monitor.rank, self._monitor.bootstrap.size
        if size == 1 or channel.peer == rank or not 0 <= (channel.peer or 0) < size:
            raise ArgumentError(
                f"the peer of rank {rank} must be another of the group's {size}, not {channel.peer}"
            )
        if not tensor.is_cpu and not tensor.is_cuda:
            raise ArgumentError(f"tensors on '{tensor.device}' are not supported")

    def _call_gloo(
        self,
        collective: Callable[[], dist.Work],
        staged: StagedArguments,
        has_own_timeout: bool = False,
    ) -> GlooWork:
        def start() -> WorkCompletion:
            return self._waiters.add(COLLECTIVES, functools.partial(finish, collective()))

        def finish(work: dist.Work) -> None:
            with torch.inference_mode():  # A reduce-scatter writes its output in the wait.
                work.wait(NO_TIMEOUT)
            staged.copy_back()

        work = GlooWork(
            start, staged.outputs, COLLECTIVES, self._monitor, self._waiters, has_own_timeout
        )
        if self._runner.is_batching:
            work.wait()
        return work

    def _call_nccl(
        self, start: Callable[[], dist.Work], staged: StagedArguments, peer: int | None
    ) -> dist.Work:
        if not self._runner.is_batching:
            return self._with_copy_back(start(), [staged], peer)
        self._batch.setdefault(peer, []).append((start, staged))
        return COMPLETED

    def _coalesce(self, peer: int | None, calls: Sequence[_HeldCall]) -> dist.Work:
        assert self.nccl
        backend = self.nccl.whole if peer is None else self.nccl.pair_with(peer)
        groups.start_coalescing(backend)
        try:
            for start, _ in calls:
                start()
        finally:
            work = groups.end_coalescing(backend)
        return self._with_copy_back(work, [staged for _, staged in calls], peer)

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


def _stage(arguments: Sequence[Any], writes: bool, on_host: bool = False) -> StagedArguments:
    try:
        return StagedArguments(arguments, writes, on_host)
    except ValueError as error:
        raise ArgumentError(str(error)) from None
