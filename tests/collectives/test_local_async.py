"""LocalPipeline.allreduce_async."""

import gc
import threading
import weakref

import numpy as np
import pytest
from support import reference
from support.paths import every_path, on_devices, skip_without_nccl
from support.ranks import assign, capture, catch, download, new_stream
from support.warm import both_kinds, open_local, random_cases, run_on_kind, uploaded

from allreduce import LocalPipeline, PeerLostError
from allreduce.comm.communicator import Communicator


def start_and_wait(device, path):
    with open_local(device, 3) as pipe:
        for count in (0, 5, 200_001) * 2:
            cases, arrays = random_cases(pipe, count)
            handle = pipe.allreduce_async(arrays, "avg", path=path)
            assert handle.wait() is handle.wait() is arrays
            assert len({case.check("avg", path) for case in cases}) == 1
            pipe.synchronize()
            assert handle.done()


@every_path
def test_the_results(job, device, path):
    skip_without_nccl(job(2), path)
    job(1).run(start_and_wait, device, path)


def leave_out_ranks(device, path):
    with open_local(device, 3) as pipe:
        for absent in [{0}, {1}, {2}, {0, 2}] * 2:
            for op in ("sum", "min"):
                cases, arrays = random_cases(pipe, dtype="int32")
                present = [case for rank, case in enumerate(cases) if rank not in absent]
                given = [None if rank in absent else x for rank, x in enumerate(arrays)]
                assert pipe.allreduce_async(given, op, path=path).wait() is given
                inputs = [case.inputs[case.pipe.rank] for case in present]
                for case in present:
                    reference.assert_reduced(case.result(), inputs, op)
        error, _ = catch(ValueError, pipe.allreduce_async, [None] * 3)
        assert "all are None" in str(error)


@on_devices("auto", "mpi")
def test_none_contributes_the_identity(job, device, path):
    job(1).run(leave_out_ranks, device, path)


def mix_with_blocking_calls(pipe):
    """Every call reads what the one before it wrote, and a sum and a broadcast do not commute."""
    generator = np.random.default_rng(0)
    cases, arrays = random_cases(pipe, 50_000, "int64")
    expected = list(cases[0].inputs)
    for step in generator.choice(
        ["async", "blocking", "mpi", "broadcast"], 40, p=[0.5, 0.2, 0.1, 0.2]
    ):
        if step == "async":
            handle = pipe.allreduce_async(arrays)
        elif step == "broadcast":
            pipe.broadcast(arrays, 1)
        else:
            pipe.allreduce(arrays, path="mpi" if step == "mpi" else None)
        expected = [expected[1] if step == "broadcast" else sum(expected)] * 2
    pipe.synchronize()
    assert handle.done()
    assert all(np.array_equal(case.result(), expected[0]) for case in cases)


def test_calls_keep_their_order(job, device):
    run_on_kind(job, mix_with_blocking_calls, "local", device)


def give_bad_arguments(pipe):
    cases, arrays = random_cases(pipe)
    for kind, bad in [
        (ValueError, arrays[:1]),
        (ValueError, [arrays[0], arrays[1][1:]]),
        (ValueError, [arrays[0]] * 2),
        (TypeError, [arrays[0], "text"]),
        (TypeError, arrays[0]),
    ]:
        error, _ = catch(kind, pipe.allreduce_async, bad)
        assert str(error) == str(catch(kind, pipe.allreduce, bad)[0])
    returned = pipe.allreduce_async(iter(arrays)).wait()
    assert list(map(id, returned)) == list(map(id, arrays))
    for case in cases:
        case.check()


def test_bad_arguments_change_nothing(job, device):
    run_on_kind(job, give_bad_arguments, "local", device)


def hold_back(pipe):
    """Keep the last rank's CPU calls from starting, until the returned event is set."""
    gate = threading.Event()
    Communicator.all_of(pipe)[-1].executor.worker().submit(gate.wait)
    return gate


def start_while_a_rank_is_busy(pipe):
    pipe.allreduce_async(random_cases(pipe)[1]).wait()
    gate = hold_back(pipe)
    cases, arrays = random_cases(pipe)
    dropped = random_cases(pipe)[1]
    alive = weakref.ref(dropped[1])
    handle = pipe.allreduce_async(arrays)
    pipe.allreduce_async(dropped)
    dropped.clear()
    assert not handle.done()
    assert alive() is not None
    gate.set()
    pipe.close()
    assert handle.done()
    assert alive() is None
    for case in cases:
        case.check()


def test_starting_waits_for_nothing_and_close_finishes_the_calls(job):
    run_on_kind(job, start_while_a_rank_is_busy, "local", "cpu")


def fail_meanwhile(pipe, finder):
    arrays = uploaded(pipe, np.ones(100))
    pipe.allreduce_async(arrays).wait()
    # A GPU call would wait for the worker, as for any earlier call.
    gate = hold_back(pipe) if pipe.devices[0] == "cpu" else threading.Event()
    handle = pipe.allreduce_async(arrays)
    Communicator.all_of(pipe)[1].monitor.fail_because("broke")
    gate.set()
    finders = {
        "wait": handle.wait,
        "done": handle.done,
        "call": lambda: pipe.allreduce_async(arrays),
        "close": pipe.close,
    }
    error, _ = catch(PeerLostError, finders[finder])
    assert "rank 1 broke" in str(error)
    pipe.close()  # A fault is raised only once.


@pytest.mark.parametrize("finder", ["wait", "done", "call", "close"])
def test_a_fault_is_raised_by_the_handle_or_else_by_the_next_call(job, device, finder):
    run_on_kind(job, fail_meanwhile, "local", device, finder)


def replay_a_graph(path):
    import cupy

    # On one GPU, since `wait` holds up the current stream of each, and only one is captured.
    with cupy.cuda.Device(0), LocalPipeline([0, 0], timeout=60) as pipe:
        arrays = uploaded(pipe, np.zeros(1000, np.int32))
        pipe.allreduce_async(arrays, path=path).wait()
        stream = new_stream()

        def work():
            catch(ValueError, pipe.allreduce_async, arrays, path="mpi")
            pipe.allreduce_async(arrays, path=path)
            pipe.allreduce(arrays, path=path)
            pipe.allreduce_async(arrays, path=path).wait()
            arrays[1] += 1

        graph = capture(stream, work)
        for replay in range(1, 5):
            with stream:
                for array in arrays:
                    assign(array, np.full(1000, replay, np.int32))
            graph.launch(stream)
            stream.synchronize()
            assert [set(download(x)) for x in arrays] == [{8 * replay}, {8 * replay + 1}]


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["auto", "ring"])
def test_a_graph_captures_it(job, path):
    job(1).run(replay_a_graph, path)


def store_the_handle_on_its_array(pipe):
    class Gradient(np.ndarray):
        """It takes attributes, as a tensor does."""

    for _ in ("cold", "warm"):
        operand = uploaded(pipe, np.ones(4), "numpy", lambda array: array.view(Gradient))
        array = operand[0] if isinstance(operand, list) else operand
        array.handle = pipe.allreduce_async(operand)
        pipe.synchronize()
        alive = weakref.ref(array)
        del operand, array
        gc.collect()
        assert alive() is None


@both_kinds
def test_a_handle_that_its_array_refers_to_is_collected(job, kind):
    run_on_kind(job, store_the_handle_on_its_array, kind, "cpu")
