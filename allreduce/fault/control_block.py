"""The control block: host memory that the ranks of a node share, and their GPUs can reach.

It holds the abort word, then each rank's status, then each rank's log of calls, which the flight
recorder writes. `csrc/layout.h` defines them. It holds none of the program's data, and each rank
keeps a descriptor of it, through which `allreduce status` reads it.
"""

import contextlib
import mmap
import os
import weakref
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
from allreduce.devices import host_memory, layout
from allreduce.devices.cpu import Cpu
from allreduce.fault.history import CALLS_IN_HISTORY, CallRecord, Entry

STATUSES_OFFSET = 128
MEMORY_NAME = "allreduce-control"  # Then come the build, and the number of ranks.

KernelReport: TypeAlias = Any  # A `Report` of `csrc/layout.h`: why a kernel gave up.


def _gpu_visible_bytes(ranks: int) -> int:
    statuses_end: int = STATUSES_OFFSET + ranks * layout.Status.SIZE
    return -(-statuses_end // mmap.PAGESIZE) * mmap.PAGESIZE


def control_block_bytes(ranks: int) -> int:
    return _gpu_visible_bytes(ranks) + ranks * _native.LOG_BYTES


class ControlBlockReader(_native.ControlBlock):
    """Reads a control block that is mapped at an address.

    Its methods address the node's ranks by local rank, and `ranks` maps those to ranks. Its native
    base makes the ordered reads and writes.
    """

    def __init__(self, address: int, ranks: Sequence[int], local_rank: int = 0) -> None:
        self.address, self.ranks, self.local_ranks = address, ranks, range(len(ranks))
        self.gpu_visible_bytes = _gpu_visible_bytes(len(ranks))
        logs = address + self.gpu_visible_bytes
        super().__init__(address, address + STATUSES_OFFSET, logs, len(ranks), local_rank)

    def note(self, local_rank: int, topic: str) -> Note:
        return decode_note(self._load_note(local_rank, layout.Topic[topic]))

    def read_entry(self, local_rank: int, number: int) -> Entry | None:
        """Return a call, if a rank's log holds it."""
        if not (fields := self.entry(local_rank, number)):
            return None
        entry = Entry(*fields)
        if entry.waited_for is None:
            return entry
        rank = self.awaited_rank(local_rank, entry.waited_for)
        return entry._replace(waited_for=rank, wait_ns=0 if rank is None else entry.wait_ns)

    def last_entries(self, local_rank: int, count: int) -> list[Entry]:
        last = self.last_call(local_rank)
        numbers = range(max(last - count, 0) + 1, last + 1)
        return [entry for number in numbers if (entry := self.read_entry(local_rank, number))]

    def awaited_rank(self, local_rank: int, logged: int) -> int | None:
        """Return the rank that a wait names. A GPU also waits for its own header, which is none."""
        is_local, rank = divmod(logged, _native.IS_LOCAL_RANK)
        if is_local:
            return self.ranks[rank] if rank != local_rank and rank in self.local_ranks else None
        return rank


class ControlBlock(ControlBlockReader):
    """One rank's view of its node's control block. Creating it is collective.

    `processes` are those of all ranks, on every node.
    """

    def __init__(self, bootstrap: Bootstrap, cpu: Cpu, processes: Sequence[Process]) -> None:
        node = processes[bootstrap.rank].node
        self.processes = processes
        ranks = [rank for rank, each in enumerate(processes) if each.node == node]
        self.local_rank = ranks.index(bootstrap.rank)
        nbytes = control_block_bytes(len(ranks))
        name = f"{MEMORY_NAME}-{layout.build_id()}-{len(ranks)}"

        created = bootstrap.all_or_none(
            lambda: host_memory.allocate(nbytes, name) if self.local_rank == 0 else None
        )

        def attach(descriptor: int) -> host_memory.HostMemory:
            self._keep_descriptor(descriptor)
            return created or cpu.attach(descriptor, nbytes)

        exported = created.export() if created else None
        with broadcast_descriptor(bootstrap, exported, ranks) as handle:
            self.memory = bootstrap.all_or_none(lambda: attach(handle))
        self.memory.stop_exporting()
        super().__init__(self.memory.address, ranks, self.local_rank)

    def _keep_descriptor(self, descriptor: int) -> None:
        kept = os.dup(descriptor)
        self._close_descriptor = weakref.finalize(self, os.close, kept)
        if self.local_rank == 0:
            os.fchmod(kept, 0o400)  # Whoever opens it through /proc can only look.

    def abort(self, verdict: Note) -> None:
        """End every wait on this node, and say why."""
        self.write_note("verdict", verdict)
        self._set_aborted()

    def depart(self) -> None:
        """Tell peers that this rank's calls have ended for good. Its note says why."""
        self._set_departed()
        self._close_descriptor()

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
        is_gone = self.is_marked_dead(local_rank) or not process.is_alive()
        return is_gone and not self.has_departed(local_rank)

    def is_stopped(self, local_rank: int) -> bool:
        return self.processes[self.ranks[local_rank]].is_stopped()

    def write_note(self, topic: str, note: Note) -> None:
        """Replace this rank's note on a `layout.Topic`. Meanwhile its peers read an empty one."""
        self._store_note(layout.Topic[topic], encode_note(note, layout.NOTE_BYTES))

    def history(self) -> list[CallRecord]:
        return [entry.record() for entry in self.last_entries(self.local_rank, CALLS_IN_HISTORY)]

    def lines(self, number: int) -> dict[int, str]:
        """Return where in the program the node's ranks made a call, by rank."""
        entries = ((rank, self.read_entry(nth, number)) for nth, rank in enumerate(self.ranks))
        return {rank: entry.where for rank, entry in entries if entry}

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
