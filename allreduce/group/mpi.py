"""The ranks of an MPI communicator. Every MPI call is non-blocking and polled."""

import itertools
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from allreduce.errors import AllreduceError, SetupError, list_by_rank
from allreduce.group import exiting
from allreduce.group.waiting import becomes_true

Result = TypeVar("Result")

# MPI may write to the buffers of a request that we gave up on, so they are never freed.
_abandoned: list[object] = []


class Group:
    """A private copy of a communicator; with None for it, this process alone."""

    def __init__(self, comm: Any, timeout: float) -> None:
        self.rank: int = 0 if comm is None else comm.rank
        self.size: int = 1 if comm is None else comm.size
        self.timeout = timeout
        # Set-up replaces this with the monitor's wait, which also notices a peer's death.
        self.wait: Callable[[Callable[[], bool], str], None] = self._wait_for_deadline
        self._copies: list[Any] = []
        self.comm: Any = self.duplicate(comm) if self.size > 1 else None

    def duplicate(self, comm: Any) -> Any:
        copy, request = comm.Idup()
        self.complete(request, "set-up", copy)
        self._copies.append(copy)
        return copy

    def complete(self, request: Any, activity: str, *buffers: object) -> None:
        try:
            self.wait(request.Test, activity)
        except BaseException:
            self.keep_for_ever(request, *buffers)
            raise

    def keep_for_ever(self, *things: object) -> None:
        _abandoned.append(things)
        self._copies.clear()

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, each having passed through JSON."""
        text = json.dumps(value).encode()
        if self.comm is None:
            return [json.loads(text)]
        length, lengths = np.array([len(text)], np.int32), np.empty(self.size, np.int32)
        self.complete(self.comm.Iallgather(length, lengths), "set-up", length, lengths)
        texts = bytearray(int(lengths.sum()))
        self.complete(self.comm.Iallgatherv(text, (texts, lengths.tolist())), "set-up", text, texts)
        bounds = itertools.accumulate(lengths.tolist(), initial=0)
        return [json.loads(texts[start:end]) for start, end in itertools.pairwise(bounds)]

    def together(self, action: Callable[[], Result]) -> Result:
        """Run a local step of set-up. If it fails on any rank, raise SetupError on all."""
        cause: Exception | None = None
        try:
            result = action()
        except Exception as error:
            cause = error
        problem = cause and (str(cause) if isinstance(cause, AllreduceError) else repr(cause))
        problems = {rank: text for rank, text in enumerate(self.gather(problem)) if text}
        if not problems:
            return result
        message = problems[0] if self.size == 1 else f"set-up failed\n{list_by_rank(problems)}"
        raise SetupError(message, problems) from (None if isinstance(cause, SetupError) else cause)

    def is_running(self) -> bool:
        """False once the program has finalised MPI."""
        return not sys.modules["mpi4py.MPI"].Is_finalized()

    def close(self) -> None:
        self.wait = self._wait_for_deadline
        while self._copies and self.is_running():
            self._copies.pop().Free()

    def _wait_for_deadline(self, is_done: Callable[[], bool], activity: str) -> None:
        if not becomes_true(is_done, self.timeout):
            exiting.abort_job_at_exit()
            others = [1 - self.rank] if self.size == 2 else []
            raise SetupError(
                f"not all of the {self.size} ranks joined {activity} within {self.timeout:g} s. "
                "Every rank of the communicator must create the Pipeline.",
                others,
            )
