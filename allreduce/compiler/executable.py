"""A program that is loaded on its device, with memory to run in."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from allreduce.arrays import Library
from allreduce.comm.communicator import Communicator
from allreduce.compiler import on_cpu
from allreduce.compiler.actions import Action, load_exchange
from allreduce.compiler.collective_nodes import Exchange
from allreduce.compiler.memory import stored
from allreduce.compiler.nodes import Step
from allreduce.compiler.program import Program, Switches
from allreduce.compiler.trace import Script

if TYPE_CHECKING:
    from allreduce.compiler.replay import Replayer
    from allreduce.ops.gpu import OpGpu


class Arena:
    """The temporaries of a function's programs on one stream, where they can only run in turn."""

    def __init__(self, library: Library, device: Any) -> None:
        self.nbytes = 0
        self._library, self._device = library, device
        self._array: Any = None
        self._address = 0

    def fit(self, nbytes: int) -> None:
        """The library reuses memory in the order of its stream, so this may be freed at once."""
        if self.nbytes > 2 * nbytes:
            self.nbytes, self._array = nbytes, None
        elif self.nbytes < nbytes:  # In strides, or a pool would keep a block for each new shape.
            self.nbytes, self._array = max(nbytes, self.nbytes * 3 // 2), None

    def address(self) -> int:
        """The arena's stream must be the current one."""
        if self._array is None:
            self._array = self._library.empty((self.nbytes,), "uint8", self._device)
            self._address = self._library.inspect(self._array)[0]
        return self._address


class Executable:
    def __init__(self, script: Script, program: Program, arena: Arena, switches: Switches) -> None:
        self.script, self.arena = script, arena
        self.arena_bytes = program.memory.arena_bytes
        self.replayer: Replayer | None = None
        graph = program.graph
        self._graph, self._memory = graph, program.memory
        self._gpu: OpGpu | None = None
        self._reuses_results = switches.reuse_results
        self._results: list[tuple[Any, int]] = []  # With their addresses.
        self._result_views = [stored(graph.made[buffer]) for buffer in graph.returned]
        self._in_arena = (-1, list[int]())  # The arena's address, and the table's end for it.
        self._actions: list[Action] = []
        self._begun = 0  # Of the actions, in the last run.
        if graph.gpu is None:
            self._load(program, on_cpu.load_step, uses_pdl=False)
        else:
            self._load_on_gpu(program, graph.gpu, switches)
        for comm in self.unreached():
            comm.dependents.add(self)
        # Until one of its pipelines closes. If NCCL has yet to connect, it serves for one run.
        self.is_open = not any(action.is_provisional for action in self._actions)

    def run(self, addresses: list[int], stream: int) -> list[Any]:
        """Take the addresses of what is given, and return the arrays of `script.returned`."""
        self._begun = 0
        results = self._make_results(addresses)
        gpu = self._gpu
        if gpu and gpu.is_capturing(stream):  # The caller's own graph takes the launches.
            with gpu.graph_memory(self.arena_bytes, stream) as arena:
                self._run_each(self._table(addresses, results, self._table_end(arena)), stream)
            return [array for array, _ in results]
        if (arena := self.arena.address()) != self._in_arena[0]:
            self._in_arena = arena, self._table_end(arena)
            if self.replayer:
                self.replayer.drop()
        table = self._table(addresses, results, self._in_arena[1])
        (self.replayer.run if self.replayer else self._run_each)(table, stream)
        return [array for array, _ in results]

    def unreached(self) -> set[Communicator]:
        """Return the pipelines with a call that the last run failed before."""
        return {each.collective.comm for each in self._actions[self._begun :] if each.collective}

    def release(self) -> None:
        """Let go of a pipeline's memory. NCCL cannot even close while a graph holds it."""
        self.is_open, self.replayer, self._actions = False, None, []

    def _load(
        self, program: Program, load_step: Callable[[Step], list[Action]], uses_pdl: bool
    ) -> None:
        for step in program.steps:
            if isinstance(step, Exchange):
                self._actions += load_exchange(step, program.graph, uses_pdl)
            else:
                self._actions += load_step(step)

    def _load_on_gpu(self, program: Program, index: int, switches: Switches) -> None:
        from allreduce.compiler import on_gpu, replay
        from allreduce.ops.gpu import gpu_at

        self._gpu = gpu_at(index)
        loader = on_gpu.Loader(self._gpu, program.graph, switches.dependent_launch)
        self._load(program, loader.load, switches.dependent_launch)
        self.arena_bytes += loader.scratch_bytes
        if switches.graphs:
            movable = [*range(program.graph.given), *program.memory.results]
            self.replayer = replay.Replayer(self._gpu, self._actions, movable)

    def _run_each(self, table: Sequence[int], stream: int) -> None:
        for action in self._actions:
            self._begun += 1
            action.run(table, stream)

    def _make_results(self, addresses: Sequence[int]) -> list[tuple[Any, int]]:
        if self._results and not self._takes_own_results(addresses):
            return self._results
        library, device = self._graph.library, self._graph.device
        arrays = [library.empty(view.shape, view.dtype, device) for view in self._result_views]
        results = [(array, library.inspect(array)[0]) for array in arrays]
        if self._reuses_results:
            self._results = results
        return results

    def _takes_own_results(self, addresses: Sequence[int]) -> bool:
        """As in `x = f(x)`, where a step might overwrite what a later one reads."""
        taken = sorted(addresses)
        return any(
            bisect_left(taken, start) < bisect_left(taken, start + view.count * view.itemsize)
            for (_, start), view in zip(self._results, self._result_views, strict=True)
        )

    def _table_end(self, arena: int) -> list[int]:
        """What follows the given addresses. As for a single op, it ends with the scratch and 0."""
        offsets = (self._memory.offsets.get(buffer, 0) for buffer in self._graph.made)
        return [*(arena + offset for offset in offsets), arena + self._memory.arena_bytes, 0]

    def _table(
        self, addresses: list[int], results: Sequence[tuple[Any, int]], end: list[int]
    ) -> list[int]:
        table = addresses + end
        for buffer, index in self._memory.results.items():
            table[buffer] = results[index][1]
        return table
