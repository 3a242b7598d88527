"""`Pipeline.empty`. test_direct.py has the calls that need no staging on its arrays."""

import gc

import numpy as np
import pytest
from support import reference
from support.paths import every_path, require_torch, run_on_path
from support.ranks import (
    Case,
    assign,
    catch,
    download,
    kept_pipe,
    open_pipe,
    reduce_now,
    upload,
)
from support.seeds import next_seed

import allreduce
from allreduce.comm.communicator import Communicator

COUNT = 1_200_000


def reduce_part(pipe, whole, start, count, op="sum", path="twoshot"):
    """Reduce part of an array, and check all of it."""
    inputs = reference.random_inputs(next_seed(), pipe.size, count, whole.dtype.name)
    before = np.full(whole.size, 77, whole.dtype)
    before[start : start + count] = inputs[pipe.rank]
    assign(whole, before)
    reduce_now(pipe, whole[start : start + count], op, path=path)
    after = download(whole)
    reference.assert_reduced(after[start : start + count], inputs, op, path)
    after[start : start + count] = inputs[pipe.rank]
    assert after.tobytes() == before.tobytes()


def reduce_on_any_path(pipe, path):
    whole = pipe.empty(COUNT + 1, "float32")
    for count, op in ((0, "sum"), (9, "max"), (COUNT + 1, "avg")):
        reduce_part(pipe, whole, 0, count, op, path)


@every_path
def test_every_path_takes_such_arrays(job, device, path):
    run_on_path(job(3), reduce_on_any_path, device, path)


def make_like(device, library):
    pipe = kept_pipe(device)
    like = upload(pipe, np.zeros(1, np.int32), library)
    for shape, dtype in (((3, 400_000), "bfloat16"), ((), np.float64), ([0, 2], like.dtype)):
        array = pipe.empty(shape, dtype, like=like)
        assert type(array) is type(like)
        assert tuple(array.shape) == tuple(shape)
        assert str(getattr(array, "device", None)) == str(getattr(like, "device", None))
        array[...] = pipe.rank + 1
        reduce_now(pipe, array)
        assert (download(array) == 3).all()


@pytest.mark.parametrize("library", ["default", "numpy", "torch"])
def test_like_chooses_library_and_device(job, device, library):
    if library == "torch":
        require_torch(device)
    job(2).run(make_like, device, library)


def use_after_close(device):
    with open_pipe(device) as pipe:
        part = pipe.empty(COUNT, "float32")[64:]
        part[:] = pipe.rank + 1
        pipe.allreduce(part)
    del pipe
    gc.collect()
    part += 1
    return np.unique(download(part)).tolist()


def test_an_array_outlives_its_pipeline(job, device):
    assert job(2).run(use_after_close, device) == [[4], [4]]


def count_live_allocations(device):
    with open_pipe(device) as pipe:
        heap = Communicator.of(pipe).transports.heaps["peer" if device == "gpu" else "shared"]
        kept = pipe.empty(COUNT, "float32")
        if pipe.rank:
            del kept  # Rank 0 still has its own, so none may be freed.
        for _ in range(10):
            reduce_part(pipe, pipe.empty(COUNT, "float32"), 0, COUNT)
        return len(heap._allocations)


def test_arrays_that_all_ranks_dropped_are_freed(job, device):
    assert job(2).run(count_live_allocations, device) == [2, 2]


def ask_for_too_much(device):
    pipe = kept_pipe(device)
    error, _ = catch(allreduce.SetupError, pipe.empty, 1 << 45, "uint8")
    Case.random(pipe, 8).reduce()
    return str(error)


def test_too_little_memory_is_an_error_with_the_size(job, device):
    for message in job(2).run(ask_for_too_much, device):
        assert "35,184,372,088,832 bytes" in message
