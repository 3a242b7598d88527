"""Loads a program on its device, and runs it.

Each step becomes *actions*, which find their arrays in a *table* of the buffers' addresses. What
needs cuda-bindings is imported only for a GPU.
"""

import contextlib
import itertools
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from allreduce.arrays import Array, DeviceLike, Library, Stream, numpy_at
from allreduce.comm.communicator import Communicator
from allreduce.compiler.actions import Action, Table, load_collective
from allreduce.compiler.memory import stored
from allreduce.compiler.nodes import CollectiveNode, FusionGroup, Graph, Node
from allreduce.compiler.program import CompileOptions, Program
from allreduce.compiler.trace import SymbolicTrace
from allreduce.dtypes import numpy_dtype
from allreduce.ops.memory import Allocator, allocator
from allreduce.ops.op import LocalOp
from allreduce.ops.plan import OpLaunch
from allreduce.ops.quantized import HostOperand, Quantized
from allreduce.ops.view import NUMBER, TensorView

if TYPE_CHECKING:
    from allreduce.compiler.replay import Replayer
    from allreduce.ops.gpu import OpGpu


class TemporaryArena:
    """The temporaries of a function's programs on one stream, where they can only run in turn."""

    def __init__(self, library: Library, device: DeviceLike) -> None:
        self.nbytes = 0
        self._library, self._device = library, device
        self.array: Array = None
        self._address = 0

    def fit(self, nbytes: int) -> None:
        """Grow or shrink. The old memory can go at once: the library reuses it in stream order."""
        if self.nbytes > 2 * nbytes:
            self.nbytes, self.array = nbytes, None
        elif self.nbytes < nbytes:  # In strides, or a pool would keep a block for each new shape.
            self.nbytes, self.array = max(nbytes, self.nbytes * 3 // 2), None

    def address(self) -> int:
        """Return the address, and allocate if need be. The arena's stream must be current."""
        if self.array is None:
            self.array = self._library.empty((self.nbytes,), "uint8", self._device)
            self._address = self._library.inspect(self.array)[0]
        return self._address


class _InArena(NamedTuple):
    """The end of a program's table, for one address of the arena."""

    address: int
    table_end: list[int]


class Executable:
    """A program that is loaded on its device, with memory to run in."""

    def __init__(
        self,
        symbolic: SymbolicTrace,
        program: Program,
        arena: TemporaryArena,
        options: CompileOptions,
    ) -> None:
        self.symbolic, self.arena = symbolic, arena
        self.arena_bytes = program.memory.arena_bytes
        self.replayer: Replayer | None = None
        graph = program.graph
        self._graph, self._memory = graph, program.memory
        self.gpu: OpGpu | None = None
        self.result_slots = program.memory.results  # With the index of each one's result.
        self._reuses_results = options.reuse_results
        self._results: list[tuple[Array, int]] = []  # With their addresses.
        self._result_views = [stored(graph.made[buffer]) for buffer in graph.returned]
        self._in_arena = _InArena(-1, [])
        self._actions: list[Action] = []
        self._begun = 0  # Of the actions, in the last run.
        if graph.gpu is None:
            self._load(program, _load_on_cpu, uses_pdl=False)
        else:
            self._load_on_gpu(program, graph.gpu, options)
        for comm in self.unreached():
            comm.dependents.add(self)
        # Until one of its pipelines closes. If NCCL has yet to connect, it serves for one run.
        self.is_reusable = not any(action.is_provisional for action in self._actions)

    def run(self, addresses: list[int], stream: Stream) -> tuple[list[Array], Table | None]:
        """Take the addresses of what is given, and return the arrays of `symbolic.returned`.

        With them comes the table, unless that was only good for the caller's capture.
        """
        self._begun = 0
        results = self._make_results(addresses)
        made, gpu = [array for array, _ in results], self.gpu
        if gpu and gpu.is_capturing(stream):  # The caller's own graph takes the launches.
            with gpu.context, gpu.graph_memory(self.arena_bytes, stream) as arena:
                self._run_each(self._table(addresses, results, self._table_end(arena)), stream)
            return made, None
        if (arena := self.arena.address()) != self._in_arena.address:
            self._in_arena = _InArena(arena, self._table_end(arena))
            if self.replayer:
                self.replayer.drop()
        table = self._table(addresses, results, self._in_arena.table_end)
        self.run_table(table, stream)
        return made, table

    def run_table(self, table: Table, stream: Stream) -> None:
        """Run on a table whose temporaries lie where those of the last `run` did."""
        self._begun = 0
        with self.gpu.context if self.gpu else contextlib.nullcontext():
            (self.replayer.run if self.replayer else self._run_each)(table, stream)

    def allocators(self) -> list[Allocator]:
        """Return what gives a warm call each of its results."""
        if self._results:
            return [itertools.repeat(array).__next__ for array, _ in self._results]
        library, device = self._graph.library, self._graph.device
        return [allocator(view, library, device) for view in self._result_views]

    def reused_slots(self) -> list[tuple[int, int]]:
        """Return a slot and the bytes of each result that the next call will overwrite."""
        slots = {index: slot for slot, index in self.result_slots.items()} if self._results else {}
        sizes = [view.count * view.itemsize for view in self._result_views]
        return [(slot, sizes[index]) for index, slot in slots.items()]

    def unreached(self) -> set[Communicator]:
        """Return the communicators with a call that the last run failed before."""
        return {each.collective.comm for each in self._actions[self._begun :] if each.collective}

    def release(self) -> None:
        """Let go of a pipeline's memory. NCCL cannot even close while a graph holds it."""
        self.is_reusable, self.replayer, self._actions = False, None, []

    def _load(
        self, program: Program, load_group: Callable[[FusionGroup], list[Action]], uses_pdl: bool
    ) -> None:
        for step in program.steps:
            if isinstance(step, CollectiveNode):
                self._actions += load_collective(step, program.graph, uses_pdl)
            else:
                self._actions += load_group(step)

    def _load_on_gpu(self, program: Program, index: int, options: CompileOptions) -> None:
        from allreduce.compiler.replay import Replayer
        from allreduce.ops.gpu import gpu_at

        self.gpu = gpu_at(index)
        loader = _GpuLoader(self.gpu, program.graph, options.dependent_launch)
        self._load(program, loader.load, options.dependent_launch)
        self.arena_bytes += loader.scratch_bytes
        if options.graphs:
            movable = [*range(program.graph.given), *self.result_slots]
            self.replayer = Replayer(self.gpu, self._actions, movable)

    def _run_each(self, table: Sequence[int], stream: Stream) -> None:
        for action in self._actions:
            self._begun += 1
            action.run(table, stream)

    def _make_results(self, addresses: Sequence[int]) -> list[tuple[Array, int]]:
        if self._results and not self._takes_own_results(addresses):
            return self._results
        library, device = self._graph.library, self._graph.device
        arrays = [library.empty(view.shape, view.dtype, device) for view in self._result_views]
        results = [(array, library.inspect(array)[0]) for array in arrays]
        if self._reuses_results:
            self._results = results
        return results

    def _takes_own_results(self, addresses: Sequence[int]) -> bool:
        """Whether this is `x = f(x)`, where a step might overwrite what a later one reads."""
        taken = sorted(addresses)
        return any(
            bisect_left(taken, start) < bisect_left(taken, start + view.count * view.itemsize)
            for (_, start), view in zip(self._results, self._result_views, strict=True)
        )

    def _table_end(self, arena: int) -> list[int]:
        """Return what follows the given addresses. As for one op, the last are scratch and 0."""
        offsets = (self._memory.offsets.get(buffer, 0) for buffer in self._graph.made)
        return [*(arena + offset for offset in offsets), arena + self._memory.arena_bytes, 0]

    def _table(
        self, addresses: list[int], results: Sequence[tuple[Array, int]], end: list[int]
    ) -> list[int]:
        table = addresses + end
        for buffer, index in self.result_slots.items():
            _, table[buffer] = results[index]
        return table


def _load_on_cpu(group: FusionGroup) -> list[Action]:
    """Return an action that computes a group's nodes in turn, and stores only its outputs."""

    def run(table: Table, stream: Stream) -> None:
        values: dict[Node | None, HostOperand] = {}
        for node in group.nodes:
            operands = [
                values[source] if source in values else _value(view, table)
                for view, source in zip(node.operands, node.sources, strict=True)
            ]
            if node in group.outputs:
                values[node] = _value(node.out, table)
            else:
                values[node] = np.empty(node.out.shape, numpy_dtype(node.out.dtype))
            _compute(node, values[node], operands)

    return [Action(run)] if group.outputs[0].out.count else []


def _compute(node: Node, out: HostOperand, operands: list[HostOperand]) -> None:
    assert isinstance(node.op, LocalOp)
    try:
        with np.errstate(all="ignore"):
            node.op.on_cpu(out, *operands, **node.settings)
    except IndexError as error:
        raise IndexError(f"{node.op.name}: {error}\nat {node.line.quoted()}") from None


def _value(view: TensorView | None, table: Table) -> HostOperand:
    if view is None:
        return None
    if view.dtype == NUMBER:
        return np.uint32(table[view.slot]).view(np.float32)
    held = stored(view)
    array = numpy_at(table[view.slot] + view.offset, held.dtype, held.shape, held.strides)
    return Quantized(array, view.dtype) if view.is_quantized else array


class _GpuLoader:
    """Plans and loads a program's fusion groups on a GPU, in their order."""

    def __init__(self, gpu: "OpGpu", graph: Graph, uses_pdl: bool) -> None:
        self.scratch_bytes = 0  # The groups take turns in it.
        self._gpu = gpu
        self._uses_pdl = uses_pdl
        written = {buffer for node in graph.nodes for buffer in graph.aliases(node.out.slot)}
        self._constants = set(range(graph.given)) - written
        self._has_launched = False

    def load(self, group: FusionGroup) -> list[Action]:
        from allreduce.ops.gpu import load_step

        assert group.plan
        plan = self._gpu.new_plan()
        # When a later kernel starts, the first has waited for all that came before the call.
        plan.settled = self._constants if self._has_launched and self._uses_pdl else ()
        try:
            if group.outputs[0].out.count:
                group.plan(plan)
        except ValueError as error:
            raise ValueError(f"{error}\nat {group.nodes[-1].line.quoted()}") from None
        self.scratch_bytes = max(self.scratch_bytes, plan.scratch_bytes)
        self._has_launched |= any(isinstance(each, OpLaunch) for each in plan.steps)
        loaded = (load_step(self._gpu, each, self._uses_pdl) for each in plan.steps)
        return [Action(step.run, slots, arguments) for step, slots, arguments in loaded]
