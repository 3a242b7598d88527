"""What a compiled function keeps between calls. Each thread has its own, so nothing is locked."""

import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from allreduce.compiler.executable import Arena, Executable
from allreduce.compiler.program import Program, Switches
from allreduce.compiler.trace import Sharing, Trace

Value = TypeVar("Value")

MAX_PROGRAMS = 32
IDLE_SECONDS = 60.0


class Recent(Generic[Value]):
    """A map that forgets what has gone unused for longest, and whatever is idle."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[Value, float]] = OrderedDict()

    def __iter__(self) -> Iterator[Value]:
        return (value for value, _ in self._entries.values())

    def get(self, key: Hashable) -> Value | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self.put(key, entry[0])
        return entry[0]

    def put(self, key: Hashable, value: Value) -> None:
        self._entries[key] = value, time.monotonic()
        self._entries.move_to_end(key)

    def evict(self) -> bool:
        """Return whether anything went."""
        entries, count, oldest = self._entries, len(self._entries), time.monotonic() - IDLE_SECONDS
        while len(entries) > self._capacity or (
            entries and next(iter(entries.values()))[1] < oldest
        ):
            entries.popitem(last=False)
        return len(entries) < count


class Cache:
    def __init__(self, switches: Switches) -> None:
        self._switches = switches
        self._arenas: dict[object, Arena] = {}
        self.executables = Recent[Executable](MAX_PROGRAMS)

    def find(self, trace: Trace, sharing: Sharing, stream: int) -> Executable:
        key = trace.script, sharing, stream
        executable = self.executables.get(key)
        is_new = executable is None or not executable.is_open
        if executable is None or is_new:
            program = Program(trace.script, sharing, trace.lines, self._switches.fuse)
            place = program.graph.library, program.graph.device
            arena = self._arenas.get((*place, stream)) or Arena(*place)
            executable = Executable(trace.script, program, arena, self._switches)
            self._arenas[*place, stream] = arena
            self.executables.put(key, executable)
        trace.script = executable.script  # If it comes again, it is found without being compared.
        if self.executables.evict() or is_new:
            self._fit_arenas()
        return executable

    def _fit_arenas(self) -> None:
        for place, arena in list(self._arenas.items()):
            if needs := [each.arena_bytes for each in self.executables if each.arena is arena]:
                arena.fit(max(needs))
            else:
                del self._arenas[place]
