"""The bootstrap over a PyTorch store, as under torchrun."""

import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from allreduce.arrays import HostArray
from allreduce.bootstrap.base import AsyncAllgather, Transfers
from allreduce.bootstrap.bounded_store import Store
from allreduce.bootstrap.gloo import NO_TIMEOUT, connect_gloo, disconnect_gloo, gloo_timeout
from allreduce.bootstrap.key_value import KeyValueBootstrap, read_text
from allreduce.bootstrap.waiting import Worker, becomes_true
from allreduce.errors import SetupError, name_ranks

_NAP_SECONDS = 0.001
_ENDING_SECONDS = 0.2  # For Gloo's calls, once their connections are closed.


def fresh_part_of(
    store: dist.Store, rank: int, size: int, timeout: float, check: Callable[[], object] = bool
) -> dist.Store:
    """Return a part of the store that no earlier process group has written to. Collective.

    `check` raises if a rank is known never to come.

    torchrun's store outlives a restart, and PyTorch names the new groups as it did the old. So rank
    0 offers a random name, and a peer takes it only once its own random greeting is quoted there.
    """
    token, name = secrets.token_hex(8), None
    peers = range(1, size)

    def absent() -> list[int]:
        return [peer for peer in peers if not store.check([f"{name}/hello/{peer}"])]

    def is_welcome() -> bool:
        nonlocal name
        if (offered := read_text(store, "name")) != name:
            name = offered
            store.set(f"{name}/hello/{rank}", token)
        return token in (read_text(store, f"{name}/welcome") or "")

    def comes_true(condition: Callable[[], bool]) -> bool:
        return becomes_true(lambda: condition() or check(), timeout)

    if rank == 0:
        store.set("name", name := token)
        greetings = [f"{name}/hello/{peer}" for peer in peers]
        if has_joined := not greetings or comes_true(lambda: store.check(greetings)):
            store.set(f"{name}/welcome", b" ".join(map(store.get, greetings)) or b"nobody")
    else:
        has_joined = comes_true(is_welcome)
    if not has_joined:
        missing = (name and absent()) or [0]
        raise SetupError(
            f"{name_ranks(missing)} of {size} did not join the group within {timeout:g} s. "
            "Every rank must create the same groups and pipelines in the same order.",
            missing,
        )
    return dist.PrefixStore(name, store)


class StoreBootstrap(KeyValueBootstrap):
    """A bootstrap over PyTorch's store, with the mpi path's data going through Gloo."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        super().__init__(store, rank, size, timeout)
        self._allgathers: list[dist.Work] = []  # The async ones that may not have ended.
        self._unfinished: list[dist.Work] = []  # The mpi path's, if a fault broke it off.
        self._waiter: Worker | None = None  # For transfers.

    def open_async_allgather(self) -> AsyncAllgather:
        self._async_gloo = gloo = self._connect_gloo("async")

        def start(own: bytes, rows: HostArray) -> Callable[[], bool]:
            work = gloo.allgather([list(torch.from_numpy(rows))], [_tensor(bytearray(own))])
            running = (each for each in self._allgathers if not each.is_completed())
            self._allgathers = [*running, work]
            return functools.partial(self._has_ended, work, gloo)

        return start

    def connect_for_transfers(self) -> None:
        self._gloo  # noqa: B018
        self._waiter = self._waiter or Worker()

    def start_transfers(self, sends: Transfers, receives: Transfers) -> Callable[[], bool]:
        """Gloo tells that a send or a receive has ended only by returning from a wait."""
        gloo, waiter, probe = self._gloo, self._waiter, self._probe
        assert waiter is not None

        def transfer() -> None:
            works = [gloo.recv([_tensor(buffer)], peer, 0) for peer, buffer in receives]
            works += [gloo.send([_tensor(buffer)], peer, 0) for peer, buffer in sends]
            for work in works:
                work.wait(NO_TIMEOUT)

        def has_ended() -> bool:
            if future.error:  # It names an address at best. The probe finds the rank.
                probe.broken_link = str(future.error)
            return future.wait(_NAP_SECONDS) and not future.error

        future = waiter.submit(transfer)
        return has_ended

    def all_to_all(self, outgoing: memoryview, incoming: memoryview) -> None:
        self._complete(self._gloo.alltoall_base, _tensor(incoming), _tensor(outgoing), [], [])

    def all_to_all_v(
        self,
        outgoing: memoryview,
        incoming: memoryview,
        sent: Sequence[range],
        received: Sequence[range],
    ) -> None:
        # Gloo takes the ranges only if they have no gaps between them.
        source, target = _tensor(outgoing), _tensor(incoming)
        packed = torch.cat([source[each.start : each.stop] for each in sent])
        sizes = list(map(len, received))
        unpacked = packed.new_empty(sum(sizes))
        self._complete(self._gloo.alltoall_base, unpacked, packed, sizes, list(map(len, sent)))
        for each, part in zip(received, unpacked.split(sizes), strict=True):
            target[each.start : each.stop] = part

    def allgather_slices(self, buffer: memoryview) -> None:
        slices = list(_tensor(buffer).view(self.size, -1))
        self._complete(self._gloo.allgather, [slices], [slices[self.rank]])

    def broadcast(self, buffer: memoryview, root: int) -> None:
        self._complete(self._gloo.broadcast, _tensor(buffer), root)

    def set_timeout(self, seconds: float) -> None:
        super().set_timeout(seconds)
        for gloo in filter(None, map(vars(self).get, ("_gloo", "_async_gloo"))):
            gloo.set_timeout(gloo_timeout(seconds))

    def close(self) -> None:
        super().close()
        if self._waiter:
            if not self._waiter.wait(0):
                disconnect_gloo(self._gloo)  # That ends its wait.
            self._waiter.stop()
            self._waiter = None
        self._let_go_of("_async_gloo", self._allgathers)
        self._let_go_of("_gloo", self._unfinished)

    def _part(self, name: str) -> Store:
        part: Store = dist.PrefixStore(name, self._store)
        return part

    def _connect_gloo(self, name: str) -> dist.ProcessGroupGloo:
        return connect_gloo(self, self._part(name))

    @functools.cached_property
    def _gloo(self) -> dist.ProcessGroupGloo:
        """The connection for the mpi path's data, which is made at its first use."""
        return self.uninterrupted(lambda: self._connect_gloo("data"))

    def _let_go_of(self, name: str, works: list[dist.Work]) -> None:
        """Drop a Gloo, since the program may hold its closed pipeline for long."""

        def has_ended() -> bool:
            return all(work.is_completed() for work in works)

        gloo = vars(self).pop(name, None)
        if not has_ended():
            if self.job_name:  # An elastic job goes on, and must not pile up connections.
                disconnect_gloo(gloo)
            if not (self.job_name and becomes_true(has_ended, _ENDING_SECONDS)):
                self.keep_for_ever(gloo)  # Its end would wait for them.
        works.clear()

    def _complete(self, start: Callable[..., dist.Work], *arguments: Any) -> None:
        self._unfinished.append(work := start(*arguments))
        self.wait(lambda: self._has_ended(work, self._gloo), None)
        self._unfinished.pop()

    def _has_ended(self, work: dist.Work, gloo: dist.ProcessGroupGloo) -> bool:
        """Whether the work has succeeded. It keeps `gloo` alive, whose end would wait for it."""
        if not work.is_completed():
            return False
        try:
            work.wait()
        except RuntimeError as error:  # It names an address at best. The probe finds the rank.
            self._probe.broken_link = str(error)
            return False
        return True


def _tensor(buffer: memoryview | bytearray) -> torch.Tensor:
    if not buffer:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(buffer, dtype=torch.uint8)
