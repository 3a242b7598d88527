"""PyTorch's store as an elastic job needs it: it outlives rank 0, and cannot hang a rank."""

import functools
import logging
import os
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from allreduce.bootstrap.gloo import connect_gloo
from allreduce.bootstrap.store import StoreBootstrap
from allreduce.bootstrap.torchrun import TorchJob
from allreduce.bootstrap.waiting import Worker, polls
from allreduce.errors import PeerLostError, SetupError, in_one_line

logger = logging.getLogger("allreduce")

_NAP_SECONDS = 0.05
_STARTING_SECONDS = 60.0  # The server must import PyTorch, however short the pipeline's timeout.

_stores: dict[TorchJob, dist.Store] = {}  # Never closed, since a server ends with its last client.


def open_lasting_store(job: TorchJob, timeout: float) -> "TimedStore":
    """Connect to a job's store. Rank 0 first starts a process to serve it, unless one does."""
    if job not in _stores:
        if job.serves_store and dist.is_initialized():
            logger.warning(
                "if init_process_group has used port %d, rank 0 serves the store, and this elastic "
                "job cannot outlive that rank. Give the group another port.",
                job.port,
            )
        if job.serves_store:
            server = Path(__file__).with_name("store_server.py")
            command = [sys.executable, "-P", str(server), job.host, str(job.port), str(os.getpid())]
            streams: dict[str, Any] = dict.fromkeys(
                ("stdin", "stdout", "stderr"), subprocess.DEVNULL
            )
            subprocess.run(command, check=True, start_new_session=True, **streams)
        try:
            _stores[job] = job.connect(max(timeout, _STARTING_SECONDS))
        except dist.DistError as error:
            raise SetupError(f"{job.describe_store()} failed: {in_one_line(error)}") from None
    return TimedStore(_stores[job], _Requests(f"the store at {job.host}:{job.port}", timeout))


class _Requests:
    """Makes the requests to a store on a thread, since PyTorch waits for ever for a frozen one."""

    def __init__(self, name: str, timeout: float) -> None:
        self._name, self._timeout = name, timeout
        self._problem = ""  # It is final.
        self._worker = Worker()
        weakref.finalize(self, self._worker.queue.put, None).atexit = False

    def make(self, method: Callable[..., Any], *arguments: object) -> Any:
        if not self._problem:
            future = self._worker.submit(functools.partial(method, *arguments))
            if not any(future.wait(_NAP_SECONDS) for _ in polls(self._timeout)):
                self._problem = f"did not answer within {self._timeout:g} s"
            elif isinstance(future.error, Exception):
                self._problem = f"is gone ({in_one_line(future.error)})"
            else:
                return future.result
        advice = "An elastic job cannot regroup without it. Restart the job."
        raise PeerLostError(f"{self._name} {self._problem}\n{advice}")


class TimedStore:
    """A `Store` over PyTorch's, whose requests raise PeerLostError once its server is lost."""

    def __init__(self, store: dist.Store, requests: _Requests) -> None:
        self._store = store
        self._requests = requests

    def part(self, name: str) -> "TimedStore":
        return TimedStore(dist.PrefixStore(name, self._store), self._requests)

    def connect_again(self) -> dist.Store:
        """Return the same keys, through a connection of their own."""
        return self._requests.make(self._store.clone)

    def check(self, keys: Sequence[str]) -> bool:
        return bool(self._requests.make(self._store.check, keys))

    def get(self, key: str) -> bytes:
        return bytes(self._requests.make(self._store.get, key))

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return list(self._requests.make(self._store.multi_get, keys))

    def set(self, key: str, value: bytes | str) -> None:
        self._requests.make(self._store.set, key, value)

    def append(self, key: str, value: str) -> None:
        self._requests.make(self._store.append, key, value)

    def add(self, key: str, amount: int) -> int:
        return int(self._requests.make(self._store.add, key, amount))

    def compare_set(self, key: str, expected: Literal[""], value: str) -> bytes:
        return bytes(self._requests.make(self._store.compare_set, key, expected, value))


class TimedStoreBootstrap(StoreBootstrap):
    """The bootstrap over a `TimedStore`. Gloo gets connections of its own to that."""

    _store: TimedStore

    def _part(self, name: str) -> TimedStore:
        return self._store.part(name)

    def _connect_gloo(self, name: str) -> dist.ProcessGroupGloo:
        part = self._part(name)
        return connect_gloo(self, part.connect_again(), part)
