"""Too little memory, and what a pipeline leaves behind."""

import contextlib
import ctypes
import gc
import os
import re
import resource
import signal
import time
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.faults import assert_no_more_held, held_resources
from support.job import DIED, Job
from support.paths import OURS
from support.ranks import Case, capture, catch, kept_pipe, new_stream, open_pipe, reduce_now, world

from allreduce import PeerLostError, SetupError
from allreduce.comm.communicator import Communicator
from allreduce.devices import host_memory

NAMES_A_SIZE = re.compile(r"\d{1,3}(,\d{3})+ bytes")
CLONE_NEWNS, MS_PRIVATE_RECURSIVE = 0x20000, 0x44000


def work_with_a_small_dev_shm(device):
    """In a mount namespace of this rank's own, made after MPI has taken what it needs."""
    libc = ctypes.CDLL(None)
    if libc.unshare(CLONE_NEWNS) or libc.mount(None, b"/", None, MS_PRIVATE_RECURSIVE, None):
        return None
    assert libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, b"size=1M") == 0
    with open_pipe(device) as pipe:
        digests = [Case.random(pipe, 1 << 20).reduce(path=path) for path in (*OURS, "mpi")]
        symmetric = pipe.empty(1 << 22, "float32")
        symmetric[:] = 1
        reduce_now(pipe, symmetric)
        assert symmetric[-1] == pipe.size
    return digests


def test_a_dev_shm_of_one_mebibyte(device):
    with Job(2) as job:
        first, second = job.run(work_with_a_small_dev_shm, device)
    if first is None:
        pytest.skip("needs the right to make a mount namespace")
    assert first == second


@contextlib.contextmanager
def rank_one_limited(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit if world().rank == 1 else before[0], before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def lack_shared_memory(device, moment):
    """A limit on the size of files holds for a memfd too."""
    scarcity = rank_one_limited(resource.RLIMIT_FSIZE, 600_000)
    if moment == "set-up":
        with scarcity:
            error, _ = catch(SetupError, open_pipe, device)
    else:
        with open_pipe(device) as pipe, scarcity:
            case = Case(pipe, [np.ones(8)] * pipe.size, library="numpy")
            calls = {
                "empty": lambda: pipe.empty(1 << 20, "float32", like=case.array),
                "first mpi call": lambda: (pipe.allreduce(case.array, path="mpi"), pipe.barrier()),
            }
            error, _ = catch(SetupError, calls[moment])
            case.assert_untouched()
            with contextlib.suppress(SetupError):
                pipe.close()
    with open_pipe(device) as pipe:
        Case.random(pipe, 8).reduce()
    return str(error), error.ranks


@pytest.mark.parametrize("moment", ["set-up", "empty", "first mpi call"])
def test_too_little_shared_memory_on_one_rank(job, device, moment):
    for message, ranks in job(3).run(lack_shared_memory, device, moment):
        assert NAMES_A_SIZE.search(message)
        assert ranks == [1]


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
    ids=["version 2", "version 1"],
)
def test_a_control_groups_limit_is_an_error_and_not_a_kill(tmp_path, monkeypatch, membership, file):
    for path, text in (("own", membership), (file, 1 << 20), ("job/step/memory.max", "max")):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "OWN_CGROUPS", tmp_path / "own")
    host_memory.require_memory(1 << 20, 2)
    with pytest.raises(SetupError, match=r"1,048,577 bytes.* allows 1,048,576"):
        host_memory.require_memory((1 << 20) + 1, 2)


def lack_lockable_memory():
    """The driver may ignore `ulimit -l`, so its refusal is staged too."""
    from cuda.bindings import driver as cu

    register = cu.cuMemHostRegister

    def refuse_much(address, nbytes, flags):
        is_refused = world().rank == 1 and nbytes > 1 << 20
        return (cu.CUresult(2),) if is_refused else register(address, nbytes, flags)

    with rank_one_limited(resource.RLIMIT_MEMLOCK, 0):
        try:
            with open_pipe("gpu-mapped") as pipe:
                Case.random(pipe, 100_000).reduce()
        except SetupError as error:
            assert NAMES_A_SIZE.search(str(error))  # noqa: PT017
    with mock.patch.object(cu, "cuMemHostRegister", refuse_much):
        return str(catch(SetupError, open_pipe, "gpu-mapped")[0])


@pytest.mark.gpu
def test_too_little_lockable_memory(job):
    for message in job(2).run(lack_lockable_memory):
        assert re.search(r"rank 1: cannot page-lock [\d,]+ bytes", message)


def lack_gpu_memory():
    import cupy

    case, hoard = Case.random(kept_pipe("gpu"), 1000), []
    case.reduce()
    for nbytes in (1 << 30, 1 << 25, 1 << 21):
        with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
            while True:
                hoard.append(cupy.cuda.Memory(nbytes))
    world().Barrier()
    error, _ = catch(SetupError, open_pipe, "gpu")
    world().Barrier()
    hoard.clear()
    world().Barrier()
    with open_pipe("gpu") as pipe:
        Case.random(pipe, 1000).reduce()
    return str(error)


@pytest.mark.gpu
def test_too_little_gpu_memory():
    with Job(2) as job:
        for message in job.run(lack_gpu_memory):
            assert NAMES_A_SIZE.search(message)


def open_and_close(device, cycles):
    def cycle():
        with open_pipe(device) as pipe:
            array = pipe.empty(1000, "float32")
            pipe.allreduce(array)
            pipe.allreduce(array, path="mpi")

    def measure():
        world().Barrier()
        held = held_resources(device)
        world().Barrier()
        return held

    cycle()
    gc.collect()  # What earlier tests left; the cycles must not need it.
    before = measure()
    for _ in range(cycles):
        cycle()
    return before, measure()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "cycles"),
    [
        ("cpu", 200),
        pytest.param("gpu", 200, marks=pytest.mark.gpu),
        pytest.param("gpu-engines", 10, marks=pytest.mark.gpu),
    ],
)
def test_closing_leaves_nothing_behind(job, device, cycles):
    for before, after in job(2).run(open_and_close, device, cycles):
        assert_no_more_held(before, after)


def outlives_closing(device, path):
    gc.disable()  # A cycle would be freed at some later moment, and on any thread.
    try:
        with open_pipe(device) as pipe:
            Case.random(pipe, 1000).reduce(path=path)
            used = weakref.ref(Communicator.of(pipe).device_for(device == "gpu"))
        return used() is not None
    finally:
        gc.enable()


@pytest.mark.parametrize("path", ["auto", "mpi"])
def test_closing_frees_the_device_without_the_collector(job, device, path):
    assert job(2).run(outlives_closing, device, path) == [False, False]


def shared_files():
    return set(re.findall(r"/dev/shm/\S+$", Path("/proc/self/maps").read_text(), re.MULTILINE))


def outlive_every_other_rank(device):
    """Rank 0 has a pipeline with each in turn. Returns what it held after the first and last."""
    rank, size = world().rank, world().size
    pairs = {peer: world().Split(rank not in (0, peer)) for peer in range(1, size)}
    files_of_mpi, held, left = shared_files(), [], set()
    for peer in range(1, size) if rank == 0 else [rank]:
        pair = pairs[peer]
        barrier = pair.Ibarrier()
        while not barrier.Test():
            time.sleep(0.02)
        pipe = open_pipe(device, pair)
        array = pipe.empty(1 << 20, "float32")
        reduce_now(pipe, array)
        pid, files = pair.allgather((os.getpid(), shared_files() - files_of_mpi))[1]
        if rank:
            os.kill(pid, signal.SIGKILL)
        assert catch(PeerLostError, reduce_now, pipe, array)[0].ranks == [1]
        pipe.close()
        del array
        left |= files
        if peer in (1, size - 1):
            time.sleep(device == "gpu")  # The driver frees a dead process's memory at leisure.
            gc.collect()
            held.append(held_resources(device))
    return held, [file for file in left if Path(file).exists()]


@pytest.mark.slow
def test_twenty_kills_leave_nothing_behind(device):
    with Job(21) as job:
        (held, files), *victims = job.run(outlive_every_other_rank, device, may_die=range(1, 21))
    assert victims == [DIED] * 20
    assert files == []
    assert_no_more_held(*held)


def drop_an_array_that_a_kernel_needs():
    import cupy

    with open_pipe("gpu") as pipe:
        arrays = [pipe.empty(1 << 20, "float32") for _ in range(2)]
    stream, ballast = new_stream(), cupy.empty(1 << 30, "uint8")
    with stream:
        for _ in range(200):
            ballast.data.memset_async(0, ballast.nbytes)
        arrays[0].fill(1)
    del arrays[0]
    assert stream.done, "the memory was unmapped under a queued kernel"
    capture(stream, lambda: (ballast.data.memset_async(0, 8), arrays.clear())).launch(stream)
    stream.synchronize()


@pytest.mark.gpu
def test_freeing_an_array_waits_for_its_kernels_and_spoils_no_capture(job):
    job(2).run(drop_an_array_that_a_kernel_needs)
