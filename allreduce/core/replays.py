"""A graph of our own with a pipeline's calls in it. Peers see each replay as those calls, made
eagerly, so they need not know whether or when this rank captured."""

from collections.abc import Callable, Sequence

from allreduce.core.endpoint import Endpoint
from allreduce.core.planner import Prepared
from allreduce.core.submit import Submit
from allreduce.group.ledger import Turn
from allreduce.group.signatures import make_header


def capture(end: Endpoint, submit: Submit, addresses: Sequence[int], stream: int) -> None:
    def queue() -> None:
        with end.parts.streams.own_capture():
            end.submit(submit, addresses, stream)

    end.call(queue)


def compare_graphs(end: Endpoint, digest: int, meeting: int) -> Turn:
    """Collective. Find out whether all ranks hold the graph that they captured after a meeting."""

    def meet() -> Turn:
        end.catch_up()
        return end.parts.ledger.meet(make_header("replay", detail=digest, location=meeting))

    return end.call(meet)


class Replay:
    def __init__(self, end: Endpoint, calls: Sequence[Prepared]) -> None:
        self._end = end
        # `compare_graphs` stands for those of NCCL.
        ours = (call for call in calls if "nccl" not in call.paths)
        self._headers = b"".join(plan.header for call in ours for plan, _ in call.plans)
        self._untallied = [nbytes for call in calls for nbytes in call.untallied]

    def run(self, launch: Callable[[], None], stream: int) -> None:
        """`launch` launches the graph on the stream."""
        self._end.call(self._queue, launch, stream)

    def _queue(self, launch: Callable[[], None], stream: int) -> None:
        parts = self._end.parts
        self._end.catch_up()
        parts.ledger.settle()

        def queue(is_capturing: bool) -> None:
            parts.ledger.log_all(self._headers)
            launch()

        parts.streams.queue_call(stream, queue)
        parts.host_tally.calls += len(self._untallied)
        parts.host_tally.bytes += sum(self._untallied)
