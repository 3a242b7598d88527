"""Works out from the control block which ranks are at fault, and puts that into an error."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from allreduce.bootstrap import notes
from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.notes import Note
from allreduce.devices import layout
from allreduce.errors import (
    AllreduceError,
    PeerLostError,
    PeerTimeoutError,
    SetupError,
    list_by_rank,
    name_ranks,
    ranks_by_text,
)
from allreduce.fault import signatures
from allreduce.fault.control_block import ControlBlock

_CALLS_SHOWN = 3
_MAX_PROCESSES_SHOWN = 8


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
    if control.last_call(control.local_rank) or len(set(calls.values())) > 1:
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
        if len(ranks) <= _MAX_PROCESSES_SHOWN:
            known_as = f"global rank {global_ranks[rank]}, " if global_ranks else ""
            found[rank] = f"{known_as}process {process.pid} {found[rank]}"
        if rank in control.ranks and process.is_stopped():
            found[rank] += ", stopped by a signal or a debugger"
    return found


def _calls_on_node(control: ControlBlock) -> dict[int, str]:
    return {rank: _last_calls(control, local_rank) for local_rank, rank in enumerate(control.ranks)}


def _last_calls(control: ControlBlock, local_rank: int) -> str:
    last, refusal, lines = control.last_call(local_rank), control.note(local_rank, "refusal"), []
    for number in range(max(1, last - _CALLS_SHOWN + 1), last + 1):
        if header := control.header(local_rank, number):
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


# After one kernel has timed out, the others that are waiting get this long to say for whom.
_REPORT_SECONDS = 0.2
_ONE_ORDER = "All ranks must call their pipelines, and replay their graphs, in one order."
_IN_THE_WAY = f"It has queued that call, but other work on its GPU is in the way. {_ONE_ORDER}\n"


def name_call(number: int, otherwise: str) -> str:
    """Only eager calls have a number in the logs."""
    return f"call {number}" if number else f"a graph's replay ({otherwise})"


class Diagnosis:
    def __init__(self, control: ControlBlock, bootstrap: Bootstrap) -> None:
        self._control = control
        self._bootstrap = bootstrap

    def of_abort(self) -> AllreduceError:
        """The first rank to explain an abort leaves its verdict, so that all tell one story."""
        if verdict := self._verdict():
            return verdict
        if self._cause()[0] == "timeout":
            time.sleep(_REPORT_SECONDS)
        return self._verdict() or self._of_reports()

    def deaths(self) -> PeerLostError | None:
        control = self._control
        if not (dead := list(filter(control.has_died, control.local_ranks))):
            return None
        number, ranks = min(map(control.last_call, dead)), self._ranks(dead)
        moment = f"in or after call {number}" if number else "before its first eager call"
        return PeerLostError(
            f"{name_ranks(ranks)} died {moment}\nLook for the cause in its output, and in `dmesg` "
            "for the out-of-memory killer. Then restart the job.",
            ranks,
        )

    def departure(self, local_ranks: Iterable[int], activity: str) -> PeerLostError:
        control = self._control
        reasons = {
            control.ranks[local_rank]: str(control.note(local_rank, "departure").get("text"))
            for local_rank in local_ranks
        }
        return PeerLostError(
            f"{name_ranks(reasons)} left before {activity}\n{list_by_rank(reasons)}\n"
            "Every rank must make the same calls before it leaves. If it failed, see its output.",
            reasons,
        )

    def breakdown(self, rank: int, reason: str, activity: str | None) -> PeerLostError:
        return PeerLostError(
            f"rank {rank} {reason} during {activity or 'a call'}\n"
            "That left the ranks out of step. See its output, and restart the job.",
            [rank],
        )

    def broken_link(self, silent: Collection[int], activity: str, cause: str) -> PeerLostError:
        return PeerLostError(
            f"a connection broke in {activity}, and {name_ranks(silent)} did not answer\n"
            f"  {cause}\nLook for the cause in its output. Then restart the job.",
            silent,
        )

    def mismatch(
        self, number: int, headers: Mapping[int, bytes], *, in_time: bool = True
    ) -> AllreduceError:
        """A rank that could not make the call, for want of memory say, did not disagree."""
        control, problems = self._control, {}
        for local_rank, rank in enumerate(control.ranks):
            refusal = control.note(local_rank, "refusal")
            if refusal.get("number") == number and refusal.get("is_shortage"):
                problems[rank] = str(refusal.get("text"))
        if problems:
            return SetupError(f"call {number} could not begin\n{list_by_rank(problems)}", problems)
        return signatures.mismatch(f"call {number}", headers, in_time=in_time)

    def timeout(self, ranks: Collection[int], activity: str, hint: str = "") -> PeerTimeoutError:
        advice = (
            "See what it is doing, as with `py-spy dump`. If it is only slow, give the Pipeline a "
            "longer timeout; else restart the job."
            if ranks
            else f"Which one cannot be told from here; see the other ranks' errors. {_ONE_ORDER}"
        )
        headline = f"{name_ranks(ranks)} did not answer in {activity}"
        message = f"{headline} within {self._bootstrap.timeout:g} s\n{hint}{advice}"
        return PeerTimeoutError(message, ranks)

    def likeliest(self, silent: Collection[int]) -> list[int]:
        """Of ranks that have not answered, leave out those that only wait for another, or have
        ended the call. That can be told on this node alone."""
        control = self._control
        near = [local_rank for local_rank, rank in enumerate(control.ranks) if rank in silent]
        far, own = set(silent).difference(control.ranks), control.last_call(control.local_rank)
        earliest = control.common_calls()
        guilty = [
            local_rank
            for local_rank in near
            if control.is_stopped(local_rank) or control.last_call(local_rank) == earliest < own
        ]
        possible = [
            local_rank for local_rank in near if not far or control.last_call(local_rank) <= own
        ]
        return [*self._ranks(guilty or possible), *far]

    def _ranks(self, local_ranks: Iterable[int]) -> list[int]:
        return [self._control.ranks[local_rank] for local_rank in local_ranks]

    def _verdict(self) -> AllreduceError | None:
        control = self._control
        told = (control.note(local_rank, "verdict") for local_rank in control.local_ranks)
        errors = (notes.error_in(note, self._bootstrap.size) for note in told)
        return next(filter(None, errors), None)

    def _cause(self) -> tuple[str | None, int, Any]:
        """Return the fault, rank and report of a kernel that did not just follow an abort."""
        for local_rank, report in self._control.reports():
            if report.fault < layout.Fault.aborted:
                return layout.Fault(report.fault).name, local_rank, report
        return None, 0, None

    def _of_reports(self) -> AllreduceError:
        """Our own paths run on one node only, so for their faults places are ranks."""
        control = self._control
        fault, rank, report = self._cause()
        if fault is None:
            return AllreduceError("the control block was overwritten; look for a stray pointer")
        call = name_call(report.number, f"kernel call {report.kernel_call}")
        reports = control.reports()
        missing = {
            peer
            for peer in control.local_ranks
            if any(each.missing >> peer & 1 for _, each in reports)
        }
        match fault:
            case "mismatch":
                headers = {peer: bytes(report.signatures[peer]) for peer in control.local_ranks}
                return self._logged_mismatch() or signatures.mismatch(call, headers)
            case "timeout":
                # A rank whose kernel was waiting too only passed the delay on.
                silent = missing.difference(dict(reports))
                return self.timeout(silent, call, self._hint(silent, report))
            case "departed":
                return self.deaths() or self.departure(filter(control.has_departed, missing), call)
            case "spoilt":
                return PeerLostError(
                    f"the result of {call} cannot be trusted: a rank on another node failed in it, "
                    "or made a different call\nSee the other nodes' errors, and restart the job."
                )
            case "interrupted":
                return self.breakdown(rank, "was interrupted", call)
        return AllreduceError(
            f"two calls ran at once on rank {rank}, one of them {call}\nOrder graph replays with "
            "each other, and with eager calls, by using one stream or events.",
            [rank],
        )

    def _hint(self, silent: Collection[int], report: Any) -> str:
        control = self._control
        is_on_gpu = any(signature.target == layout.Target.gpu for signature in report.signatures)
        have_queued = all(
            0 < report.number <= control.last_call(local_rank) for local_rank in silent
        )
        is_running = not any(map(control.is_stopped, silent))
        return _IN_THE_WAY if silent and is_on_gpu and have_queued and is_running else ""

    def _logged_mismatch(self) -> AllreduceError | None:
        """The logs show the first call that differs, which a kernel may not have taken part in."""
        control = self._control
        number = control.find_mismatch(1, control.common_calls(), with_gpu_kernels=True)
        return self.mismatch(number, control.headers(number)) if number else None
