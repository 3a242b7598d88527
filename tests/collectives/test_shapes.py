"""Counts, views and array libraries."""

import numpy as np
import pytest
from support import reference
from support.marks import slow_except
from support.paths import every_path, on_devices, require_torch, run_on_path
from support.ranks import Case, download, reduce_now, upload, workspace_of

from allreduce.backends import mpi, nccl_link
from allreduce.comm.communicator import Communicator
from allreduce.devices.base import KernelSpec
from allreduce.transport.table import TRANSPORTS


def edges_in_bytes(pipe, path):
    """Every size at which a path changes its kernel, its grid or its number of rounds."""
    if path in ("mpi", "nccl"):
        return {mpi.BUFFER_BYTES} if path == "mpi" else {nccl_link.SCRATCH_BYTES // 2}
    workspace, on_cpu = workspace_of(pipe), pipe.device == "cpu"
    geometry, pack = workspace.geometry, workspace.device.pack_bytes
    transport = TRANSPORTS["shared" if on_cpu else "peer"]
    oneshot = transport.oneshot_bytes(Communicator.of(pipe).topology)
    ll_limit = geometry.max_ll_bytes("oneshot" if path == "oneshot" else "twoshot")
    if path == "auto":
        return {oneshot // (pipe.size - 1), ll_limit}
    slices = 1 if path == "oneshot" else pipe.size
    kernel, slot = {
        "oneshot": ("oneshot_ll", geometry.twoshot_slice_bytes),
        "twoshot": ("twoshot_ll", geometry.twoshot_slice_bytes),
        "ring": ("ring", geometry.ring_slice_bytes),
    }[path]
    row = workspace.device.thread_group_size(KernelSpec(kernel)) * pack * slices
    return {pack, ll_limit, row, row * geometry.blocks, slot * slices * geometry.channels}


def reduce_edge_counts(pipe, path):
    edges = {edge // 4 + step for edge in edges_in_bytes(pipe, path) for step in (-1, 0, 1)}
    counts = (*sorted({1, 7, 129, pipe.size - 1} | edges), 8, 0, 8)
    return [Case.random(pipe, count, "int32").reduce(path=path) for count in counts]


@every_path
@pytest.mark.parametrize("ranks", slow_except([2, 3, 4, 5, 8], 2, 3))
def test_counts_at_every_edge(job, device, path, ranks):
    run_on_path(job(ranks), reduce_edge_counts, device, path)


VIEWS = {
    "unaligned": (1024, 1025, lambda flat: flat[1:1025]),
    "large unaligned": (900_000, 900_001, lambda flat: flat[1:]),
    "every other": (1001, 2001, lambda flat: flat[::2]),
    "0-d": ((), 1, lambda flat: flat.reshape(())),
    "transposed": ((300, 1500), 450_000, lambda flat: flat.reshape(1500, 300).T),
    "columns": ((50, 3), 500, lambda flat: flat.reshape(50, 10)[:, 2:5]),
}


def reduce_view(pipe, path, name, library):
    shape, length, view = VIEWS[name]
    # One rank's array is plain: what only a rank knows must not change the protocol.
    options = {"view": view, "length": length} if pipe.rank else {}
    return [
        Case.random(pipe, shape, dtype, library=library, **options).reduce(path=path)
        for dtype in ("float32", "bfloat16")
    ]


@every_path
@pytest.mark.parametrize("library", ["default", "torch"])
@pytest.mark.parametrize("name", VIEWS)
def test_views_are_reduced_in_place(job, device, path, name, library):
    if library == "torch":
        require_torch(device)
    run_on_path(job(3), reduce_view, device, path, name, library)


def reduce_tensors(pipe, path):
    digests = [
        Case.random(pipe, 1000, dtype, library="torch").reduce(path=path)
        for dtype in reference.DTYPES
    ]
    leaf = upload(pipe, np.full(9, pipe.rank + 1, np.float32), "torch").requires_grad_()
    reduce_now(pipe, leaf, path=path)
    assert leaf.requires_grad
    assert download(leaf).tolist() == [6] * 9
    # Ranks need not use the same library.
    library = "torch" if pipe.rank else "default"
    return digests, Case.random(pipe, 77, "bfloat16", library=library).reduce(path=path)


@every_path
def test_pytorch_tensors(job, device, path):
    require_torch(device)
    run_on_path(job(3), reduce_tensors, device, path)


def reduce_odd_numpy_arrays(pipe, path):
    def off_by_a_byte(flat):
        return flat.view(np.uint8)[1:4001].view(np.float32)

    def interleaved(flat):
        return np.lib.stride_tricks.as_strided(flat, (3, 2), (8, 12))

    def many_axes(flat):
        return flat.reshape((2,) * 18).T

    return [
        Case.random(pipe, shape, view=view, length=length, library="numpy").reduce(path=path)
        for shape, length, view in (
            (1000, 1001, off_by_a_byte),
            ((3, 2), 8, interleaved),
            ((2,) * 18, 1 << 18, many_axes),
        )
    ]


@on_devices("auto", "ring", "mpi")
def test_odd_numpy_arrays_on_either_pipeline(job, device, path):
    run_on_path(job(2), reduce_odd_numpy_arrays, device, path)


def reduce_more_than_int32_counts(pipe, path):
    count = 2**31 + 3
    library = np if pipe.device == "cpu" else pytest.importorskip("cupy")
    array = library.full(count + 1, pipe.rank + 1, np.float16)
    array[-4:] = upload(pipe, np.array([10, 20, 30, 77], np.float16))
    reduce_now(pipe, array[:count], path=path)
    assert int((array[: count - 3].view(np.uint16) != np.float16(3).view(np.uint16)).sum()) == 0
    return download(array[-4:]).tolist()


@pytest.mark.huge
@every_path
def test_more_elements_than_an_int32_counts(job, device, path):
    assert run_on_path(job(2), reduce_more_than_int32_counts, device, path) == [20, 40, 60, 77]
