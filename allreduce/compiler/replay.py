"""Runs actions as CUDA graphs. Importing this needs cuda-bindings.

One graph holds them all, unless some cannot be in it: it is then cut where they come. A kernel
whose arrays have moved gets new arguments, and the graph is kept.
"""

import functools
import itertools
import operator
import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence

from allreduce._native import HostStep, Replay, Step
from allreduce.comm.executor import replay_of
from allreduce.compiler.actions import Action, Run, Table, runner_of
from allreduce.devices.graphs import CudaGraph
from allreduce.errors import AllreduceError
from allreduce.ops.gpu import OpGpu


class Replayer:
    """Captures a compiled function's actions at its first run, and replays them after."""

    def __init__(self, gpu: OpGpu, actions: Sequence[Action], movable: Collection[int]) -> None:
        """`movable` are the buffers whose addresses may change from call to call."""
        self.captures = 0
        self.whole: Replay | None = None  # If a run is nothing but the launch of one graph.
        self._gpu, self._actions, self._movable = gpu, actions, set(movable)
        self._ranks = {(call.comm, call.executor) for each in actions if (call := each.collective)}
        self._inside = list(map(self._can_capture, actions))
        # Those that take their addresses once and for all, as cuBLAS does.
        self._rigid = {
            index: self._movable.intersection(action.buffers)
            for index, action in enumerate(actions)
            if self._inside[index]
            and not action.arguments
            and self._movable.intersection(action.buffers)
        }
        with_nccl = [
            (index, action.collective.prepared.label)
            for index, action in enumerate(each for each in actions if each.collective)
            if action.collective
            and action.collective.prepared.connections
            and self._can_capture(action)
        ]
        self._nccl_digest = zlib.crc32(repr(with_nccl).encode()) if with_nccl else None
        self._capture_number = 0  # The sequence number at which all ranks captured NCCL's calls.
        self._runs: list[Run] = []
        self._captured: Table = ()

    def run(self, table: Table, stream: int) -> None:
        """The GPU's context must be current."""
        if self._runs and self._rigid:
            self._leave_out_what_moved(table)
        try:
            if self._nccl_digest is not None:
                self._agree(self._nccl_digest)
            if not self._runs:
                self._capture(table)
        except AllreduceError as fault:
            if not any(comm.defers(fault) for comm, _ in self._ranks):
                raise
            _run_each(self._actions, table, stream)
            return
        for run in self._runs:
            run(table, stream)

    def drop(self) -> None:
        self._runs, self.whole = [], None

    def fixed_buffers(self) -> list[int]:
        """Return the movable buffers that the graphs cannot follow."""
        return [buffer for buffers in self._rigid.values() for buffer in buffers]

    def _can_capture(self, action: Action) -> bool:
        if action.is_provisional:
            return False
        if action.collective is None:
            return True
        if action.collective.prepared.blocks_host:
            return False
        if action.collective.prepared.connections:
            # All ranks must capture NCCL's calls together, so it must not be for an address.
            return len(self._ranks) == 1 and self._movable.isdisjoint(action.buffers)
        return True

    def _leave_out_what_moved(self, table: Table) -> None:
        """Run eagerly what has moved: it will again, and a launch costs far less than a capture."""
        for index, buffers in list(self._rigid.items()):
            if any(table[buffer] != self._captured[buffer] for buffer in buffers):
                self._inside[index] = False
                del self._rigid[index]
                self.drop()

    def _agree(self, digest: int) -> None:
        """Drop the graph unless all ranks hold the same capture, which NCCL's calls require."""
        ((comm, executor),) = self._ranks
        own = self._capture_number if self._runs else 0
        entry = comm.call(executor.compare_graphs, digest, own)
        if not (own and entry.is_alike):
            self._capture_number = entry.number
            self.drop()

    def _capture(self, table: Table) -> None:
        runs: list[Run] = []
        replay = None
        for is_inside, group in itertools.groupby(
            zip(self._inside, self._actions, strict=True), operator.itemgetter(0)
        ):
            actions = [action for _, action in group]
            if is_inside:
                run, replay = _capture_segment(self._gpu, actions, table, self._movable)
                runs.append(run)
            else:
                runs += [action.run for action in actions]
        self._runs, self._captured = runs, table
        self.whole = replay if len(runs) == 1 and self._nccl_digest is None else None
        self.captures += 1


def _run_each(actions: Sequence[Action], table: Table, stream: int) -> None:
    """After an elastic pipeline's loss, the ops still run, and only its own calls do nothing."""
    for action in actions:
        action.run(table, stream)


def _capture_segment(
    gpu: OpGpu, actions: Sequence[Action], table: Table, movable: set[int]
) -> tuple[Run, Replay | None]:
    """Capture actions in one graph. Return what launches it: for Python, and for native code."""
    graph = CudaGraph(gpu.context)
    calls = defaultdict(list)
    with graph.capture() as stream:
        for action in actions:
            if call := action.collective:
                calls[call.comm, call.executor].append(call.prepared)
            (call.capture if call else action.run)(table, stream)
            if action.arguments and not movable.isdisjoint(action.buffers):
                graph.track_last_kernel(stream, action.arguments, table)
    run: Run = graph.run
    replay = Replay(graph)
    # The launch is a call of each pipeline, so with several, one's call is the step of the next's.
    launch: Step = graph
    eagerly = functools.partial(_run_each, actions)
    for (comm, executor), own in calls.items():
        prepared = replay_of(own, launch)
        run, replay = runner_of(comm, executor, prepared, eagerly), Replay(comm.warm, prepared)
        launch = HostStep(run)
    return run, replay if len(calls) <= 1 else None
