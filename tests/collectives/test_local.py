"""LocalPipeline: every rank in this process."""

import functools
import gc
import sys
import threading
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import pinned, reference, wires
from support.commands import run, write_script
from support.job import ENVIRONMENT
from support.paths import NO_NCCL, OURS, every_path, on_devices, require_torch
from support.ranks import Case, download
from support.seeds import next_seed

from allreduce import LocalPipeline, PeerLostError, SetupError, testing
from allreduce.bootstrap.waiting import Worker
from allreduce.comm.communicator import Communicator


@pytest.fixture(scope="module")
def local():
    """`local(device, n)` is a pipeline that serves many tests."""
    pipes = []

    @functools.cache
    def get(device, ranks):
        options = {"transport": "pinned"} if device in pinned.KINDS else {}
        pipe = LocalPipeline(devices_for(device, ranks), timeout=20, **options)
        pipes.append(pipe)
        for comm in Communicator.all_of(pipe) if options else ():
            pinned.force_copy_engines(comm.planner, device == "gpu-engines")
        return pipe

    def get_for(device, ranks, path="auto"):
        pipe = get(device, ranks)
        if path == "nccl" and (problem := Communicator.all_of(pipe)[0].topology.nccl_problem):
            pytest.skip(f"{NO_NCCL}: {problem}")
        return pipe

    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        yield get_for
        for pipe in pipes:
            pipe.close()


def devices_for(device, ranks):
    return ["cpu"] * ranks if device == "cpu" else testing.devices(ranks)


def cases_for(pipe, count, dtype="float32", inputs=None, **options):
    """One `Case` for each rank, on its device."""
    inputs = inputs or reference.random_inputs(next_seed(), pipe.size, count, dtype)
    return [
        Case(types.SimpleNamespace(rank=rank, device=device), inputs, **options)
        for rank, device in enumerate(pipe.devices)
    ]


def arrays_of(cases):
    return [case.array for case in cases]


every_path_and_transport = pytest.mark.parametrize(
    ("device", "path"),
    every_path.args[1]
    + [
        pytest.param(kind, path, marks=pytest.mark.gpu)
        for kind in ("gpu-mapped", "gpu-engines")
        for path in OURS
    ],
)


@every_path_and_transport
@pytest.mark.parametrize(
    ("ranks", "dtype", "op"),
    [(1, "int32", "sum"), (2, "float32", "sum"), (3, "bfloat16", "avg"), (4, "float16", "min")],
)
def test_allreduce(local, device, path, ranks, dtype, op):
    pipe = local(device, ranks, path)
    for count in (0, 5, 4096, 200_001 if device == "cpu" else 3_000_001):
        cases = cases_for(pipe, count, dtype)
        arrays = arrays_of(cases)
        assert pipe.allreduce(arrays, op, path=path) is arrays
        # With no synchronize: the call has joined the current streams.
        assert len({case.check(op, path) for case in cases}) == 1
    pipe.synchronize()


def test_eight_ranks(local, device):
    pipe = local(device, 8)
    for count in (100, 300_000):
        cases = cases_for(pipe, count)
        pipe.allreduce(arrays_of(cases))
        pipe.synchronize()
        assert len({case.check() for case in cases}) == 1


@every_path_and_transport
def test_the_other_collectives(local, device, path):
    pipe, count = local(device, 3, path), 50_001
    parts, wholes = cases_for(pipe, count, "int32"), cases_for(pipe, 3 * count, "int32")
    pipe.reduce_scatter(arrays_of(wholes), arrays_of(parts), path=path)
    pipe.allgather(arrays_of(parts), arrays_of(wholes), path=path)
    broadcast = cases_for(pipe, count)
    pipe.broadcast(arrays_of(broadcast), root=2, path=path)
    lists = [cases_for(pipe, count, dtype) for count, dtype in ((7, "int64"), (900, "int32"))]
    pipe.allreduce_many([arrays_of(each) for each in zip(*lists, strict=True)], path=path)
    pipe.synchronize()
    for case in (*wholes, *lists[0], *lists[1]):
        case.check()
    assert all(case.result().tobytes() == broadcast[0].inputs[2].tobytes() for case in broadcast)


@every_path_and_transport
def test_none_contributes_the_identity(local, device, path):
    pipe = local(device, 3, path)
    calls = [
        ("float32", "sum", -0.0, 1),
        ("float32", "sum", -0.0, 1),  # The identity must not have been overwritten.
        ("bfloat16", "avg", -0.0, 300_001),
        ("float16", "min", np.inf, 100),
        ("int32", "max", -(2**31), 100),
    ]
    for absent, (dtype, op, identity, count) in enumerate(calls):
        inputs = reference.random_inputs(next_seed(), 3, count, dtype)
        inputs[absent % 3 - 1][-1] = inputs[absent % 3 - 2][-1] = -0.0 if count > 1 else 2
        inputs[absent % 3][...] = identity
        cases = cases_for(pipe, count, inputs=inputs)
        arrays = [None if rank == absent % 3 else case.array for rank, case in enumerate(cases)]
        pipe.allreduce(arrays, op, path=path)
        pipe.synchronize()
        for case in (*cases[: absent % 3], *cases[absent % 3 + 1 :]):
            case.check(op, path)


def test_wires_and_empty_arrays(local, device):
    pipe = local(device, 2)
    cases = cases_for(pipe, 10_000)
    pipe.allreduce(arrays_of(cases), wire="q8_0")
    for case in cases:
        assert reference.same_bits(case.result(), wires.reduce("q8_0", case.inputs)).all()
    arrays = pipe.empty(2_000_001, "int32", like=cases[0].array)
    for rank, array in enumerate(arrays):
        array[...] = rank + 1
    pipe.allreduce(arrays)
    assert [np.unique(download(array)).tolist() for array in arrays] == [[3], [3]]
    assert pipe.explain(arrays) == pipe.explain(arrays[1])


def test_pytorch_tensors(local, device):
    require_torch(device)
    pipe = local(device, 2)
    cases = cases_for(pipe, 1000, "bfloat16", library="torch")
    pipe.allreduce(arrays_of(cases))
    assert len({case.check() for case in cases}) == 1


def test_bad_arguments_change_nothing(local, device):
    pipe = local(device, 2)
    cases, integers = cases_for(pipe, 8), cases_for(pipe, 8, "int32")
    x, y = arrays_of(cases)
    bad_calls = [
        (TypeError, "must be a list", x),
        (ValueError, "each of 2 ranks, not 1", [x]),
        (ValueError, "all are None", [None, None]),
        (TypeError, "rank 1: expected a NumPy", [x, [1.0] * 8]),
        (ValueError, r"rank 1: float32\[7\]", [x, y[:7]]),
        (ValueError, r"rank 1: int32\[8\]", [x, integers[1].array]),
    ]
    if pipe.devices[0] == pipe.devices[1]:
        bad_calls.append((ValueError, "ranks 0-1 share memory", [x, x]))
        bad_calls.append((ValueError, "share memory", [x[:6].reshape(3, 2)[:, 0], x[2:5]]))
        with pytest.raises(ValueError, match="share memory"):
            pipe.broadcast([x[:7], x[1:]])
    for kind, cause, arrays in bad_calls:
        with pytest.raises(kind, match=cause):
            pipe.allreduce(arrays)
    with pytest.raises(TypeError, match="rank 0: expected a NumPy"):
        pipe.broadcast([None, y])
    with pytest.raises(ValueError, match="differ in length"):
        pipe.allreduce_many([[x], []])
    for case in cases:
        case.assert_untouched()
    pipe.allreduce([x, y])
    cases[0].check()


@pytest.mark.parametrize(
    ("devices", "kind", "cause"),
    [
        ([], ValueError, "at least one"),
        ("cpu", TypeError, "must be a list"),
        (2, TypeError, "must be a list"),
        (["cpu", None], TypeError, "not None"),
        (["cpu", "gpu"], ValueError, "not 'gpu'"),
        (["cpu", 99], SetupError, "99"),
    ],
)
def test_bad_devices(devices, kind, cause):
    threads = threading.active_count()
    with pytest.raises(kind, match=cause):
        LocalPipeline(devices)
    assert threading.active_count() == threads


def test_more_ranks_than_our_kernels_take():
    with LocalPipeline(["cpu"] * 17) as pipe:
        arrays = pipe.allreduce([np.full(3, rank) for rank in range(17)])
    assert {array[2] for array in arrays} == {136}


@pytest.mark.smoke
def test_closing_leaves_nothing_behind(device):
    def resources():
        mappings = Path("/proc/self/maps").read_text().count("memfd:allreduce")
        return mappings, len(list(Path("/proc/self/fd").iterdir())), threading.active_count()

    def cycle():
        with LocalPipeline(devices_for(device, 2)) as pipe:
            pipe.allreduce([None, cases_for(pipe, 8)[1].array])
        with pytest.raises(ValueError, match="closed"):
            pipe.allreduce([None, None])
        pipe.close()

    cycle()
    gc.collect()
    before = resources()
    for _ in range(5):
        cycle()
    assert resources() == before


def test_it_needs_no_mpi_and_ctrl_c_ends_a_call(tmp_path):
    script = """
        import os, signal, sys, threading
        sys.modules["mpi4py"] = None
        import numpy as np, allreduce

        pipe = allreduce.LocalPipeline(["cpu"] * 2)
        arrays = [np.zeros(1 << 20), np.zeros(1 << 20)]
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            pipe.allreduce(arrays, path="mpi")
    """
    outcome = run([sys.executable, write_script(tmp_path, script)], tmp_path)
    assert outcome.returncode != 0
    assert "KeyboardInterrupt" in outcome.stderr.splitlines()  # A rank may log its fault later.


def test_an_interrupt_between_two_ranks_fails_the_pipeline():
    submit, arrays = Worker.submit, [np.ones(4), np.ones(4)]
    effects = iter([False, True])

    def interrupt_the_second(worker, function):
        if next(effects, False):
            raise KeyboardInterrupt
        return submit(worker, function)

    with LocalPipeline(["cpu"] * 2) as pipe:
        with (
            mock.patch.object(Worker, "submit", interrupt_the_second),
            pytest.raises(KeyboardInterrupt),
        ):
            pipe.allreduce(arrays, path="mpi")  # Native code starts the ranks of the other paths.
        with pytest.raises(PeerLostError, match="KeyboardInterrupt"):
            pipe.allreduce(arrays)


def test_a_forked_child_is_rejected(tmp_path):
    script = """
        import os, allreduce

        with allreduce.LocalPipeline(["cpu"] * 2) as pipe:
            if os.fork():
                print(os.waitstatus_to_exitcode(os.wait()[1]))
            pipe.synchronize()
    """
    outcome = run([sys.executable, write_script(tmp_path, script)], tmp_path)
    assert (outcome.returncode, outcome.stdout) == (0, "1\n"), outcome.stderr
    assert "RuntimeError: a forked child cannot use a LocalPipeline" in outcome.stderr


def test_a_fault_that_was_never_raised_fails_the_process(tmp_path):
    script = """
        import allreduce
        from allreduce.comm.communicator import Communicator

        Communicator.all_of(allreduce.LocalPipeline(["cpu"] * 2))[1].monitor.fail_because("broke")
    """
    outcome = run([sys.executable, write_script(tmp_path, script)], tmp_path)
    assert (outcome.returncode, "rank 1 broke" in outcome.stderr) == (1, True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("device", "path"),
    [param.values for param in on_devices("auto", "ring", "nccl").args[1][2:]]
    + [("gpu-mapped", "auto"), ("gpu-engines", "twoshot")],
)
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_graph_forks_and_joins(local, device, path, ranks):
    import cupy

    pipe = local(device, ranks, path)
    calls = [arrays_of(cases_for(pipe, count, "int32")) for count in (9, 1 << 20)]
    calls[0][0] = None
    present = [array for arrays in calls for array in arrays if array is not None]
    stream, idle_stream = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    stream.begin_capture()
    try:
        with pytest.raises(ValueError, match="only some ranks' streams"):
            pipe.allreduce(calls[1], stream=[stream] + [idle_stream] * (ranks - 1))
        for arrays in calls * 2:
            pipe.allreduce(arrays, path=path, stream=stream)
    finally:
        graph = stream.end_capture()
    for replay in range(1, 20):
        for array in present:
            with array.device:
                array.fill(replay)
                array.device.synchronize()
        graph.launch(stream)
        pipe.synchronize()
        sums = {int(value) for array in present for value in np.unique(download(array))}
        assert sums == {replay * (ranks - 1) ** 2, replay * ranks**2}
