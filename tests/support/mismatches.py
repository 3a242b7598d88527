"""Makes the last rank disagree with the others, and checks the error that every rank gets."""

import functools

import pytest

from allreduce import MismatchError
from allreduce.backends.call import CollectiveCall
from allreduce.comm.communicator import Communicator
from support import reference
from support.faults import NOTICE_SECONDS
from support.paths import NO_NCCL
from support.ranks import Case, can_run, catch, kept_pipe, open_pipe, sleeping_barrier


@functools.cache
def one_input(count, dtype):
    """Return an input. It is cached, since making a large one takes longer than its test."""
    return reference.random_inputs(1, 1, count, dtype)[0]


def own_case(pipe, count=8, dtype="float32", library="default"):
    return Case(pipe, [one_input(count, dtype)] * pipe.size, library=library)


def disagree(device, path, usual, odd):
    """The last rank makes the calls `odd`, and the others `usual`."""
    if not can_run(kept_pipe(device), odd[0].get("path", path)):
        return NO_NCCL
    pipe = open_pipe(device, path=path)
    calls = odd if pipe.rank == pipe.size - 1 else usual
    cases = [
        own_case(pipe, **{key: call[key] for key in call.keys() - {"op", "path"}}) for call in calls
    ]

    for call, case in zip(calls, cases, strict=True):  # Compiling kernels is not to be timed.
        planned = CollectiveCall("allreduce", call.get("op", "sum"), call.get("path"))
        Communicator.of(pipe).planner.bind(planned, [case.array])
    sleeping_barrier()

    def make_calls():
        for call, case in zip(calls, cases, strict=True):
            pipe.allreduce(case.array, call.get("op", "sum"), path=call.get("path"))
        pipe.synchronize()

    error, seconds = catch(MismatchError, make_calls)
    catch(MismatchError, pipe.barrier)  # It stays failed.
    pipe.close()
    for case in cases:
        case.assert_untouched()
    with open_pipe(device) as fresh:
        Case.random(fresh, 8).reduce()
    return str(error), error.ranks, seconds


def check_disagreement(job, device, path, usual, odd, words):
    """Check the error of three ranks: `words` are in its lines for the usual and the odd call."""
    results = job(3).run(disagree, device, path, usual, odd)
    if NO_NCCL in results:
        pytest.skip(NO_NCCL)
    for message, ranks, seconds in results:
        lines = message.splitlines()
        assert lines[0] == "ranks disagree on call 1", message
        assert lines[1].startswith("  ranks 0-1: "), message
        assert lines[2].startswith("  rank 2:    "), message
        assert words[0] in lines[1], message
        assert words[1] in lines[2], message
        assert ranks == [2], ranks
        assert seconds < NOTICE_SECONDS, seconds
