"""`allreduce.testing` as users meet it. Every other test file exercises its `Job` too."""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
from support.commands import run, write_script
from support.marks import slow_except
from support.watched import PROMISED_SECONDS, parent_of, wait_until

from allreduce import SetupError
from allreduce.bootstrap.processes import birth_of
from allreduce.devices import discovery, host_memory
from allreduce.testing import Job, RankError, devices, messages, run_on_ranks
from allreduce.testing.messages import Message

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


def test_a_job_on_several_nodes_does_not_calibrate_unless_asked(monkeypatch, tmp_path):
    monkeypatch.delenv("ALLREDUCE_CALIBRATE")
    monkeypatch.setenv("ALLREDUCE_TUNING_FILE", str(tmp_path / "tuning.json"))
    assert run_on_ranks(lambda pipe: pipe.allreduce(1), 2, nodes=2, device="cpu") == [2, 2]
    assert not list(tmp_path.iterdir())


def test_calls_and_answers_touch_no_file_and_leak_no_descriptor(job):
    def count_descriptors():
        return len(list(Path("/proc/self/fd").iterdir()))

    def echo(text):
        files = [file for file in Path(sys.argv[1]).iterdir() if file.is_file()]
        assert not any(text[:64] in file.read_bytes() for file in files)
        return text, count_descriptors()

    text, ranks = os.urandom(3 << 20), job(2)
    ranks.run(gc.collect)  # The job is shared, and an earlier test's garbage may hold descriptors.
    first = ranks.run(echo, text)
    descriptors = count_descriptors()
    assert [answer for answer, _ in first] == [text, text]
    assert ranks.run(echo, text) == first
    assert count_descriptors() <= descriptors


def test_a_stopped_rank_cannot_block_a_large_call():
    with Job(1, deadline=0.5, mps=False) as job:
        (pid,) = job._ranks.pids.values()
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(RankError, match="gave no answer"):
            job.run(len, bytes(16 << 20))
    assert birth_of(pid) is None


def test_a_killed_caller_leaves_no_rank_and_no_shared_memory(tmp_path):
    script = """
        import os, re, signal
        from allreduce.testing import Job

        def look():
            return os.getpid(), *re.findall("/dev/shm/.*", open("/proc/self/maps").read())

        job = Job(2, mps=False)
        print(*job.run(look)[0], flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    outcome = run([sys.executable, write_script(tmp_path, script)], tmp_path)
    pid, *files = outcome.stdout.split()
    end = time.monotonic() + PROMISED_SECONDS
    assert wait_until(lambda: not birth_of(int(pid)) and not any(map(os.path.exists, files)), end)


@pytest.mark.parametrize(
    "victims",
    slow_except(
        ["caller job", "job", "launcher", "rank", "job launcher rank"], "job launcher rank"
    ),
)
def test_killed_supervisors_leave_no_process_and_no_shared_memory(tmp_path, victims):
    """Victims are the caller, the launcher, and the supervisors of the job and of a rank."""
    script = """
        import os, re, sys, time
        from allreduce.testing import Job

        def look():
            return os.getpid(), *re.findall("/dev/shm/.*", open("/proc/self/maps").read())

        with Job(2, mps=False) as job:
            time.sleep(0.3)  # Until the supervisors have seen MPI's files.
            print(*job.run(look)[0], flush=True)
            sys.stdin.read()
    """
    command = [sys.executable, write_script(tmp_path, script)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as caller:
        pid, *files = caller.stdout.readline().split()
        chain = [int(pid)]  # From the rank up to the caller.
        while chain[-1] != caller.pid:
            chain.append(parent_of(chain[-1]))
        pids = {"rank": chain[1], "launcher": chain[-3], "job": chain[-2], "caller": chain[-1]}
        for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none sees another die.
            for victim in victims.split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pids[victim], number)
    end = time.monotonic() + PROMISED_SECONDS
    assert wait_until(lambda: not any(map(birth_of, chain)), end)
    assert wait_until(lambda: not any(map(os.path.exists, files)), end)


@pytest.fixture
def links():
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with near, far:
        yield near, far


@pytest.mark.parametrize(
    "text", [b"hello", b"\xff", b"ready 0", b"ready 0 x", b"exited " + b"9" * 300, b"answer"]
)
def test_a_malformed_message_is_refused(links, text):
    links[0].send(text)
    with pytest.raises(ValueError, match="malformed"):
        messages.receive(links[1])


def test_only_sealed_memory_is_taken_for_a_payload(links, tmp_path):
    with (
        (tmp_path / "file").open("w+b") as file,
        os.fdopen(host_memory.create_memfd("open")) as memory,
    ):
        for payload in (file, memory):
            os.write(payload.fileno(), b"content")
            socket.send_fds(links[0], [b"answer"], [payload.fileno()])
            with pytest.raises(ValueError, match="sealed"):
                messages.receive(links[1])


def test_another_users_connection_is_refused(links):
    messages.require_own_user(links[0])
    other_user = mock.patch("os.geteuid", return_value=os.geteuid() + 1)
    with other_user, pytest.raises(ValueError, match="another user"):
        messages.require_own_user(links[0])


def test_a_rank_out_of_range_fails_the_start():
    claim = mock.patch.object(messages, "receive", return_value=Message(messages.READY, (1, 10**8)))
    with claim, pytest.raises(SetupError, match="claims to be rank 1 of 1"):
        Job(1, mps=False)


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


@pytest.mark.slow
def test_time_in_which_the_caller_was_stopped_does_not_count(tmp_path):
    script = """
        import os, signal, time
        from allreduce.testing import Job

        def suspend(pid):
            time.sleep(0.1)
            os.kill(pid, signal.SIGSTOP)
            time.sleep(2)
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.1)

        with Job(1, deadline=1.5, mps=False) as job:
            print(job.run(suspend, os.getpid()))
    """
    outcome = run([sys.executable, write_script(tmp_path, script)], tmp_path)
    assert outcome.stdout == "[None]\n", outcome.stderr
