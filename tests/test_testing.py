"""`allreduce.testing` as users meet it. Every other test file exercises its `Job` too."""

import os
import signal
import sys
import threading
import time

import pytest
from support.commands import run, write_script

from allreduce import SetupError
from allreduce.devices import discovery
from allreduce.group.processes import birth_of
from allreduce.testing import Job, RankError, devices, run_on_ranks

USERS_TESTS = """
    import numpy as np
    import pytest
    from allreduce.testing import RankError

    calls = []

    def count_calls():
        calls.append(None)
        return len(calls)

    def total(pipe, scale):
        return pipe.allreduce(np.full(1, scale * (pipe.rank + 1.0))).item()

    def test_functions_of_every_kind(allreduce_job):
        job, scale = allreduce_job(2), 10
        assert job.run_with_pipeline(total, 2, device="cpu") == [6, 6]
        assert job.run_with_pipeline(lambda pipe: total(pipe, scale), device="cpu") == [30, 30]
        assert job.run(count_calls) == [1, 1]

    def test_the_job_is_kept(allreduce_job):
        assert allreduce_job(2).run(count_calls) == [2, 2]

    def test_the_cause_is_blamed_and_not_its_victim(allreduce_job):
        def lose_a_key(pipe):
            return {0: total}[pipe.rank](pipe, 1)

        with pytest.raises(RankError, match="(?s)^rank 1 .*KeyError.*PeerLostError") as caught:
            allreduce_job(2).run_with_pipeline(lose_a_key, device="cpu")
        assert caught.value.ranks == [1]

    def test_the_job_is_replaced(allreduce_job):
        assert allreduce_job(2).run(count_calls) == [1, 1]
"""

USERS_SCRIPT = """
    from dataclasses import dataclass
    from allreduce.testing import devices, run_on_ranks

    @dataclass
    class Place:
        device: object

    def locate(pipe, greeting):
        print(greeting)
        return Place(pipe.device)

    assert run_on_ranks(locate, 2, "hello") == [Place(device) for device in devices(2)]
"""


def test_a_users_project_gets_the_fixture(tmp_path):
    # Not importable by its name, which is also that of a module in the standard library.
    (tmp_path / "test").mkdir()
    write_script(tmp_path / "test", USERS_TESTS, "test_queue.py")
    command = [sys.executable, "-Pm", "pytest", "--import-mode=importlib", "-p", "allreduce"]
    outcome = run(command, tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", CUDA_VISIBLE_DEVICES="")
    assert "4 passed" in outcome.stdout, outcome.stdout + outcome.stderr


def test_a_script_needs_no_main_guard(tmp_path):
    outcome = run([sys.executable, write_script(tmp_path, USERS_SCRIPT)], tmp_path)
    assert (outcome.returncode, outcome.stdout.count("hello")) == (0, 2), outcome.stderr


def test_each_ranks_failure_is_told_and_nothing_is_left():
    def fail_in_three_ways():  # Local, so that the deadline need not cover importing this file.
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == 0:
            print("last words")
            os.kill(os.getpid(), signal.SIGKILL)
        return threading.Lock() if MPI.COMM_WORLD.rank == 1 else time.sleep(100)

    with Job(3, deadline=0.8, mps=False) as job:
        pids = job.run(os.getpid)
        with pytest.raises(TypeError, match="cannot send"):
            job.run(print, threading.Lock())
        with pytest.raises(RankError) as caught:
            job.run(fail_in_three_ways)
        assert not job.is_healthy
        assert not any(map(birth_of, pids))
    for words in (
        "rank 0 died of signal 9",
        "rank 1 returned a lock that cannot be pickled",
        "rank 2 gave no answer within 0.8 s",
        "in fail_in_three_ways",
        __file__,
        "last words",
    ):
        assert words in str(caught.value)
    assert caught.value.ranks == [0, 1]


def test_a_missing_mpi_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('cannot load MPI library')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"allreduce\[mpich\]"):
        run_on_ranks(print, 2, device="cpu")


@pytest.mark.parametrize(("gpus", "expected"), [(0, ["cpu"] * 3), (1, [0, 0, 0]), (2, [0, 1, 0])])
def test_ranks_go_round_the_gpus(monkeypatch, gpus, expected):
    monkeypatch.setattr(discovery, "visible_gpus", lambda: ["GPU"] * gpus)
    monkeypatch.setattr(discovery, "missing_gpu_package", lambda: None)
    assert devices(3) == expected
