"""The nccl path. Every rank must make the same NCCL calls, whatever its own array's strides."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self

from allreduce.backends.nccl_link import SCRATCH_BYTES, NcclLink, nccl_dtype, nccl_module, nccl_op
from allreduce.backends.staged import ROUTES, Relay, Staging, route_of
from allreduce.backends.steps import Step, Steps
from allreduce.backends.task import Task
from allreduce.devices import layout
from allreduce.fault.flight_recorder import Turn
from allreduce.interrupts import once


class NcclCalls(Step):
    """Calls of a communicator that NCCL must get at once."""

    def __init__(self, link: NcclLink, make: Callable[[Any], None]) -> None:
        self._link = link
        self._make = make

    def take_alone(self) -> None:
        self.take_together([self])

    @classmethod
    def take_together(cls, steps: Sequence[Self]) -> None:
        nccl = nccl_module()
        with contextlib.ExitStack() as stack:
            comms = [stack.enter_context(step._link.use()) for step in steps]
            start, end = once(nccl.groupStart), once(nccl.groupEnd)
            try:
                start()
                for step, comm in zip(steps, comms, strict=True):
                    step._make(comm)
                end()
            except BaseException:  # In a group left open, none of this thread's calls would start.
                start()
                end()
                raise


class NcclLane:
    """NCCL as a carrier of bytes."""

    def __init__(self, link: NcclLink, stream: int) -> None:
        self.stream = stream
        self.outgoing = link.scratch.address
        self.incoming = self.outgoing + SCRATCH_BYTES // 2
        self._link = link
        self._byte = nccl_dtype("uint8")

    def all_to_all(self, slice_bytes: int) -> Steps:
        def send_and_receive(comm: Any) -> None:
            for peer in range(self._link.ranks):
                if peer != self._link.rank:
                    start = peer * slice_bytes
                    comm.send(self.outgoing + start, slice_bytes, self._byte, peer, self.stream)
                    comm.recv(self.incoming + start, slice_bytes, self._byte, peer, self.stream)

        yield NcclCalls(self._link, send_and_receive)

    def gather(self, slice_bytes: int) -> Steps:
        own = self.outgoing + self._link.rank * slice_bytes
        arguments = (own, self.outgoing, slice_bytes, self._byte, self.stream)
        yield NcclCalls(self._link, lambda comm: comm.allGather(*arguments))

    def broadcast(self, nbytes: int, root: int) -> Steps:
        arguments = (self.outgoing, self.outgoing, nbytes, self._byte, root, self.stream)
        yield NcclCalls(self._link, lambda comm: comm.broadcast(*arguments))


class NcclPlan:
    def __init__(self, task: Task, arithmetic: str, link: NcclLink) -> None:
        is_contiguous = all(array.contiguous for array in task.arrays)
        self.header = task.header("nccl", arithmetic=arithmetic, location=is_contiguous)
        self._task = task
        self._link = link
        self._may_go_direct = arithmetic == "native" and is_contiguous and not task.is_list
        # NCCL's own average scales each term, where ours divides the sum.
        self._op = nccl_op("sum" if task.op == "avg" else task.op)
        self._divides = arithmetic == "native" and task.op == "avg"
        self._is_widened = arithmetic == "widened"
        self._dtype = nccl_dtype("float32" if self._is_widened else task.dtype)

        route = route_of(task)
        is_relayed = arithmetic == "ordered" or route != "twoshot"
        self._copies = ("stage_wide", "unstage_wide") if self._is_widened else ("stage", "unstage")
        kernels = ROUTES[route].kernels if is_relayed else self._copies
        template = layout.Call(rank=link.rank, ranks=link.ranks)
        self._staging = Staging(task, link.gpu, template, kernels + ("divide",) * self._divides)
        self._relay = (
            Relay(task, route, self._staging, link.rank, link.ranks) if is_relayed else None
        )

    def steps(self, addresses: Sequence[int], stream: int, turn: Turn) -> Steps:
        link = self._link
        link.connect()
        link.marks.describe(self.header, turn.number, self._task.nbytes)
        link.marks.launch("enter", stream)
        self._staging.set_pointers(addresses)
        if self._may_go_direct and turn.is_alike:
            yield NcclCalls(link, lambda comm: self._call_directly(comm, addresses, stream))
            self._divide(stream)
        elif self._relay:
            yield from self._relay.steps([NcclLane(link, stream)], SCRATCH_BYTES // 2 // link.ranks)
        else:
            yield from self._allreduce_staged(stream)
            self._divide(stream)
        if link.spans_nodes:
            yield from self._vote(stream)
        link.marks.launch("leave", stream)

    def _vote(self, stream: int) -> Steps:
        """See `mark.h`."""
        marks = self._link.marks
        arguments = (marks.ballot, marks.ballot, 1, nccl_dtype("uint64"), nccl_op("sum"), stream)
        marks.launch("vote", stream)
        yield NcclCalls(self._link, lambda comm: comm.allReduce(*arguments))
        marks.launch("count_votes", stream)

    def _call_directly(self, comm: Any, addresses: Sequence[int], stream: int) -> None:
        task, part, whole = self._task, addresses[0], addresses[-1]
        count, dtype = task.arrays[0].count, self._dtype
        if task.collective == "broadcast":
            comm.broadcast(part, part, count, dtype, task.detail, stream)
        elif task.collective == "allgather":
            comm.allGather(part, whole, count, dtype, stream)
        elif task.collective == "reduce_scatter":
            comm.reduceScatter(whole, part, count, dtype, self._op, stream)
        else:
            comm.allReduce(part, part, count, dtype, self._op, stream)

    def _allreduce_staged(self, stream: int) -> Steps:
        staging, scratch = self._staging, self._link.scratch.address
        stage, unstage = self._copies
        for offset, units in staging.chunks(SCRATCH_BYTES // (2 if self._is_widened else 1)):
            staging.launch(stage, stream, units, offset=offset, buffer=scratch)
            yield self._allreduce(scratch, units * staging.coding.elements, stream)
            staging.launch(unstage, stream, units, offset=offset, buffer=scratch)

    def _allreduce(self, address: int, count: int, stream: int) -> NcclCalls:
        arguments = (address, address, count, self._dtype, self._op, stream)
        return NcclCalls(self._link, lambda comm: comm.allReduce(*arguments))

    def _divide(self, stream: int) -> None:
        if self._divides:
            for offset, units in self._staging.chunks():
                self._staging.launch("divide", stream, units, offset=offset)
