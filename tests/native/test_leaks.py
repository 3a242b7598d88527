"""Calls leak no reference and no memory."""

import contextlib
import ctypes
import functools
import gc
import itertools
import mmap
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.paths import require_torch
from support.ranks import open_pipe
from support.warm import COUNT, both_kinds, every_call, open_local, run_on_kind, uploaded

from allreduce.comm.communicator import Communicator

# The watchdogs run meanwhile, and hold a few references and blocks at any moment.
SLACK = {"references": 100, "blocks": 500, "resident bytes": 1 << 20}
LIBRARIES = ["default", "torch"]
MILLION = 1_000_000


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def leaks_of(calls, rounds, watched, settle):
    """Return what has grown by more than its slack, while each call was made so many times."""

    def measure(rounds):
        for _ in range(rounds):
            for call in calls:
                call()
        settle()
        gc.collect()
        references = np.array([sys.getrefcount(each) for each in watched])
        return references, sys.getallocatedblocks(), resident_bytes()

    before = measure(min(rounds, 5000))  # That fills the caches, and touches the log's pages.
    after = measure(rounds)
    growth = {
        "references": abs(after[0] - before[0]).max(),  # Losing one is worse than a leak.
        "blocks": after[1] - before[1],
        "resident bytes": after[2] - before[2],
    }
    return {name: amount for name, amount in growth.items() if amount > SLACK[name]}


def parts_of(value):
    """Yield a value, and all that native code may touch in it."""
    yield from (value, type(value), getattr(value, "dtype", None))
    if isinstance(value, list | tuple):
        for item in value:
            yield from parts_of(item)


def watched_objects(pipe, calls):
    found = [None, True, False, "sum", *calls, pipe._warm_calls]
    for call in calls.values():
        found += parts_of(getattr(call, "args", ()))
    for comm in Communicator.all_of(pipe):
        found += [comm.executor, comm.monitor]
        for prepared in comm.planner.cache.values():
            found += [prepared, prepared.label, *prepared.plans]
    return found


def make_warm_calls(pipe, library, total):
    calls = every_call(pipe, library)
    del calls["allreduce_rmsnorm"]  # On the CPU it is slow, and so is with the cold calls.
    x, unseen = calls["allreduce"].args[0], uploaded(pipe, np.zeros(3), library)
    key, warm = ("allreduce", "max", None, None), pipe._warm_calls

    def start_and_wait(x):
        handle = pipe.allreduce_async(x, "max")
        handle.done()
        handle.wait()

    def decline(method, *arguments):
        assert not method(*arguments)

    calls |= {
        "async": functools.partial(start_and_wait, x),
        "unknown array": functools.partial(decline, warm.run, key, (unseen,), None),
        "unknown op": functools.partial(
            decline, warm.start, ("allreduce", [1]), (x,), None, x, None
        ),
        "no array": functools.partial(decline, warm.run, key, (x, object()), None),
        "bad stream": functools.partial(decline, warm.run, key, (x,), "stream"),
    }
    for call in calls.values():
        call()
    watched = watched_objects(pipe, calls)
    leaks = leaks_of(calls.values(), total // len(calls) + 1, watched, pipe.synchronize)
    assert not leaks, leaks


@pytest.mark.parametrize(
    ("kind", "library", "total"),
    [
        *itertools.product(["processes", "local"], LIBRARIES, [5_000]),
        pytest.param("processes", "torch", MILLION, marks=pytest.mark.slow),
        pytest.param("local", "default", MILLION, marks=pytest.mark.slow),
        pytest.param("processes", "default", MILLION, marks=pytest.mark.huge),
        pytest.param("local", "torch", MILLION, marks=pytest.mark.huge),
    ],
)
def test_warm_calls(job, kind, device, library, total):
    if library == "torch":
        require_torch(device)
    run_on_kind(job, make_warm_calls, kind, device, library, total)


def make_cold_calls(pipe, library):
    norm = every_call(pipe, library)["allreduce_rmsnorm"]
    x = norm.args[0]
    zeros = np.zeros(COUNT, np.float32)
    bad = uploaded(
        pipe, zeros, library, lambda a: a.to_sparse() if library == "torch" else object()
    )

    def refuse(bad):
        with contextlib.suppress(TypeError):
            pipe.allreduce(bad)
            raise AssertionError("the call was not refused")

    calls = {
        "allreduce_rmsnorm": norm,
        "refused": functools.partial(refuse, bad),
        "allreduce": functools.partial(pipe.allreduce, x),  # On a Pipeline, cold after an error.
        "mpi": functools.partial(pipe.allreduce, x, path="mpi"),
        "broadcast": functools.partial(pipe.broadcast, x, np.int64(1)),  # Only Python reads that.
        "async": functools.partial(pipe.allreduce_async, x, np.str_("max")),
    }
    for call in calls.values():
        call()
    leaks = leaks_of(calls.values(), 300, watched_objects(pipe, calls), pipe.synchronize)
    assert not leaks, leaks


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("library", LIBRARIES)
def test_calls_that_go_through_python(job, kind, device, library):
    if library == "torch":
        require_torch(device)
    run_on_kind(job, make_cold_calls, kind, device, library)


def close_after_every_call(kind, device):
    with open_local(device) if kind == "local" else open_pipe(device) as pipe:
        calls = every_call(pipe)
        for name in [*calls] * 2:
            calls[name]()
        pipe.allreduce_async(*calls["allreduce"].args).wait()
        kinds = ("ndarray", "PreparedCall", "Plan", "Executor", "Monitor")
        owned = [weakref.ref(x) for x in watched_objects(pipe, calls) if type(x).__name__ in kinds]
    del calls
    gc.collect()
    return len(owned), [type(each()).__name__ for each in owned if each() is not None]


@both_kinds
def test_a_closed_pipeline_keeps_no_array_plan_or_executor(job, kind, device):
    for owned, alive in job(1 if kind == "local" else 2).run(close_after_every_call, kind, device):
        assert owned > 20
        assert alive == []


def leak_on_purpose():
    array, kept, libc = np.zeros(1), [], ctypes.CDLL(None)
    leaks = [
        lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(array)),
        lambda: kept.append(object()),
        lambda: libc.strdup(b"a hundred bytes".ljust(100)),
    ]
    return set(leaks_of(leaks, 100_000, [array], lambda: None))


def test_each_kind_of_leak_would_be_seen(job):
    assert job(1).run(leak_on_purpose) == [set(SLACK)]
