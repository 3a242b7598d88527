"""NCCL's bare calls for a trial: through CuPy, or where that lacks a function, through ctypes."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from ctypes import c_size_t, c_void_p
from typing import Any

from allreduce.backends.nccl_link import (
    NcclCommunicator,
    nccl_dtype,
    nccl_module,
    nccl_op,
    raise_nccl_error,
)
from allreduce.bench.patterns import PatternArrays, RankBytes, address_of
from allreduce.bench.timers import BoundCall, GpuClock
from allreduce.bench.trial import Trial
from allreduce.dtypes import DTYPES

_FIRST_VERSION_WITH_ALLTOALL = 22_800  # And with gather and scatter.

# Yields one rank's calls, given its communicator and its stream.
Binder = Callable[[Trial, RankBytes, NcclCommunicator, int], Iterator[BoundCall]]


def nccl_ways(trial: Trial) -> dict[str, list[list[BoundCall]]]:
    """Return each way in which NCCL can make a trial's call, by name, with each step's calls."""
    movement = trial.row.movement
    binders: dict[str, Binder] = {"": _bind_collective}
    if movement.is_exchange:
        binders = {"nccl:send-recv": _bind_sends_and_receives}
        if not trial.row.is_skewed and nccl_module().get_version() >= _FIRST_VERSION_WITH_ALLTOALL:
            binders[f"nccl:{movement.nccl}"] = _bind_exchange
    return {
        name: [_grouped(trial, step, bind) for step in trial.steps]
        for name, bind in binders.items()
    }


def nccl_arguments(trial: Trial) -> tuple[Any, ...]:
    """Return what follows a collective's two addresses: its count, type, and any op and root."""
    row, movement = DTYPES[trial.dtype], trial.row.movement
    count, dtype = (
        (trial.count, row.name) if row.nccl_name else (trial.count * row.itemsize, "uint8")
    )
    return count, nccl_dtype(dtype), *movement.arguments(nccl_op(trial.op))


@functools.cache
def nccl_function(name: str) -> Any:
    """Return a function of the NCCL that CuPy loaded. It raises its errors.

    A Python int is passed as a C int.
    """
    function = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)[f"nccl{name}"]
    function.errcheck = lambda status, *_: status and raise_nccl_error(status)
    return function


def _grouped(trial: Trial, step: PatternArrays, bind: Binder) -> list[BoundCall]:
    assert isinstance(trial.clock, GpuClock)
    ranks = zip(trial.context.ranks, step.bytes, trial.clock.rank_streams, strict=True)
    calls = [
        call
        for rank, own, stream in ranks
        for call in bind(trial, own, rank.nccl_link.comm, stream.ptr)
    ]
    nccl = nccl_module()
    return [nccl.groupStart, *calls, nccl.groupEnd] if len(calls) > 1 else calls


def _bind_collective(
    trial: Trial, own: RankBytes, comm: NcclCommunicator, stream: int
) -> Iterator[BoundCall]:
    method = getattr(comm, trial.row.movement.nccl)
    for arrays in trial.row.transfers(own.arrays):
        yield functools.partial(method, *map(address_of, arrays), *nccl_arguments(trial), stream)


def _bind_exchange(
    trial: Trial, own: RankBytes, comm: NcclCommunicator, stream: int
) -> Iterator[BoundCall]:
    count, *how = nccl_arguments(trial)
    addresses = (c_void_p(address_of(array)) for array in own.arrays)
    arguments = *addresses, c_size_t(count), *how, c_void_p(comm.comm), c_void_p(stream)
    yield functools.partial(nccl_function(trial.row.movement.nccl), *arguments)


def _bind_sends_and_receives(
    trial: Trial, own: RankBytes, comm: NcclCommunicator, stream: int
) -> Iterator[BoundCall]:
    movement, byte = trial.row.movement, nccl_dtype("uint8")
    for peer in range(trial.context.size):
        directions = (comm.send, own.rank, peer), (comm.recv, peer, own.rank)
        for (method, sender, receiver), parts in zip(directions, own.parts, strict=True):
            part = parts[peer if len(parts) > 1 else 0]
            if part.size and movement.sends(sender) and movement.receives(receiver):
                yield functools.partial(method, address_of(part), part.size, byte, peer, stream)
