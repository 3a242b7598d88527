"""What a rank says of itself in its control block, by which `allreduce status` knows its job."""

import os
import secrets
import shlex
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from allreduce.bootstrap.base import Bootstrap
from allreduce.bootstrap.processes import Process, birth_of, pid_namespace

_MAX_COMMAND_CHARACTERS = 120
_STARTED = time.time()


class PipelineId(NamedTuple):
    """What names a pipeline on all its ranks."""

    number: int  # Random, and fit to be a process's id in a trace.
    opened: float  # As `time.time()` tells it.

    @classmethod
    def new(cls) -> "PipelineId":
        return cls(1 + secrets.randbits(30), time.time())


class Identity(NamedTuple):
    """A rank, its process and its pipeline."""

    pipeline: int
    opened: float
    job_name: str  # An elastic job's, which outlasts its pipelines and its processes.
    rank: int
    global_rank: int  # It differs in a part of a pipeline, or of PyTorch's world.
    size: int
    host: str
    pid: int
    pid_namespace: str | None
    birth: str | None
    command: str
    started: float  # When the process imported this package.

    @classmethod
    def of(
        cls, bootstrap: Bootstrap, processes: Sequence[Process], pipeline: PipelineId
    ) -> "Identity":
        program, *arguments = sys.argv or [""]
        command = shlex.join([os.path.basename(program) or "python", *arguments])  # noqa: PTH119
        own, namespace = processes[bootstrap.rank], pid_namespace()
        return cls(
            *pipeline,
            bootstrap.job_name,
            bootstrap.rank,
            (bootstrap.global_ranks or range(bootstrap.size))[bootstrap.rank],
            bootstrap.size,
            own.host,
            own.pid,
            namespace,
            birth_of(own.pid) if namespace else None,
            command[:_MAX_COMMAND_CHARACTERS],
            _STARTED,
        )
