"""The GPU calls of a `LocalPipeline`: one thread drives the executors of all its ranks."""

import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from allreduce.arrays import Array, Stream
from allreduce.backends.plan import Frame, Step
from allreduce.comm.executor import Executor, PreparedCall
from allreduce.interrupts import Scope, state


class RankCall(NamedTuple):
    """One rank's part in a call."""

    executor: Executor
    prepared: PreparedCall
    addresses: Sequence[int]
    stream: Stream
    home: Executor  # That of the rank on whose GPU the stream is.
    borrowed: Sequence[Array] = ()  # Its arrays, if the caller named the stream.

    def run(self) -> None:
        self.executor.run(self.prepared, self.addresses, self.stream)


def on_side_streams(calls: Sequence[RankCall], run: Callable[[Sequence[RankCall]], None]) -> None:
    """Move each rank's call to its own stream, `run` them there, and join the callers' streams.

    Ranks may share the caller's stream, and wait for each other. So all fork before any joins.
    """
    forked: list[RankCall] = []

    def join() -> None:  # Doing it twice does no harm.
        for call, moved in zip(calls, forked, strict=False):
            call.executor.order.leave(moved.stream)
            call.executor.side_stream.join(call.stream, [moved.stream], call.home.side_stream)

    try:
        for call in calls:
            (side,) = call.executor.side_stream.fork(call.stream, call.home.side_stream)
            forked.append(call._replace(stream=side))
            call.executor.order.enter(side)
        run(forked)
        join()
    except BaseException:
        join()
        raise
    for call in forked:
        if call.borrowed:
            call.executor.keep_alive(call.prepared, call.borrowed, call.stream)


def run_in_lockstep(calls: Sequence[RankCall], is_capturing: bool) -> None:
    """Queue all the ranks' plans from this thread, so that their collective steps come together."""
    with calls[0].executor.nvtx.range(calls[0].prepared.label), _CollectorPaused():
        # A rank that fused its epilogue has a plan fewer.
        for plans in itertools.zip_longest(*(call.prepared.plans for call in calls)):
            pairs = [(call, plan) for call, plan in zip(calls, plans, strict=True) if plan]
            is_alike = len({plan.header for _, plan in pairs}) == 1
            frames, runs = [], []
            for call, plan in pairs:
                frame = Frame(
                    plan.select(call.addresses), [call.stream], call.executor.order.context
                )
                if plan.parameter:
                    plan.parameter.set_pointers(frame.addresses)
                frames.append(frame)
                runs.append(call.executor.begin(plan, frame, is_capturing, is_alike))
            if pairs[0][1].only_kernel:
                Step.run_together(list(map(next, runs)), frames)
            else:
                _run_steps_in_lockstep(runs, frames)


def _run_steps_in_lockstep(runs: Sequence[Iterator[Step]], frames: Sequence[Frame]) -> None:
    while steps := list(filter(None, map(_up_to_a_collective_step, runs, frames))):
        with frames[0].context:  # A library may change the current device; this changes it back.
            type(steps[0]).run_together(steps, frames)


def _up_to_a_collective_step(steps: Iterator[Step], frame: Frame) -> Step | None:
    """Run a rank's steps until one is collective, and return that one."""
    with frame.context:
        for step in steps:
            if step.is_collective:
                return step
            step.run(frame)
    return None


class _CollectorPaused(Scope):
    """Keeps Python from collecting garbage. Freeing GPU memory waits for the GPU, where a kernel
    may be waiting for one that is yet to be launched."""

    def __enter__(self) -> None:
        state.undos.append(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
