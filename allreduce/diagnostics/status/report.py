"""Shows a snapshot of jobs, as text or as JSON."""

import dataclasses
import json
import time
from collections.abc import Sequence

from allreduce.diagnostics.status.snapshot import JobStatus, PipelineStatus, RankStatus
from allreduce.errors import name_ranks
from allreduce.fault.history import printable


def as_json(jobs: Sequence[JobStatus], of_other_builds: Sequence[int]) -> str:
    head = {"format": "allreduce-status", "version": 1, "time": time.time()}
    found = {"jobs": list(map(dataclasses.asdict, jobs)), "of_other_builds": of_other_builds}
    return json.dumps(head | found)


def as_text(jobs: Sequence[JobStatus], of_other_builds: Sequence[int]) -> str:
    """Return a line for each job, and the ranks of a lone one."""
    lines = _columns([("JOB", "RANKS", "UP", "STATE", "COMMAND"), *map(_job_row, jobs)])
    if len(jobs) == 1:
        for pipeline in jobs[0].pipelines:
            lines += ["", *_pipeline_lines(pipeline)]
    elif jobs:
        lines += ["", "`allreduce status JOB` shows a job's ranks."]
    else:
        lines = ["You have no job running on this machine."] * (not of_other_builds)
    if of_other_builds:
        pids = ", ".join(map(str, of_other_builds))
        lines.append(f"Processes {pids} run another build of allreduce; use that one's `status`.")
    return "\n".join(map(printable, lines))


def _job_row(job: JobStatus) -> Sequence[str]:
    ranks = f"{max(each.size for each in job.pipelines)}{', elastic' * job.is_elastic}"
    return str(job.id), ranks, _duration(time.time() - job.started), _state(job), job.command


def _state(job: JobStatus) -> str:
    if any(each.fault for each in job.pipelines):
        return "regrouping" if job.is_elastic else "failed"
    slowed = [each for each in job.pipelines if each.stragglers]
    stuck = [each for each in slowed if each.straggler_share is None]
    if not slowed:
        states = {rank.state for each in job.pipelines for rank in each.ranks}
        return "stopped" if "stopped" in states else "running"
    causes = _first_causes(stuck or slowed)
    who = name_ranks(causes) if causes else "another machine"
    return f"{'stuck on' if stuck else 'slowed by'} {who}"


def _first_causes(pipelines: Sequence[PipelineStatus]) -> set[int]:
    """Return the stragglers' global ranks, without those that are held up in another pipeline."""
    blamed, held_up = set[int](), set[int]()
    for pipeline in pipelines:
        for rank in pipeline.ranks:
            (blamed if rank.rank in pipeline.stragglers else held_up).add(rank.global_rank)
        if all(rank.rank == rank.global_rank for rank in pipeline.ranks):
            blamed.update(pipeline.stragglers)  # Those of other machines too.
    return blamed - held_up or blamed


def _pipeline_lines(pipeline: PipelineStatus) -> list[str]:
    opened = time.strftime("%H:%M:%S", time.localtime(pipeline.opened))
    title = f"Pipeline of {pipeline.size}, opened at {opened}"
    if len(pipeline.ranks) < pipeline.size:
        title += f"; {len(pipeline.ranks)} of its ranks are on this machine"
    heads = "RANK", "PID", "STATE", "FOR", "LINE", "CALL"
    lines = [title, *_columns([heads, *map(_rank_row, pipeline.ranks)])]
    if pipeline.fault:
        lines.append(f"Its calls have ended with {pipeline.fault}")
    elif stragglers := pipeline.stragglers:
        share = pipeline.straggler_share
        cost = "are stuck on it" if share is None else f"lately waited {share:.0%} of the time"
        lines.append(f"Straggler: {name_ranks(stragglers)}. Others {cost}.")
    return lines


def _rank_row(rank: RankStatus) -> Sequence[str]:
    state, call = rank.state, rank.call
    if rank.waiting_for:
        state += f"{'' if state == 'waiting' else ', waiting'} for {name_ranks(rank.waiting_for)}"
    what, where = "a graph's replay" if rank.is_in_call else "none yet", ""
    if call:
        what = f"{'' if rank.is_in_call else 'after '}{call.number}. {call.call}"
        where = f"{(call.file or '?').rpartition('/')[2]}:{call.line}" if call.line else ""
    seconds = "" if rank.seconds is None else _duration(rank.seconds)
    name = str(rank.rank) + f" (global {rank.global_rank})" * (rank.global_rank != rank.rank)
    return name, str(rank.pid), state, seconds, where, what


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
