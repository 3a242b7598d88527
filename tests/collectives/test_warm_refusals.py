"""A bad call gets the same error whether or not a good one like it is warm."""

import functools
import os
import warnings

import numpy as np
import pytest
from support.paths import require_torch
from support.ranks import catch, download
from support.warm import (
    COUNT,
    both_kinds,
    every_call,
    is_local,
    random_cases,
    run_on_kind,
    uploaded,
    warm_up,
)

from allreduce import MismatchError, ops
from allreduce.comm.communicator import Communicator

ONES = np.ones(COUNT, np.float32)


def error_of(call):
    error, _ = catch((TypeError, ValueError, RuntimeError), call)
    return type(error), str(error)


def assert_still_works(pipe):
    cases, x = random_cases(pipe)
    pipe.allreduce(x)
    for case in cases:
        case.check()


def assert_refused_alike(pipe, pairs):
    """Each pair is a good call, and a bad one that is as like it as can be."""
    cold = {name: error_of(bad) for name, (_, bad) in pairs.items()}
    for name, (good, bad) in pairs.items():
        warm_up(good)
        assert error_of(bad) == cold[name], name
        assert_still_works(pipe)


def changed_arrays(pipe, library, changes, values=ONES):
    """Return the pairs of calls on an array, and on that array with a change."""

    def call(method, **change):
        return functools.partial(method, uploaded(pipe, values, library, **change), "max")

    methods = {"blocking": pipe.allreduce, "async": lambda *x: pipe.allreduce_async(*x).wait()}
    return {
        (name, way): (call(method), call(method, change=change))
        for name, change in changes.items()
        for way, method in methods.items()
    }


def read_only(array):
    array.flags.writeable = False
    return array


def give_bad_numpy_arrays(pipe):
    changes = {
        "read-only": read_only,
        "other byte order": lambda array: array.view(array.dtype.newbyteorder()),
        "masked": np.ma.masked_array,
        "text": lambda array: array.view("S4"),
        "one element many times": lambda array: np.lib.stride_tricks.as_strided(array, strides=[0]),
        "read-only memoryview": lambda array: memoryview(array).toreadonly(),
    }
    assert_refused_alike(pipe, changed_arrays(pipe, "numpy", changes))


@both_kinds
def test_bad_numpy_arrays(job, kind, device):
    run_on_kind(job, give_bad_numpy_arrays, kind, device)


def give_bad_tensors(pipe):
    import torch

    changes = {
        "negated": torch._neg_view,
        "sparse": torch.Tensor.to_sparse,
        "meta": lambda tensor: tensor.to("meta"),
        "nested": lambda tensor: torch.nested.nested_tensor([tensor]),
        "expanded": lambda tensor: tensor[:1].expand(COUNT),
        "no memory": lambda tensor: torch._efficientzerotensor(COUNT, device=tensor.device),
    }
    with warnings.catch_warnings(action="ignore"):  # Nested tensors are a prototype.
        pairs = changed_arrays(pipe, "torch", changes)
    assert_refused_alike(pipe, pairs)


@both_kinds
def test_bad_tensors(job, kind, device):
    require_torch(device)
    run_on_kind(job, give_bad_tensors, kind, device)


def give_dtypes_of_one_byte(pipe):
    import torch

    names = ("uint4", "int4", "bits8", "float8_e4m3fnuz")
    changes = {name: lambda x, name=name: x.view(getattr(torch, name)) for name in names}
    assert_refused_alike(pipe, changed_arrays(pipe, "torch", changes, ONES.astype(np.uint8)))


@both_kinds
def test_dtypes_that_dlpack_may_take_for_uint8(job, kind, device):
    require_torch(device)
    run_on_kind(job, give_dtypes_of_one_byte, kind, device)


def give_bad_settings(pipe):
    calls = every_call(pipe)
    x, norms = calls["allreduce"].args[0], calls["allreduce_rmsnorm"].args[:3]
    reduce, broadcast = functools.partial(pipe.allreduce, x), functools.partial(pipe.broadcast, x)
    norm = functools.partial(pipe.allreduce_rmsnorm, *norms)
    rows = [
        *((broadcast, "root", 1, bad) for bad in (True, 1.0, "1", (1,), 1 + (1 << 64), -1, 2)),
        *((norm, "eps", 1, bad) for bad in (True, "1", -1, float("nan"), None)),
        *((reduce, "op", "sum", bad) for bad in ("sum\0", "Sum", b"sum", ["sum"], "süm", None)),
        *((reduce, "path", None, bad) for bad in ("", "rink", False)),
        *((reduce, "wire", None, bad) for bad in ("", "bf17")),
        *((reduce, "stream", None, bad) for bad in (-1, False, 0.0, "0", object(), [])),
    ]
    pairs = {
        (name, repr(bad)): [functools.partial(call, **{name: each}) for each in (good, bad)]
        for call, name, good, bad in rows
    }
    assert_refused_alike(pipe, pairs)


@both_kinds
def test_bad_settings(job, kind, device):
    run_on_kind(job, give_bad_settings, kind, device)


def give_arrays_that_overlap(pipe):
    memory = uploaded(pipe, np.ones(8 * COUNT, np.float32))

    def on_parts(method, *parts):
        """Each part is a start and a length. Only the starts differ within a pair."""
        by_rank = [
            [each[start : start + length] for start, length in parts]
            for each in (memory if is_local(pipe) else [memory])
        ]
        if method == pipe.allreduce_many:
            return functools.partial(method, by_rank if is_local(pipe) else by_rank[0])
        operands = zip(*by_rank, strict=True) if is_local(pipe) else by_rank[0]
        return functools.partial(method, *operands)

    first, whole, far = (0, COUNT), (2 * COUNT, 2 * COUNT), (6 * COUNT, COUNT)
    rows = {
        "allgather": (pipe.allgather, [first, whole], [(2 * COUNT + 4, COUNT), whole]),
        "reduce_scatter": (pipe.reduce_scatter, [whole, first], [whole, (COUNT + 4, COUNT)]),
        "list": (pipe.allreduce_many, [first, far], [first, (COUNT - 4, COUNT)]),
        "twice in a list": (pipe.allreduce_many, [first, far], [far, far]),
        "weight": (pipe.allreduce_rmsnorm, [first, (COUNT, COUNT), far], [first, far, far]),
    }
    pairs = {
        name: (on_parts(method, *good), on_parts(method, *bad))
        for name, (method, good, bad) in rows.items()
    }
    if is_local(pipe):
        good = functools.partial(pipe.allreduce, memory)
        for name, bad in {"shared": memory[:1] * 2, "few": memory[:1], "many": memory * 2}.items():
            pairs[name] = good, functools.partial(pipe.allreduce, bad)
    assert_refused_alike(pipe, pairs)


@both_kinds
def test_arrays_that_overlap_at_new_addresses(job, kind, device):
    run_on_kind(job, give_arrays_that_overlap, kind, device)


# Good calls, at a bad moment.


def while_tracing(pipe, call):
    def function(x):
        call()
        return x

    return error_of(lambda: ops.compile(function)(ONES))


def within_a_call(pipe, call):
    """A profiler's hook is Python that runs in the middle of a call, as a signal's handler is."""
    errors, executor = [], Communicator.of(pipe).executor
    outer = functools.partial(pipe.broadcast, uploaded(pipe, ONES))
    warm_up(outer)
    executor._use_nvtx(lambda label: errors.append(error_of(call)), lambda: None)
    outer()
    executor._use_nvtx(lambda label: None, lambda: None)
    return errors[0]


def in_a_forked_child(pipe, call):
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Of forking beside threads.
        child = os.fork()
    if child == 0:
        try:
            os.write(writing, error_of(call)[1].encode())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as stream:
        message = stream.read()
    os.waitpid(child, 0)
    return message


def after_closing(pipe, call):
    pipe.close()
    return error_of(call)


def call_at_a_bad_moment(pipe, moment, words):
    x, unseen = uploaded(pipe, ONES), uploaded(pipe, ONES[1:])
    calls = [lambda x: pipe.allreduce(x, "max"), lambda x: pipe.allreduce_async(x, "max").wait()]
    for call in calls:
        warm_up(functools.partial(call, x))
    for call in calls:
        cold, warm = (moment(pipe, functools.partial(call, each)) for each in (unseen, x))
        assert warm == cold
        assert words in str(warm)
    if moment is not after_closing:
        assert_still_works(pipe)


@both_kinds
@pytest.mark.parametrize(
    ("moment", "words"),
    [
        (while_tracing, "cannot be traced"),
        (within_a_call, "from within one of its own calls"),
        (in_a_forked_child, "a forked child"),
        (after_closing, "is closed"),
    ],
)
def test_a_call_at_a_bad_moment(job, kind, device, moment, words):
    run_on_kind(job, call_at_a_bad_moment, kind, device, moment, words)


def go_on_after_a_lone_argument_error(pipe, in_background):
    x = uploaded(pipe, ONES * pipe.rank)

    def call():
        pipe.allreduce_async(x).wait() if in_background else pipe.allreduce(x)

    warm_up(call)
    pipe.barrier()
    before = download(x)
    if pipe.rank == 0:
        catch(TypeError, pipe.allreduce, None)
    # Rank 0's next call must not be summed with the one that it failed to make.
    catch(MismatchError, lambda: (call(), pipe.synchronize()))
    pipe.close()
    assert np.array_equal(download(x), before)


@pytest.mark.parametrize("in_background", [False, True])
def test_no_warm_call_follows_an_argument_error_of_one_rank(job, device, in_background):
    run_on_kind(job, go_on_after_a_lone_argument_error, "processes", device, in_background)
