"""What a sweep is compared with. Each peer is called bare, with its arguments built beforehand."""

import functools
from typing import Any

import numpy as np

from allreduce.bench.data import array_module
from allreduce.bench.timers import Call
from allreduce.errors import SetupError
from allreduce.paths.nccl_link import nccl_dtype, nccl_op, nccl_version
from allreduce.pipeline import Pipeline, parts_of

PEERS = ("nccl", "mpi", "copy")


def describe_peer(peer: str, pipe: Pipeline) -> str:
    """Name a peer, or raise SetupError if it cannot run."""
    if peer == "copy":
        return "a copy of each rank's array (the memory floor)"
    if peer == "mpi":
        from mpi4py import MPI

        vendor, version = MPI.get_vendor()
        through = "" if pipe.device == "cpu" else ", through pinned memory"
        return f"MPI_Allreduce of {vendor} {'.'.join(map(str, version))}{through}"
    problem = parts_of(pipe).topology.nccl_problem if pipe.device != "cpu" else "there is no GPU"
    if problem:
        raise SetupError(f"--vs nccl cannot run: {problem}")
    return f"NCCL {nccl_version()}"


def peer_call(peer: str, pipe: Pipeline, array: Any, op: str) -> Call:
    return {"nccl": _nccl, "mpi": _mpi, "copy": _copy}[peer](pipe, array, op)


def _nccl(pipe: Pipeline, array: Any, op: str) -> Call:
    link = parts_of(pipe).nccl_link
    link.connect()
    address, stream = array.data.ptr, array_module(pipe).cuda.get_current_stream().ptr
    dtype = nccl_dtype(array.dtype.name)
    return functools.partial(
        link.comm.allReduce, address, address, array.size, dtype, nccl_op(op), stream
    )


def _mpi(pipe: Pipeline, array: Any, op: str) -> Call:
    from mpi4py import MPI

    # MPI has no average; it is spared the division.
    operation = {"min": MPI.MIN, "max": MPI.MAX}.get(op, MPI.SUM)
    if pipe.device == "cpu":
        return functools.partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, array, operation)
    pinned = array_module(pipe).cuda.alloc_pinned_memory(max(1, array.nbytes))
    staged = np.frombuffer(pinned, array.dtype, array.size)

    def call() -> None:
        array.get(out=staged)
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, staged, operation)
        array.set(staged)

    return call


def _copy(pipe: Pipeline, array: Any, op: str) -> Call:
    target = array_module(pipe).empty_like(array)
    if pipe.device == "cpu":
        return functools.partial(np.copyto, target, array)
    return functools.partial(target.data.copy_from_device_async, array.data, array.nbytes)
