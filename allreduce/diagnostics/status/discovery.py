"""Finds this user's jobs, by the control blocks that their ranks hold open.

Linux lets only a process's own user open its descriptors. A block is mapped for reading alone, and
its ranks take no part, so they may be stuck or stopped.
"""

import contextlib
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from allreduce.bootstrap.processes import Process, pid_namespace
from allreduce.devices import layout
from allreduce.fault.control_block import MEMORY_NAME, ControlBlockReader, control_block_bytes
from allreduce.fault.identity import Identity

_PROC = Path("/proc")
_NAME = re.compile(rf"/memfd:{MEMORY_NAME}-(\w+)-(\d+)")


class Rank(NamedTuple):
    """A rank on this machine, and where its log is."""

    identity: Identity
    process: Process
    control: ControlBlockReader
    local_rank: int
    memory: mmap.mmap  # It keeps the control block mapped.

    def has_left(self) -> bool:
        return self.control.has_departed(self.local_rank)

    def has_died(self) -> bool:
        is_gone = self.control.is_marked_dead(self.local_rank) or not self.process.is_alive()
        return is_gone and not self.has_left()


class Job(NamedTuple):
    """Pipelines that share a process, or an elastic job's name. Each is a list of its ranks."""

    pipelines: Sequence[Sequence[Rank]]

    @property
    def ranks(self) -> list[Rank]:
        return [rank for pipeline in self.pipelines for rank in pipeline]

    @property
    def id(self) -> int:
        """The process of its first rank that is still there."""
        return next(filter(_is_running, self.ranks), self.ranks[0]).identity.pid

    def keys(self) -> set[object]:
        """Return what another pipeline would have in common with it, if it were the job's."""
        identities = [rank.identity for rank in self.ranks]
        names = {each.job_name for each in identities if each.job_name}
        return {*names, *((each.pid_namespace, each.pid, each.birth) for each in identities)}

    def has_process(self, pid: int) -> bool:
        """Whether a process is one of its ranks, or has started one."""
        return any(pid in _with_ancestors(rank) for rank in self.ranks)


class Found(NamedTuple):
    """The running jobs, and the processes of those that another build of the package runs."""

    jobs: list[Job]
    of_other_builds: list[int]


def find_jobs() -> Found:
    pipelines: dict[int, list[Rank]] = {}
    seen, strangers = set(), set()
    for pid, link, build, ranks in _control_blocks():
        if build != layout.build_id():
            strangers.add(pid)
            continue
        # The process may have closed it since, or ended.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if (inode := link.stat().st_ino) not in seen:
                for rank in _ranks_in(link, ranks):
                    pipelines.setdefault(rank.identity.pipeline, []).append(rank)
                seen.add(inode)
    jobs: list[Job] = []
    for found in sorted(pipelines.values(), key=lambda each: each[0].identity.opened):
        if any(map(_is_running, found)):  # Else only a forked child is left.
            jobs = _with_pipeline(jobs, sorted(found, key=lambda rank: rank.identity.rank))
    return Found(jobs, sorted(strangers))


def _with_pipeline(jobs: list[Job], newest: Sequence[Rank]) -> list[Job]:
    keys = Job([newest]).keys()
    related = [job for job in jobs if not keys.isdisjoint(job.keys())]
    earlier = [each for job in related for each in job.pipelines if not _is_replaced(each, newest)]
    return [*(job for job in jobs if job not in related), Job([*earlier, newest])]


def _is_replaced(pipeline: Sequence[Rank], newer: Sequence[Rank]) -> bool:
    """Whether an elastic job has regrouped since. A rank that it dropped may still hold the old."""
    has_ended = any(rank.control.is_aborted() or rank.has_left() for rank in pipeline)
    return has_ended and bool(newer[0].identity.job_name)


def _is_running(rank: Rank) -> bool:
    return not (rank.has_left() or rank.has_died())


def _control_blocks() -> Iterator[tuple[int, Path, str, int]]:
    """Yield the process, descriptor, build and number of ranks of each that this user has open."""
    for folder in _PROC.glob("[0-9]*"):
        links: list[Path] = []
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if folder.stat().st_uid == os.geteuid():  # Root could open the others' too.
                links = list((folder / "fd").iterdir())
        for link in links:
            try:
                name = _NAME.match(str(link.readlink()))
            except OSError:  # It has been closed.
                continue
            if name:
                yield int(folder.name), link, name[1], int(name[2])


def _ranks_in(link: Path, count: int) -> list[Rank]:
    """Return the ranks of a control block, once all have said who they are."""
    with os.fdopen(os.open(link, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
        if os.fstat(file.fileno()).st_size != control_block_bytes(count):
            return []
        memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    unnumbered = ControlBlockReader(address, range(count))
    notes = [unnumbered.note(local_rank, "identity") for local_rank in range(count)]
    if any(note.keys() != set(Identity._fields) for note in notes):
        return []
    identities = [Identity(**note) for note in notes]
    control = ControlBlockReader(address, [each.rank for each in identities])
    return [
        Rank(identity, _process_of(identity), control, local_rank, memory)
        for local_rank, identity in enumerate(identities)
    ]


def _process_of(identity: Identity) -> Process:
    is_seen = identity.pid_namespace == pid_namespace()
    return Process(identity.host, "", identity.pid, identity.birth if is_seen else None)


def _with_ancestors(rank: Rank) -> Iterator[int]:
    yield (pid := rank.identity.pid)
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        while rank.process.birth and pid > 1:
            fields = (_PROC / str(pid) / "stat").read_bytes().rpartition(b")")[2].split()
            yield (pid := int(fields[1]))
