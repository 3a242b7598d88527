"""Works out from a job's logs what each rank is doing, and who holds the others up."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allreduce import _native
from allreduce.bootstrap.liveness import error_in_note
from allreduce.devices import layout
from allreduce.diagnostics.status.discovery import Job, Rank
from allreduce.fault.history import CallRecord, Entry

_RECENT_SECONDS = 10.0
_SAMPLE_SECONDS = 0.1  # A kernel's wait that grows in this time is still going on.
_STUCK_SECONDS = 1.0
_MIN_SHARE = 0.1  # Of the time, for which the others must have waited for a straggler.
_CALLS_READ = 1024


@dataclass(frozen=True)
class RankStatus:
    """What a rank is doing. The fields of these records are those of the JSON."""

    rank: int
    global_rank: int
    pid: int
    host: str
    state: str  # "waiting", "in call", "between calls", "stopped", "left" or "dead".
    call: CallRecord | None  # The one that it is in, or else its last. None in a graph's replay.
    is_in_call: bool
    seconds: float | None  # For which it has waited, been in the call, or been out of it.
    waiting_for: list[int]


@dataclass(frozen=True)
class PipelineStatus:
    """A pipeline, with those of its ranks that are on this machine."""

    size: int
    opened: float
    fault: str | None
    stragglers: list[int]
    straggler_share: float | None  # Of the recent time. None if the ranks are stuck now.
    ranks: list[RankStatus]


@dataclass(frozen=True)
class JobStatus:
    """A job, with its open pipelines."""

    id: int
    command: str
    started: float
    is_elastic: bool
    pipelines: list[PipelineStatus]


class _Wait(NamedTuple):
    """A wait that is going on. `csrc/collectives/wait_log.h` explains the key."""

    key: int
    seconds: float
    rank: int


def take_snapshot(jobs: Sequence[Job]) -> list[JobStatus]:
    earlier = [[list(map(_waits, ranks)) for ranks in job.pipelines] for job in jobs]
    time.sleep(_SAMPLE_SECONDS if jobs else 0)
    return [
        JobStatus(
            job.id,
            job.ranks[0].identity.command,
            min(rank.identity.started for rank in job.ranks),
            bool(job.ranks[0].identity.job_name),
            list(map(_pipeline_status, job.pipelines, waits)),
        )
        for job, waits in zip(jobs, earlier, strict=True)
    ]


def _pipeline_status(ranks: Sequence[Rank], earlier: Sequence[dict[int, _Wait]]) -> PipelineStatus:
    logs = [rank.control.last_entries(rank.local_rank, _CALLS_READ) for rank in ranks]
    statuses = [_rank_status(ranks, *each) for each in zip(ranks, logs, earlier, strict=True)]
    stuck_on = _holding_up(statuses)
    stragglers, share = (stuck_on, None) if stuck_on else _most_waited_for(statuses, logs)
    identity = ranks[0].identity
    notes = (rank.control.note(rank.local_rank, "verdict") for rank in ranks)
    error = next(filter(None, (error_in_note(note, identity.size) for note in notes)), None)
    fault = f"{type(error).__name__}: {error}".partition("\n")[0] if error else None
    return PipelineStatus(identity.size, identity.opened, fault, stragglers, share, statuses)


def _rank_status(
    peers: Sequence[Rank], rank: Rank, log: Sequence[Entry], earlier: dict[int, _Wait]
) -> RankStatus:
    wait, current = _growing_wait(rank, earlier)
    current = current if wait else _running_call(rank, log)
    is_in_call = bool(wait or current)
    entry = current if is_in_call else next(reversed(log), None)
    awaited = {wait.rank} if wait else set()
    if current:
        late = (each for each in peers if each.control.last_call(each.local_rank) < current.number)
        awaited.update(each.identity.rank for each in late)
    since_ns = entry and (entry.began_ns if is_in_call else entry.ended_ns)
    seconds = wait.seconds if wait else max(time.time() - since_ns / 1e9, 0) if since_ns else None
    state = _absence(rank) or ("waiting" if awaited else "in call" if current else "between calls")
    identity, call = rank.identity, entry.record() if entry else None
    return RankStatus(
        identity.rank,
        identity.global_rank,
        identity.pid,
        identity.host,
        state,
        call,
        is_in_call,
        seconds,
        sorted(awaited),
    )


def _absence(rank: Rank) -> str | None:
    if rank.has_left():
        return "left"
    return "dead" if rank.has_died() else "stopped" if rank.process.is_stopped() else None


def _waits(rank: Rank) -> dict[int, _Wait]:
    return {
        key: _Wait(key, nanoseconds / 1e9, awaited)
        for key, nanoseconds, logged in rank.control.waits(rank.local_rank)
        if (awaited := rank.control.awaited_rank(rank.local_rank, logged)) is not None
    }


def _growing_wait(rank: Rank, earlier: dict[int, _Wait]) -> tuple[_Wait | None, Entry | None]:
    """Return a rank's latest wait if it is still going on, and its call.

    A GPU may be far behind its host. A replay of the program's own graph is in no log.
    """
    changed = [now for key, now in _waits(rank).items() if now != earlier.get(key)]
    if not (wait := max(changed, default=None)):
        return None, None
    log = rank.control.last_entries(rank.local_rank, _native.LOG_ENTRIES)
    keys = ((each.replay_key or each.number % _native.REPLAYED, each) for each in log)
    entry = next((each for key, each in keys if key == wait.key), None)
    if entry and layout.Signature.from_bytes(entry.signature).target == layout.Target.cpu:
        return (None, None) if entry.ended_ns else (wait, entry)
    return (wait, entry) if wait.key in earlier else (None, None)


def _running_call(rank: Rank, log: Sequence[Entry]) -> Entry | None:
    """Return the call that the rank's GPU is in with NCCL, or else that its host is in."""
    on_gpu = rank.control.status(rank.local_rank).running[layout.Target.gpu]
    if on_gpu.since_ns and (entry := rank.control.read_entry(rank.local_rank, on_gpu.number)):
        return entry
    return log[-1] if log and not log[-1].ended_ns else None


def _holding_up(statuses: Sequence[RankStatus]) -> list[int]:
    """Return the ranks on which others are stuck, without those that only pass the delay on."""
    stuck = [each for each in statuses if each.is_in_call and (each.seconds or 0) > _STUCK_SECONDS]
    awaited = {rank for each in stuck for rank in each.waiting_for}
    waiting = {each.rank for each in statuses if each.state == "waiting"}
    halted = [each.rank for each in statuses if stuck and each.state in ("stopped", "dead")]
    return sorted(awaited - waiting) or halted


def _most_waited_for(
    statuses: Sequence[RankStatus], logs: Sequence[Sequence[Entry]]
) -> tuple[list[int], float | None]:
    """Return the rank that has lately cost another the most of its time, if that is much."""
    shares = {each.rank: _shares_waited(log) for each, log in zip(statuses, logs, strict=True)}
    # Ranks that wait for each other alike are only unsteady.
    one_sided = [
        (share, late)
        for rank, own in shares.items()
        for late, share in own.items()
        if share - shares.get(late, {}).get(rank, 0) > _MIN_SHARE
    ]
    if not one_sided:
        return [], None
    share, worst = max(one_sided)
    return [worst], share


def _shares_waited(log: Sequence[Entry]) -> dict[int, float]:
    """Return the share of the recent time for which a rank has waited for each other."""
    now_ns, waits = time.time_ns(), Counter[int]()
    recent = [each for each in log if now_ns - (each.ended_ns or now_ns) < _RECENT_SECONDS * 1e9]
    for entry in recent:
        if entry.waited_for is not None:
            waits[entry.waited_for] += entry.wait_ns
    return {rank: min(ns / max(now_ns - recent[0].began_ns, 1), 1) for rank, ns in waits.items()}
