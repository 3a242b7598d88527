"""Keeps jobs up between tests, because starting one takes longer than most tests do."""

import contextlib
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from allreduce.cli.mps import mps_if_sharing
from allreduce.devices import discovery
from allreduce.testing.job import DEFAULT_DEADLINE, Job
from allreduce.testing.placement import checked_ranks

AnyJob = TypeVar("AnyJob", bound=Job)

# Idle ranks hold memory, and an MPS daemon serves at most 48 clients on a GPU.
_MOST_RANKS = 48


class JobPool(Generic[AnyJob]):
    def __init__(self, job_type: type[AnyJob]) -> None:
        self._job_type = job_type
        self._jobs: dict[Hashable, AnyJob] = {}  # The least recently used comes first.
        self._daemon = contextlib.ExitStack()
        self._mps_variables: dict[str, str] | None = None

    def get(
        self,
        ranks: int,
        *,
        deadline: float = DEFAULT_DEADLINE,
        environment: Mapping[str, str] | None = None,
        mps: bool = True,
    ) -> AnyJob:
        """Return a healthy job as `Job` would start it: an earlier one, if there is one."""
        ranks, variables = checked_ranks(ranks), dict(environment or {})
        key = (ranks, deadline, frozenset(variables.items()), mps)
        if key in self._jobs and not self._jobs[key].is_healthy:
            self._jobs.pop(key).close()
        if key in self._jobs:
            job = self._jobs.pop(key)
        else:
            self._make_room(ranks)
            variables = (self._shared_mps(ranks) if mps else {}) | variables
            job = self._job_type(ranks, deadline=deadline, environment=variables, mps=False)
        self._jobs[key] = job
        return job

    def close(self) -> None:
        with self._daemon, contextlib.ExitStack() as stack:
            while self._jobs:
                stack.callback(self._jobs.popitem()[1].close)

    def _make_room(self, ranks: int) -> None:
        while self._jobs and sum(job.size for job in self._jobs.values()) + ranks > _MOST_RANKS:
            self._jobs.pop(next(iter(self._jobs))).close()

    def _shared_mps(self, ranks: int) -> dict[str, str]:
        """One daemon serves all the jobs whose ranks share a GPU."""
        if ranks <= len(discovery.visible_gpus()):
            return {}
        if self._mps_variables is None:
            self._mps_variables = self._daemon.enter_context(mps_if_sharing(ranks))
        return self._mps_variables
