"""`feedback=`: what a lossy wire drops is kept, whole and finite, for the next call."""

import functools
import hashlib
import os
from unittest import mock

import numpy as np
import pytest
from support import reference, wires
from support.collective_checks import reduce_on_wire
from support.groups import PATH, grouped_pipe, job_for, layouts, open_grouped
from support.paths import every_path_and_transport, run_on_path, skip_without_nccl
from support.ranks import (
    Case,
    capture,
    catch,
    download,
    kept_pipe,
    new_stream,
    open_pipe,
    reduce_now,
    upload,
    workspace_of,
    world,
)
from support.seeds import next_seed
from support.warm import (
    both_kinds,
    cases_of,
    is_local,
    is_warm,
    open_local,
    run_on_kind,
    uploaded,
)

from allreduce import MismatchError
from allreduce.comm.communicator import Communicator
from allreduce.wires import LOSSY_WIRES, WIRES

# The most that the feedback's norm may be of the sum's. A ring of 3 needs it.
SHARES = {"bf16": 0.005, "q8_0": 0.015, "q4": 0.25}
GPU_KINDS = [
    pytest.param(kind, marks=pytest.mark.gpu) for kind in ("gpu", "gpu-push", "gpu-mapped")
]


def normal(pipe, shape, dtype="float32", scale=1.0):
    values = np.random.default_rng(next_seed()).standard_normal((pipe.size, *shape), np.float32)
    return list((values * np.float32(scale)).astype(reference.numpy_dtype(dtype)))


def backwards(pipe, rank, count):
    """The options of a `Case` that has a stride on one rank alone."""
    return {"view": lambda flat: flat[::-2], "length": 2 * count} if pipe.rank == rank else {}


def total(arrays):
    return np.sum(arrays, axis=0, dtype=np.float64)


def assert_nothing_is_lost(result, inputs, old, new, op="sum"):
    factor, due = len(inputs) if op == "avg" else 1, total(inputs) + total(old)
    rounding = 2.0**-8 if result.itemsize == 2 else 0
    delivered = factor * result.astype(np.float64)
    assert (abs(delivered + total(new) - due) <= rounding * abs(delivered) + 2e-5).all()


def keep_what_is_dropped(pipe, path, wire):
    large = 300_001 if pipe.device == "cpu" else 2_500_003
    narrow = "float32" if wire == "bf16" else "bfloat16"
    results = []
    for count, dtype, op, has_out in [
        (0, "float32", "sum", False),
        (33, "float32", "avg", True),
        (1000, narrow, "sum", False),
        (5001, "float32", "avg", False),
        (large, "float32", "sum", True),
    ]:
        inputs, old = normal(pipe, [count], dtype), normal(pipe, [count], scale=0.1)
        x = Case(pipe, inputs, **backwards(pipe, 0, count))
        feedback = Case(pipe, old, **backwards(pipe, 1, count))
        out = Case(pipe, inputs) if has_out else None
        keywords = {"wire": wire, "path": path, "out": out and out.array}
        reduce_now(pipe, x.array, op, feedback=feedback.array, **keywords)
        result, new = (out or x).result(), world().allgather(feedback.result())
        assert_nothing_is_lost(result, inputs, old, new, op)
        assert np.linalg.norm(new) <= SHARES[wire] * np.linalg.norm(total(inputs))
        if has_out:
            x.assert_untouched()
        is_in_rank_order = path not in ("ring", PATH) or Communicator.of(pipe).options.reproducible
        if is_in_rank_order and dtype == "float32":
            zeros, x = upload(pipe, np.zeros(count, np.float32)), Case(pipe, inputs)
            reduce_now(pipe, x.array, op, feedback=zeros, wire=wire, path=path)
            assert np.array_equal(x.result(), wires.reduce(wire, inputs, op))
        results.append(result.tobytes())
    return results


@every_path_and_transport
@pytest.mark.parametrize("wire", LOSSY_WIRES)
def test_the_result_and_the_feedback_add_up_to_the_sum(job, device, path, wire):
    run_on_path(job(3), keep_what_is_dropped, device, path, wire)


def take_several_rounds(device, wire):
    with mock.patch.dict(os.environ, ALLREDUCE_MAX_BLOCKS="1"), open_pipe(device) as pipe:
        geometry, block = workspace_of(pipe).geometry, WIRES[wire].block
        slices = geometry.channels * pipe.size
        count = int(2.3 * slices * geometry.twoshot_slice_bytes / block.nbytes * block.elements)
        inputs, old = normal(pipe, [count]), normal(pipe, [count], scale=0.1)
        reduce_on_wire(Case(pipe, inputs), wire, "sum", "twoshot")
        x, feedback = Case(pipe, inputs, **backwards(pipe, 0, count)), Case(pipe, old)
        reduce_now(pipe, x.array, wire=wire, path="twoshot", feedback=feedback.array)
        assert_nothing_is_lost(x.result(), inputs, old, world().allgather(feedback.result()))


@pytest.mark.parametrize("device", ["cpu", "cpu-mapped", *GPU_KINDS])
@pytest.mark.parametrize("wire", ["q8_0", "q4"])
def test_blocks_are_right_where_one_round_overlaps_the_next(job, device, wire):
    job(3).run(take_several_rounds, device, wire)


def overflow_once(pipe, path, wire):
    inputs = normal(pipe, [2000])
    inputs[0][[3, 700, 1999]], inputs[1][[700, 1200]] = (np.inf, np.inf, np.nan), -np.inf
    for each in inputs:
        each[1500:1600] = 3e38
    feedback = upload(pipe, np.zeros(2000, np.float32))
    x = upload(pipe, inputs[pipe.rank])
    reduce_now(pipe, x, wire=wire, path=path, feedback=feedback)
    np.testing.assert_equal(download(x)[[3, 700, 1200, 1999]], [np.inf, np.nan, -np.inf, np.nan])
    assert np.isfinite(download(feedback)).all()
    x = upload(pipe, np.ones(2000, np.float32))
    reduce_now(pipe, x, wire=wire, path=path, feedback=feedback)
    assert np.isfinite(download(x)).all()


@every_path_and_transport
@pytest.mark.parametrize("wire", LOSSY_WIRES)
def test_inf_and_nan_reach_the_result_but_not_the_next_call(job, device, path, wire):
    run_on_path(job(3), overflow_once, device, path, wire)


def in_groups(device, layout, wire, reproducible):
    pipe = grouped_pipe(device, layout, reproducible)
    overflow_once(pipe, PATH, wire)
    return hashlib.sha256(b"".join(keep_what_is_dropped(pipe, PATH, wire))).hexdigest()


@layouts("cpu abab", "cpu abacb", "gpu abab", "gpu aba")
@pytest.mark.parametrize(("wire", "reproducible"), [("q4", False), ("q4", True), ("bf16", False)])
def test_both_hold_between_groups(job, device, layout, wire, reproducible):
    digests = job_for(job, device, layout).run(in_groups, device, layout, wire, reproducible)
    assert len(set(digests)) == 1


def disagree(device, path, on_feedback, layout=None):
    with open_grouped(device, layout) if layout else open_pipe(device) as pipe:
        reduce_now(pipe, upload(pipe, np.ones(1)), path=path)  # Hosts compare the first call.
        count = 40_000 + (0 if on_feedback else 32 * pipe.rank)
        x, feedback = (Case(pipe, normal(pipe, [count])) for _ in range(2))
        given = None if on_feedback and pipe.rank else feedback.array
        error, _ = catch(
            MismatchError, reduce_now, pipe, x.array, wire="q4", path=path, feedback=given
        )
        x.assert_untouched()
        feedback.assert_untouched()
        assert "as q4 with feedback" in str(error)


@every_path_and_transport
def test_a_mismatch_leaves_the_feedback_untouched(job, device, path):
    skip_without_nccl(job(2), path)
    job(2).run(disagree, device, path, False)


def test_ranks_must_agree_on_having_feedback(job, device):
    job(2).run(disagree, device, "auto", True)


@layouts("cpu ab", "gpu ab")
@pytest.mark.parametrize("on_feedback", [False, True])
def test_a_mismatch_between_groups_leaves_it_untouched_too(job, device, layout, on_feedback):
    job_for(job, device, layout).run(disagree, device, PATH, on_feedback, layout)


def repeat_a_call(pipe, method):
    """The mean of the results nears the sum as 1 / calls. Without feedback it would stay."""
    inputs, calls, results = normal(pipe, [12, 25]), 20, []
    transposed = {"view": lambda flat: flat.reshape(25, 12).T}
    kept, feedback = cases_of(pipe, [np.zeros((12, 25), np.float32)] * pipe.size, **transposed)

    def call(x):
        made = getattr(pipe, method)(x, wire="q4", feedback=feedback)
        made = made.wait() if method.endswith("async") else made
        assert made[0] is x[0] if is_local(pipe) else made is x

    for index in range(calls):
        cases, x = cases_of(pipe, inputs)
        assert is_warm(functools.partial(call, x)) == (index > 0)
        pipe.synchronize()
        results.append(cases[0].result())
    assert wires.relative_error(np.mean(results, axis=0), inputs) < 0.2 / calls
    assert all(each.result().any() for each in kept)


@both_kinds
@pytest.mark.parametrize("method", ["allreduce", "allreduce_async"])
def test_warm_calls_deliver_what_earlier_ones_dropped(job, kind, device, method):
    run_on_kind(job, repeat_a_call, kind, device, method)


def pass_bad_feedback(pipe):
    def ones(shape=(8, 8), dtype="float32", **options):
        return uploaded(pipe, np.ones(shape, reference.numpy_dtype(dtype)), **options)

    (cases, x), (kept, feedback) = (cases_of(pipe, normal(pipe, [8, 8])) for _ in range(2))
    pipe.allreduce(ones(), wire="q4", feedback=ones())  # A warm call must refuse them too.
    pipe.allreduce(ones(), wire="q4", feedback=ones(), out=ones())
    bad_calls = [
        (ValueError, {"feedback": ones((64,))}, "must have the shape [8, 8] of x, not [64]"),
        (TypeError, {"feedback": ones(dtype="float16")}, "must be float32, not float16"),
        (ValueError, {"wire": None}, "feedback needs a lossy wire"),
        (ValueError, {"x": ones(dtype="bfloat16"), "wire": "bf16"}, "carries bfloat16 exactly"),
        (ValueError, {"feedback": x}, "x and feedback share memory"),
        (ValueError, {"feedback": x, "out": ones()}, "x and feedback share memory"),
        (ValueError, {"out": feedback}, "out and feedback share memory"),
        (TypeError, {"x": [1.0] * pipe.size if is_local(pipe) else 1.0}, "takes no `feedback`"),
    ]
    if is_local(pipe):
        bad_calls += [
            (TypeError, {"feedback": [feedback[0], None]}, "feedback must hold an array for every"),
            (TypeError, {"x": [x[0], None]}, "x must hold an array for every"),
            (ValueError, {"feedback": [feedback[0]] * 2}, "share memory"),
        ]
    if not isinstance(cases[0].array, np.ndarray):
        bad_calls += [(ValueError, {"feedback": ones(library="numpy")}, "on one device")]
    for kind, changes, cause in bad_calls:
        keywords = {"x": x, "wire": "q4", "feedback": feedback} | changes
        assert cause in str(catch(kind, pipe.allreduce, keywords.pop("x"), **keywords)[0])
    for case in cases + kept:
        case.assert_untouched()
    pipe.allreduce(x, wire="q4", feedback=feedback)
    pipe.synchronize()


@both_kinds
def test_bad_feedback_is_refused_with_nothing_changed(job, kind, device):
    run_on_kind(job, pass_bad_feedback, kind, device)


def test_a_world_of_one_drops_nothing(device):
    with open_local(device, ranks=1) as pipe:
        inputs = normal(pipe, [100])
        (x, _), (out, _), (kept, _) = (
            cases_of(pipe, each) for each in (inputs, normal(pipe, [100]), inputs)
        )
        for outs in (None, [out[0].array]):
            pipe.allreduce([x[0].array], out=outs, wire="q4", feedback=[kept[0].array])
        pipe.synchronize()
        assert np.array_equal(out[0].result(), inputs[0])
        x[0].assert_untouched()
        kept[0].assert_untouched()


def replay_with_feedback(path):
    pipe, replays = kept_pipe("gpu"), 10
    inputs = normal(pipe, [100_001])
    x = upload(pipe, inputs[pipe.rank])
    out, feedback = (upload(pipe, np.zeros(x.shape, np.float32)) for _ in range(2))
    call = functools.partial(pipe.allreduce, x, out=out, wire="q4", feedback=feedback, path=path)
    call()
    pipe.synchronize()
    results, stream = [download(out)], new_stream()
    graph = capture(stream, call)
    for _ in range(replays - 1):
        graph.launch(stream)
        stream.synchronize()
        results.append(download(out))
    assert wires.relative_error(np.mean(results, axis=0), inputs) < 0.2 / replays


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["oneshot", "twoshot", "nccl"])
def test_a_graph_carries_feedback_from_replay_to_replay(job, path):
    skip_without_nccl(job(2), path)
    job(2).run(replay_with_feedback, path)
