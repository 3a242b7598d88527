"""The interface of a store, and requests to one that return even if its server has stopped."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from allreduce.bootstrap.waiting import DaemonTask, becomes_true

_ANSWER_SECONDS = 0.5


class Store(Protocol):
    """Keys and values that all ranks share. These are the methods of PyTorch's that we use."""

    def check(self, keys: Sequence[str], /) -> bool:
        """Whether all these keys exist. Only then may they be read."""

    def get(self, key: str, /) -> bytes: ...

    def multi_get(self, keys: Sequence[str], /) -> list[bytes]: ...

    def set(self, key: str, value: bytes | str, /) -> None: ...

    def add(self, key: str, amount: int, /) -> int:
        """Add to a counter, and return it."""


class BoundedStore:
    """A store that seems empty while it does not answer, so that its caller's deadline holds.

    PyTorch waits for ever for a server that keeps its connections open, as on a frozen node.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._overdue: DaemonTask | None = None

    def check(self, keys: Sequence[str]) -> bool:
        return bool(self._read(self._store.check, keys))

    def get(self, key: str) -> bytes:
        return self._read(self._store.get, key) or b""

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        """Return the values of keys that exist, or none."""
        return self._read(self._store.multi_get, keys) or []

    def set(self, key: str, value: bytes | str) -> None:
        self._request(self._store.set, key, value)

    def _read(self, method: Callable[..., Any], *arguments: object) -> Any:
        """Reads are repeated, so none is begun while a request is overdue: each holds a thread."""
        is_stuck = self._overdue is not None and not self._overdue.is_done()
        return None if is_stuck else self._request(method, *arguments)

    def _request(self, method: Callable[..., Any], *arguments: object) -> Any:
        """Return the answer, or None if it is late. The request then goes on by itself."""
        task = DaemonTask(functools.partial(method, *arguments))
        if becomes_true(task.is_done, _ANSWER_SECONDS):
            return task.result()
        self._overdue = task
        return None
