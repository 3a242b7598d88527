"""`allreduce status` looks into running jobs, and needs nothing of their ranks."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.commands import assert_fails, run_here
from support.faults import held_resources, on_nodes
from support.job import DEADLINE
from support.ranks import (
    download,
    new_stream,
    open_pipe,
    reduce_now,
    sleeping_barrier,
    upload,
    world,
)

from allreduce import LocalPipeline
from allreduce.bootstrap.waiting import becomes_true
from allreduce.cli import status
from allreduce.devices import layout
from allreduce.diagnostics.status import snapshot


def look(*arguments):
    outcome = run_here("status", "--json", *arguments)
    found = json.loads(outcome.stdout)
    assert (outcome.returncode, found["format"], found["version"]) == (0, "allreduce-status", 1)
    return found


def newest_pipeline():
    (job,) = look(os.getpid())["jobs"]
    return job["pipelines"][-1]


def look_until(is_seen):
    """Return the newest pipeline of this process's job, and the job in words."""
    with mock.patch.object(snapshot, "_STUCK_SECONDS", 0.1):
        assert becomes_true(lambda: is_seen(newest_pipeline()), 20), newest_pipeline()
        return newest_pipeline(), run_here("status", os.getpid()).stdout


def states(pipeline):
    return [rank["state"] for rank in pipeline["ranks"]]


def keep_others_waiting(device, nodes):
    """Rank 2 is the straggler, and does the looking. It stops rank 1 meanwhile."""
    with on_nodes(nodes):
        pipe = open_pipe(device)
    with pipe:
        x, pids, seen = upload(pipe, np.ones(4, np.float32)), world().allgather(os.getpid()), None
        reduce_now(pipe, x, "max")
        world().Barrier()
        if pipe.rank == 2:
            look_until(lambda found: states(found)[:2] == ["waiting"] * 2)
            os.kill(pids[1], signal.SIGSTOP)
            try:
                seen = look_until(lambda found: found["stragglers"] and "stopped" in states(found))
            finally:
                os.kill(pids[1], signal.SIGCONT)
        line = sys._getframe().f_lineno + 2
        for _ in range(2):  # A GPU's host goes on to the second.
            pipe.allreduce(x)
        pipe.synchronize()
        assert download(x)[0] == 9
    return seen, line, pids


def assert_shows_who_is_stuck(outcome):
    (pipeline, text), line, pids = outcome
    assert states(pipeline) == ["waiting", "stopped", "between calls"]
    assert [rank["pid"] for rank in pipeline["ranks"]] == pids
    assert pipeline["stragglers"] == [2]
    first, _, last = pipeline["ranks"]
    assert (first["waiting_for"], first["call"]["number"], last["call"]["number"]) == ([2], 2, 1)
    assert (first["call"]["file"], first["call"]["line"]) == (__file__, line)
    assert first["seconds"] > 0.1
    for words in ("stuck on rank 2", "waiting for rank 2", f"test_status.py:{line}"):
        assert words in text


def test_it_shows_a_stuck_job_and_does_not_disturb_it(job, device):
    assert_shows_who_is_stuck(job(3).run(keep_others_waiting, device, "aaa")[2])


def test_the_simulated_nodes_of_a_pipeline_are_shown_together(job):
    assert_shows_who_is_stuck(job(3).run(keep_others_waiting, "cpu", "aab")[2])


def hold_up_a_chain():
    """Rank 0 waits for rank 1, which waits in another part for rank 2, which does the looking."""
    with open_pipe("cpu") as pipe:
        low, high = (pipe.split(None if pipe.rank == absent else 0) for absent in (2, 0))
        text = None
        if pipe.rank == 2:
            look_until(lambda found: found["stragglers"] == [1])
            time.sleep(0.3)
            _, text = look_until(lambda found: found["stragglers"] == [1])
        for part in filter(None, (high, low)):
            part.barrier()
        for part in filter(None, (high, low)):
            part.close()
    return text


def test_it_follows_a_delay_through_the_parts_of_a_job(job):
    text = job(3).run(hold_up_a_chain)[2]
    assert "stuck on rank 2 " in text
    assert "1 (global 2)" in text


def replay_without_the_last_rank():
    with open_pipe("gpu") as pipe, new_stream() as stream:
        x = upload(pipe, np.ones(8, np.float32))
        reduce_now(pipe, x, "max")
        stream.begin_capture()
        pipe.allreduce(x, "max")
        graph = stream.end_capture()
        world().Barrier()
        seen = (
            look_until(lambda found: found["stragglers"] == [1] and states(found)[0] == "waiting")
            if pipe.rank
            else None
        )
        graph.launch(stream)
        stream.synchronize()
    return seen


@pytest.mark.gpu
def test_it_shows_a_wait_in_the_programs_own_graph(job):
    pipeline, text = job(2).run(replay_without_the_last_rank)[1]
    assert (pipeline["ranks"][0]["waiting_for"], pipeline["ranks"][0]["call"]) == ([1], None)
    assert "a graph's replay" in text


def be_slow(device):
    with open_pipe(device) as pipe:
        x = upload(pipe, np.ones(4, np.float32))
        for _ in range(20):
            time.sleep(0.03 * (pipe.rank == 1))
            reduce_now(pipe, x, "max")
        seen = None if pipe.rank else newest_pipeline()
        sleeping_barrier()
    return seen


def test_it_names_the_straggler_of_a_job_that_goes_on(job, device):
    pipeline = job(3).run(be_slow, device)[0]
    assert pipeline["stragglers"] == [1]
    assert 0.1 < pipeline["straggler_share"] <= 1


HOLD = "import allreduce, sys; pipe = allreduce.LocalPipeline(['cpu']); print(flush=True); input()"


def test_a_job_is_listed_and_watched_until_it_has_ended():
    command = [sys.executable, "-P", "-c", HOLD, "é \x1b[2J"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        listed = run_here("status").stdout.splitlines()
        assert any(
            row.startswith(f"{child.pid} ") and row.endswith(r"'é \x1b[2J'") for row in listed
        )
        with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
            assert look()["jobs"] == []
        with mock.patch.object(layout, "build_id", return_value="other"):
            assert_fails(run_here("status", child.pid), 2, "another build")
        looks = []

        def end_after_two(jobs):
            looks.append(jobs)
            if len(looks) == 2:
                child.communicate(b"\n", DEADLINE)
            return snapshot.take_snapshot(jobs)

        with mock.patch.multiple(status, take_snapshot=end_after_two, _WATCH_SECONDS=0):
            watched = run_here("status", child.pid, "--watch", "--json")
    ranks = [json.loads(line)["jobs"][0]["pipelines"][0] for line in watched.stdout.splitlines()]
    assert (watched.returncode, list(map(states, ranks))) == (0, [["between calls"], ["left"]])
    assert_fails(run_here("status", child.pid), 2, f"no job {child.pid} on this machine")


def test_a_control_block_can_be_opened_only_to_read_and_goes_with_its_pipeline():
    before = held_resources("cpu")
    with LocalPipeline(["cpu"] * 2):
        links = [each for each in Path("/proc/self/fd").iterdir() if each.exists()]
        blocks = [each for each in links if "allreduce-control" in str(each.readlink())]
        assert {each.stat().st_mode & 0o777 for each in blocks} == {0o400}
    assert held_resources("cpu")[1] == before[1]
