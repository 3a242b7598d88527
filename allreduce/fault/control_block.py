"""The control block: host memory that the ranks of a node share, and their GPUs can reach.

It holds the abort word, then each rank's status, then each rank's log of calls, which the flight
recorder writes. `csrc/layout.h` defines them.
"""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.descriptors import broadcast_descriptor
from allreduce.bootstrap.liveness import (
    Note,
    decode_note,
    encode_note,
)
from allreduce.bootstrap.processes import Process
from allreduce.bootstrap.waiting import OwnThread
from allreduce.devices import layout, native
from allreduce.devices.cpu import Cpu

STATUSES_OFFSET = 128

KernelReport: TypeAlias = Any  # A `Report` of `csrc/layout.h`: why a kernel gave up.


class ControlBlock:
    """One rank's view of its node's control block. Creating it is collective.

    Its methods address the node's ranks by local rank, and `ranks` maps those to ranks. `processes`
    are those of all ranks, on every node.
    """

    def __init__(self, bootstrap: Bootstrap, cpu: Cpu, processes: Sequence[Process]) -> None:
        node = processes[bootstrap.rank].node
        self.processes = processes
        self.ranks = ranks = [rank for rank, each in enumerate(processes) if each.node == node]
        self.local_ranks = range(len(ranks))
        self.local_rank = ranks.index(bootstrap.rank)
        statuses_end = STATUSES_OFFSET + len(ranks) * ctypes.sizeof(layout.Status)
        self.gpu_visible_bytes = -(-statuses_end // mmap.PAGESIZE) * mmap.PAGESIZE
        nbytes = self.gpu_visible_bytes + len(ranks) * ctypes.sizeof(layout.Log)

        created = bootstrap.all_or_none(
            lambda: cpu.allocate(nbytes) if self.local_rank == 0 else None
        )
        exported = created.export() if created else None
        with broadcast_descriptor(bootstrap, exported, ranks) as handle:
            self.memory = bootstrap.all_or_none(lambda: created or cpu.attach(handle, nbytes))
        self.memory.stop_exporting()

        self._native = native.control()
        self.address = self.memory.address
        self.abort_word = ctypes.c_uint32.from_address(self.address)
        self.statuses = (layout.Status * len(ranks)).from_address(self.address + STATUSES_OFFSET)
        self.logs = (layout.Log * len(ranks)).from_address(self.address + self.gpu_visible_bytes)

    @property
    def own_log(self) -> int:
        """The address of this rank's log."""
        return ctypes.addressof(self.logs[self.local_rank])

    def is_aborted(self) -> bool:
        # The plain read is much quicker, but only the native one makes the verdict visible.
        return bool(self.abort_word.value and self._native.read_flag(self.address))

    def abort(self, verdict: Note) -> None:
        """End every wait on this node, and say why."""
        self.write_note("verdict", verdict)
        self._native.write_flag(self.address, 1)

    def depart(self, reason: str) -> None:
        """Tell peers that this rank will make no more calls."""
        self.write_note("departure", {"text": reason})
        self._native.write_flag(self._field(self.local_rank, "departed"), 1)

    @contextlib.contextmanager
    def lifeline(self) -> Iterator[None]:
        """Have Linux mark this rank as dead if this thread dies inside, where it supports that."""
        is_held = self._native.hold_lifeline(self._field(self.local_rank, "lifeline"))
        try:
            yield
        finally:
            if is_held:
                self._native.drop_lifeline()

    def has_departed(self, local_rank: int) -> bool:
        return bool(self._native.read_flag(self._field(local_rank, "departed")))

    def has_died(self, local_rank: int) -> bool:
        is_marked = self._native.read_flag(self._field(local_rank, "lifeline")) == layout.OWNER_DIED
        is_gone = is_marked or not self.processes[self.ranks[local_rank]].is_alive()
        return is_gone and not self.has_departed(local_rank)

    def is_stopped(self, local_rank: int) -> bool:
        return self.processes[self.ranks[local_rank]].is_stopped()

    def write_note(self, topic: str, note: Note) -> None:
        """Replace this rank's note on a `layout.Topic`. Meanwhile its peers read an empty one."""
        slot = self.statuses[self.local_rank].notes[layout.Topic[topic]]
        text = encode_note(note, layout.NOTE_BYTES)
        self._native.write_flag(ctypes.addressof(slot), 0)
        ctypes.memmove(slot.text, text, len(text))
        self._native.write_flag(ctypes.addressof(slot), len(text))

    def note(self, local_rank: int, topic: str) -> Note:
        slot = self.statuses[local_rank].notes[layout.Topic[topic]]
        length = self._native.read_flag(ctypes.addressof(slot))
        return decode_note(bytes(slot.text)[:length])

    def reports(self) -> list[tuple[int, KernelReport]]:
        """Return what the kernels that gave up have reported, each with its local rank."""
        return [
            (local_rank, report)
            for local_rank, status in enumerate(self.statuses)
            for report in status.reports
            if self._native.read_flag(ctypes.addressof(report))
        ]

    def last_call(self, local_rank: int) -> int:
        """Return the sequence number of the last call that a rank has logged."""
        return int(self.logs[local_rank].posted)

    def yet_to_log(self, number: int) -> list[int]:
        """Return the local ranks that have not logged a call yet."""
        return [local_rank for local_rank, log in enumerate(self.logs) if log.posted < number]

    def common_calls(self) -> int:
        """Return how many calls every rank has logged."""
        return int(self._native.log_common(self.logs, len(self.ranks)))

    def header(self, local_rank: int, number: int) -> bytes | None:
        """Return the header of a call, if the log holds it."""
        header = ctypes.create_string_buffer(ctypes.sizeof(layout.Header))
        is_there = self._native.log_read(ctypes.byref(self.logs[local_rank]), number, header)
        return header.raw if is_there else None

    def headers(self, number: int) -> dict[int, bytes]:
        """Return the header of a call from each log that holds it, by local rank."""
        return {each: found for each in self.local_ranks if (found := self.header(each, number))}

    def find_mismatch(self, first: int, last: int, *, with_gpu_kernels: bool) -> int:
        """Return the first of these calls on which the logs differ, or 0."""
        size = len(self.ranks)
        return int(self._native.log_find_mismatch(self.logs, size, first, last, with_gpu_kernels))

    def _field(self, local_rank: int, name: str) -> int:
        """Return the address of a field of a rank's status."""
        offset: int = getattr(layout.Status, name).offset
        return ctypes.addressof(self.statuses[local_rank]) + offset


class HostClock:
    """Tells a rank's GPU kernels how long its host has run, since they go on while it is stopped.

    It ticks in native code, because a program that waits for the GPU may be holding the GIL.
    """

    def __init__(self, control: ControlBlock) -> None:
        status = ctypes.byref(control.statuses[control.local_rank])
        self._stopping = ctypes.byref(ctypes.c_uint32())
        self._thread = OwnThread("clock", lambda: native.clock().run_clock(status, self._stopping))

    def stop(self) -> None:
        native.clock().stop_clock(self._stopping)
        self._thread.join()
