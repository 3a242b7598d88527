"""Values that other libraries get wrong."""

import itertools
from unittest import mock

import numpy as np
import pytest
from support import reference
from support.collective_checks import reduce_constants, reduce_special_values
from support.paths import on_devices, our_paths, run_on_path
from support.ranks import Case, download, kept_pipe, open_pipe, reduce_now, slot_memory, upload

from allreduce.devices import cpu

exact_paths = on_devices("auto", "oneshot", "twoshot", "ring", "mpi")


@exact_paths
@pytest.mark.parametrize(
    ("dtype", "values", "op", "right"),
    [
        ("float16", (60000, 60000, -60000), "sum", 60000),
        ("bfloat16", (256, 1, 1), "sum", 258),
        ("float16", (60000, 60000, 60000), "avg", 60000),
        ("uint8", (200, 100, 1), "sum", 45),
        ("int32", (2**31 - 1, 1, 0), "sum", -(2**31)),
    ],
)
def test_one_rounding_and_wrapping(job, device, path, dtype, values, op, right):
    assert run_on_path(job(3), reduce_constants, device, path, dtype, values, op) == {right}


@on_devices("oneshot", "twoshot", "ring", "nccl", "mpi")
@pytest.mark.parametrize("dtype", reference.FLOATS)
def test_zeros_subnormals_infinities_and_nan(job, device, path, dtype):
    run_on_path(job(3), reduce_special_values, device, path, dtype)


def reduce_every_bit_pattern(pipe, path, dtype):
    every = np.arange(1 << 16, dtype=np.uint16)
    generator = np.random.default_rng(1)
    inputs = [every, generator.permutation(every), np.roll(every, 700) ^ np.uint16(0x8000)]
    inputs = [each.view(reference.numpy_dtype(dtype)) for each in inputs]
    return [Case(pipe, inputs).reduce(op, path) for op in ("sum", "avg", "min", "max")]


@our_paths
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value(job, device, path, dtype):
    run_on_path(job(3), reduce_every_bit_pattern, device, path, dtype)


def reduce_without_avx2():
    with mock.patch.object(cpu, "best_instruction_set", return_value="baseline"):
        pipe = open_pipe("cpu")
    with pipe:
        for path, dtype in itertools.product(("oneshot", "twoshot", "ring"), reference.DTYPES):
            for op in reference.ops_for(dtype):
                Case.random(pipe, 3001, dtype).reduce(op, path)
            if dtype in reference.FLOATS:
                reduce_special_values(pipe, path, dtype)
            if dtype.endswith("16"):
                reduce_every_bit_pattern(pipe, path, dtype)


def test_the_portable_cpu_build_gives_the_same_bits(job):
    job(3).run(reduce_without_avx2)


def reduce_while_flushing_subnormals():
    import torch

    pipe = kept_pipe("cpu")
    array = np.ones(100, np.uint32).view(np.float32)
    assert torch.set_flush_denormal(True)
    try:
        pipe.allreduce(array)
        assert np.float32(1e-30) * np.float32(1e-10) == 0, "the caller's setting was lost"
    finally:
        torch.set_flush_denormal(False)
    return set(array.view(np.uint32).tolist())


def test_subnormals_survive_a_thread_that_flushes_them(job):
    pytest.importorskip("torch")
    assert job(2).run(reduce_while_flushing_subnormals) == [{2}, {2}]


def reduce_row_alone_and_inside(device, dtype):
    pipe = kept_pipe(device, reproducible=True)
    rows = (16 << 20) // reference.numpy_dtype(dtype).itemsize // 4096
    own = reference.random_inputs(pipe.rank, 1, (rows, 4096), dtype)[0]
    alone, whole = upload(pipe, own[777]), upload(pipe, own)
    reduce_now(pipe, alone)
    reduce_now(pipe, whole)
    assert pipe.explain(alone).path != pipe.explain(whole).path or device == "cpu"
    assert download(alone).tobytes() == download(whole)[777].tobytes()
    on_cpu = pipe.allreduce(own[777].copy(), path="oneshot")
    assert download(alone).tobytes() == on_cpu.tobytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_has_the_same_bits_in_any_message(job, device, dtype):
    job(4).run(reduce_row_alone_and_inside, device, dtype)


def reduce_over_poisoned_scratch(pipe, path):
    scratch = slot_memory(pipe)
    digests = []
    for count in (129, 3_000_001):
        pipe.barrier()
        scratch.view(np.uint32)[...] = 0x7FC00000
        download(scratch[0, :1])  # Waits for the GPU.
        pipe.barrier()
        digests.append(Case.random(pipe, count).reduce(path=path))
    return digests


@our_paths
def test_scratch_memory_full_of_nan(job, device, path):
    run_on_path(job(3), reduce_over_poisoned_scratch, device, path)
