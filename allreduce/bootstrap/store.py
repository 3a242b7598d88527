"""The bootstrap over a PyTorch store, as under torchrun."""

import contextlib
import functools
import itertools
import json
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from allreduce.arrays import HostArray
from allreduce.bootstrap.base import AsyncAllgather, Bulletins, NetworkBootstrap, Transfers
from allreduce.bootstrap.bounded_store import BoundedStore
from allreduce.bootstrap.gloo import NO_TIMEOUT, connect_gloo, disconnect_gloo, gloo_timeout
from allreduce.bootstrap.liveness import NOTE_BYTES, LivenessProbe, Note, encode_note
from allreduce.bootstrap.waiting import Worker, becomes_true
from allreduce.errors import SetupError, name_ranks

logger = logging.getLogger("allreduce")

_LOOK_SECONDS = 0.1  # Between two looks for a liveness probe, since all ranks share one store.
_NAP_SECONDS = 0.001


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
        if (offered := _read(store, "name")) != name:
            name = offered
            store.set(f"{name}/hello/{rank}", token)
        return token in (_read(store, f"{name}/welcome") or "")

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


class StoreBootstrap(NetworkBootstrap):
    """A bootstrap whose small messages go through a store, and the mpi path's data through Gloo.

    The store must hold no keys yet.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, size, timeout)
        self._store = store
        self._numbers = itertools.count()
        self._allgathers: list[dist.Work] = []  # The async ones that may not have ended.
        self._waiter: Worker | None = None  # For transfers.
        self._probe = _StoreLivenessProbe(dist.PrefixStore("liveness", store), rank, size)
        self.liveness_probe = self._set_up_probe = self._probe

    def gather(self, value: Any) -> list[Any]:
        store = dist.PrefixStore(str(next(self._numbers)), self._store)
        store.set(str(self.rank), json.dumps(value))
        if store.add("count", 1) == self.size:
            store.set("complete", "yes")
        self.wait(lambda: store.check(["complete"]), "set-up")
        return self._decode(store.multi_get(list(map(str, range(self.size)))))

    def open_async_allgather(self) -> AsyncAllgather:
        self._async_gloo = gloo = connect_gloo(self, dist.PrefixStore("async", self._store))

        def start(own: bytes, rows: HostArray) -> Callable[[], bool]:
            work = gloo.allgather([list(torch.from_numpy(rows))], [_tensor(bytearray(own))])
            running = (each for each in self._allgathers if not each.is_completed())
            self._allgathers = [*running, work]
            return functools.partial(self._has_ended, work, gloo)

        return start

    def open_bulletins(self, peers: Sequence[int]) -> Bulletins:
        store = dist.PrefixStore("bulletins", self._store)
        if peers:  # Set-up has many gathers yet, so all keys exist before any is read.
            store.set(str(self.rank), "")
        return _StoreBulletins(store, self.rank, peers)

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

    def split(self, members: Sequence[int]) -> "StoreBootstrap | None":
        number = next(self._numbers)
        if not members:
            return None
        store = dist.PrefixStore(f"{number}/split/{members[0]}", self._store)
        return StoreBootstrap(store, members.index(self.rank), len(members), self.timeout)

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
        if not all(work.is_completed() for work in self._allgathers):
            self.keep_for_ever(self._async_gloo)  # Its end would wait for them.
        # These hold sockets, and the program may hold its closed pipeline for long.
        self._allgathers, self.liveness_probe, self._set_up_probe = [], None, None
        for name in ("_store", "_probe", "_gloo", "_async_gloo"):
            vars(self).pop(name, None)

    @functools.cached_property
    def _gloo(self) -> dist.ProcessGroupGloo:
        """The connection for the mpi path's data, which is made at its first use."""
        return self.uninterrupted(lambda: connect_gloo(self, dist.PrefixStore("data", self._store)))

    def _complete(self, start: Callable[..., dist.Work], *arguments: Any) -> None:
        try:
            work = start(*arguments)
            self.wait(lambda: self._has_ended(work, self._gloo), None)
        except BaseException:
            self.keep_for_ever(self._gloo)
            raise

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


class _StoreBulletins:
    """Bulletins as keys of the store. If that is gone, the liveness probe says so."""

    def __init__(self, store: dist.Store, rank: int, peers: Sequence[int]) -> None:
        self._store = BoundedStore(store) if peers else None
        self._key, self._peers, self._own = str(rank), peers, b""

    def put_up(self, bulletin: bytes, is_urgent: bool) -> None:
        if self._store and bulletin != self._own:
            self._own = bulletin
            with contextlib.suppress(RuntimeError):
                self._store.set(self._key, bulletin)

    def read(self) -> dict[int, bytes]:
        with contextlib.suppress(RuntimeError):
            found = self._store.multi_get(list(map(str, self._peers))) if self._store else []
            return {peer: each for peer, each in zip(self._peers, found, strict=False) if each}
        return {}

    def close(self) -> None:
        """Do nothing, since a key that nobody reads does no harm."""

    def has_drained(self) -> bool:
        return True


class _StoreLivenessProbe(LivenessProbe):
    """A liveness probe whose notes are keys of the store."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        super().__init__(rank, size, RuntimeError)
        self._store = BoundedStore(store)
        self._next_look = 0.0

    def has_any_note(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _LOOK_SECONDS
        try:
            return self._store.check(["begun"])
        except RuntimeError as error:  # The rank that serves it may just have ended first.
            logger.warning("the store is gone, so a fault may not name its rank: %s", error)
            self._next_look = float("inf")
            return False

    def _send(self, note: Note) -> None:
        self._store.set(str(self._rank), encode_note(note, NOTE_BYTES))
        self._store.set("begun", "yes")

    def _receive(self, peer: int) -> bytes | None:
        text = _read(self._store, str(peer))
        return None if text is None else text.encode()


def _read(store: dist.Store | BoundedStore, key: str) -> str | None:
    return store.get(key).decode(errors="replace") if store.check([key]) else None


def _tensor(buffer: memoryview | bytearray) -> torch.Tensor:
    if not buffer:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(buffer, dtype=torch.uint8)
