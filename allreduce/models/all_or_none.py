"""Keeps the ranks in agreement around local work, such as opening a file or checking an argument.

If one rank raised alone, the others would go on to a collective and wait for it there.

`Bootstrap.all_or_none` does the same while a pipeline is set up, over the bootstrap's own channel,
and raises `SetupError`. These functions run on an open pipeline, so they use its collectives:
each exchange is logged and checked like any other call. They raise `ModelError`, after which the
pipeline can still be used. All of them are collective.
"""

import zlib
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from allreduce.arrays import HostArray
from allreduce.backends.call import CollectiveCall
from allreduce.comm.communicator import Communicator
from allreduce.errors import ContextFullError, ModelError, name_ranks
from allreduce.pipeline import Pipeline

Result = TypeVar("Result")


def all_or_none(pipe: Pipeline, action: Callable[[], Result]) -> Result:
    """Run a local action on every rank, and raise on all of them if it fails on any.

    A rank whose action fails raises that error, and the others a `ModelError` that quotes it.
    """
    try:
        result = action()
    except Exception as error:
        failed, _ = _exchange_errors(pipe, error)
        if isinstance(error, ModelError):
            error.ranks = failed
        raise
    _, peer_error = _exchange_errors(pipe, None)
    if peer_error:
        raise peer_error
    return result


def require_same(pipe: Pipeline, value: object, otherwise: str) -> None:
    """Raise unless the value has the same `repr` on all ranks. `otherwise` ends the message."""
    digests = _gather(pipe, zlib.crc32(repr(value).encode()))
    if odd := np.flatnonzero(digests != digests[0]).tolist():
        raise ModelError(f"rank 0 and {name_ranks(odd)} {otherwise}", odd)


def on_first_rank(pipe: Pipeline, action: Callable[[], Result]) -> Result | None:
    """Run an action on rank 0 only. If it fails, raise on all ranks."""
    return all_or_none(pipe, lambda: None if pipe.rank else action())


def from_first_rank(pipe: Pipeline, action: Callable[[], list[int]]) -> list[int]:
    """Run an action on rank 0 only, and return its numbers on all ranks."""
    own = on_first_rank(pipe, action) or []
    numbers = np.zeros(_gather(pipe, len(own))[0], np.int64)
    numbers[: len(own)] = own
    return list(broadcast(pipe, numbers).tolist())


def broadcast(pipe: Pipeline, array: HostArray, root: int = 0) -> HostArray:
    """Broadcast a NumPy array in place, whatever the pipeline's device, and return it."""
    _exchange(pipe, CollectiveCall("broadcast", root=root), array)
    return array


def _gather(pipe: Pipeline, number: int) -> HostArray:
    numbers = np.empty(pipe.size, np.int64)
    _exchange(pipe, CollectiveCall("allgather"), np.array([number], np.int64), numbers)
    return numbers


def _exchange(pipe: Pipeline, order: CollectiveCall, *arrays: HostArray) -> None:
    comm = Communicator.of(pipe)
    comm.call(comm.collective, order._replace(is_bookkeeping=True), arrays, None)


def _exchange_errors(pipe: Pipeline, own: Exception | None) -> tuple[list[int], ModelError | None]:
    """Return the ranks that have an error, and a `ModelError` that quotes that of the first."""
    line = "" if own is None else " ".join(str(own).split()) or repr(own)
    encoded = line.encode(errors="backslashreplace")
    lengths = _gather(pipe, len(encoded))
    if not (failed := np.flatnonzero(lengths).tolist()):
        return [], None
    text = np.frombuffer(encoded.ljust(lengths[failed[0]]), np.uint8, lengths[failed[0]]).copy()
    message = broadcast(pipe, text, failed[0]).tobytes().decode()
    # A program that catches ContextFullError must catch it on every rank.
    is_full = _gather(pipe, isinstance(own, ContextFullError))[failed[0]]
    kind = ContextFullError if is_full else ModelError
    return failed, kind(f"on {name_ranks(failed)}: {message}", failed)
