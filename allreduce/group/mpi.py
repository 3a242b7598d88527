"""The ranks of an MPI communicator. Every MPI call is non-blocking and polled."""

import itertools
import json
import sys
from typing import Any

import numpy as np

from allreduce.errors import SetupError, name_ranks
from allreduce.group.base import Group
from allreduce.group.roll_call import RollCall

_MOST_BYTES_A_RANK = 16 << 20


class MpiGroup(Group):
    """A private copy of a communicator; with None for it, this process alone."""

    in_one_process = False

    def __init__(self, comm: Any, timeout: float) -> None:
        rank, size = (0, 1) if comm is None else (comm.rank, comm.size)
        super().__init__(rank, size, timeout)
        self._copies: list[Any] = []
        self.comm: Any = None
        if self.size > 1:
            self._first_roll_call = RollCall(comm, self.keep_for_ever)
            self.comm = self.duplicate(comm)
            self.roll_call = RollCall(self.comm, self.keep_for_ever)

    def duplicate(self, comm: Any) -> Any:
        copy, request = comm.Idup()
        self._complete(request, "set-up", copy)
        self._copies.append(copy)
        return copy

    def gather(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        if self.comm is None:
            return [json.loads(text)]
        length, lengths = np.array([len(text)], np.int32), np.empty(self.size, np.int32)
        self._complete(self.comm.Iallgather(length, lengths), "set-up", length, lengths)
        if absurd := np.flatnonzero((lengths < 1) | (lengths > _MOST_BYTES_A_RANK)).tolist():
            message = f"{name_ranks(absurd)} announced a message of {lengths[absurd[0]]} bytes"
            raise SetupError(message, absurd)
        texts = bytearray(int(lengths.sum()))
        request = self.comm.Iallgatherv(text, (texts, lengths.tolist()))
        self._complete(request, "set-up", text, texts)
        bounds = itertools.accumulate(lengths.tolist(), initial=0)
        try:
            return [json.loads(texts[start:end]) for start, end in itertools.pairwise(bounds)]
        except ValueError as error:
            raise SetupError(f"a peer's message is not JSON: {error}") from None

    def swap_slices(self, outgoing: memoryview, incoming: memoryview, owner: object) -> None:
        self._complete(self.comm.Ialltoall(outgoing, incoming), None, owner)

    def gather_slices(self, buffer: memoryview, owner: object) -> None:
        self._complete(self.comm.Iallgather(_mpi().IN_PLACE, buffer), None, owner)

    def spread(self, buffer: memoryview, root: int, owner: object) -> None:
        self._complete(self.comm.Ibcast(buffer, root), None, owner)

    def allows_threads(self) -> bool:
        return self.comm is None or _mpi().Query_thread() == _mpi().THREAD_MULTIPLE

    def is_running(self) -> bool:
        """False once the program has finalised MPI."""
        return not _mpi().Is_finalized()

    def keep_for_ever(self, *things: object) -> None:
        super().keep_for_ever(*things)
        self._copies.clear()

    def close(self) -> None:
        super().close()
        while self._copies and self.is_running():
            self._copies.pop().Free()

    def _complete(self, request: Any, activity: str | None, *buffers: object) -> None:
        try:
            self.wait(request.Test, activity)
        except BaseException:
            self.keep_for_ever(request, *buffers)
            raise


def _mpi() -> Any:
    return sys.modules["mpi4py.MPI"]
