"""Checks of the collectives that run on a rank, and that several test files share.

Each makes calls on the path that it is given, and compares the results with the reference.
"""

import itertools
import math

import ml_dtypes
import numpy as np

from support import reference, wires
from support.exchanges import laid_out
from support.ranks import (
    Case,
    channel_states,
    download,
    offset_in_state,
    open_pipe,
    reduce_now,
    upload,
)
from support.seeds import next_seed

# Values and layouts.


def reduce_constants(pipe, path, dtype, values, op="sum"):
    results = set()
    for count in (1, 700_001):
        array = upload(pipe, np.full(count, values[pipe.rank], reference.numpy_dtype(dtype)))
        reduce_now(pipe, array, op, path=path)
        results.update(np.unique(download(array).astype(np.float64)).tolist())
    return results


def reduce_special_values(pipe, path, dtype):
    dtype = reference.numpy_dtype(dtype)
    limits = ml_dtypes.finfo(dtype)
    tiny = float(limits.smallest_subnormal)
    special = np.array([0.0, -0.0, tiny, -tiny, 1.0, np.inf, -np.inf, np.nan]).astype(dtype)
    special = np.append(special, np.full(dtype.itemsize, 0xFF, np.uint8).view(dtype))
    inputs = list(np.array(list(itertools.product(special, repeat=pipe.size)), dtype).T)
    return [Case(pipe, inputs).reduce(op, path) for op in ("sum", "avg", "min", "max")]


def reduce_views(pipe, path, shape, dtype, op, orders, seed):
    offset, steps, axes = orders[pipe.rank]
    stored = [shape[axis] * abs(steps[axis]) for axis in axes]

    def view(flat):
        logical = flat[offset:].reshape(stored).transpose(np.argsort(axes).tolist())
        return logical[tuple(slice(None, None, step) for step in steps)]

    inputs = reference.random_inputs(seed, pipe.size, shape, dtype)
    return Case(pipe, inputs, view=view, length=offset + math.prod(stored)).reduce(op, path)


# The other collectives.


def _laid_out(pipe, count, odd_rank):
    """One rank holds its array transposed, or backwards with gaps."""
    if pipe.rank != odd_rank:
        return {}
    if count % 2 == 0 and count:
        return {"view": lambda flat: flat.reshape(2, -1).T}
    return {"view": lambda flat: flat[::-3], "length": 3 * count}


def _case_of(pipe, inputs, odd_rank):
    options = _laid_out(pipe, inputs[0].size, odd_rank)
    is_transposed = options and "length" not in options
    return Case(
        pipe, [each.reshape(-1, 2) for each in inputs] if is_transposed else inputs, **options
    )


def _random_case(pipe, count, dtype, odd_rank):
    inputs = reference.random_inputs(next_seed(), pipe.size, count, dtype)
    return inputs, _case_of(pipe, inputs, odd_rank)


def _counts_for(pipe):
    return (0, 1, 130, 4096, (800_000 if pipe.device == "cpu" else 3_600_000) // pipe.size | 1)


def broadcast_sizes(pipe, path, dtype):
    for index, count in enumerate((*_counts_for(pipe), 7, 7, 7)):
        root = index % pipe.size
        inputs, case = _random_case(pipe, count, dtype, odd_rank=1)
        assert pipe.broadcast(case.array, root, path=path) is case.array
        pipe.synchronize()
        assert case.result().tobytes() == inputs[root].tobytes()


def allgather_sizes(pipe, path, dtype):
    for index, count in enumerate(_counts_for(pipe) * 2):
        inputs, part = _random_case(pipe, count, dtype, odd_rank=1 if index < 5 else None)
        _, whole = _random_case(pipe, count * pipe.size, dtype, odd_rank=0 if index < 5 else None)
        assert pipe.allgather(part.array, whole.array, path=path) is whole.array
        pipe.synchronize()
        part.assert_untouched()
        assert whole.result().tobytes() == np.concatenate(inputs).tobytes()


def reduce_scatter_sizes(pipe, path, dtype):
    ops = reference.ops_for(dtype)
    for index, count in enumerate(_counts_for(pipe) * 2):
        op = ops[index % len(ops)]
        inputs, whole = _random_case(pipe, count * pipe.size, dtype, 1 if index < 5 else None)
        _, part = _random_case(pipe, count, dtype, odd_rank=0 if index < 5 else None)
        assert pipe.reduce_scatter(whole.array, part.array, op, path=path) is part.array
        pipe.synchronize()
        whole.assert_untouched()
        own = [each.reshape(pipe.size, count)[pipe.rank] for each in inputs]
        reference.assert_reduced(part.result().reshape(-1), own, op, path)


def reduce_to_roots(pipe, path):
    for turn, count in enumerate(_counts_for(pipe) * 2):
        dtype, op = ("float32", "sum") if turn < 5 else ("bfloat16", "avg")
        root, inputs = (
            turn % pipe.size,
            reference.random_inputs(next_seed(), pipe.size, count, dtype),
        )
        case = laid_out(pipe, inputs, is_strided=pipe.rank == 1 and turn < 5)
        assert pipe.reduce(case.array, op, root=root, path=path) is case.array
        pipe.synchronize()
        case.check(op, path) if pipe.rank == root else case.assert_untouched()


def reduce_cases(pipe, cases, op, path):
    arrays = [case.array for case in cases]
    assert pipe.allreduce_many(arrays, op, path=path) is arrays
    pipe.synchronize()
    return [case.check(op, path) for case in cases]


def reduce_lists(pipe, path):
    def transposed(rows):
        view = {"view": lambda flat: flat.reshape(5, rows).T} if pipe.rank == 1 else {}
        return Case.random(pipe, (rows, 5), **view)

    large = 400_001 if pipe.device == "cpu" else 1_500_001
    unaligned = Case.random(pipe, 999, view=lambda flat: flat[1:], length=1000)
    lists = [
        [Case.random(pipe, 7)],
        [Case.random(pipe, count) for count in (0, 1, 1024, 0, 0, 33, 31, 0)],
        [transposed(9), unaligned, Case.random(pipe, large), transposed(300), Case.random(pipe, 3)],
    ]
    return [reduce_cases(pipe, cases, "avg", path) for cases in lists]


# Lossy wire formats.


def reduce_on_wire(case, wire, op, path):
    reduce_now(case.pipe, case.array, op, wire=wire, path=path)
    result = case.result()
    wires.assert_reduced(result, wire, case.inputs, op, path)
    return result


def reduce_sizes_on_wire(pipe, path, wire, dtype, op):
    results = []
    for count in (0, 1, 33, 1000, 40_001, 700_000 if pipe.device == "cpu" else 2_500_003):
        generator = np.random.default_rng(next_seed())
        inputs = list(generator.standard_normal((pipe.size, count), np.float32).astype(dtype))
        # Blocks follow the logical index, so one rank's strides must make no difference.
        strided = {"view": lambda flat: flat[::-2], "length": 2 * count} if pipe.rank == 1 else {}
        result = reduce_on_wire(Case(pipe, inputs, **strided), wire, op, path)
        if count >= 1000:
            error = wires.relative_error(result, inputs, op)
            assert 0 < error < wires.error_bound(wire, pipe.size, path)
        results.append(result.tobytes())
    return results


# Step counters that wrap.

EPOCH = 1 << 30


def _steps_of(pipe):
    offset = offset_in_state("counter")
    return channel_states(pipe)[:, offset : offset + 8].view(np.uint64)


def jump_to(pipe, step):
    """Set every channel's step, as if calls too small to touch most slots had been made."""
    pipe.barrier()
    counters = _steps_of(pipe)
    counters[...] = (counters & np.uint64(3)) | np.uint64(step << 2)
    download(counters)  # Waits for the GPU.
    pipe.barrier()


def wrap_counters(device, path):
    with open_pipe(device) as pipe:
        count = 2000 if pipe.device == "cpu" else 1 << 18  # Enough for every channel.
        for boundary in range(EPOCH, 5 * EPOCH, EPOCH):
            jump_to(pipe, boundary - 3)
            for _ in range(4):
                Case.random(pipe, count * pipe.size).reduce(path=path)
        # The copy engines' barriers take one channel, and so do small calls on the CPU.
        used = 1 if device.endswith("engines") or pipe.device == "cpu" else None
        assert download(_steps_of(pipe))[:used].min() >> 2 > 1 << 32
