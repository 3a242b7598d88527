"""ALLREDUCE_TRACE writes one timeline of all ranks, however the job ends."""

import contextlib
import errno
import json
import os
import resource
import sys
import time
from unittest import mock

import numpy as np
import pytest
from support.commands import run, run_script
from support.faults import LATE_SECONDS, on_nodes, set_timeout
from support.ranks import catch, open_pipe, reduce_now, upload, world
from support.traces import read_trace

from allreduce import LocalPipeline, MismatchError, SetupError
from allreduce.fault.trace_file import open_trace_file


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a trace é.json"


def traced_to(file):
    return mock.patch.dict(os.environ, ALLREDUCE_TRACE=str(file))


def straggle(device, file, nodes):
    with traced_to(file), on_nodes(nodes):
        for is_slow in (True, False):
            with open_pipe(device) as pipe:
                x = upload(pipe, np.ones(1 << 12, np.float32))
                for step in range(3):
                    world().Barrier()
                    time.sleep(LATE_SECONDS * (is_slow and (pipe.rank, step) == (2, 1)))
                    reduce_now(pipe, x, "max")


def assert_shows_the_straggler(file, suffix):
    slices = read_trace(file)
    assert len({each.pipeline for each in slices}) == 2
    for rank in range(3):
        track = f"rank {rank} {suffix}"
        calls = [each for each in slices.of(track, "call") if each.name != "close"]
        assert [each.arguments["call"] for each in calls] == [1, 2, 3] * 2
        assert all(each.arguments["line"].startswith("ranks.py:") for each in calls)
        transfers = slices.of(track, "transfer")
        assert all(call.holds(each) for call, each in zip(calls, transfers, strict=True))
        waits = [each for each in slices.of(track, "wait") if calls[1].holds(each)]
        long = [each for each in waits if each.seconds > LATE_SECONDS / 2]
        assert [each.name for each in long] == ["wait for rank 2"] * (rank != 2)
        assert all(each.end <= transfers[1].start + 0.002 for each in long)


def test_the_pipelines_of_a_job_share_a_timeline_that_shows_the_straggler(job, device, file):
    file.write_text("an earlier job's")
    job(3).run(straggle, device, file, "aaa")
    assert_shows_the_straggler(file, "(" if device == "cpu" else "GPU")


def test_so_do_its_nodes(job, file):
    job(3).run(straggle, "cpu", file, "aab")
    assert_shows_the_straggler(file, "(")


def test_no_call_is_lost_when_the_log_wraps_round(file):
    arrays = [np.ones(1), np.ones(1)]
    with traced_to(file), LocalPipeline(["cpu"] * 2) as pipe:
        for _ in range(9000):
            pipe.allreduce(arrays, "max")
    for rank in range(2):
        calls = read_trace(file).of(f"rank {rank}", "call")
        assert [each.arguments["call"] for each in calls] == list(range(1, 9001))


@pytest.mark.gpu
def test_the_gpu_ranks_of_one_process_are_traced(file):
    import cupy

    with traced_to(file), LocalPipeline([0, 0]) as pipe:
        arrays = [cupy.ones(8), cupy.ones(8)]
        for _ in range(3):
            pipe.allreduce(arrays)
        assert arrays[1].get().tolist() == [8] * 8
    assert [len(read_trace(file).of(f"rank {rank} GPU", "call")) for rank in range(2)] == [3, 3]


def disagree(device, file):
    with traced_to(file):
        pipe = open_pipe(device)
    catch(MismatchError, reduce_now, pipe, upload(pipe, np.ones(8 + pipe.rank, np.float32)))
    pipe.close()


def test_a_fault_is_marked(job, device, file):
    job(2).run(disagree, device, file)
    for rank in range(2):
        (fault,) = read_trace(file).of(f"rank {rank} (", "fault")
        assert fault.name == "MismatchError"
        assert "ranks disagree on call 1" in fault.arguments["details"]


def look_while_stuck(file):
    with traced_to(file), open_pipe("cpu") as pipe:
        set_timeout(pipe, 20)
        unended = []
        while pipe.rank and not unended:
            time.sleep(0.1)
            with contextlib.suppress(json.JSONDecodeError):  # It is being written.
                unended = [each for each in read_trace(file) if each.end is None]
        pipe.allreduce(np.ones(1))
    return [(each.track[:6], each.name.partition(" sum")[0]) for each in unended]


def test_a_stuck_call_is_there_before_it_ends(job, file):
    unended = [("rank 0", "allreduce"), ("rank 0", "wait for rank 1")]
    assert job(2).run(look_while_stuck, file) == [[], unended]
    assert all(each.end for each in read_trace(file))
    assert [each.arguments["call"] for each in read_trace(file).of("rank 0", "call")] == [1, 2, 3]


def test_the_calls_of_a_killed_rank_are_there(tmp_path, file):
    script = """
        import os, sys
        os.environ["ALLREDUCE_TRACE"] = sys.argv[1]
        import allreduce

        pipe = allreduce.Pipeline(device="cpu")
        for step in range(6):
            if (pipe.rank, step) == (0, 5):
                os.kill(os.getpid(), 9)
            pipe.allreduce(1)
    """
    assert run_script(tmp_path, 2, script, file).returncode
    assert [each.arguments["call"] for each in read_trace(file).of("rank 0", "call")] == [
        *range(1, 6)
    ]


def test_a_later_process_adds_to_the_file_and_mends_a_torn_write(tmp_path, file):
    open_trace_file(str(file)).add(['{"first": 1}', '{"torn": 2}'], 1)
    os.truncate(file, file.stat().st_size - 7)
    code = f"from allreduce.fault.trace_file import *; open_trace_file({str(file)!r}).add(['3'], 1)"
    assert run([sys.executable, "-c", code], tmp_path).stderr == ""
    assert json.loads(file.read_text())["traceEvents"] == [{"first": 1}, 3]


def test_a_write_that_fails_leaves_the_file_whole(file):
    trace, limits = open_trace_file(str(file)), resource.getrlimit(resource.RLIMIT_FSIZE)
    trace.add(["1"], 1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        error, _ = catch(OSError, trace.add, ["2"] * 100, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (error.errno, json.loads(file.read_text())["traceEvents"]) == (errno.EFBIG, [1])


def test_a_write_that_breaks_in_on_another_gives_up(file):
    trace, outcomes = open_trace_file(str(file)), []

    def events():
        outcomes.append(trace.add(["2"], 0.01))  # As the handler of a signal would.
        yield "1"

    assert trace.add(events(), 1)
    assert (outcomes, json.loads(file.read_text())["traceEvents"]) == ([False], [1])


@pytest.mark.parametrize(
    ("path", "cause"),
    [(".", "Is a directory"), ("no/trace.json", "No such file"), (os.devnull, "no plain file")],
)
def test_a_bad_path_is_one_error_at_set_up(tmp_path, path, cause):
    with traced_to(tmp_path / path), pytest.raises(SetupError, match="ALLREDUCE_TRACE") as caught:
        LocalPipeline(["cpu"] * 2)
    assert str(caught.value).count(cause) == 1
