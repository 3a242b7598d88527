"""Steps that each rank takes alone, but that must fail on all of them or on none."""

import zlib
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from allreduce.comm.communicator import Communicator
from allreduce.comm.operands import CollectiveCall
from allreduce.errors import ContextFullError, ModelError, name_ranks
from allreduce.pipeline import Pipeline

Result = TypeVar("Result")


def all_or_none(pipe: Pipeline, action: Callable[[], Result]) -> Result:
    """A rank whose action fails raises that error, and the others a ModelError that quotes it."""
    try:
        result = action()
    except Exception as error:
        failed, _ = _share_problem(pipe, error)
        if isinstance(error, ModelError):
            error.ranks = failed
        raise
    _, problem = _share_problem(pipe, None)
    if problem:
        raise problem
    return result


def require_same(pipe: Pipeline, value: object, otherwise: str) -> None:
    """The value's `repr` must be that of rank 0's."""
    digests = _gather(pipe, zlib.crc32(repr(value).encode()))
    if odd := np.flatnonzero(digests != digests[0]).tolist():
        raise ModelError(f"rank 0 and {name_ranks(odd)} {otherwise}", odd)


def on_first_rank(pipe: Pipeline, action: Callable[[], Result]) -> Result | None:
    return all_or_none(pipe, lambda: None if pipe.rank else action())


def from_first_rank(pipe: Pipeline, action: Callable[[], list[int]]) -> list[int]:
    """Only rank 0 takes the action, and all get its numbers."""
    own = on_first_rank(pipe, action) or []
    numbers = np.zeros(_gather(pipe, len(own))[0], np.int64)
    numbers[: len(own)] = own
    return list(broadcast(pipe, numbers).tolist())


def broadcast(pipe: Pipeline, array: np.ndarray, root: int = 0) -> np.ndarray:
    _exchange(pipe, CollectiveCall("broadcast", root=root), array)
    return array


def _gather(pipe: Pipeline, number: int) -> np.ndarray:
    numbers = np.empty(pipe.size, np.int64)
    _exchange(pipe, CollectiveCall("allgather"), np.array([number], np.int64), numbers)
    return numbers


def _exchange(pipe: Pipeline, order: CollectiveCall, *arrays: np.ndarray) -> None:
    comm = Communicator.of(pipe)
    comm.call(comm.collective, order._replace(is_bookkeeping=True), arrays, None)


def _share_problem(pipe: Pipeline, own: Exception | None) -> tuple[list[int], ModelError | None]:
    """Return the ranks that have a problem, and an error that quotes that of the first."""
    line = "" if own is None else " ".join(str(own).split()) or repr(own)
    encoded = line.encode(errors="backslashreplace")
    lengths = _gather(pipe, len(encoded))
    if not (failed := np.flatnonzero(lengths).tolist()):
        return [], None
    text = np.frombuffer(encoded.ljust(lengths[failed[0]]), np.uint8, lengths[failed[0]]).copy()
    problem = broadcast(pipe, text, failed[0]).tobytes().decode()
    # A program that catches this one must do so on every rank.
    is_full = _gather(pipe, isinstance(own, ContextFullError))[failed[0]]
    kind = ContextFullError if is_full else ModelError
    return failed, kind(f"on {name_ranks(failed)}: {problem}", failed)
