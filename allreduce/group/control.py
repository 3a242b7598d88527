"""The control block: host memory that the ranks of a node share, and their GPUs can reach.

It holds the abort word, then each rank's status, then each rank's log of calls. Ranks are
addressed here by their place on the node.
"""

import ctypes
import json
import mmap
import os
from typing import Any

from allreduce.devices import layout, native
from allreduce.devices.cpu import Cpu
from allreduce.group.base import Group
from allreduce.group.processes import birth_of

STATUSES_OFFSET = 128


class ControlBlock:
    def __init__(self, group: Group, cpu: Cpu, ranks: list[int]) -> None:
        """Collective. `ranks` are the group's ranks on this node."""
        self.ranks = ranks
        self.place = ranks.index(group.rank)
        statuses_end = STATUSES_OFFSET + len(ranks) * ctypes.sizeof(layout.Status)
        self.gpu_visible_bytes = -(-statuses_end // mmap.PAGESIZE) * mmap.PAGESIZE
        nbytes = self.gpu_visible_bytes + len(ranks) * ctypes.sizeof(layout.Log)

        created = group.together(lambda: cpu.allocate(nbytes) if self.place == 0 else None)
        offers = group.gather((created and created.export(), os.getpid(), birth_of(os.getpid())))
        self.memory = group.together(lambda: created or cpu.attach(offers[ranks[0]][0], nbytes))
        self.memory.stop_exporting()
        self._processes = [offers[rank][1:] for rank in ranks]

        self._native = native.control()
        self.address = self.memory.address
        self.abort_word = ctypes.c_uint32.from_address(self.address)
        self.statuses = (layout.Status * len(ranks)).from_address(self.address + STATUSES_OFFSET)
        self.logs = (layout.Log * len(ranks)).from_address(self.address + self.gpu_visible_bytes)

    @property
    def own_log(self) -> int:
        return ctypes.addressof(self.logs[self.place])

    def is_aborted(self) -> bool:
        return bool(self._native.read_flag(self.address))

    def abort(self, note: dict[str, Any]) -> None:
        """End every wait on this node, and say why."""
        self._write_note(note)
        self._native.write_flag(self.address, 1)

    def depart(self, note: dict[str, Any]) -> None:
        """Tell peers that this rank will make no more calls, and has let go of their memory."""
        self._write_note(note)
        self._native.write_flag(self._field(self.place, "departed"), 1)

    def has_departed(self, place: int) -> bool:
        return bool(self._native.read_flag(self._field(place, "departed")))

    def has_died(self, place: int) -> bool:
        pid, birth = self._processes[place]
        return pid != os.getpid() and birth_of(pid) != birth and not self.has_departed(place)

    def note(self, place: int) -> dict[str, Any]:
        length = self._native.read_flag(self._field(place, "note_bytes"))
        note: dict[str, Any] = json.loads(bytes(self.statuses[place].note)[:length] or "{}")
        return note

    def reports(self) -> dict[int, Any]:
        """Return what the kernels that gave up have reported, by place."""
        return {
            place: report
            for place, status in enumerate(self.statuses)
            for report in status.reports
            if self._native.read_flag(ctypes.addressof(report))
        }

    def common_calls(self) -> int:
        """Return how many calls every rank has logged."""
        return int(self._native.log_common(self.logs, len(self.ranks)))

    def headers(self, number: int) -> dict[int, bytes]:
        """Return the header of a call from each log that holds it, by place."""
        header = ctypes.create_string_buffer(ctypes.sizeof(layout.Header))
        return {
            place: header.raw
            for place, log in enumerate(self.logs)
            if self._native.log_read(ctypes.byref(log), number, header)
        }

    def find_mismatch(self, first: int, last: int, *, with_gpu_kernels: bool) -> int:
        """Return the first of these calls on which the logs differ, or 0."""
        size = len(self.ranks)
        return int(self._native.log_find_mismatch(self.logs, size, first, last, with_gpu_kernels))

    def _write_note(self, note: dict[str, Any]) -> None:
        """Only a rank's first note is kept, since peers may be reading it."""
        if self.statuses[self.place].note_bytes:
            return
        while len(text := json.dumps(note).encode()) > layout.NOTE_BYTES:
            longest = max(note, key=lambda key: len(str(note[key])))
            note = {**note, longest: note[longest][: len(note[longest]) // 2]}
        ctypes.memmove(self._field(self.place, "note"), text, len(text))
        self._native.write_flag(self._field(self.place, "note_bytes"), len(text))

    def _field(self, place: int, name: str) -> int:
        return ctypes.addressof(self.statuses[place]) + int(getattr(layout.Status, name).offset)
