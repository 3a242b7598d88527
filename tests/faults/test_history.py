"""The flight recorder knows each call's line, times and wait, and a fault is reported once."""

import re
import sys
import time

import numpy as np
import pytest
from support.commands import run, run_script, write_script
from support.faults import LATE_SECONDS, on_nodes
from support.marks import slow_except
from support.ranks import catch, new_stream, open_pipe, reduce_now, upload, world

from allreduce import LocalPipeline, MismatchError, ops
from allreduce.launcher.mpirun import find_launcher


def here():
    return sys._getframe(1).f_lineno


def make_every_kind_of_call(device):
    with open_pipe(device) as pipe:
        x, lines, start = upload(pipe, np.ones(8, np.float32)), [], time.time()
        for _ in range(2):  # Cold, and warm.
            lines.append((pipe.allreduce(x), here())[1])
            lines.append((pipe.allreduce_async(x).wait(), here())[1])
            lines.append((pipe.broadcast(x, path="mpi"), here())[1])
        lines.append((pipe.barrier(), here())[1])
        lines.append((pipe.empty(4, "int32"), here())[1])
        lines.append((catch(ValueError, lambda: pipe.allreduce(x, "nothing")), here())[1])
        history = pipe.history()
    assert [(each.file, each.line) for each in history] == [(__file__, line) for line in lines]
    assert [each.number for each in history] == list(range(1, 10))
    times = [moment for each in history for moment in (each.time, each.time + each.seconds)]
    assert np.diff([start, *times, time.time()]).min() > -1e-6
    return [each.call for each in history]


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_call_has_its_line_and_its_times(job, device, ranks):
    for calls in job(ranks).run(make_every_kind_of_call, device):
        assert calls[0] == f"allreduce sum float32[8] on the {device.upper()}, by oneshot"
        assert calls[6] == "barrier"


def assert_waited_for_the_last_rank(pipe, record):
    if pipe.rank == pipe.size - 1:
        assert record.wait_seconds < LATE_SECONDS / 2, record
    else:
        assert record.waited_for == pipe.size - 1, record
        assert LATE_SECONDS / 2 < record.wait_seconds < 60, record


def come_late(pipe, call):
    """Return the record of a call to which the last rank comes late."""
    for is_late in (False, pipe.rank == pipe.size - 1, False):
        world().Barrier()
        time.sleep(LATE_SECONDS * is_late)
        call()
        pipe.synchronize()
    return pipe.history()[-2]


def wait_in_each_way(device):
    with open_pipe(device) as pipe:
        small, large = (upload(pipe, np.ones(count, np.float32)) for count in (6, 1 << 18))
        out = small.copy()
        for call in (
            lambda: pipe.allreduce(small, "max"),
            lambda: pipe.allreduce(large, "max", path="ring"),
            lambda: pipe.alltoall(small, out),
            lambda: pipe.allreduce(small, "max", path="mpi"),
            pipe.barrier,
        ):
            assert_waited_for_the_last_rank(pipe, come_late(pipe, call))


def test_a_call_knows_whom_it_waited_for(job, device):
    job(3).run(wait_in_each_way, device)


def wait_between_nodes(device):
    with on_nodes("aab"):
        pipe = open_pipe(device)
    with pipe:
        x = upload(pipe, np.ones(6, np.float32))
        for call in (lambda: pipe.allreduce(x, "max", path="hierarchical"), pipe.barrier):
            assert_waited_for_the_last_rank(pipe, come_late(pipe, call))


def test_a_call_knows_whom_it_waited_for_on_another_node(job):
    job(3).run(wait_between_nodes, "cpu")


def wait_in_a_compiled_function(device):
    with open_pipe(device) as pipe:
        x, first = upload(pipe, np.ones(8, np.float32)), here()

        def step(x):
            y = ops.allreduce(ops.tanh(x), pipe)
            return ops.allreduce(ops.tanh(y), pipe)

        compiled = ops.compile(step, retrace=False)
        come_late(pipe, lambda: compiled(x))
        history = pipe.history()
        assert_waited_for_the_last_rank(pipe, history[-4])
        return [(each.file, each.line - first) for each in history[-6:]]


def test_each_call_of_a_compiled_function_has_its_line_and_its_wait(job, device):
    for lines in job(2).run(wait_in_a_compiled_function, device):
        assert lines == [(__file__, 3), (__file__, 4)] * 3


def replay_own_graph():
    with open_pipe("gpu") as pipe, new_stream() as stream:
        x = upload(pipe, np.ones(8, np.float32))
        reduce_now(pipe, x, "max")
        stream.begin_capture()
        pipe.allreduce(x, "max")
        graph = stream.end_capture()
        world().Barrier()
        time.sleep(LATE_SECONDS * pipe.rank)
        graph.launch(stream)
        stream.synchronize()
        return len(pipe.history())


@pytest.mark.gpu
def test_a_replay_of_the_programs_own_graph_is_not_listed(job):
    assert job(2).run(replay_own_graph) == [1, 1]


def call_through_pytorch(device):
    import torch
    import torch.distributed as dist
    from support.torch_groups import default_group

    with default_group(device):
        x = torch.ones(4, device="cpu" if device == "cpu" else "cuda")
        lines = [(dist.all_reduce(x), here())[1] for _ in range(2)]
        history = dist.group.WORLD.runner.pipe.history()
    assert [(each.file, each.line) for each in history[-2:]] == [(__file__, n) for n in lines]


@pytest.mark.slow
@pytest.mark.usefixtures("with_torch")
def test_the_line_is_not_one_of_pytorchs(job, device):
    job(2).run(call_through_pytorch, device)


def test_the_ranks_of_one_process_have_the_callers_line():
    with LocalPipeline(["cpu"] * 2) as pipe:
        arrays = [np.ones(4), np.ones(4)]
        for path in ("mpi", *["oneshot"] * 2000):
            line = (pipe.allreduce(arrays, "max", path=path), here())[1]
            if path == "mpi":
                assert [calls[0].line for calls in pipe.history()] == [line] * 2
        for calls in pipe.history():
            assert [(each.number, each.line) for each in calls] == [
                (number, line) for number in range(2002 - 1024, 2002)
            ]
    with pytest.raises(ValueError, match="closed"):
        pipe.history()


ODD_NAME = "some where/é \x1b[2J\udcff.py"


def disagree_in_an_odd_file(nodes):
    with on_nodes(nodes):
        pipe = open_pipe("cpu")
    code = compile("\n" * pipe.rank + "pipe.allreduce(x)", ODD_NAME, "exec")
    error, _ = catch(MismatchError, exec, code, {"pipe": pipe, "x": np.ones(8 + pipe.rank // 2)})
    assert pipe.history()[-1].file == ODD_NAME
    pipe.close()
    return str(error)


@pytest.mark.parametrize("nodes", ["aaa", "aab"])
def test_a_mismatch_shows_each_ranks_line_as_plain_text(job, nodes):
    for message in job(3).run(disagree_in_an_odd_file, nodes):
        assert "\x1b" not in message
        for rank, row in enumerate(message.splitlines()[1:4]):
            assert re.fullmatch(rf"  rank {rank}: allreduce .*   é \\x1b\[2J.*\.py:{rank + 1}", row)


DISAGREE = """
    import logging, os, sys
    import numpy
    from mpi4py import MPI
    import allreduce

    if "silent" in sys.argv and MPI.COMM_WORLD.rank < 2:
        logging.basicConfig()
        logging.root.handlers[0].setLevel(logging.CRITICAL)
    if "nodes" in sys.argv:
        os.environ["ALLREDUCE_NODE_NAME"] = "aab"[MPI.COMM_WORLD.rank]
    with allreduce.Pipeline(device="cpu") as pipe:
        try:
            assert pipe.rank, "its own trouble"
        finally:
            pipe.allreduce(numpy.ones(8 + pipe.rank // 2))
"""


@pytest.mark.slow
@pytest.mark.parametrize("nodes", ["aabb", "aaab"])
def test_a_rank_that_fails_on_another_node_shows_its_own_error(tmp_path, nodes):
    script = f"""
        import os, numpy, allreduce
        from mpi4py import MPI

        os.environ["ALLREDUCE_NODE_NAME"] = {nodes!r}[MPI.COMM_WORLD.rank]
        with allreduce.Pipeline(device="cpu") as pipe:
            for step in range(2):
                pipe.allreduce(numpy.ones(3) * (1 / (pipe.rank + step - 4)))
    """
    assert "ZeroDivisionError: division" in run_script(tmp_path, 4, script).stderr


@pytest.mark.parametrize("how", slow_except(["run", "mpirun", "silent", "nodes"], "run"))
def test_a_job_prints_one_report(tmp_path, how):
    if how == "mpirun":
        script = write_script(tmp_path, DISAGREE)
        launcher = find_launcher()
        outcome = run(
            [*launcher.command(3), sys.executable, script], tmp_path, **launcher.environment()
        )
    else:
        outcome = run_script(tmp_path, 3, DISAGREE, how)
    assert outcome.returncode
    silent = 2 * (how == "silent")  # They cannot know that any rank shows the report.
    assert outcome.stderr.count("ranks disagree on call 1") == 1 + silent, outcome.stderr
    assert re.search(r"rank 2: +allreduce sum float64\[9\] .*   script\.py:16\n", outcome.stderr)
    assert outcome.stderr.count("AssertionError: its own trouble") == 1
    assert outcome.stderr.count("; see the job's report") == 3 - silent
