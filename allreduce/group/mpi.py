"""The ranks of an MPI communicator. Every MPI call is non-blocking and polled."""

import itertools
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from allreduce.errors import SetupError, name_ranks
from allreduce.group.base import NetworkGroup, Post
from allreduce.group.roll_call import NOTE_BYTES, RollCall
from allreduce.group.waiting import becomes_true

_MOST_BYTES_A_RANK = 16 << 20
# At set-up the communicator is the user's. A message of theirs must have this tag and a note's
# length to pass for one.
_NOTE_TAG = 31_249
_SEND_SECONDS = 0.1


class MpiGroup(NetworkGroup):
    """A private copy of a communicator; with None for it, this process alone."""

    def __init__(self, comm: Any, timeout: float) -> None:
        rank, size = (0, 1) if comm is None else (comm.rank, comm.size)
        super().__init__(rank, size, timeout)
        self._copies: list[Any] = []
        self.comm: Any = None
        if self.size > 1:
            self._first_roll_call = _MpiRollCall(comm, self.keep_for_ever)
            self.comm = self._duplicate(comm)
            self.roll_call = _MpiRollCall(self.comm, self.keep_for_ever)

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
        return self._decode(texts[start:end] for start, end in itertools.pairwise(bounds))

    def open_board(self) -> Post:
        comm = self._duplicate(self.comm)
        return lambda own, rows: comm.Iallgather(own, rows).Test

    def swap_slices(self, outgoing: memoryview, incoming: memoryview, owner: object) -> None:
        self._complete(self.comm.Ialltoall(outgoing, incoming), None, owner)

    def gather_slices(self, buffer: memoryview, owner: object) -> None:
        self._complete(self.comm.Iallgather(_mpi().IN_PLACE, buffer), None, owner)

    def spread(self, buffer: memoryview, root: int, owner: object) -> None:
        self._complete(self.comm.Ibcast(buffer, root), None, owner)

    def allows_threads(self) -> bool:
        return self.comm is None or _mpi().Query_thread() == _mpi().THREAD_MULTIPLE

    def is_running(self) -> bool:
        return not _mpi().Is_finalized()

    def keep_for_ever(self, *things: object) -> None:
        super().keep_for_ever(*things)
        self._copies.clear()

    def close(self) -> None:
        super().close()
        while self._copies and self.is_running():
            self._copies.pop().Free()

    def _duplicate(self, comm: Any) -> Any:
        copy, request = comm.Idup()
        self._complete(request, "set-up", copy)
        self._copies.append(copy)
        return copy

    def _complete(self, request: Any, activity: str | None, *buffers: object) -> None:
        try:
            self.wait(request.Test, activity)
        except BaseException:
            self.keep_for_ever(request, *buffers)
            raise


class _MpiRollCall(RollCall):
    def __init__(self, comm: Any, keep_for_ever: Callable[..., None]) -> None:
        super().__init__(comm.rank, comm.size, _mpi().Exception)
        self._comm = comm
        self._keep_for_ever = keep_for_ever
        self._receipts: dict[int, tuple[Any, bytearray]] = {}

    def _has_any_note(self) -> bool:
        return not _mpi().Is_finalized() and self._has_note_from(_mpi().ANY_SOURCE)

    def _send(self, note: bytes) -> None:
        if _mpi().Is_finalized():
            return
        message, requests = note.ljust(NOTE_BYTES), list[Any]()
        self._keep_for_ever(message, requests, self._receipts)
        requests.extend(self._comm.Isend(message, peer, _NOTE_TAG) for peer in self._peers)
        becomes_true(lambda: _mpi().Request.Testall(requests), _SEND_SECONDS)

    def _receive(self, peer: int) -> bytes | None:
        if peer not in self._receipts:
            if not self._has_note_from(peer):
                return None
            buffer = bytearray(NOTE_BYTES)
            self._receipts[peer] = self._comm.Irecv(buffer, peer, _NOTE_TAG), buffer
        request, buffer = self._receipts[peer]
        return bytes(buffer) if request.Test() else None

    def _has_note_from(self, source: int) -> bool:
        status = _mpi().Status()
        return bool(self._comm.Iprobe(source, _NOTE_TAG, status) and status.count == NOTE_BYTES)


def _mpi() -> Any:
    return sys.modules["mpi4py.MPI"]
