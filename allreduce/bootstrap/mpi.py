"""The bootstrap over an MPI communicator. Every exchange is non-blocking and polled."""

import ctypes
import functools
import json
import logging
import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from allreduce.arrays import HostArray
from allreduce.bootstrap.base import AsyncAllgather, Bulletins, NetworkBootstrap, Transfers
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.mpi_comms import (
    MpiBuffer,
    MpiCollective,
    MpiLivenessProbe,
    PrivateComm,
    finish_leftovers,
    free_leftovers,
    mpi,
)
from allreduce.bootstrap.waiting import DaemonTask
from allreduce.errors import SetupError, name_ranks
from allreduce.interrupts import uninterrupted

if TYPE_CHECKING:
    from mpi4py import MPI

Result = TypeVar("Result")

logger = logging.getLogger("allreduce")

_MAX_BYTES_PER_RANK = 16 << 20
# An MPI sends smaller messages at once, and has the receiver fetch larger ones from the sender.
_EAGER_BYTES = 4 << 10
_PROOF_BYTES = 32 << 10
_CROSS_MEMORY_ATTACH = "MPIR_CVAR_CH4_CMA_ENABLE"


def uninterrupted_with(comm: "MPI.Intracomm | None", function: Callable[[], Result]) -> Result:
    """Call a function `uninterrupted`, unless the program may call MPI from one thread only."""
    is_running = comm is not None and not mpi().Is_finalized()
    if is_running and mpi().Query_thread() < mpi().THREAD_SERIALIZED:
        return function()
    return uninterrupted(function)


class MpiBootstrap(NetworkBootstrap):
    """A bootstrap over a private copy of a communicator, or with None, of this process alone."""

    def __init__(self, comm: "MPI.Intracomm | None", timeout: float, name: str = "") -> None:
        """Collective, unless `comm` is private already, and its ranks have agreed on a `name`."""
        rank, size = (0, 1) if comm is None else (comm.rank, comm.size)
        super().__init__(rank, size, timeout)
        self._copies: list[PrivateComm] = []
        self._is_proven = False
        self.comm: MPI.Intracomm | None = None
        if comm is None or size == 1:
            return
        if name:
            self._copies.append(copy := PrivateComm(comm))
            self.comm, copy.name = comm, name
            self.liveness_probe = self._set_up_probe = copy.liveness_probe
            return
        self._set_up_probe = MpiLivenessProbe(comm)
        try:
            copy = self._duplicate(comm)
            self.comm, self.liveness_probe = copy.comm, copy.liveness_probe
            copy.name = self.gather(secrets.token_hex(8))[0]
            free_leftovers(self.comm, self.gather)
        except BaseException:
            self.close()
            raise

    def gather(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        if self.comm is None:
            return [json.loads(text)]
        lengths = self._gather_rows(np.array([len(text)], np.int32))[:, 0]
        if absurd := np.flatnonzero((lengths < 1) | (lengths > _MAX_BYTES_PER_RANK)).tolist():
            message = f"{name_ranks(absurd)} announced a message of {lengths[absurd[0]]} bytes"
            raise SetupError(message, absurd)
        rows = self._gather_rows(np.frombuffer(text.ljust(lengths.max()), np.uint8))
        return self._decode(row.tobytes() for row in rows)

    def open_async_allgather(self) -> AsyncAllgather:
        copy = self._duplicate(self._copies[0].comm)
        copy.name = f"{self._copies[0].name} async"

        def start(own: bytes, rows: HostArray) -> Callable[[], bool]:
            rows[self.rank] = np.frombuffer(own, np.uint8)
            return copy.post(MpiCollective("allgather", rows.nbytes), rows)

        return start

    def open_bulletins(self, peers: Sequence[int]) -> Bulletins:
        bulletins = self._copies[0].bulletins
        bulletins.peers.update(peers)
        return bulletins

    def connect_for_transfers(self) -> None:
        if not self._is_proven:
            self._prove()

    def start_transfers(self, sends: Transfers, receives: Transfers) -> Callable[[], bool]:
        return self._copies[0].transfer(sends, receives)

    def split(self, members: Sequence[int]) -> "MpiBootstrap | None":
        if self.comm is not None:
            free_leftovers(self.comm, self.gather)
            names = self.gather(secrets.token_hex(8))
            if len(members) > 1:
                part = self._split_comm(members[0], members.index(self.rank))
                return MpiBootstrap(part, self.timeout, names[members[0]])
            self._split_comm(mpi().UNDEFINED, 0)
        return MpiBootstrap(None, self.timeout) if members else None

    def all_to_all(self, outgoing: memoryview, incoming: memoryview) -> None:
        self._complete(MpiCollective("alltoall", outgoing.nbytes), None, outgoing, incoming)

    def all_to_all_v(
        self,
        outgoing: memoryview,
        incoming: memoryview,
        sent: Sequence[range],
        received: Sequence[range],
    ) -> None:
        buffers = [
            (buffer, (list(map(len, ranges)), [each.start for each in ranges]), mpi().BYTE)
            for buffer, ranges in ((outgoing, sent), (incoming, received))
        ]
        self._complete(MpiCollective("alltoallv", outgoing.nbytes), None, *buffers)

    def allgather_slices(self, buffer: memoryview) -> None:
        self._complete(MpiCollective("allgather", buffer.nbytes), None, buffer)

    def broadcast(self, buffer: memoryview, root: int) -> None:
        self._complete(MpiCollective("broadcast", buffer.nbytes, root), None, buffer)

    def allows_threads(self) -> bool:
        return self.comm is None or mpi().Query_thread() == mpi().THREAD_MULTIPLE

    def uninterrupted(self, function: Callable[[], Result]) -> Result:
        return uninterrupted_with(self.comm, function)

    def is_running(self) -> bool:
        return not mpi().Is_finalized()

    def finish_at_exit(self) -> None:
        for copy in self._copies:
            copy.exit_seconds = self.timeout
        exit_policy.before_finalizing = finish_leftovers

    def close(self) -> None:
        super().close()
        if self._set_up_probe and self._set_up_probe.has_answered:
            self.keep_for_ever(self._set_up_probe)
        while self._copies:
            self._copies.pop().close(self.is_in_step)

    def _duplicate(self, comm: "MPI.Intracomm") -> PrivateComm:
        """Copy a communicator. Collective.

        A rank that gave up waiting for its peers takes that copy up again when it next comes.
        """
        copy, request = begun = comm.Get_attr(_begun_copy_key()) or comm.Idup()  # type: ignore[misc]
        try:
            self.wait(request.Test, "set-up")
        except BaseException:
            comm.Set_attr(_begun_copy_key(), begun)
            self.keep_for_ever(begun)
            raise
        comm.Set_attr(_begun_copy_key(), ())
        self._copies.append(PrivateComm(copy))
        return self._copies[-1]

    def _split_comm(self, color: int, key: int) -> "MPI.Intracomm":
        """Split the communicator. Collective.

        MPI has only a blocking call for that, so a thread makes it if the program's MPI allows one.
        """
        split: Callable[[], Any] = functools.partial(self._copies[0].comm.Split, color, key)
        if self.allows_threads():
            task = DaemonTask(split)
            try:
                self.wait(task.is_done, "split()")
            except BaseException:
                # The thread may stay in MPI for ever: the copy cannot be freed, nor MPI finalised.
                del self._copies[0]
                exit_policy.abort_job_at_exit()
                raise
            split = task.result
        part: MPI.Intracomm = self.all_or_none(split)
        return part

    def _gather_rows(self, own: HostArray) -> HostArray:
        rows = np.empty((self.size, len(own)), own.dtype)
        rows[self.rank] = own
        self._complete(MpiCollective("allgather", rows.nbytes), "set-up", rows.view(np.uint8))
        return rows

    def _complete(
        self, collective: MpiCollective, activity: str | None, *buffers: MpiBuffer
    ) -> None:
        if not self._is_proven and collective.nbytes > _EAGER_BYTES:
            self.uninterrupted(self._prove)
        self.wait(self._copies[0].post(collective, *buffers), activity)

    def _prove(self) -> None:
        """Check that MPI delivers large messages, and mend that if it can be done. Collective.

        MPICH reads a large message out of its sender's memory. Where Linux forbids that, as
        between containers, a non-blocking collective ends with neither data nor an error.
        """
        self._is_proven = True
        if not self._ranks_missing_data():
            return
        _switch_off(_CROSS_MEMORY_ATTACH)
        if failed := self._ranks_missing_data():
            raise SetupError(
                f"MPI loses large messages to {name_ranks(failed)}. Turn off its single-copy "
                "mechanism (CMA), which does not work between containers or users.",
                failed,
            )
        logger.info("MPI lost large messages, so %s is now 0", _CROSS_MEMORY_ATTACH)

    def _ranks_missing_data(self) -> list[int]:
        marks = np.arange(self.size, dtype=np.uint8)[:, None] | 128
        outgoing = np.full((self.size, _PROOF_BYTES), marks[self.rank])
        incoming = np.zeros_like(outgoing)
        self._complete(MpiCollective("alltoall", outgoing.nbytes), "set-up", outgoing, incoming)
        is_whole = np.array([(incoming == marks).all()], np.uint8)
        return [int(rank) for rank in np.flatnonzero(self._gather_rows(is_whole) == 0)]


@functools.cache
def _begun_copy_key() -> int:
    """Return the key under which a communicator keeps a copy that was begun, and given up."""
    return int(mpi().Comm.Create_keyval())


def _switch_off(variable: str) -> None:
    """Set an integer of MPI's tool interface to 0, if this MPI has it. mpi4py lacks these calls."""
    library = ctypes.CDLL(mpi().__file__)
    index, unused, handle = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    library.MPI_T_init_thread(mpi().Query_thread(), ctypes.byref(unused))
    if not library.MPI_T_cvar_get_index(variable.encode(), ctypes.byref(index)):
        library.MPI_T_cvar_handle_alloc(index, None, ctypes.byref(handle), ctypes.byref(unused))
        library.MPI_T_cvar_write(handle, ctypes.byref(ctypes.c_int(0)))
        library.MPI_T_cvar_handle_free(ctypes.byref(handle))
    library.MPI_T_finalize()
