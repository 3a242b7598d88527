"""A graph of our own with a pipeline's calls in it. Peers see each replay as those calls, made
eagerly, so they need not know whether or when this rank captured."""

from collections.abc import Callable, Sequence

from allreduce.comm.communicator import Communicator
from allreduce.comm.planner import Prepared
from allreduce.comm.submit import Submit
from allreduce.fault.flight_recorder import Turn
from allreduce.fault.signatures import make_header


def capture(comm: Communicator, submit: Submit, addresses: Sequence[int], stream: int) -> None:
    def queue() -> None:
        with comm.streams.own_capture():
            comm.submit(submit, addresses, stream)

    comm.call(queue)


def compare_graphs(comm: Communicator, digest: int, meeting: int) -> Turn:
    """Collective. Find out whether all ranks hold the graph that they captured after a meeting."""

    def meet() -> Turn:
        comm.catch_up()
        return comm.flight_recorder.barrier(make_header("replay", detail=digest, location=meeting))

    return comm.call(meet)


class Replay:
    def __init__(self, comm: Communicator, calls: Sequence[Prepared]) -> None:
        self._comm = comm
        # `compare_graphs` stands for those of NCCL.
        ours = (call for call in calls if "nccl" not in call.paths)
        self._headers = b"".join(plan.header for call in ours for plan, _ in call.plans)
        self._host_counted = [nbytes for call in calls for nbytes in call.host_counted]

    def run(self, launch: Callable[[], None], stream: int) -> None:
        """`launch` launches the graph on the stream."""
        self._comm.call(self._queue, launch, stream)

    def _queue(self, launch: Callable[[], None], stream: int) -> None:
        parts = self._comm
        self._comm.catch_up()
        parts.flight_recorder.reconcile()

        def queue(is_capturing: bool) -> None:
            parts.flight_recorder.log_all(self._headers)
            launch()

        parts.streams.queue_call(stream, queue)
        parts.host_counters.calls += len(self._host_counted)
        parts.host_counters.bytes += sum(self._host_counted)
