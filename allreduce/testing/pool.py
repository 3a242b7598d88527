"""Keeps jobs up between tests, because starting one takes longer than most tests do."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from allreduce.launcher.nodes import node_names
from allreduce.testing.job import DEFAULT_DEADLINE, Job, checked_ranks

AnyJob = TypeVar("AnyJob", bound=Job)

_MAX_RANKS = 48  # Idle ranks hold memory.


class JobPool(Generic[AnyJob]):
    """Running jobs, by their settings. With too many ranks, the least recently used is closed."""

    def __init__(self, job_type: type[AnyJob]) -> None:
        self._job_type = job_type
        self._jobs: dict[Hashable, AnyJob] = {}  # The least recently used comes first.

    def get(
        self,
        ranks: int,
        *,
        nodes: int | Sequence[str] = 1,
        deadline: float = DEFAULT_DEADLINE,
        environment: Mapping[str, str] | None = None,
        mps: bool = True,
    ) -> AnyJob:
        """Return a healthy job as `Job` would start it: an earlier one, if there is one."""
        ranks, variables = checked_ranks(ranks), dict(environment or {})
        key = (ranks, node_names(nodes, ranks), deadline, frozenset(variables.items()), mps)
        if key in self._jobs and not self._jobs[key].is_healthy:
            self._jobs.pop(key).close()
        if key in self._jobs:
            job = self._jobs.pop(key)
        else:
            self._make_room(ranks)
            # Each has its own MPS daemon: one whose client was killed can stall its other clients.
            job = self._job_type(
                ranks, nodes=nodes, deadline=deadline, environment=variables, mps=mps
            )
        self._jobs[key] = job
        return job

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            while self._jobs:
                stack.callback(self._jobs.popitem()[1].close)

    def _make_room(self, ranks: int) -> None:
        while self._jobs and sum(job.size for job in self._jobs.values()) + ranks > _MAX_RANKS:
            self._jobs.pop(next(iter(self._jobs))).close()
