"""What `csrc/host/warm_traces.cpp` needs to make a compiled function's call without Python."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allreduce._native import Replay
from allreduce.arrays import Array, Stream
from allreduce.comm.communicator import Communicator
from allreduce.compiler.actions import Table
from allreduce.compiler.executable import Executable
from allreduce.compiler.pytree import PyTree
from allreduce.compiler.trace import Trace
from allreduce.ops.memory import Allocator


class Footprint(NamedTuple):
    """An array's lowest byte, and the one after its highest, counted from the address in a slot."""

    slot: int
    low: int
    high: int
    is_written: bool


@dataclass(eq=False)
class WarmTrace:
    """A call that has been made, and stands for those with the same signature.

    It holds the executable and its graph weakly, so that they go when they are evicted or released.
    """

    executable: weakref.ref[Executable]
    replay: weakref.ref[Replay] | None  # If one graph is all that it runs. Otherwise `run` serves.
    array_class: type  # Its library has the current stream.
    gpu: int | None
    context: int
    stream: Stream
    table: Table  # A later call replaces the addresses of the arguments and of the results.
    arguments: int  # How many of the first slots are theirs.
    fixed_slots: Sequence[int]  # Those that the graph cannot follow.
    footprints: Sequence[Footprint]  # The arrays that must not overlap, if one of them is written.
    tensors: Sequence[tuple[Array, int]]  # Those that are no arguments, and must be at an address.
    allocators: Sequence[Allocator]  # Of the results.
    result_slots: Sequence[tuple[int, int]]  # Each with the index of its result.
    result: PyTree
    pipes: object
    keyed_by_address: object = None  # Native code puts here what must live as long as its key.

    @classmethod
    def of(
        cls,
        trace: Trace,
        tensors: Sequence[tuple[Array, int]],
        executable: Executable,
        table: Table,
        stream: Stream,
    ) -> "WarmTrace":
        """Return that of a trace whose executable has just run on a table."""
        replayer, gpu = executable.replayer, executable.gpu
        replay = replayer.whole if replayer else None
        # A result that is reused must not be taken as an argument.
        reused = [Footprint(slot, 0, nbytes, True) for slot, nbytes in executable.reused_slots()]
        given = [Footprint(slot, *span, slot in trace.written) for slot, span in trace.spans()]
        return cls(
            executable=weakref.ref(executable),
            replay=weakref.ref(replay) if replay else None,
            array_class=type(executable.arena.array),
            gpu=gpu.index if gpu else None,
            context=gpu.context.handle if gpu else 0,
            stream=stream,
            table=table,
            arguments=trace.arguments,
            fixed_slots=replayer.fixed_buffers() if replayer else (),
            footprints=given + reused if any(each.is_written for each in given + reused) else (),
            tensors=tensors,
            allocators=executable.allocators(),
            result_slots=list(executable.result_slots.items()),
            result=trace.template,
            pipes=trace.pipes,
        )

    def run(self, table: Table, stream: Stream) -> None:
        executable = self.executable()
        assert executable is not None  # The caller holds it.
        try:
            executable.run_table(table, stream)
        except Exception as error:
            tell_peers(executable.unreached(), error)
            raise


def tell_peers(communicators: Iterable[Communicator], error: Exception) -> None:
    """Report a failed call to the other ranks, or they would sum this step with our next."""
    for comm in communicators:
        if comm.is_open and not comm.monitor.fault():
            comm.attempt(comm.note_argument_error, error)
