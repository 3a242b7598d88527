"""Calls that skip staging, because every rank can address the arrays of the others."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from support import reference
from support.exercises import ROOT, Exercise
from support.faults import SHORT_TIMEOUT
from support.marks import slow_except
from support.ranks import (
    assign,
    catch,
    download,
    force_direction,
    kept_pipe,
    new_stream,
    slot_memory,
    upload,
)

from allreduce import LocalPipeline, PeerTimeoutError, testing
from allreduce.bootstrap.topology import Topology
from allreduce.comm.communicator import Communicator

CALLS = [
    ("allreduce", "twoshot"),
    ("allreduce", "oneshot"),
    ("allgather", "oneshot"),
    ("reduce_scatter", "oneshot"),
    ("broadcast", "oneshot"),
    ("broadcast", "ring"),
]
ONLY_WRITING = [call for call in CALLS if call[0] in ("allgather", "broadcast")]
GUARD, MARGIN = 77, 1024


def count_for(device):
    """The elements of a part that is too large for LL, and for one round."""
    return 160_000 if device.startswith("cpu") else 1_200_000


def slots_of(pipe):
    """What this process's ranks have in their slots."""
    ranks = Communicator.all_of(pipe)
    return [slot_memory(comm).copy() for comm in ranks]


def is_staged(pipe, exercise, memories, start=0):
    """Make a call, and check all of the memory. Return whether it wrote this process's slots.

    `memories` has an array for each rank, in which that rank's largest operand is to lie.
    """
    inputs = exercise.inputs(pipe.size)
    largest, size = int(exercise.collective == "allgather"), max(x.size for x in inputs[0])
    devices = {comm.rank: comm for comm in Communicator.all_of(pipe)}
    operands = {rank: [upload(devices[rank], x) for x in inputs[rank]] for rank in memories}
    for rank, memory in memories.items():
        memory[...] = GUARD
        operands[rank][largest] = memory[start : start + size]
        assign(operands[rank][largest], inputs[rank][largest])
    pipe.barrier()
    before = slots_of(pipe)
    download(before[-1][0, :1])  # Waits for the GPU.
    pipe.barrier()

    is_local = isinstance(pipe, LocalPipeline)
    arguments = zip(*operands.values(), strict=True) if is_local else operands[pipe.rank]
    keywords = {"root": ROOT} if exercise.collective == "broadcast" else {}
    getattr(pipe, exercise.collective)(*arguments, path=exercise.path, **keywords)
    pipe.synchronize()
    for rank, memory in memories.items():
        for found, expected in zip(operands[rank], exercise.results(inputs, rank), strict=True):
            assert reference.same_bits(download(found), expected).all(), exercise
        assert (np.delete(download(memory), slice(start, start + size)) == GUARD).all(), exercise
    return any((now != old).any() for now, old in zip(slots_of(pipe), before, strict=True))


def staging_by_case(device, dtype):
    pipe, count = kept_pipe(device), count_for(device)
    rank, room = pipe.rank, pipe.size * count + MARGIN
    first, second = pipe.empty(room, dtype), pipe.empty(room, dtype)
    ordinary = first.copy()
    cases = {
        "one place": (first, 0, count),
        "different offsets": (first, 64 * rank, count),
        "different arrays": (second if rank else first, 0, count),
        "a short last pack": (first, 256, count + 1),
        "misaligned": (first, 1, count),
        "on one rank only": (ordinary if rank else first, 0, count),
        "on all ranks but one": (first if rank else ordinary, 0, count),
    }
    return {
        (call, case): is_staged(pipe, Exercise(*call, size, dtype), {rank: memory}, start)
        for call in CALLS
        for case, (memory, start, size) in cases.items()
    }


@pytest.mark.parametrize("direction", ["pull", "push"])
@pytest.mark.parametrize(
    ("ranks", "dtype"), slow_except([(2, "float32"), (3, "bfloat16"), (8, "float16")], 3)
)
def test_arrays_from_empty_are_not_staged_wherever_they_lie(job, device, ranks, dtype, direction):
    by_rank = job(ranks).run(staging_by_case, f"{device}-{direction}", dtype)
    direct = {key for key in by_rank[0] if not any(staged[key] for staged in by_rank)}
    calls = CALLS if direction == "pull" else [CALLS[0], *ONLY_WRITING]
    cases = ["one place", "different offsets", "different arrays", "a short last pack"]
    expected = {(call, case) for call in calls for case in cases}
    if device == "cpu":
        expected |= {(call, "misaligned") for call in calls}
    else:  # The segments of such a whole are misaligned.
        expected -= {(call, "a short last pack") for call in CALLS[2:4]}
    assert direct == expected


@contextlib.contextmanager
def local_pipe(device, direction, ranks=3):
    devices = ["cpu"] * ranks if device == "cpu" else testing.devices(ranks)
    with LocalPipeline(devices, timeout=20) as pipe:
        force_direction(pipe, f"{device}-{direction}")
        yield pipe


def direct_calls(pipe, device, allocate):
    count, ranks = count_for(device), Communicator.all_of(pipe)
    values = np.zeros(pipe.size * count + MARGIN, np.float32)
    memories = {comm.rank: allocate(comm, values) for comm in ranks}
    return [call for call in CALLS if not is_staged(pipe, Exercise(*call, count), memories, 64)]


@pytest.mark.parametrize(("direction", "expected"), [("pull", CALLS), ("push", ONLY_WRITING)])
def test_ranks_of_one_process_stage_no_ordinary_array(device, direction, expected):
    with local_pipe(device, direction) as pipe:
        assert direct_calls(pipe, device, upload) == expected


def test_ranks_that_push_stage_what_takes_one_step(device):
    """A direct call takes two."""
    exercise = Exercise("allgather", "oneshot", 4_000 if device == "cpu" else 262_148)
    for direction in ("push", "pull"):
        with local_pipe(device, direction, ranks=2) as pipe:
            values = np.zeros(2 * exercise.count, np.float32)
            memories = {comm.rank: upload(comm, values) for comm in Communicator.all_of(pipe)}
            assert is_staged(pipe, exercise, memories) == (direction == "push")


@pytest.mark.gpu
def test_between_gpus_memory_from_a_pool_is_staged():
    """Enabling peer access does not map it."""
    import cupy

    def from_a_pool(comm, values):
        with cupy.cuda.Device(comm.device), cupy.cuda.using_allocator(cupy.cuda.malloc_async):
            return cupy.asarray(values)

    with mock.patch.object(Topology, "is_one_gpu", False), local_pipe("gpu", "pull") as pipe:
        assert direct_calls(pipe, "gpu", upload) == CALLS
        assert direct_calls(pipe, "gpu", from_a_pool) == []


DELAY = """
extern "C" __global__ void delay(unsigned long long nanoseconds) {
  for (; nanoseconds > 100000; nanoseconds -= 100000) __nanosleep(100000);
}
"""


@pytest.mark.gpu
def test_a_rank_that_comes_too_late_leaves_the_arrays_alone():
    """By then the other's array may have been freed."""
    import cupy

    with LocalPipeline([0, 0], timeout=60) as pipe:
        arrays = [cupy.ones(count_for("gpu"), "float32") for _ in range(2)]
        delay, streams = cupy.RawKernel(DELAY, "delay"), [new_stream(), new_stream()]
        for comm in Communicator.all_of(pipe):
            comm.monitor.set_timeout(SHORT_TIMEOUT)
        pipe.allreduce(arrays, stream=streams)
        cupy.cuda.Device().synchronize()
        delay((1,), (1,), (np.uint64(4e9 * SHORT_TIMEOUT),), stream=streams[1])
        pipe.allreduce(arrays, stream=streams)
        cupy.cuda.Device().synchronize()
        catch(PeerTimeoutError, pipe.synchronize)
    assert [np.unique(x.get()).tolist() for x in arrays] == [[2], [2]]


def gather_in_place(device):
    pipe, count = kept_pipe(device), count_for(device)
    values = np.arange(pipe.size * count, dtype=np.float32).reshape(pipe.size, count)
    for whole in (pipe.empty(values.shape, "float32"), upload(pipe, values)):
        for part in (whole[pipe.rank], upload(pipe, values[0]), whole[pipe.rank]):
            whole[...] = GUARD
            assign(part, values[pipe.rank])
            pipe.allgather(part, whole, path="oneshot")
            pipe.synchronize()
            assert (download(whole) == values).all()


@pytest.mark.smoke
def test_an_allgather_leaves_out_only_the_copy_of_a_part_onto_itself(job, device):
    job(3).run(gather_in_place, device)
