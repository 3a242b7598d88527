"""allreduce, allgather and reduce_scatter as ops, which leave their input as it was."""

import time

import numpy as np
import pytest
from support import reference
from support.op_arrays import blank, place, rotate
from support.op_bounds import assert_same
from support.op_harness import Call, PyTorch, library_on, out_for, run
from support.ranks import capture, catch, kept_pipe, new_stream, open_pipe
from support.seeds import next_seed

from allreduce import MismatchError, ops

COLLECTIVES = ("allreduce", "allgather", "reduce_scatter")


def expected_of(name, inputs, rank, op="sum"):
    if name == "allgather":
        return np.concatenate(inputs)
    total = reference.reduce_in_order(inputs, op)
    return total if name == "allreduce" else np.split(total, len(inputs))[rank]


def check_collectives(device, with_tensors=False):
    pipe = kept_pipe(device, reproducible=True)  # Its sums are in rank order, so exact.
    library = library_on(device)
    if with_tensors:
        library = PyTorch("cpu" if device == "cpu" else "cuda")
    shapes = [(6,), (12, 5, 7), (6, 4099), (18, 16), (6, 1), (6, 33), (6, 130), (0, 3), (6, 0)]
    views = ("plain", "transposed", "padded", "stepped", "unaligned")
    for turn, (shape, dtype) in enumerate(rotate(shapes, reference.DTYPES)):
        inputs = reference.random_inputs(next_seed(), pipe.size, shape, dtype)
        view, out_view = (views[(turn + pipe.rank + step) % len(views)] for step in (0, 2))
        own, choices = place(inputs[pipe.rank], view), reference.ops_for(dtype)
        for name in COLLECTIVES:
            options = {} if name == "allgather" else {"op": choices[turn % len(choices)]}
            expected = expected_of(name, inputs, pipe.rank, **options)
            in_place = [own] if name == "allreduce" else []
            for out in (None, out_for(expected, out_view), *in_place):
                assert_same(run(library, name, own, pipe, out=out, **options), expected)
    rank = np.array(pipe.rank, np.int64)  # With no axis to join along, it gets one.
    assert run(library, "allgather", rank, pipe).tolist() == list(range(pipe.size))
    pipe.synchronize()


@pytest.mark.parametrize("ranks", [2, 3])
def test_types_and_views(job, device, ranks):
    job(ranks).run(check_collectives, device)


@pytest.mark.gpu
def test_pytorch_tensors(job, with_torch):
    job(2).run(check_collectives, "gpu", True)


def replay_collectives():
    pipe = kept_pipe("gpu", reproducible=True)
    with new_stream() as stream:
        for name in COLLECTIVES:
            call = Call(library_on("gpu"), name, (blank((6, 130), np.float32), pipe))
            graph = capture(stream, call.launch)
            for _ in range(3):
                inputs = reference.random_inputs(next_seed(), pipe.size, (6, 130), "float32")
                call.refill((place(inputs[pipe.rank]),), {})
                graph.launch(stream)
                assert_same(call.result(), expected_of(name, inputs, pipe.rank))
        pipe.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 3])
def test_graphs(job, ranks):
    job(ranks).run(replay_collectives)


def interleave_with_ops(width):
    """The last rank is late, so its ops must find room while the others' collectives wait."""
    import cupy

    with open_pipe("gpu") as pipe, new_stream():
        values = cupy.zeros((2, width), np.float32)
        weights = ops.quantize(cupy.full((200, width), 127, np.float32), "q8_0")
        for _ in range(3):
            if pipe.rank == pipe.size - 1:
                time.sleep(0.05)
            values = ops.allreduce(ops.softmax(values), pipe)
            products = ops.allreduce(ops.linear(values, weights), pipe)
        pipe.synchronize()
        return np.unique(products.get()).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1024, 131_072])
def test_ops_between_collectives(job, width):
    assert job(8).run(interleave_with_ops, width) == [[127 * 8 * 8]] * 8


def refuse_on_one_rank(device, name):
    """Rank 1 catches its error and goes on, so its good call would meet the others' earlier one."""
    library, pipe = library_on(device), open_pipe(device)
    x = place(np.ones((6, 2), np.float32))
    message = None
    if pipe.rank == 1:
        bad = Call(library, name, (x, pipe), out=blank((5,), np.float32))
        message = str(catch(ValueError, bad.launch)[0])

    def call_and_wait():
        call = Call(library, name, (x, pipe)).launch()
        pipe.synchronize()
        return call

    error, _ = catch(MismatchError, call_and_wait)
    pipe.close()
    return message, str(error)


@pytest.mark.parametrize(("name", "ranks"), list(zip(COLLECTIVES, (3, 2, 2), strict=True)))
def test_a_call_that_one_rank_refused_is_not_matched_with_its_next(job, device, name, ranks):
    results = job(ranks).run(refuse_on_one_rank, device, name)
    assert results[1][0].startswith(f"{name}(float32[6, 2]")
    assert all("refused" in error for _, error in results)


def refuse_everywhere(device):
    library, x = library_on(device), place(np.ones((3, 2), np.float32))
    with open_pipe(device) as pipe:
        for kind, name, args in (
            (ValueError, "reduce_scatter", (x, pipe)),
            (ValueError, "reduce_scatter", (blank((), np.float32), pipe)),
            (ValueError, "allreduce", (x, pipe, "product")),
            (TypeError, "allreduce", (blank((4,), np.int16), pipe)),
            (TypeError, "allreduce", (x, pipe, "xor")),
            (TypeError, "allreduce", (x, None)),
        ):
            error, _ = catch(kind, Call(library, name, args).launch)
            assert str(error).startswith(f"{name}("), error
        return run(library, "allreduce", x, pipe).tolist()


def test_calls_that_every_rank_refused_do_no_harm(job, device):
    assert job(2).run(refuse_everywhere, device) == [[[2, 2]] * 3] * 2
