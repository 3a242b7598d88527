"""A call like one before runs no Python, and is never taken for one that differs from it."""

import functools
import gc
import itertools
import threading

import numpy as np
import pytest
from support import reference
from support.frames import frames_of
from support.paths import on_devices, require_torch, skip_without_nccl
from support.ranks import download, new_stream, upload
from support.seeds import next_seed
from support.warm import (
    COUNT,
    as_operand,
    both_kinds,
    cases_of,
    every_call,
    is_local,
    is_on_gpu,
    is_warm,
    open_local,
    own_ranks,
    random_cases,
    run_on_kind,
    uploaded,
    warm_up,
)

from allreduce.collectives import COLLECTIVES
from allreduce.comm.communicator import Communicator


@pytest.fixture(params=["default", "torch"])
def library(request, device):
    if request.param == "torch":
        require_torch(device)
    return request.param


PIPELINES = "Pipeline.", "LocalPipeline."


def assert_runs_no_python(pipe, library, keywords):
    gc.collect()  # Else another object's finalizer could run within a call.
    for name, call in every_call(pipe, library, **keywords).items():
        assert not is_warm(call)
        warm_up(call)
        if COLLECTIVES[name].is_exchange and keywords.get("path") == "nccl" and not is_local(pipe):
            continue  # The hosts compare its counts.
        if name != "allreduce_rmsnorm" or is_on_gpu(pipe):  # The CPU's norm is NumPy's.
            own_frames = [each for each in frames_of(call) if not each.startswith(PIPELINES)]
            assert (own_frames if name == "allreduce_many" else frames_of(call)) == []

    x = uploaded(pipe, np.zeros(COUNT, np.float32), library)
    pipe.allreduce_async(x, **keywords).wait()
    handles = []
    start = functools.partial(pipe.allreduce_async, x, **keywords)
    assert frames_of(lambda: handles.append(start()))[1:] == []
    assert frames_of(handles[0].done) == frames_of(handles[0].wait) == []
    pipe.synchronize()


@pytest.mark.smoke
@both_kinds
def test_a_warm_call_runs_no_python(job, kind, device, library):
    run_on_kind(job, assert_runs_no_python, kind, device, library, {})


@both_kinds
@on_devices("twoshot", "ring", "nccl")
def test_nor_is_there_more_on_another_path(job, kind, device, path):
    skip_without_nccl(job(2), path)
    run_on_kind(job, assert_runs_no_python, kind, device, "default", {"path": path})


def change_counts(pipe, library):
    """Rank r sends step * (r + 1) rows to each rank."""
    from mpi4py import MPI

    def rows(count_of):
        made = (upload(each, np.ones((count_of(each.rank), 3), "f4"), library) for each in ranks)
        return as_operand(pipe, made)

    ranks, shares = own_ranks(pipe), np.arange(1, pipe.size + 1)
    for turn, step in enumerate([4, 8, 0, 400, 12]):
        counts = shares * step
        x, whole = rows(counts.__getitem__), rows(lambda _: counts.sum())  # noqa: B023
        copies = rows((pipe.size * counts).__getitem__)
        sent = as_operand(pipe, ([int(counts[each.rank])] * pipe.size for each in ranks))
        calls = [
            functools.partial(pipe.alltoall, copies, whole, send_counts=sent, recv_counts=counts),
            functools.partial(pipe.gather, x, whole, counts=tuple(counts.tolist()), root=1),
            functools.partial(pipe.reduce_scatter, whole, x, MPI.MAX, counts=counts),
            functools.partial(pipe.alltoall, copies, whole, recv_counts=counts),
        ]
        is_known = [turn > 0] * 3 + [True]  # The last has the plan of the first.
        assert [frames_of(call) == [] for call in calls] == is_known, step
    pipe.synchronize()


@both_kinds
def test_nor_when_counts_and_lengths_change(job, kind, device, library):
    run_on_kind(job, change_counts, kind, device, library)


def pass_streams(pipe, library, form):
    import cupy

    streams, given = [], []
    for each in own_ranks(pipe):
        with cupy.cuda.Device(each.device):
            streams.append(stream := new_stream())
        if library == "torch":
            import torch

            stream = torch.cuda.Stream(each.device)
        given.append(streams[-1].ptr if form == "handles" else stream)
    chosen = given[0] if form == "one for all" else as_operand(pipe, given)
    assert_runs_no_python(pipe, library, {"stream": chosen})


@pytest.mark.gpu
@both_kinds
@pytest.mark.parametrize("device", ["gpu"])
@pytest.mark.parametrize("form", ["objects", "handles", "one for all"])
def test_nor_with_a_stream(job, kind, device, library, form):
    run_on_kind(job, pass_streams, kind, device, library, form)


def watch_other_threads():
    seen = []

    def note(frame, event, argument):
        # A watchdog wakes by its own clock, whatever is called.
        if event == "call" and threading.current_thread().name != "allreduce-watchdog":
            seen.append(frame.f_code.co_name)

    threading.setprofile(note)
    try:
        with open_local("cpu", 3) as pipe:
            calls = every_call(pipe)
            del calls["allreduce_rmsnorm"]
            x = uploaded(pipe, np.zeros(COUNT))
            calls["async"] = lambda: pipe.allreduce_async(x).wait()
            calls["absent"] = lambda: pipe.allreduce([None, *x[1:]])
            for call in calls.values():
                warm_up(call)
            seen.clear()
            for call in [*calls.values()] * 100:
                call()
            assert seen == []
            pipe.allreduce(x, path="mpi")
            assert seen, "the mpi path is Python, and this test must be able to see that"
    finally:
        threading.setprofile(None)


def test_a_local_pipeline_on_the_cpu_runs_no_python_on_other_threads(job):
    job(1).run(watch_other_threads)


# Views of one shape, in a flat array of four times as many elements.
SIDE = 16
VIEWS = [
    *(lambda flat, at=at: flat[at : at + COUNT].reshape(SIDE, SIDE) for at in (0, 1, 4, 8, 16)),
    lambda flat: flat[:COUNT].reshape(SIDE, SIDE).T,
    lambda flat: flat[: 2 * COUNT : 2].reshape(SIDE, SIDE),
    lambda flat: flat.reshape(SIDE, -1)[:, :SIDE],
]


def vary_the_array_and_the_op(pipe, library):
    dtypes = ["float32", "int32", "float16", "bfloat16"]
    variants = [*itertools.product(dtypes, ["sum", "max"], VIEWS)]
    warm_calls = 0
    for index in np.random.default_rng(0).permutation(3 * len(variants)):
        dtype, op, view = variants[index % len(variants)]
        cases, x = random_cases(
            pipe, (SIDE, SIDE), dtype, library=library, view=view, length=4 * COUNT
        )
        warm_calls += is_warm(functools.partial(pipe.allreduce, x, op))
        for case in cases:
            case.check(op)
    assert warm_calls > len(variants)


@both_kinds
def test_calls_that_differ_only_in_dtype_strides_alignment_or_op(job, kind, device, library):
    run_on_kind(job, vary_the_array_and_the_op, kind, device, library)


def vary_the_members_of_a_list(pipe):
    generator = np.random.default_rng(0)
    for _ in range(60):
        views = generator.choice([VIEWS[0], VIEWS[1], VIEWS[5]], generator.choice([1, 2, 4]))
        members = [random_cases(pipe, (SIDE, SIDE), view=v, length=4 * COUNT)[0] for v in views]
        by_rank = zip(*members, strict=True)
        pipe.allreduce_many(as_operand(pipe, ([c.array for c in each] for each in by_rank)))
        for case in itertools.chain(*members):
            case.check()


@both_kinds
def test_lists_that_differ_only_in_their_members_layouts(job, kind, device):
    run_on_kind(job, vary_the_members_of_a_list, kind, device)


def vary_the_root_and_eps(pipe):
    for root in (0, 1, 0, 1):
        inputs = reference.random_inputs(next_seed(), pipe.size, COUNT, "int32")
        cases, x = cases_of(pipe, inputs)
        pipe.broadcast(x, root)
        assert all(np.array_equal(case.result(), inputs[root]) for case in cases)
    for eps, weight in [(0, 2), (7.0, 2), (7, None), (27.0, 2), (0.0, None)] * 2:
        x, residual = (uploaded(pipe, np.ones(COUNT, np.float32)) for _ in range(2))
        absent = as_operand(pipe, [None] * pipe.size)
        weights = uploaded(pipe, np.full(COUNT, weight, np.float32)) if weight else absent
        pipe.allreduce_rmsnorm(x, residual, weights, eps)
        for each in x if is_local(pipe) else [x]:
            assert download(each) == pytest.approx(3 / (9 + eps) ** 0.5 * (weight or 1), rel=1e-5)


@both_kinds
def test_calls_that_differ_only_in_root_or_eps(job, kind, device):
    run_on_kind(job, vary_the_root_and_eps, kind, device)


def drop_the_plans(pipe):
    call = every_call(pipe)["allreduce"]
    warm_up(call)
    for comm in Communicator.all_of(pipe):
        comm.planner.retune(comm.planner.tuning)
    assert not is_warm(call)
    assert is_warm(call)


@both_kinds
def test_a_plan_that_the_planner_has_dropped_is_not_run_again(job, kind, device):
    run_on_kind(job, drop_the_plans, kind, device)


def use_tensors_of_an_old_pytorch(pipe):
    import torch

    class OldTensor(torch.Tensor):
        __dlpack_c_exchange_api__ = None

        def element_size(self):  # Only the reader without DLPack asks for this.
            return super().element_size()

    for dtype, view in itertools.product(["float32", "int32"], VIEWS):
        cases, _ = random_cases(
            pipe, (SIDE, SIDE), dtype, library="torch", view=view, length=4 * COUNT
        )
        x = as_operand(pipe, (case.array.as_subclass(OldTensor) for case in cases))
        call = functools.partial(pipe.allreduce, x, "max")  # Which can be repeated.
        warm_up(call)
        assert OldTensor.element_size.__qualname__ in frames_of(call)
        for case in cases:
            case.check("max")
    for bad in (torch._neg_view, lambda tensor: tensor.to("meta")):
        x = as_operand(pipe, (bad(case.array).as_subclass(OldTensor) for case in cases))
        with pytest.raises(ValueError, match=r"negated|no memory"):
            pipe.allreduce(x)


@both_kinds
def test_a_pytorch_without_dlpacks_exchange_interface(job, kind, device):
    require_torch(device)
    run_on_kind(job, use_tensors_of_an_old_pytorch, kind, device)
