"""Draws the calls in one rank's log as events of a trace.

A pipeline is a process there, and each rank a track, with a second one for its GPU. A call is a
slice, under which lie its wait for the last rank to come, and then its transfer.
"""

import functools
import itertools
import json
import time
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from allreduce import _native
from allreduce.devices import layout
from allreduce.fault.control_block import ControlBlock
from allreduce.fault.history import Entry
from allreduce.fault.signatures import in_words

_SLOW_NS = 250_000_000  # A call is drawn before it ends, in case it never does.
_MAX_UNDRAWN = _native.LOG_ENTRIES * 3 // 4


class _Kind(NamedTuple):
    """What a signature means to the drawing of its call."""

    name: str  # As JSON.
    moves_data: bool
    is_hierarchical: bool
    waits_on_host: bool  # For a GPU's call: whether the hosts may have compared it.


class _Slice(NamedTuple):
    """Where a call, or a graph's replay of several, has been drawn."""

    calls: Sequence[Entry]
    track: int
    began_ns: int
    ended_ns: int
    waits_drawn_ns: int = 0  # Until this time, they were drawn while the call ran.


class Timeline:
    """Draws a rank of this node, from where its log says that the trace has come to."""

    def __init__(self, control: ControlBlock, local_rank: int, pipeline: int, origin: int) -> None:
        """`origin` is the time at which the trace begins, in nanoseconds."""
        self._control, self._local_rank = control, local_rank
        self._pipeline, self._origin_ns = pipeline, origin
        self._rank = control.ranks[local_rank]
        self._host, self._gpu = 2 * self._rank + 1, 2 * self._rank + 2
        self._spans_nodes = len(control.ranks) < len(control.processes)
        self._begun = 0  # The call that has been drawn without its end.
        self._begun_on = self._host
        self._begun_wait: _Slice | None = None  # Its wait, likewise, as it was then.
        self._gpu_offset_ns: int | None = None  # From the GPU's clock to the host's.
        self._gpu_free_ns = 0
        # A wait for another node or group is known only after the next call of its kind.
        self._unsettled: dict[bool, _Slice] = {}

    def names(self, title: str) -> Iterator[str]:
        """Yield the events that name the pipeline and the rank's tracks."""
        process = self._control.processes[self._rank]
        rank = f"rank {self._rank:>{len(str(len(self._control.processes) - 1))}}"
        for kind, track, name in (
            ("process", self._host, title),
            ("thread", self._host, f"{rank} (process {process.pid} on {process.host})"),
            ("thread", self._gpu, f"{rank} GPU"),
        ):
            event = {"ph": "M", "name": f"{kind}_name", "pid": self._pipeline, "tid": track}
            yield json.dumps(event | {"args": {"name": name}})

    def mark(self, name: str, details: str) -> str:
        """Return the event of something that has just happened to the rank."""
        fields = f'"s":"t","cat":"fault","name":{json.dumps(name)}'
        arguments = json.dumps({"details": details})
        return self._event("i", self._host, time.time_ns(), f'{fields},"args":{arguments}')

    def new_events(self, is_last: bool) -> Iterator[str]:
        """Yield the calls that have ended since the last time, or all if it `is_last`."""
        control, rank = self._control, self._local_rank
        last = control.last_call(rank)
        numbers = range(control.last_traced(rank) + 1, last + 1)
        entries = filter(None, map(functools.partial(control.read_entry, rank), numbers))
        now_ns = time.time_ns()
        for _, group in itertools.groupby(entries, lambda entry: entry.span or entry.number):
            calls = list(group)
            call = calls[-1]
            has_ended = call.ended_ns and (call.gpu_ended_ns or not call.span)
            if not (has_ended or is_last or last - call.number > _MAX_UNDRAWN):
                if now_ns - call.began_ns > _SLOW_NS and self._begun != call.number:
                    yield from self._begin(calls)
                return
            yield from self._draw(calls)
            control.set_last_traced(rank, call.number)
        while is_last and self._unsettled:
            yield from self._wait_and_transfer(self._unsettled.popitem()[1], is_stale=True)

    def _begin(self, calls: Sequence[Entry]) -> Iterator[str]:
        call = calls[-1]
        if not call.ended_ns:
            track, began_ns = self._host, call.began_ns
        elif call.gpu_began_ns:
            track, began_ns = self._gpu, self._on_gpu(calls).began_ns
        else:
            return
        self._begun, self._begun_on = call.number, track
        yield self._event("B", track, began_ns, _fields(calls))
        if wait_ns := sum(each.wait_ns for each in calls):
            self._begun_wait = _Slice(calls, track, began_ns, began_ns + wait_ns)
            yield self._event("B", track, began_ns, _wait_fields(calls))

    def _draw(self, calls: Sequence[Entry]) -> Iterator[str]:
        call, kind = calls[-1], _kind_of(calls[-1].signature)
        drawn = _Slice(calls, self._host, call.began_ns, call.ended_ns or time.time_ns())
        drawn = yield from self._call(drawn)
        if call.gpu_began_ns:
            if kind.waits_on_host and 0 < call.wait_ns <= drawn.ended_ns - drawn.began_ns:
                yield from self._wait_and_transfer(drawn, moves_data=False)
                calls = [each._replace(wait_ns=0) for each in calls]
            drawn = self._on_gpu(calls)
            self._gpu_free_ns = drawn.ended_ns
            drawn = yield from self._call(drawn)
        elif call.span:  # The GPU never came to it.
            return
        if kind.is_hierarchical or (self._spans_nodes and drawn.track == self._host):
            if earlier := self._unsettled.get(kind.is_hierarchical):
                yield from self._wait_and_transfer(earlier, is_stale=True)
            self._unsettled[kind.is_hierarchical] = drawn
        else:
            yield from self._wait_and_transfer(drawn)

    def _on_gpu(self, calls: Sequence[Entry]) -> _Slice:
        """Put a span on the host's clock: it began after it was queued, and has ended by now."""
        call, now_ns = calls[-1], time.time_ns()
        earliest = call.began_ns - call.gpu_began_ns
        latest = now_ns - (call.gpu_ended_ns or call.gpu_began_ns)
        known = earliest if self._gpu_offset_ns is None else self._gpu_offset_ns
        offset = self._gpu_offset_ns = max(min(known, latest), earliest)
        began_ns = max(call.gpu_began_ns + offset, self._gpu_free_ns)
        ended_ns = call.gpu_ended_ns + offset if call.gpu_ended_ns else now_ns
        return _Slice(calls, self._gpu, began_ns, max(began_ns, ended_ns))

    def _call(self, drawn: _Slice) -> Generator[str, None, _Slice]:
        """Draw a call, or end what has been begun of it."""
        calls, track, began_ns, ended_ns, _ = drawn
        if (self._begun, self._begun_on) != (calls[-1].number, track):
            yield self._slice(track, began_ns, ended_ns, _fields(calls))
            return drawn
        if wait := self._begun_wait:
            fields, until_ns = _wait_fields(wait.calls), wait.ended_ns
            if fields == _wait_fields(calls):  # Else another rank came later still.
                until_ns = began_ns + sum(each.wait_ns for each in calls)
            drawn, self._begun_wait = drawn._replace(waits_drawn_ns=min(until_ns, ended_ns)), None
            yield self._event("E", track, drawn.waits_drawn_ns, fields)
        yield self._event("E", track, ended_ns, _fields(calls))
        return drawn

    def _wait_and_transfer(
        self, drawn: _Slice, *, is_stale: bool = False, moves_data: bool = True
    ) -> Iterator[str]:
        calls, track, start_ns, ended_ns, drawn_ns = drawn
        for call in calls:
            if is_stale:
                call = self._control.read_entry(self._local_rank, call.number) or call
            end_ns = min(start_ns + call.wait_ns, ended_ns)
            if end_ns > drawn_ns and call.wait_ns:
                yield self._slice(track, max(start_ns, drawn_ns), end_ns, _wait_fields([call]))
            start_ns = end_ns
        if moves_data and _kind_of(calls[-1].signature).moves_data:
            name = "transfer and compute" if calls[1:] or calls[0].replay_key else "transfer"
            if self._is_broken_off(calls[-1]):
                name = "transfer or wait"
            fields = f'"cat":"transfer","name":"{name}"'
            yield self._slice(track, max(start_ns, drawn_ns), ended_ns, fields)

    def _is_broken_off(self, call: Entry) -> bool:
        """Whether a fault may have ended a call. Its wait for another node is then never known."""
        control = self._control
        is_last = call.number == control.last_call(self._local_rank)
        return self._spans_nodes and is_last and control.is_aborted()

    def _slice(self, track: int, began_ns: int, ended_ns: int, fields: str) -> str:
        microseconds = max(ended_ns - began_ns, 0) / 1000
        return self._event("X", track, began_ns, f'"dur":{microseconds:.3f},{fields}')

    def _event(self, phase: str, track: int, time_ns: int, fields: str) -> str:
        microseconds = max(time_ns - self._origin_ns, 0) / 1000
        head = f'"ph":"{phase}","pid":{self._pipeline},"tid":{track},"ts":{microseconds:.3f}'
        return f"{{{head},{fields}}}"


def _fields(calls: Sequence[Entry]) -> str:
    first = calls[0]
    name = f'"replay of {len(calls)} calls"' if calls[1:] else _kind_of(first.signature).name
    arguments = f'"call":{first.number},"line":{_as_json(first.where)}'
    return f'"cat":"call","name":{name},"args":{{{arguments}}}'


def _wait_fields(calls: Sequence[Entry]) -> str:
    longest = max(calls, key=lambda each: each.wait_ns)
    return f'"cat":"wait","name":"wait for rank {longest.waited_for}"'


_as_json = functools.lru_cache(1024)(json.dumps)


@functools.lru_cache(1024)
def _kind_of(signature: bytes) -> _Kind:
    fields = layout.Signature.from_bytes(signature)
    return _Kind(
        json.dumps(in_words(signature)),
        fields.kind == layout.CallKind.collective,
        fields.path == layout.Path.hierarchical,
        fields.path in (layout.Path.nccl, layout.Path.mpi),
    )
