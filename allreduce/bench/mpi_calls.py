"""mpi4py's bare calls for a trial."""

import functools
import itertools
from collections.abc import Sequence

from allreduce.arrays import Array
from allreduce.bench.collectives import ROOT
from allreduce.bench.patterns import RankBytes
from allreduce.bench.timers import BoundCall
from allreduce.bench.trial import Trial
from allreduce.dtypes import DTYPES, OPS

MPI_TYPES = {
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "int32": "INT",
    "int64": "LONG",
    "uint8": "UNSIGNED_CHAR",
    "bool": "C_BOOL",
    "int8": "SIGNED_CHAR",
    "int16": "SHORT",
    "uint16": "UNSIGNED_SHORT",
    "uint32": "UNSIGNED",
    "uint64": "UNSIGNED_LONG",
    "complex64": "C_FLOAT_COMPLEX",
    "complex128": "C_DOUBLE_COMPLEX",
}


def bind_mpi(trial: Trial, own: RankBytes, host: RankBytes) -> list[BoundCall]:
    """Return the calls of one step. MPI works on `host`, which on the CPU is `own`."""
    row, movement = trial.row, trial.row.movement
    hosts, is_staged = row.transfers(host.arrays), host is not own
    # The root of a broadcast has its result already.
    is_kept = movement.is_in_place and movement.is_from_root and own.rank == ROOT
    calls: list[BoundCall] = []
    for (source, target), (sent, received) in zip(row.transfers(own.arrays), hosts, strict=True):
        if is_staged and movement.sends(own.rank):
            calls.append(functools.partial(source.get, out=sent))
        calls.append(_bind_collective(trial, own, sent, received))
        if is_staged and movement.receives(own.rank) and not is_kept:
            calls.append(functools.partial(target.set, received))
    return calls


def _bind_collective(trial: Trial, own: RankBytes, sent: Array, received: Array) -> BoundCall:
    from mpi4py import MPI

    # mpi4py is quicker when it need not work the type out.
    movement, kind = trial.row.movement, getattr(MPI, MPI_TYPES.get(trial.dtype, "BYTE"))
    source: object = sent, kind
    target: object = received, kind
    if trial.row.is_skewed:
        source, target = (
            (array, _counts_and_starts(parts, kind.size), kind)
            for array, parts in zip((sent, received), own.parts, strict=True)
        )
    is_sender, is_receiver = movement.sends(own.rank), movement.receives(own.rank)
    buffers = [source if is_sender else None, target if is_receiver else None]
    if movement.is_in_place and is_receiver:
        buffers[:1] = [MPI.IN_PLACE] if movement.reduces else []
    arguments = movement.arguments(getattr(MPI, _op_name(trial.dtype, trial.op)))
    return functools.partial(getattr(MPI.COMM_WORLD, movement.mpi), *buffers, *arguments)


def _counts_and_starts(parts: Sequence[Array], itemsize: int) -> tuple[list[int], list[int]]:
    counts = [part.size // itemsize for part in parts]
    return counts, [0, *itertools.accumulate(counts[:-1])]


def _op_name(dtype: str, op: str) -> str:
    row = OPS[op]
    if dtype == "bool":  # MPI has only the logical ops for it.
        row = next(each for each in OPS.values() if each.member == DTYPES[dtype].kernel_op(op))
    return row.mpi_name or "SUM"  # MPI has no average; it is spared the division.
