"""Works out from the control block which ranks are at fault, and puts that into an error.

`Diagnosis` makes the error for each kind of fault. `with_evidence` then adds where the ranks at
fault run, and every rank's last calls.
"""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.liveness import (
    Note,
    error_in_note,
    valid_ranks,
)
from allreduce.bootstrap.waiting import becomes_true
from allreduce.devices import layout
from allreduce.errors import (
    AllreduceError,
    MismatchError,
    PeerLostError,
    PeerTimeoutError,
    SetupError,
    list_by_rank,
    name_ranks,
    ranks_by_text,
)
from allreduce.fault import disputes, signatures
from allreduce.fault.control_block import ControlBlock, KernelReport
from allreduce.fault.disputes import CallId, name_call

_CALLS_SHOWN = 3
_MAX_PROCESSES_SHOWN = 8
# After one kernel has timed out, the others that are waiting get this long to say for whom.
_REPORT_SECONDS = 0.2
_COUNTS_SECONDS = 1.0
_ONE_ORDER = "All ranks must call their pipelines, and replay their graphs, in one order."
_IN_THE_WAY = f"It has queued that call, but other work on its GPU is in the way. {_ONE_ORDER}\n"


class _KernelFault(NamedTuple):
    """Why a kernel gave up, and on which rank."""

    fault: str  # The name of a `layout.Fault`.
    local_rank: int
    report: KernelReport


class Diagnosis:
    """Makes the error for each kind of fault. It only reads; the monitor declares the error."""

    def __init__(self, control: ControlBlock, bootstrap: Bootstrap) -> None:
        self._control = control
        self._bootstrap = bootstrap
        self.lines_told: dict[int, Mapping[int, str]] = {}  # By other nodes, for a call's number.

    def of_abort(self) -> AllreduceError:
        """Return the error that explains why the node's abort word is set.

        The first rank to explain it leaves its verdict in the control block, so that all agree.
        """
        if verdict := self._verdict():
            return verdict
        if (cause := self._cause()) and (error := self._of_group(cause)):
            return error
        if cause and cause.fault == "timeout":
            time.sleep(_REPORT_SECONDS)
        return self._verdict() or self._of_reports()

    def deaths(self) -> PeerLostError | None:
        """Return the error for the ranks of this node that have died, if any have."""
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
        """Return the error for ranks that left while they were still needed."""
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
        """Return the error for a rank that broke off in the middle of a call."""
        return PeerLostError(
            f"rank {rank} {reason} during {activity or 'a call'}\n"
            "That left the ranks out of step. See its output, and restart the job.",
            [rank],
        )

    def broken_link(self, silent: Collection[int], activity: str, cause: str) -> PeerLostError:
        """Return the error for a connection that a library has found broken."""
        return PeerLostError(
            f"a connection broke in {activity}, and {name_ranks(silent)} did not answer\n"
            f"  {cause}\nLook for the cause in its output. Then restart the job.",
            silent,
        )

    def mismatch(
        self, number: int, headers: Mapping[int, bytes], *, in_time: bool = True
    ) -> AllreduceError:
        """Return the error for ranks whose headers of a call differ.

        A rank that could not make the call, for want of memory say, did not disagree. That is a
        `SetupError`.
        """
        control, problems = self._control, {}
        for local_rank, rank in enumerate(control.ranks):
            note = control.note(local_rank, "argument_error")
            if note.get("number") == number and note.get("is_shortage"):
                problems[rank] = str(note.get("text"))
        if problems:
            return SetupError(f"call {number} could not begin\n{list_by_rank(problems)}", problems)
        lines = {**self.lines_told.get(number, {}), **control.lines(number)}
        return signatures.mismatch(f"call {number}", headers, lines, in_time=in_time)

    def dispute(self, call: CallId, told: Iterable[Note] = ()) -> AllreduceError | None:
        """Return the error for ranks that differ on a call, on this node or in a probe's notes."""
        told = list(told)
        found = disputes.signatures_told(told, call, self._bootstrap.size)
        found = dict(sorted((found | disputes.signatures_on_node(self._control, call)).items()))
        if len(set(found.values())) < 2:
            return None
        if not call.number:
            return signatures.mismatch(str(call), found, {})
        self.lines_told = {call.number: disputes.lines_told(told, call, self._bootstrap.size)}
        return self.mismatch(call.number, found)

    def timeout(self, ranks: Collection[int], activity: str, hint: str = "") -> PeerTimeoutError:
        """Return the error for ranks that missed the deadline. They may be unknown."""
        advice = (
            "See what it is doing, as with `py-spy dump`. If it is only slow, give the Pipeline a "
            "longer timeout; else restart the job."
            if ranks
            else f"Which one cannot be told from here; see the other ranks' errors. {_ONE_ORDER}"
        )
        headline = f"{name_ranks(ranks)} did not answer in {activity}"
        message = f"{headline} within {self._bootstrap.timeout:g} s\n{hint}{advice}"
        return PeerTimeoutError(message, ranks)

    def likeliest_at_fault(self, silent: Collection[int]) -> list[int]:
        """Return those of the silent ranks that are the likeliest to be at fault.

        It leaves out ranks that only wait for another, or have ended the call. That can be told on
        this node alone.
        """
        control = self._control
        near = [local_rank for local_rank, rank in enumerate(control.ranks) if rank in silent]
        far, own = set(silent).difference(control.ranks), control.last_call(control.local_rank)
        earliest = control.common_calls()
        stopped = list(filter(control.is_stopped, near))
        behind = [each for each in near if control.last_call(each) == earliest < own]
        possible = [each for each in near if not far or control.last_call(each) <= own]
        return [*self._ranks(stopped or behind or possible), *far]

    def absentees(self, target: int) -> list[int]:
        """Return the ranks of this node that are stopped, or whose device is in no call."""
        control = self._control
        return [
            rank
            for local_rank, rank in enumerate(control.ranks)
            if control.is_stopped(local_rank)
            or not control.status(local_rank).running[target].since_ns
        ]

    def _ranks(self, local_ranks: Iterable[int]) -> list[int]:
        return [self._control.ranks[local_rank] for local_rank in local_ranks]

    def _verdict(self) -> AllreduceError | None:
        control = self._control
        told = (control.note(local_rank, "verdict") for local_rank in control.local_ranks)
        errors = filter(None, (error_in_note(note, self._bootstrap.size) for note in told))
        return min(errors, key=lambda error: not error.ranks, default=None)

    def _cause(self) -> _KernelFault | None:
        """Return the fault of a kernel that did not just follow an abort."""
        for local_rank, report in self._control.reports():
            if report.fault < layout.Fault.aborted:
                return _KernelFault(layout.Fault(report.fault).name, local_rank, report)
        return None

    def _of_reports(self) -> AllreduceError:
        """Explain the kernels' reports. Outside a group, a kernel's ranks are local ranks."""
        control = self._control
        if (cause := self._cause()) is None:
            return AllreduceError("the control block was overwritten; look for a stray pointer")
        rank, report = cause.local_rank, cause.report
        call = name_call(report.number, f"kernel call {report.kernel_call}")
        reports = control.reports()
        missing = {
            peer
            for peer in control.local_ranks
            if any(each.missing >> peer & 1 for _, each in reports)
        }
        match cause.fault:
            case "mismatch":
                headers = {peer: bytes(report.signatures[peer]) for peer in control.local_ranks}
                if len(set(headers.values())) == 1:
                    counts = self._reported_counts(headers[rank])
                    return signatures.counts_mismatch(call, headers[rank], counts)
                return self._logged_mismatch() or signatures.mismatch(
                    call, headers, control.lines(report.number)
                )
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
                return self.breakdown(control.ranks[rank], "was interrupted", call)
        rank = control.ranks[rank]
        return AllreduceError(
            f"two calls ran at once on rank {rank}, one of them {call}\nOrder graph replays with "
            "each other, and with eager calls, by using one stream or events.",
            [rank],
        )

    def _of_group(self, cause: _KernelFault) -> AllreduceError | None:
        """Explain a hierarchical call's, where the rank at fault may be in any group.

        If that can be on another node, the error names nobody, and the monitor asks there.
        """
        control, report = self._control, cause.report
        running = disputes.running_call(control, cause.local_rank)
        if running is None or not running.id.is_same(CallId(report.number, report.kernel_call)):
            return None
        call, is_whole_job = running.id, len(control.ranks) == self._bootstrap.size
        if cause.fault in ("mismatch", "spoilt") and is_whole_job and (error := self.dispute(call)):
            return error
        match cause.fault:
            case "mismatch":
                return unexplained_mismatch(call)
            case "timeout":
                target = layout.Signature.from_bytes(running.signature).target
                return self.timeout(self.absentees(target) if is_whole_job else (), str(call))
            case "departed":
                departed = filter(control.has_departed, control.local_ranks)
                return self.deaths() or self.departure(departed, str(call))
        return None

    def _reported_counts(self, signature: bytes) -> signatures.PairBytes:
        """Return the counts of an exchange. Every rank's kernel has begun it, and soon reports."""

        def reported() -> signatures.PairBytes:
            return {
                rank: (report.sent_bytes, report.expected_bytes)
                for rank, report in self._control.reports()
                if bytes(report.signatures[rank]) == signature
            }

        becomes_true(lambda: len(reported()) == len(self._control.ranks), _COUNTS_SECONDS)
        return reported()

    def _hint(self, silent: Collection[int], report: KernelReport) -> str:
        """Say so, if the silent ranks have queued the call and their GPUs have not begun it."""
        control = self._control
        is_on_gpu = any(signature.target == layout.Target.gpu for signature in report.signatures)
        have_queued = all(0 < report.number <= control.last_call(each) for each in silent)
        is_running = not any(map(control.is_stopped, silent))
        return _IN_THE_WAY if silent and is_on_gpu and have_queued and is_running else ""

    def _logged_mismatch(self) -> AllreduceError | None:
        """Return the error for the first logged call that differs, which may have had no kernel."""
        control = self._control
        number = control.find_mismatch(1, control.common_calls(), with_gpu_kernels=True)
        return self.mismatch(number, control.headers(number)) if number else None


def unexplained_mismatch(call: CallId) -> MismatchError:
    return MismatchError(
        f"ranks disagree on {call}\nEvery rank must make the same calls in the same order."
    )


def with_evidence(
    error: AllreduceError,
    control: ControlBlock,
    heard: Mapping[int, Note],
    global_ranks: Sequence[int],
) -> AllreduceError:
    """Return the error with the processes at fault, and every rank's last calls, added.

    `heard` are the notes of a liveness probe, which tell of other nodes.
    """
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
    """Return a note of the whole node's last calls: a rank at fault cannot send its own."""
    dead = [control.ranks[each] for each in control.local_ranks if control.has_died(each)]
    return {"calls": list(ranks_by_text(_calls_on_node(control)).items()), "dead": dead}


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
    note = control.note(local_rank, "argument_error")
    calls = []
    for entry in control.last_entries(local_rank, _CALLS_SHOWN):
        reason = f" ({note.get('text')})" if note.get("number") == entry.number else ""
        words = signatures.in_words(entry.signature)
        calls.append((f"{entry.number}. {words}{reason}", entry.where))
    return "\n".join(signatures.beside_their_lines(calls)) or "none"


def _calls_told(told: Iterable[Note], size: int) -> dict[int, str]:
    calls: dict[int, str] = {}
    for note in told:
        entries: Any = note.get("calls")
        for entry in entries if isinstance(entries, list) else ():
            match entry:
                case [str(text), list(ranks)]:
                    calls |= dict.fromkeys(valid_ranks(ranks, size), text)
    return calls
