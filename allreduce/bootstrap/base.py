"""The interface of a bootstrap, which `mpi.py`, `store.py` and `threads.py` implement."""

import ctypes
import json
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from allreduce.arrays import HostArray
from allreduce.bootstrap.exit_policy import exit_policy
from allreduce.bootstrap.liveness import LivenessProbe
from allreduce.bootstrap.waiting import polls
from allreduce.errors import AllreduceError, PeerLostError, SetupError, list_by_rank, name_ranks
from allreduce.interrupts import deliver_interrupt, uninterrupted

Result = TypeVar("Result")

# What a peer, a library or a queued kernel may still write is never freed.
_abandoned: list[object] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_abandoned))  # Nor at exit, where freeing could block.

# Begins to gather every rank's bytes into the rows of an array. Returns a test of whether it ended.
AsyncAllgather = Callable[[bytes, HostArray], Callable[[], bool]]
# Each is a peer, and a buffer that keeps its memory alive.
Transfers = Sequence[tuple[int, memoryview]]


class Bulletins(Protocol):
    """A few bytes of fixed length that each of some ranks has for the others. Nothing blocks."""

    def put_up(self, bulletin: bytes, is_urgent: bool) -> None:
        """Replace this rank's. Unless it is urgent, that may take further calls, after a `read`."""

    def read(self) -> Mapping[int, bytes]:
        """Return the latest of each peer that has put one up."""

    def close(self) -> None:
        """Put up no more. This may send to every peer, so none may be known to have died."""

    def has_drained(self) -> bool:
        """Whether no bulletin can still be on its way to this rank or from it."""


class Bootstrap(ABC):
    """One rank's connection to all ranks of a pipeline, through whatever started them.

    It carries the small messages of set-up, and the data of the mpi path. Every exchange is
    collective, and ends by a deadline.
    """

    in_one_process: bool

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank = rank
        self.size = size
        self.timeout = timeout
        self.global_ranks: Sequence[int] = ()  # Where the program knows the ranks by other numbers.
        # Set-up gives it the monitor's wait, which also notices a peer's death.
        self.monitored_wait: Callable[[Callable[[], bool], str | None], None] | None = None
        self.job_name = ""  # Of an elastic job, whose pipelines come and go.
        # In such a job, this tells of a loss that has been heard of from outside the pipeline.
        self.known_loss: Callable[[], PeerLostError | None] = lambda: None
        self.is_in_step = False  # All ranks have come to close, so no message is on its way.
        self.liveness_probe: LivenessProbe | None = None
        self._set_up_probe: LivenessProbe | None = None  # Usable before all ranks have joined.

    @abstractmethod
    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value. Between processes it passes through JSON."""

    # The mpi path's exchanges. A buffer holds a slice for each rank, and keeps its memory alive.

    @abstractmethod
    def all_to_all(self, outgoing: memoryview, incoming: memoryview) -> None:
        """Send each rank its slice, and receive ours from each."""

    @abstractmethod
    def all_to_all_v(
        self,
        outgoing: memoryview,
        incoming: memoryview,
        sent: Sequence[range],
        received: Sequence[range],
    ) -> None:
        """Send each rank its range of the bytes, and receive a range from each."""

    @abstractmethod
    def allgather_slices(self, buffer: memoryview) -> None:
        """Send our slice to all, and receive theirs."""

    @abstractmethod
    def broadcast(self, buffer: memoryview, root: int) -> None:
        """Send the root's whole buffer to all."""

    def allows_threads(self) -> bool:
        """Whether a thread of ours may use the bootstrap while the program does as it likes."""
        return True

    def uninterrupted(self, function: Callable[[], Result]) -> Result:
        """Call a function that uses the bootstrap, as `interrupts.uninterrupted` does."""
        return uninterrupted(function)

    def all_or_none(self, action: Callable[[], Result]) -> Result:
        """Run a local step of set-up. If it fails on any rank, raise SetupError on all."""
        cause: Exception | None = None
        try:
            result = action()
        except Exception as error:
            cause = error
        problem = cause and (str(cause) if isinstance(cause, AllreduceError) else repr(cause))
        if problem and self.size > 1 and not self.in_one_process:
            problem = f"{problem} (on {socket.gethostname()})"
        problems = {rank: text for rank, text in enumerate(self.gather(problem)) if text}
        if not problems:
            return result
        message = problems[0] if self.size == 1 else f"set-up failed\n{list_by_rank(problems)}"
        raise SetupError(message, problems) from (None if isinstance(cause, SetupError) else cause)

    @staticmethod
    def keep_for_ever(*things: object) -> None:
        """Keep objects alive until the process is gone, since freeing them is not safe."""
        _abandoned.append(things)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds

    def close(self) -> None:
        self.monitored_wait = None

    def wait(self, is_done: Callable[[], bool], activity: str | None) -> None:
        """Wait for the peers until `is_done`, or raise, at the latest at the deadline."""
        (self.monitored_wait or self._wait_for_deadline)(is_done, activity)

    def _wait_for_deadline(self, is_done: Callable[[], bool], activity: str | None) -> None:
        probe, absent = self._set_up_probe, set[int]()
        for elapsed in polls(self.timeout):
            if is_done():
                return
            if loss := self.known_loss():
                raise SetupError(f"set-up failed: {loss}", loss.ranks) from loss
            if probe and probe.has_begun(elapsed):
                break
            deliver_interrupt(elapsed)
        if probe:
            exit_policy.abort_job_at_exit()
            absent, _ = probe.run({}, elapsed)
        raise SetupError(
            f"{name_ranks(absent)} of {self.size} did not join {activity} within "
            f"{self.timeout:g} s. Every rank of the communicator must create the Pipeline.",
            absent,
        )


class NetworkBootstrap(Bootstrap):
    """A bootstrap of ranks that are processes, which may be on several nodes."""

    in_one_process = False

    @abstractmethod
    def open_async_allgather(self) -> AsyncAllgather:
        """Open a connection of its own for allgathers that do not block. Collective.

        They never pair with another rank's exchanges, even if the ranks make different calls.
        """

    @abstractmethod
    def open_bulletins(self, peers: Sequence[int]) -> Bulletins:
        """Return this rank's means of trading bulletins with some peers, or with none."""

    @abstractmethod
    def connect_for_transfers(self) -> None:
        """Do all that `start_transfers` needs of the other ranks. Collective."""

    @abstractmethod
    def start_transfers(self, sends: Transfers, receives: Transfers) -> Callable[[], bool]:
        """Begin to send and receive, and return a test of whether all has ended.

        The messages of two ranks pair in order, and one may be shorter than its receive.
        """

    @abstractmethod
    def split(self, members: Sequence[int]) -> "NetworkBootstrap | None":
        """Return an independent bootstrap of `members`, in their order. Collective.

        Each rank lists the group that it is in, or nobody, and then gets None.
        """

    def finish_at_exit(self) -> None:
        """If the process must wait for its peers at exit, have it move our allgathers on then."""

    def is_running(self) -> bool:
        """Whether messages can still be sent: the program may have shut down their library."""
        return True

    @staticmethod
    def _decode(texts: Iterable[bytes | bytearray]) -> list[Any]:
        try:
            return list(map(json.loads, texts))
        except ValueError as error:
            raise SetupError(f"a peer's message is not JSON: {error}") from None
