"""The control block: host memory that the ranks of a node share, and their GPUs can reach.

It holds the abort word, then each rank's status, then each rank's log of calls, which the flight
recorder writes. `csrc/layout.h` defines them.
"""

import contextlib
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from allreduce import _native
from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.descriptors import broadcast_descriptor
from allreduce.bootstrap.liveness import (
    Note,
    decode_note,
    encode_note,
)
from allreduce.bootstrap.processes import Process
from allreduce.bootstrap.waiting import OwnThread
from allreduce.devices import layout
from allreduce.devices.cpu import Cpu

STATUSES_OFFSET = 128

KernelReport: TypeAlias = Any  # A `Report` of `csrc/layout.h`: why a kernel gave up.


class ControlBlock(_native.ControlBlock):
    """One rank's view of its node's control block. Creating it is collective.

    Its methods address the node's ranks by local rank, and `ranks` maps those to ranks. `processes`
    are those of all ranks, on every node. Its native base makes the ordered reads and writes.
    """

    def __init__(self, bootstrap: Bootstrap, cpu: Cpu, processes: Sequence[Process]) -> None:
        node = processes[bootstrap.rank].node
        self.processes = processes
        self.ranks = ranks = [rank for rank, each in enumerate(processes) if each.node == node]
        self.local_ranks = range(len(ranks))
        self.local_rank = ranks.index(bootstrap.rank)
        statuses_end = STATUSES_OFFSET + len(ranks) * layout.Status.SIZE
        self.gpu_visible_bytes = -(-statuses_end // mmap.PAGESIZE) * mmap.PAGESIZE
        nbytes = self.gpu_visible_bytes + len(ranks) * _native.LOG_BYTES

        created = bootstrap.all_or_none(
            lambda: cpu.allocate(nbytes) if self.local_rank == 0 else None
        )
        exported = created.export() if created else None
        with broadcast_descriptor(bootstrap, exported, ranks) as handle:
            self.memory = bootstrap.all_or_none(lambda: created or cpu.attach(handle, nbytes))
        self.memory.stop_exporting()

        self.address = start = self.memory.address
        logs = start + self.gpu_visible_bytes
        super().__init__(start, start + STATUSES_OFFSET, logs, len(ranks), self.local_rank)

    def abort(self, verdict: Note) -> None:
        """End every wait on this node, and say why."""
        self.write_note("verdict", verdict)
        self._set_aborted()

    def depart(self) -> None:
        """Tell peers that this rank's calls have ended for good. Its note says why."""
        self._set_departed()

    @contextlib.contextmanager
    def lifeline(self) -> Iterator[None]:
        """Have Linux mark this rank as dead if this thread dies inside, where it supports that."""
        is_held = self._hold_lifeline()
        try:
            yield
        finally:
            if is_held:
                self._drop_lifeline()

    def has_died(self, local_rank: int) -> bool:
        process = self.processes[self.ranks[local_rank]]
        is_gone = self._is_marked_dead(local_rank) or not process.is_alive()
        return is_gone and not self.has_departed(local_rank)

    def is_stopped(self, local_rank: int) -> bool:
        return self.processes[self.ranks[local_rank]].is_stopped()

    def write_note(self, topic: str, note: Note) -> None:
        """Replace this rank's note on a `layout.Topic`. Meanwhile its peers read an empty one."""
        self._store_note(layout.Topic[topic], encode_note(note, layout.NOTE_BYTES))

    def note(self, local_rank: int, topic: str) -> Note:
        return decode_note(self._load_note(local_rank, layout.Topic[topic]))

    def yet_to_log(self, number: int) -> list[int]:
        """Return the local ranks that have not logged a call yet."""
        return [each for each in self.local_ranks if self.last_call(each) < number]

    def headers(self, number: int) -> dict[int, bytes]:
        """Return the header of a call from each log that holds it, by local rank."""
        return {each: found for each in self.local_ranks if (found := self.header(each, number))}


class HostClock:
    """Tells a rank's GPU kernels how long its host has run, since they go on while it is stopped.

    It ticks in native code, because a program that waits for the GPU may be holding the GIL.
    """

    def __init__(self, control: ControlBlock) -> None:
        self._clock = clock = _native.Clock()
        self._thread = OwnThread("clock", lambda: clock.run(control))

    def stop(self) -> None:
        self._clock.stop()
        self._thread.join()
