"""Finds out what each rank's call was, when a hierarchical call has stalled or failed.

Its kernels can tell only that some other group differs, and a library that waits for a message of
another size cannot even tell that. So the hosts put the ranks' signatures side by side: on one node
from the control block, and between nodes from the notes of a liveness probe.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from allreduce.bootstrap.liveness import Note, valid_ranks
from allreduce.devices import layout
from allreduce.errors import ranks_by_text
from allreduce.fault.control_block import ControlBlock
from allreduce.fault.signatures import LEFT, SIGNATURE_BYTES


class CallId(NamedTuple):
    """What names one call on all ranks."""

    number: int  # Its sequence number, or 0 for a graph's replay.
    kernel_call: int = 0  # Of a hierarchical call on the GPU: how many of those have begun.

    def is_same(self, other: "CallId") -> bool:
        if self.number and other.number:
            return self.number == other.number
        return 0 < self.kernel_call == other.kernel_call

    def __str__(self) -> str:
        return name_call(self.number, f"kernel call {self.kernel_call}")


class RunningCall(NamedTuple):
    """A hierarchical call that a rank's device has begun, and not ended. A fault leaves it so."""

    id: CallId
    signature: bytes
    since_ns: int


def name_call(number: int, otherwise: str) -> str:
    """Name a call by its sequence number. A graph's replay has none, and is named `otherwise`."""
    return f"call {number}" if number else f"a graph's replay ({otherwise})"


def running_call(control: ControlBlock, local_rank: int) -> RunningCall | None:
    """Return a rank's earliest, since its GPU and its CPU may each be in one."""
    found = []
    for target, call in zip(layout.Target, control.status(local_rank).running, strict=True):
        kernel_call, since_ns = call.kernel_call, call.since_ns
        call_id = CallId(call.number, kernel_call if target == layout.Target.gpu else 0)
        signature = bytes(call.signature)
        if since_ns and 0 < kernel_call == call.kernel_call:  # Or else it has ended meanwhile.
            found.append(RunningCall(call_id, signature, since_ns))
    return min(found, default=None)


def signature_of(control: ControlBlock, local_rank: int, call: CallId) -> bytes | None:
    """Return what a rank has made of a call, if it has come to it. One that left made nothing."""
    running = running_call(control, local_rank)
    if running and running.id.is_same(call) and not (running.id.number and call.number):
        return running.signature  # A replay is in no log.
    header = control.header(local_rank, call.number) if call.number else None
    return header[:SIGNATURE_BYTES] if header and header != LEFT else None


def signatures_on_node(control: ControlBlock, call: CallId) -> dict[int, bytes]:
    found = ((rank, signature_of(control, nth, call)) for nth, rank in enumerate(control.ranks))
    return {rank: signature for rank, signature in found if signature}


def earliest_in_doubt(control: ControlBlock, notes: Iterable[Note]) -> CallId | None:
    """Return the first of the calls that this node is in, and that other ranks have asked about."""
    calls = [each.id for nth in control.local_ranks if (each := running_call(control, nth))]
    return min([*calls, *filter(None, map(_call_in, notes))], default=None)


def note_of_signatures(control: ControlBlock, call: CallId, told: Mapping[int, bytes]) -> Note:
    """Return a note of the node's signatures for a call, and of those that it was `told`."""
    texts = {
        rank: each.hex() for rank, each in {**told, **signatures_on_node(control, call)}.items()
    }
    return {
        "call": list(call),
        "signatures": list(ranks_by_text(texts).items()),
        "lines": list(ranks_by_text(control.lines(call.number)).items()),
    }


def signatures_told(notes: Iterable[Note], call: CallId, size: int) -> dict[int, bytes]:
    signatures: dict[int, bytes] = {}
    for text, ranks in _texts_told(notes, "signatures", call, size):
        if len(text) == 2 * SIGNATURE_BYTES:
            with contextlib.suppress(ValueError):  # A damaged note tells nothing.
                signatures |= dict.fromkeys(ranks, bytes.fromhex(text))
    return signatures


def lines_told(notes: Iterable[Note], call: CallId, size: int) -> dict[int, str]:
    return {rank: text for text, ranks in _texts_told(notes, "lines", call, size) for rank in ranks}


def _texts_told(
    notes: Iterable[Note], key: str, call: CallId, size: int
) -> Iterator[tuple[str, list[int]]]:
    for note in notes:
        told, entries = _call_in(note), note.get(key)
        for entry in entries if told and told.is_same(call) and isinstance(entries, list) else ():
            match entry:
                case [str(text), list(ranks)]:
                    yield text, valid_ranks(ranks, size)


def _call_in(note: Note) -> CallId | None:
    match note.get("call"):
        case [int(number), int(kernel_call)] if min(number, kernel_call) >= 0:
            return CallId(number, kernel_call)
    return None
