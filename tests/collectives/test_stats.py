"""`stats`, and the ranges that a profiler sees."""

import os
import sys
import threading
import time
import types
from importlib.machinery import ModuleSpec
from unittest import mock

import numpy as np
import pytest
from support.faults import LATE_SECONDS, on_nodes
from support.paths import every_path_and_transport, run_on_path, skip_without_nccl
from support.ranks import (
    Case,
    capture,
    catch,
    kept_pipe,
    new_stream,
    open_pipe,
    reduce_now,
    upload,
    world,
)

from allreduce import LocalPipeline, MismatchError, testing


def since(before, after):
    waits = np.subtract(after.wait_seconds, before.wait_seconds)
    return after.calls - before.calls, after.bytes - before.bytes, waits.tolist()


def count_calls(pipe, path):
    pipe.synchronize()
    before, x = pipe.stats(), upload(pipe, np.ones(300, np.float32))
    part = upload(pipe, np.ones(100, np.float32))
    pipe.allreduce(x, path=path)
    pipe.allreduce(x[:0], path=path)
    pipe.allreduce_many([x[:4], part], path=path)
    pipe.allreduce_async(part, path=path).wait()
    pipe.broadcast(x, path=path)
    pipe.allgather(part, x, path=path)
    pipe.reduce_scatter(x, part, path=path)
    catch(TypeError, pipe.allreduce, None)
    pipe.barrier()
    return since(before, pipe.stats())[:2]


@every_path_and_transport
def test_calls_and_bytes(job, device, path):
    elements = 300 + 0 + 104 + 100 + 300 + 100 + 300
    assert run_on_path(job(3), count_calls, device, path) == (7, 4 * elements)


def straggle(pipe, call):
    call()
    world().Barrier()
    before = pipe.stats()
    time.sleep(LATE_SECONDS * (pipe.rank == 1))
    call()
    call()  # Between nodes, a wait is known one call later.
    return since(before, pipe.stats())[2]


def assert_rank_one_stands_out(waits):
    for rank, row in enumerate(waits):
        assert row[rank] == 0
        assert rank == 1 or 0.5 * LATE_SECONDS < row[1] < 4 * LATE_SECONDS
    totals = np.sum(waits, axis=0)
    assert totals[1] > 2 * max(totals[0], totals[2])


def straggle_in_allreduce(device, path):
    pipe = kept_pipe(device)
    array = upload(pipe, np.ones(100_000, np.float32))
    return straggle(pipe, lambda: reduce_now(pipe, array, "max", path=path))


@every_path_and_transport
def test_a_straggler_stands_out(job, device, path):
    skip_without_nccl(job(3), path)
    assert_rank_one_stands_out(job(3).run(straggle_in_allreduce, device, path))


def straggle_in_a_barrier(nodes):
    with on_nodes(nodes), open_pipe("cpu") as pipe:
        return straggle(pipe, pipe.barrier)


@pytest.mark.parametrize("nodes", ["aaa", "aba"])
def test_a_straggler_stands_out_in_barriers_and_across_nodes(job, nodes):
    assert_rank_one_stands_out(job(3).run(straggle_in_a_barrier, nodes))


def ask_while_stuck_and_after_a_fault(device):
    pipe, seen = open_pipe(device), []
    cases = [Case.random(pipe, 8), Case.random(pipe, 8 + 4 * pipe.rank)]
    cases[0].reduce()
    if pipe.rank == 0:
        asker = threading.Timer(
            LATE_SECONDS, lambda: (seen.append(pipe.stats()), world().Barrier())
        )
        asker.start()
    else:
        world().Barrier()  # It would never end if `stats` waited for rank 0's call.
    catch(MismatchError, cases[1].reduce)
    if pipe.rank == 0:
        asker.join()
        assert seen[0].wait_seconds[1] > LATE_SECONDS / 4
    calls = pipe.stats().calls
    pipe.close()
    catch(ValueError, pipe.stats)
    return calls


def test_stats_can_be_had_while_a_call_is_stuck_and_after_a_fault(job, device):
    assert job(2).run(ask_while_stuck_and_after_a_fault, device) == [1, 1]


def count_replays(pipe, path):
    array, stream = upload(pipe, np.zeros(1000, np.float32)), new_stream()
    graph = capture(stream, lambda: pipe.allreduce(array, path=path))
    before = pipe.stats()
    for _ in range(5):
        graph.launch(stream)
    pipe.synchronize()
    return since(before, pipe.stats())[:2]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("device", "path"), [("gpu", "auto"), ("gpu", "nccl"), ("gpu-engines", "auto")]
)
def test_graph_replays_count(job, device, path):
    assert run_on_path(job(2), count_replays, device, path) == (5, 20_000)


@pytest.mark.parametrize("path", ["auto", "mpi"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_local_pipeline_has_stats_for_each_rank(device, ranks, path):
    devices = testing.devices(ranks) if device == "gpu" else ["cpu"] * ranks
    with LocalPipeline(devices, path=path) as pipe:
        arrays = pipe.empty(10, "int32")
        pipe.allreduce(arrays)
        pipe.broadcast(arrays)
        pipe.synchronize()
        found = [(each.calls, each.bytes, len(each.wait_seconds)) for each in pipe.stats()]
    assert found == [(2, 80, ranks)] * ranks


def trace(device):
    events = []
    if device == "gpu":
        from cupy.cuda import nvtx as real

        def push(label, real_push=real.RangePush):
            events.append(label)
            real_push(label)

        def pop(real_pop=real.RangePop):
            events.append("end")
            real_pop()

        present = mock.patch.multiple(real, RangePush=push, RangePop=pop)
    else:
        nvtx = types.SimpleNamespace(
            __spec__=ModuleSpec("nvtx", None, origin="a stand-in"),
            push_range=events.append,
            pop_range=lambda: events.append("end"),
        )
        present = mock.patch.dict(sys.modules, nvtx=nvtx)
    profiler = mock.patch.dict(os.environ, NVTX_INJECTION64_PATH="a stand-in")
    with present, profiler, open_pipe(device) as pipe:
        reduce_now(pipe, upload(pipe, np.ones(8, np.float32)))
        return events.copy()


def test_calls_are_nvtx_ranges(job, device):
    label = f"allreduce sum float32[8] on the {device.upper()}, by oneshot"
    assert job(2).run(trace, device) == [[label, "end", "synchronize", "end"]] * 2
