"""What every fault's message ends with: where the ranks at fault run, and each one's last calls."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from allreduce.errors import AllreduceError, list_by_rank, name_ranks, ranks_by_text
from allreduce.group import notes, signatures
from allreduce.group.control import ControlBlock
from allreduce.group.notes import Note

_CALLS_SHOWN = 3
_MOST_PROCESSES_SHOWN = 8


def with_evidence(
    error: AllreduceError,
    control: ControlBlock,
    heard: Mapping[int, Note],
    global_ranks: Sequence[int],
) -> AllreduceError:
    """`heard` are the notes of a roll call, which tell of other nodes."""
    calls = _calls_told(heard.values(), len(control.processes)) | _calls_on_node(control)
    sections = [str(error)]
    if global_ranks:
        sections.append(f"Ranks are counted within the group of global {name_ranks(global_ranks)}.")
    if error.ranks:
        sections += ["At fault:", list_by_rank(_whereabouts(control, error.ranks, global_ranks))]
    if control.last_call(control.place) or len(set(calls.values())) > 1:
        sections += ["Last calls:", list_by_rank(dict(sorted(calls.items())))]
    return type(error)("\n".join(sections), error.ranks)


def for_other_nodes(control: ControlBlock) -> Note:
    """It speaks for the whole node, since the rank that matters most cannot speak for itself."""
    return {"calls": list(ranks_by_text(_calls_on_node(control)).items())}


def _whereabouts(
    control: ControlBlock, ranks: list[int], global_ranks: Sequence[int]
) -> dict[int, str]:
    found = {}
    for rank in ranks:
        process = control.processes[rank]
        found[rank] = f"on {process.host}"
        if len(ranks) <= _MOST_PROCESSES_SHOWN:
            known_as = f"global rank {global_ranks[rank]}, " if global_ranks else ""
            found[rank] = f"{known_as}process {process.pid} {found[rank]}"
        if rank in control.ranks and process.is_stopped():
            found[rank] += ", stopped by a signal or a debugger"
    return found


def _calls_on_node(control: ControlBlock) -> dict[int, str]:
    return {rank: _last_calls(control, place) for place, rank in enumerate(control.ranks)}


def _last_calls(control: ControlBlock, place: int) -> str:
    last, refusal, lines = control.last_call(place), control.note(place, "refusal"), []
    for number in range(max(1, last - _CALLS_SHOWN + 1), last + 1):
        if header := control.header(place, number):
            reason = f" ({refusal.get('text')})" if refusal.get("number") == number else ""
            lines.append(f"{number}. {signatures.in_words(header)}{reason}")
    return "\n".join(lines) or "none"


def _calls_told(told: Iterable[Note], size: int) -> dict[int, str]:
    calls: dict[int, str] = {}
    for note in told:
        entries: Any = note.get("calls")
        for entry in entries if isinstance(entries, list) else ():
            match entry:
                case [str(text), list(ranks)]:
                    calls |= dict.fromkeys(notes.valid_ranks(ranks, size), text)
    return calls
