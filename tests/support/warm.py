"""Makes the same calls on a `Pipeline` and a `LocalPipeline`, and tells whether one was warm."""

import functools
import types

import numpy as np
import pytest

from allreduce import LocalPipeline, testing
from support import reference
from support.frames import frames_of
from support.ranks import Case, open_pipe, upload
from support.seeds import next_seed

RANKS = 2
COUNT = 256
COLD_FRAMES = {"Communicator.call", "LocalRanks.call"}  # A declined call goes through one of these.

both_kinds = pytest.mark.parametrize("kind", ["processes", "local"])


def run_on_kind(job, function, kind, device, *arguments):
    """Call `function(pipe, ...)` with a new pipeline, in each process of a job."""
    processes = 1 if kind == "local" else RANKS
    return job(processes).run(_with_new_pipe, function, kind, device, arguments)


def _with_new_pipe(function, kind, device, arguments):
    with open_local(device) if kind == "local" else open_pipe(device) as pipe:
        return function(pipe, *arguments)


def open_local(device, ranks=RANKS, timeout=60):
    devices = ["cpu"] * ranks if device == "cpu" else testing.devices(ranks)
    return LocalPipeline(devices, timeout=timeout)


def is_local(pipe):
    return isinstance(pipe, LocalPipeline)


def own_ranks(pipe):
    """The ranks in this process, as `upload` and `Case` take them."""
    if not is_local(pipe):
        return [pipe]
    return [types.SimpleNamespace(rank=r, device=d) for r, d in enumerate(pipe.devices)]


def is_on_gpu(pipe):
    return own_ranks(pipe)[0].device != "cpu"


def as_operand(pipe, by_rank):
    """Return what the pipeline's methods take, given a value for each of its own ranks."""
    return list(by_rank) if is_local(pipe) else next(iter(by_rank))


def uploaded(pipe, values, library="default", change=lambda array: array):
    """Return an operand with a copy of these values for each rank."""
    return as_operand(pipe, (change(upload(each, values, library)) for each in own_ranks(pipe)))


def cases_of(pipe, inputs, **options):
    """Return a `Case` for each of the pipeline's own ranks, and their arrays as an operand."""
    cases = [Case(each, inputs, **options) for each in own_ranks(pipe)]
    return cases, as_operand(pipe, (case.array for case in cases))


def random_cases(pipe, shape=COUNT, dtype="float32", **options):
    inputs = reference.random_inputs(next_seed(), pipe.size, shape, dtype)
    return cases_of(pipe, inputs, **options)


def every_call(pipe, library="default", count=COUNT, **keywords):
    """Return a call of each blocking collective, by its method's name. All its arrays stay zero."""

    def zeros(length=count):
        return uploaded(pipe, np.zeros(length, np.float32), library)

    members = [zeros(count + index) for index in range(5)]
    arguments = {
        "allreduce": (zeros(), "max"),
        "allreduce_many": (list(zip(*members, strict=True)) if is_local(pipe) else members,),
        "allreduce_rmsnorm": (zeros(), zeros(), zeros(), 0.25),
        "broadcast": (zeros(), 1),
        "allgather": (zeros(), zeros(count * pipe.size)),
        "reduce_scatter": (zeros(count * pipe.size), zeros()),
        "reduce": (zeros(),),
        "gather": (zeros(), zeros(count * pipe.size)),
        "scatter": (zeros(count * pipe.size), zeros()),
        "alltoall": (zeros(count * pipe.size), zeros(count * pipe.size)),
    }
    return {
        name: functools.partial(getattr(pipe, name), *each, **keywords)
        for name, each in arguments.items()
    }


def is_warm(call):
    """Make a call, and return whether the warm path took it."""
    return COLD_FRAMES.isdisjoint(frames_of(call))


def warm_up(call):
    """The first call on the nccl path may only connect, and so it takes two."""
    call()
    call()
    assert is_warm(call)
