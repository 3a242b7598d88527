"""The record of each rank's eager calls, by which hosts find out that they disagree.

`post` adds a call and does not wait. `meet` waits until every rank has posted it, and compares.
"""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from allreduce.devices import native
from allreduce.errors import MismatchError, PeerLostError, name_ranks
from allreduce.group import signatures
from allreduce.group.monitor import Monitor
from allreduce.group.mpi import MpiGroup
from allreduce.group.signatures import HEADER_BYTES, SIGNATURE_BYTES
from allreduce.group.waiting import becomes_true

_REFUSED = signatures.make_header("refused")
_CLOSE = signatures.make_header("close")
_LEFT = signatures.make_header("left")
_RELAY_SECONDS = 1.0
_MOST_UNSETTLED = 256  # Well within the length of a log.


class Ledger(ABC):
    post: Callable[[bytes], int]  # Returns the call's number.
    audits: bool  # Whether a call that nobody meets is still worth posting.

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.refusals: list[int] = []

    def meet(self, header: bytes) -> bool:
        """Post a call and wait for agreement. Return whether the headers are wholly equal."""
        self.settle()
        number = self.post(header)
        return self._judge(number, self._collect(number))

    def refuse(self) -> None:
        """Post that a call had bad arguments. The next call must `settle` before it sends."""
        if len(self.refusals) >= _MOST_UNSETTLED:
            self.settle()
        self.refusals.append(self.post(_REFUSED))

    def settle(self) -> None:
        """Go on only if all ranks refused the calls that we did: else we are a step apart."""
        while self.refusals:
            number = self.refusals.pop(0)
            self._judge(number, self._collect(number))

    @abstractmethod
    def close(self) -> None:
        """Meet for the last time."""

    @abstractmethod
    def audit(self) -> None:
        """For the watchdog: compare the calls that nobody waits to compare."""

    @abstractmethod
    def leave(self, seconds: float) -> None:
        """Let peers know of a rank that goes without `close`, within `seconds`."""

    @abstractmethod
    def _collect(self, number: int) -> dict[int, bytes]:
        """Wait for every rank's header of a call. Where all are equal, one may stand for them."""

    def _judge(self, number: int, headers: dict[int, bytes]) -> bool:
        if len({header[:SIGNATURE_BYTES] for header in headers.values()}) > 1:
            self._monitor.declare(signatures.mismatch(f"call {number}", headers))
            self._monitor.check()
        return len(set(headers.values())) == 1


class SharedLedger(Ledger):
    """For one node: the logs of its control block."""

    audits = True

    def __init__(self, monitor: Monitor, meets_libraries: bool) -> None:
        """`meets_libraries`: whether nccl and mpi calls are compared before they start."""
        super().__init__(monitor)
        self._meets_libraries = meets_libraries
        self._audit_lock = threading.Lock()
        self._control = monitor.control
        self.post = functools.partial(native.control().log_post, monitor.control.own_log)
        self._audited = 0

    def close(self) -> None:
        self.settle()
        number = self.post(_CLOSE)

        def is_done() -> bool:
            # A rank that has left already is as good as one that closes.
            return all(map(self._control.has_departed, self._yet_to_post(number)))

        self._monitor.wait(is_done, "close()", lambda: self._yet_to_post(number))
        self._audit_now()
        self._judge(number, self._control.headers(number))

    def audit(self) -> None:
        control = self._control
        with self._audit_lock:
            first, self._audited = self._audited + 1, control.common_calls()
            if number := control.find_mismatch(first, self._audited, with_gpu_kernels=False):
                headers, in_time = control.headers(number), self._meets_libraries
                self._monitor.declare(
                    signatures.mismatch(f"call {number}", headers, in_time=in_time)
                )
        # Kernels notice a departed peer themselves, but MPI and NCCL would wait for it.
        for place in filter(control.has_departed, range(len(control.ranks))):
            number = control.logs[place].posted + 1
            if control.headers(number).get(control.place, _CLOSE) not in (_CLOSE, _REFUSED):
                self._monitor.declare(self._monitor.departed([place], f"call {number}"))

    def leave(self, seconds: float) -> None:
        """Peers see that from the control block."""

    def _collect(self, number: int) -> dict[int, bytes]:
        self._monitor.wait(
            lambda: self._control.common_calls() >= number,
            f"call {number}",
            lambda: self._yet_to_post(number),
        )
        self._audit_now()
        return self._control.headers(number)

    def _audit_now(self) -> None:
        """A meeting vouches for the unchecked calls before it."""
        if not self._meets_libraries:
            self.audit()
            self._monitor.check()

    def _yet_to_post(self, number: int) -> list[int]:
        return [place for place, log in enumerate(self._control.logs) if log.posted < number]


class MpiLedger(Ledger):
    """For several nodes: each post is an allgather, which only a meeting waits for."""

    audits = False

    def __init__(self, monitor: Monitor, group: MpiGroup) -> None:
        """Collective."""
        super().__init__(monitor)
        self._group = group
        # Its own communicator, so that a post never pairs with another rank's data.
        self._comm = group.duplicate(group.comm)
        self._posted = 0
        self._pending: dict[int, tuple[Any, bytes, bytearray]] = {}
        self._is_closed = False
        self.post = self._post

    def close(self) -> None:
        if self._group.is_running():
            self.meet(_CLOSE)
        self._is_closed = True

    def audit(self) -> None:
        """Every post is met, by its own call or by the next."""

    def leave(self, seconds: float) -> None:
        if not self._is_closed and self._group.is_running() and not self._monitor.fault():
            self.post(_LEFT)
        requests = [request for request, _, _ in self._pending.values()]
        if not (
            self._group.is_running()
            and becomes_true(lambda: all(each.Test() for each in requests), seconds)
        ):
            self._group.keep_for_ever(self._pending)

    def _post(self, header: bytes) -> int:
        self._posted += 1
        headers = bytearray(HEADER_BYTES * self._group.size)
        self._pending[self._posted] = (self._comm.Iallgather(header, headers), header, headers)
        return self._posted

    def _collect(self, number: int) -> dict[int, bytes]:
        request, own, gathered = self._pending[number]
        try:
            self._monitor.wait(request.Test, f"call {number}")
        except (MismatchError, PeerLostError):
            # A neighbour got the result first. Other nodes may get theirs only through us.
            becomes_true(request.Test, _RELAY_SECONDS)
            raise
        del self._pending[number]
        if gathered == own * self._group.size:  # Much quicker, with a thousand ranks.
            return {self._group.rank: own}
        headers = {
            rank: bytes(gathered[rank * HEADER_BYTES : (rank + 1) * HEADER_BYTES])
            for rank in range(self._group.size)
        }
        left = [rank for rank, header in headers.items() if header == _LEFT]
        if left and own != _CLOSE:
            message = f"{name_ranks(left)} left before call {number}. Look for why in its output."
            self._monitor.declare(PeerLostError(message, left))
            self._monitor.check()
        return {rank: header for rank, header in headers.items() if rank not in left}
