"""The store and the bootstrap of `allreduce run --elastic`: files in a private folder.

They need no library, and no server or lock that a rank could take with it when it dies or stops.
"""

# `pathlib` interns every name, and Python 3.12 never frees an interned string.
# ruff: noqa: PTH105, PTH108, PTH118, PTH123

import contextlib
import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, Literal

from allreduce.arrays import HostArray
from allreduce.bootstrap.base import AsyncAllgather, Transfers
from allreduce.bootstrap.key_value import KeyValueBootstrap
from allreduce.errors import PeerLostError

_NOTHING = memoryview(bytearray())


class FolderStore:
    """A `Store` with a file for each key. A reader sees a value whole, unless it is appended."""

    def __init__(self, folder: str, prefix: str = "") -> None:
        self._folder = folder
        self._prefix = prefix

    def part(self, name: str) -> "FolderStore":
        return FolderStore(self._folder, f"{self._prefix}{name}/")

    def check(self, keys: Sequence[str]) -> bool:
        return all(os.access(self._file(key), os.F_OK) for key in keys)

    def get(self, key: str) -> bytes:
        with self._opened(key, "rb") as stream:
            return stream.read()

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return list(map(self.get, keys))

    def take(self, key: str, buffer: memoryview) -> None:
        """Read a value into a buffer, and delete its key."""
        with self._opened(key, "rb") as stream:
            stream.readinto(buffer)  # type: ignore[attr-defined]
            os.unlink(self._file(key))

    def set(self, key: str, value: bytes | str | memoryview) -> None:
        with self._drafted(value) as draft:
            os.replace(draft, self._file(key))

    def compare_set(self, key: str, expected: Literal[""], value: str) -> bytes:
        with self._drafted(value) as draft:
            with contextlib.suppress(FileExistsError):
                os.link(draft, self._file(key))
            os.unlink(draft)
        return self.get(key)

    def append(self, key: str, value: str) -> None:
        with self._opened(key, "ab") as stream:
            stream.write(value.encode())

    def add(self, key: str, amount: int) -> int:
        """The counter is the file's length."""
        with self._opened(key, "ab") as stream:
            stream.write(bytes(amount))
            stream.flush()
            return os.lseek(stream.fileno(), 0, os.SEEK_CUR)

    def remove(self) -> None:
        """Delete all keys of this part."""
        for entry in os.scandir(self._folder):
            if entry.path.startswith(self._file("")):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(entry)

    def _file(self, key: str) -> str:
        return os.path.join(self._folder, f"{self._prefix}{key}".replace("/", ","))

    @contextlib.contextmanager
    def _opened(self, key: str, mode: Literal["rb", "wb", "ab"]) -> Iterator[BinaryIO]:
        with self._noticing_removal(), open(self._file(key), mode) as stream:
            yield stream

    @contextlib.contextmanager
    def _drafted(self, value: bytes | str | memoryview) -> Iterator[str]:
        """Yield a file that holds a value, under a key that nobody reads."""
        with self._opened(key := f"draft-{secrets.token_hex(8)}", "wb") as stream:
            stream.write(value.encode() if isinstance(value, str) else value)
        with self._noticing_removal():
            yield self._file(key)

    @contextlib.contextmanager
    def _noticing_removal(self) -> Iterator[None]:
        """The launcher removes the keys of a group that has ended, which a late rank still uses."""
        try:
            yield
        except FileNotFoundError as error:
            raise PeerLostError(f"the job's store has lost {error.filename}") from None


class FolderBootstrap(KeyValueBootstrap):
    """A bootstrap over a `FolderStore`, through which the mpi path's data goes too."""

    _store: FolderStore

    def __init__(self, store: FolderStore, rank: int, size: int, timeout: float) -> None:
        super().__init__(store, rank, size, timeout)
        self._messages = _Messages(store.part("data"), rank)
        self._last_gather: FolderStore | None = None

    def open_async_allgather(self) -> AsyncAllgather:
        messages, ranks = _Messages(self._store.part("async"), self.rank), range(self.size)

        def start(own: bytes, rows: HostArray) -> Callable[[], bool]:
            sends = [(rank, memoryview(own)) for rank in ranks]
            return messages.start(sends, [(rank, rows[rank].data) for rank in ranks])

        return start

    def connect_for_transfers(self) -> None:
        """Do nothing, since files need no connection."""

    def start_transfers(self, sends: Transfers, receives: Transfers) -> Callable[[], bool]:
        return self._messages.start(sends, receives)

    def all_to_all(self, outgoing: memoryview, incoming: memoryview) -> None:
        self._trade(self._slices(outgoing), self._slices(incoming))

    def all_to_all_v(
        self,
        outgoing: memoryview,
        incoming: memoryview,
        sent: Sequence[range],
        received: Sequence[range],
    ) -> None:
        sends = [outgoing[each.start : each.stop] for each in sent]
        self._trade(sends, [incoming[each.start : each.stop] for each in received])

    def allgather_slices(self, buffer: memoryview) -> None:
        slices = self._slices(buffer)
        self._trade([slices[self.rank]] * self.size, slices)

    def broadcast(self, buffer: memoryview, root: int) -> None:
        sends = [buffer if self.rank == root else _NOTHING] * self.size
        self._trade(sends, [buffer if rank == root else _NOTHING for rank in range(self.size)])

    def _part(self, name: str) -> FolderStore:
        return self._store.part(name)

    def _gather_in(self, store: FolderStore, value: Any) -> list[Any]:
        gathered = super()._gather_in(store, value)
        if self._last_gather and self.rank == 0:  # All have read it, since they came to this one.
            self._last_gather.remove()
        self._last_gather = store
        return gathered

    def _slices(self, buffer: memoryview) -> list[memoryview]:
        length = len(buffer) // self.size
        return [buffer[rank * length :][:length] for rank in range(self.size)]

    def _trade(self, sends: Sequence[memoryview], receives: Sequence[memoryview]) -> None:
        """Every rank hears from every other, so that none runs ahead and fills the folder."""
        self.wait(self._messages.start(list(enumerate(sends)), list(enumerate(receives))), None)


class _Messages:
    """One rank's sends and receives. A message is a key, which its receiver deletes."""

    def __init__(self, store: FolderStore, rank: int) -> None:
        self._store = store
        self._rank = rank
        self._counts = Counter[tuple[int, int, bool]]()

    def start(self, sends: Transfers, receives: Transfers) -> Callable[[], bool]:
        """Send, and return a function that receives what has come and tells whether all has."""
        store = self._store
        for peer, buffer in sends:
            store.set(self._next_key(self._rank, peer, is_sending=True), buffer)
        awaited = {
            self._next_key(peer, self._rank, is_sending=False): buffer for peer, buffer in receives
        }

        def has_ended() -> bool:
            for key in [key for key in awaited if store.check([key])]:
                store.take(key, awaited.pop(key))
            return not awaited

        return has_ended

    def _next_key(self, sender: int, receiver: int, is_sending: bool) -> str:
        self._counts[sender, receiver, is_sending] += 1
        return f"{sender}/{receiver}/{self._counts[sender, receiver, is_sending]}"
