"""What a bootstrap does through a store of keys and values: all but moving the mpi path's data."""

import contextlib
import itertools
import json
import logging
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from allreduce.bootstrap.base import Bulletins, NetworkBootstrap
from allreduce.bootstrap.bounded_store import BoundedStore, Store
from allreduce.bootstrap.liveness import NOTE_BYTES, LivenessProbe, Note, encode_note

logger = logging.getLogger("allreduce")

_LOOK_SECONDS = 0.1  # Between two looks for a liveness probe, since all ranks share one store.


class KeyValueBootstrap(NetworkBootstrap):
    """A bootstrap whose small messages go through a store, which must hold no keys yet."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, size, timeout)
        self._store = store
        self._numbers = itertools.count()
        self._probe = _StoreLivenessProbe(self._part("liveness"), rank, size)
        self.liveness_probe = self._set_up_probe = self._probe

    def gather(self, value: Any) -> list[Any]:
        return self._gather_in(self._part(str(next(self._numbers))), value)

    def _gather_in(self, store: Any, value: Any) -> list[Any]:
        store.set(str(self.rank), json.dumps(value))
        if store.add("count", 1) == self.size:
            store.set("complete", "yes")
        self.wait(lambda: store.check(["complete"]), "set-up")
        return self._decode(store.multi_get(list(map(str, range(self.size)))))

    def open_bulletins(self, peers: Sequence[int]) -> Bulletins:
        store = self._part("bulletins")
        if peers:  # Set-up has many gathers yet, so all keys exist before any is read.
            store.set(str(self.rank), "")
        return _StoreBulletins(store, self.rank, peers)

    def split(self, members: Sequence[int]) -> Self | None:
        number = next(self._numbers)
        if not members:
            return None
        store = self._part(f"{number}/split/{members[0]}")
        return type(self)(store, members.index(self.rank), len(members), self.timeout)

    def close(self) -> None:
        super().close()
        # These may hold sockets, and the program may hold its closed pipeline for long.
        self.liveness_probe = self._set_up_probe = None
        for name in ("_store", "_probe"):
            vars(self).pop(name, None)

    @abstractmethod
    def _part(self, name: str) -> Store:
        """Return the part of the store whose keys begin with a name."""


class _StoreBulletins:
    """Bulletins as keys of the store. If that is gone, the liveness probe says so."""

    def __init__(self, store: Store, rank: int, peers: Sequence[int]) -> None:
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

    def __init__(self, store: Store, rank: int, size: int) -> None:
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
        text = read_text(self._store, str(peer))
        return None if text is None else text.encode()


def read_text(store: Store | BoundedStore, key: str) -> str | None:
    """Return the value of a key, or None if there is none yet."""
    return store.get(key).decode(errors="replace") if store.check([key]) else None
