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

from allreduce.comm.replays import Replay, compare_graphs
from allreduce.compiler.actions import Action, Run, Table
from allreduce.devices.graphs import CudaGraph
from allreduce.ops.gpu import OpGpu


class Replayer:
    def __init__(self, gpu: OpGpu, actions: Sequence[Action], movable: Collection[int]) -> None:
        """`movable` are the buffers whose addresses may change from call to call."""
        self.captures = 0
        self._gpu, self._actions, self._movable = gpu, actions, set(movable)
        self._communicators = {action.collective.comm for action in actions if action.collective}
        self._inside = list(map(self._can_capture, actions))
        # Those that take their addresses once and for all, as cuBLAS does.
        self._rigid = {
            place: self._movable.intersection(action.buffers)
            for place, action in enumerate(actions)
            if self._inside[place]
            and not action.arguments
            and self._movable.intersection(action.buffers)
        }
        with_nccl = [
            (place, action.collective.prepared.label)
            for place, action in enumerate(each for each in actions if each.collective)
            if action.collective
            and "nccl" in action.collective.prepared.paths
            and self._can_capture(action)
        ]
        self._nccl_digest = zlib.crc32(repr(with_nccl).encode()) if with_nccl else None
        self._meeting = 0  # That at which all ranks chose to capture NCCL's calls.
        self._runs: list[Run] = []
        self._captured: Table = ()

    def run(self, table: Table, stream: int) -> None:
        if self._runs and self._rigid:
            self._leave_out_what_moved(table)
        if self._nccl_digest is not None:
            self._agree(self._nccl_digest)
        if not self._runs:
            self._capture(table)
        for run in self._runs:
            run(table, stream)

    def drop(self) -> None:
        self._runs = []

    def _can_capture(self, action: Action) -> bool:
        if action.is_provisional:
            return False
        paths = action.collective.prepared.paths if action.collective else ()
        if "nccl" in paths:  # All ranks must capture together, so it must not be for an address.
            return len(self._communicators) == 1 and self._movable.isdisjoint(action.buffers)
        return "mpi" not in paths

    def _leave_out_what_moved(self, table: Table) -> None:
        """It is likely to move again, and a launch costs far less than a capture."""
        for place, buffers in list(self._rigid.items()):
            if any(table[buffer] != self._captured[buffer] for buffer in buffers):
                self._inside[place] = False
                del self._rigid[place]
                self.drop()

    def _agree(self, digest: int) -> None:
        """NCCL's calls replay only beside those of the same capture on the other ranks."""
        (comm,) = self._communicators
        own = self._meeting if self._runs else 0
        turn = compare_graphs(comm, digest, own)
        if not (own and turn.is_alike):
            self._meeting = turn.number
            self.drop()

    def _capture(self, table: Table) -> None:
        runs: list[Run] = []
        for is_inside, group in itertools.groupby(
            zip(self._inside, self._actions, strict=True), operator.itemgetter(0)
        ):
            actions = [action for _, action in group]
            if is_inside:
                runs.append(_Segment(self._gpu, actions, table, self._movable).run)
            else:
                runs += [action.run for action in actions]
        self._runs, self._captured = runs, table
        self.captures += 1


class _Segment:
    def __init__(
        self, gpu: OpGpu, actions: Sequence[Action], table: Table, movable: set[int]
    ) -> None:
        self._table = table
        self._users = defaultdict(list)  # The kernels that take each buffer that may move.
        self._graph = graph = CudaGraph(gpu.context)
        with graph.capture() as stream:
            for action in actions:
                (action.collective.capture if action.collective else action.run)(table, stream)
                if action.arguments and (buffers := movable.intersection(action.buffers)):
                    user = graph.last_kernel(stream), action.arguments
                    for buffer in buffers:
                        self._users[buffer].append(user)
        calls = defaultdict(list)
        for collective in filter(None, (action.collective for action in actions)):
            calls[collective.comm].append(collective.prepared)
        self._replays = list(itertools.starmap(Replay, calls.items()))

    def run(self, table: Table, stream: int) -> None:
        launch = functools.partial(self._launch, table, stream)
        for replay in self._replays:
            launch = functools.partial(replay.run, launch, stream)
        launch()

    def _launch(self, table: Table, stream: int) -> None:
        if table != self._table:
            old, self._table = self._table, ()  # If this is cut short, all are set the next time.
            moved = (
                users
                for buffer, users in self._users.items()
                if not old or table[buffer] != old[buffer]
            )
            for kernel, arguments in dict(itertools.chain.from_iterable(moved)).items():
                self._graph.set_arguments(kernel, arguments(table))
            self._table = table
        self._graph.launch(stream)
