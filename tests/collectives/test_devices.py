"""Which GPU a rank gets, the caller's current device, and other allocators' memory."""

import contextlib
import ctypes
import gc
import logging
import os
import sys
import types
from unittest import mock

import numpy as np
import pytest
from support import reference
from support.job import Job
from support.paths import OURS, require_torch
from support.ranks import (
    Case,
    can_run,
    capture,
    catch,
    download,
    kept_pipe,
    new_stream,
    open_pipe,
    upload,
    world,
)

from allreduce import LocalPipeline, Pipeline, testing
from allreduce.bootstrap import placement
from allreduce.bootstrap.mpi import MpiBootstrap
from allreduce.comm.communicator import Communicator
from allreduce.devices import discovery, links


def place_on_described_gpus(visible):
    """`visible` holds the GPUs that each rank sees, a letter each."""
    fake = types.SimpleNamespace(Gpu=lambda index: types.SimpleNamespace(index=index))
    bootstrap = MpiBootstrap(world(), timeout=10)
    with (
        mock.patch.dict(sys.modules, {"allreduce.devices.cuda": fake}),
        mock.patch.multiple(
            discovery, visible_gpus=lambda: list(visible[bootstrap.rank]), missing_gpu_package=str
        ),
        mock.patch.multiple(links, over_nvlink=lambda *_: [], without_peer_access=lambda *_: []),
        mock.patch.object(logging.getLogger("allreduce"), "warning") as warning,
    ):
        gpu, topology = placement.assign_devices(bootstrap, None, ["node"] * bootstrap.size)
    bootstrap.close()
    return gpu.index, topology.link(0, 1), warning.call_count


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (["ab", "ab"], [(0, "pcie", 0), (1, "pcie", 0)]),
        (["ba", "ba"], [(0, "pcie", 0), (1, "pcie", 0)]),
        (["a", "b"], [(0, "pcie", 0), (0, "pcie", 0)]),
        (["a", "a"], [(0, "same", 0), (0, "same", 0)]),
        (["ab", "ba"], [(0, "same", 0), (1, "same", 1)]),
    ],
    ids=["in order", "reversed", "one each", "shared", "rotated"],
)
def test_gpus_are_told_apart_by_uuid_and_not_by_index(job, visible, expected):
    assert job(2).run(place_on_described_gpus, visible) == expected


def see_only(listings):
    os.environ["CUDA_VISIBLE_DEVICES"] = listings[world().rank]  # CUDA has not started yet.
    with open_pipe("gpu") as pipe:
        for path in OURS:
            Case.random(pipe, 100_000).reduce(path=path)
        return [member.gpu for member in Communicator.of(pipe).topology.members]


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["uuids", "reversed indices", "one a rank"])
def test_cuda_visible_devices(form):
    gpus = discovery.visible_gpus()
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(gpus))))).split(",")
    listings, order = {
        "uuids": ([",".join(gpus)] * 2, gpus),
        "reversed indices": ([",".join(reversed(names))] * 2, gpus[::-1]),
        "one a rank": ((names * 2)[:2], gpus),
    }[form]
    with Job(2) as job:
        assert job.run(see_only, listings) == [(order * 2)[:2]] * 2


@contextlib.contextmanager
def elsewhere(where):
    """Make no context current, or a new one of the last GPU. Even on a machine with one GPU, the
    default stream, events and kernels of that are not the pipeline's. Yields a check of it."""
    gc.collect()  # Freeing an earlier test's CuPy stream later on would make a context current.
    cuda, callers, chosen = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    cuda.cuCtxSynchronize()
    cuda.cuCtxGetCurrent(ctypes.byref(callers))
    if where == "another context":
        assert not cuda.cuCtxCreate_v2(ctypes.byref(chosen), 0, len(discovery.visible_gpus()) - 1)
        cuda.cuCtxPopCurrent_v2(None)
    cuda.cuCtxSetCurrent(chosen)

    def still_there(result=None):
        current = ctypes.c_void_p()
        cuda.cuCtxGetCurrent(ctypes.byref(current))
        assert current.value == chosen.value
        return result

    try:
        yield still_there
    finally:
        cuda.cuCtxSetCurrent(callers)
        if chosen:
            cuda.cuCtxDestroy_v2(chosen)


def call_from_elsewhere(where, transport, copy_engines):
    model = kept_pipe("gpu")
    paths = [path for path in (*OURS, "mpi", "nccl") if can_run(model, path)]
    cases = [[Case.random(model, 1 << 20, "int32") for _ in range(4)] for _ in paths]
    stream = new_stream()
    with (
        mock.patch.dict(os.environ, ALLREDUCE_COPY_ENGINES=str(copy_engines)),
        elsewhere(where) as checked,
    ):
        pipe = checked(Pipeline(transport=transport, timeout=30))
        for path, (plain, aside, listed, halved) in zip(paths, cases, strict=True):
            checked(pipe.allreduce(plain.array, path=path))
            checked(checked(pipe.allreduce_async(aside.array, path=path)).wait())
            checked(pipe.allreduce_many([listed.array], path=path, stream=stream))
            own = halved.array[pipe.rank << 19 :][: 1 << 19]
            checked(pipe.reduce_scatter(halved.array, own, path=path))
            checked(pipe.allgather(own, halved.array, path=path))
            checked(pipe.broadcast(halved.array, path=path))
        checked(pipe.empty(8, "float32"))
        checked(catch(TypeError, pipe.allreduce, None))
        checked(pipe.barrier())
        checked(pipe.stats())
        checked(pipe.close())
    return [case.check() for each in cases for case in each]


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["no context", "another context"])
@pytest.mark.parametrize(
    ("transport", "copy_engines"), [("auto", False), ("pinned", False), ("pinned", True)]
)
def test_calls_neither_need_nor_change_the_current_device(job, where, transport, copy_engines):
    first, second = job(2).run(call_from_elsewhere, where, transport, copy_engines)
    assert first == second


def drive_local_ranks_from_elsewhere(where, path):
    devices, inputs = testing.devices(2), reference.random_inputs(1, 2, 1 << 18, "float32")
    arrays = [
        upload(types.SimpleNamespace(device=device), values)
        for device, values in zip(devices, inputs, strict=True)
    ]
    with elsewhere(where) as checked:
        pipe = checked(LocalPipeline(devices, path=path, timeout=30))
        checked(pipe.allreduce(arrays))
        checked(pipe.empty(8, "float32"))
        checked(pipe.close())
    for array in arrays:
        reference.assert_reduced(download(array), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["no context", "another context"])
@pytest.mark.parametrize("path", ["auto", "mpi"])
def test_local_calls_neither_need_nor_change_the_current_device(job, where, path):
    job(1).run(drive_local_ranks_from_elsewhere, where, path)


def pass_a_stream_of_another_gpu():
    pipe = kept_pipe("gpu")
    case, stream = Case.random(pipe, 8), new_stream()
    with open_pipe("gpu") as pipe:
        with mock.patch("allreduce.devices.cuda.device_of", return_value=99):
            error, _ = catch(ValueError, pipe.allreduce, case.array, stream=stream)
        pipe.allreduce(case.array, stream=stream)
    case.check()
    return str(error)


@pytest.mark.gpu
def test_a_stream_of_another_gpu_is_rejected(job):
    assert "the stream is on GPU 99" in job(2).run(pass_a_stream_of_another_gpu)[0]


def paths_of(pipe):
    return [path for path in (*OURS, "nccl") if can_run(pipe, path)]


def reduce_eagerly_and_in_a_graph(pipe, path, stream):
    Case.random(pipe, 300_001).reduce(path=path)
    case = Case.random(pipe, 300_001)
    graph = capture(stream, lambda: pipe.allreduce(case.array, path=path))
    graph.launch(stream)
    pipe.synchronize()
    case.check(path=path)


def use_the_async_pool():
    import cupy

    pipe, stream = kept_pipe("gpu"), new_stream()
    with cupy.cuda.using_allocator(cupy.cuda.MemoryAsyncPool().malloc), stream:
        for path in paths_of(pipe):
            reduce_eagerly_and_in_a_graph(pipe, path, stream)


@pytest.mark.gpu
def test_cupys_async_pool(job):
    job(2).run(use_the_async_pool)


def use_expandable_segments():
    import torch

    with open_pipe("gpu") as pipe:
        torch.cuda.set_device(pipe.device)
        for path in paths_of(pipe):
            case = Case.random(pipe, 6_000_001, library="torch")  # Longer than one mapped piece.
            case.reduce(path=path)
            tensor = torch.full((6_000_001,), pipe.rank + 1.0, device="cuda")
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                doubled = pipe.allreduce(tensor * 2, path=path)
            graph.replay()
            pipe.synchronize()
            assert np.unique(download(doubled)).tolist() == [6]
            del graph
            torch.cuda.empty_cache()  # Unmaps pieces, which later tensors map anew.
        return all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@pytest.mark.gpu
def test_pytorchs_expandable_segments(job):
    require_torch("gpu")
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert job(2, environment=environment).run(use_expandable_segments) == [True, True]
