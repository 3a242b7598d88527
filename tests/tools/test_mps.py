"""The MPS daemon that a job starts when its ranks share a GPU."""

import os
import select
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.commands import ALLREDUCE, run, write_script
from support.job import DEADLINE
from support.watched import PROMISED_SECONDS, wait_until

from allreduce import SetupError
from allreduce.bootstrap.processes import birth_of
from allreduce.devices import discovery
from allreduce.launcher import mps
from allreduce.testing import Job, RankError


@pytest.fixture
def mps_control(tmp_path, monkeypatch):
    """Two GPUs, and a control program that only writes its orders to `log` beside it."""
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text('#!/bin/sh\necho "$*|$(cat)" >> "$(dirname "$0")/log"\n')
    control.chmod(0o755)
    (tmp_path / "log").touch()
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(discovery, "visible_gpus", lambda: ["GPU-a", "GPU-b"])
    monkeypatch.setattr(discovery, "missing_gpu_package", lambda: None)
    return control


START_AND_QUIT = ["-d|", "|quit -t 2"]


@pytest.mark.parametrize(("ranks", "calls"), [(2, []), (3, START_AND_QUIT)])
def test_mps_runs_only_while_ranks_share_a_gpu(tmp_path, mps_control, ranks, calls):
    with pytest.raises(KeyError), mps.mps_if_sharing(ranks) as variables:
        raise KeyError
    assert (tmp_path / "log").read_text().splitlines() == calls
    assert variables.get("CUDA_VISIBLE_DEVICES") == ("GPU-a,GPU-b" if calls else None)


def test_mps_that_does_not_start_names_the_flag(mps_control):
    mps_control.write_text("#!/bin/sh\nexit 7\n")
    with pytest.raises(SetupError, match=r"status 7.*--no-mps"), mps.mps_if_sharing(3):
        pytest.fail("the job must not start")


def test_mps_that_does_not_quit_hides_no_ranks_error(mps_control):
    with Job(3) as job:
        mps_control.write_text("#!/bin/sh\nexit 7\n")
        with pytest.raises(RankError, match=r"(?s)ZeroDivisionError.*MPS failed.*status 7"):
            job.run(lambda: 1 / 0)


def test_mps_ends_when_its_user_is_killed(tmp_path, mps_control):
    script = """
        import os, signal
        from allreduce.launcher import mps
        mps.discovery.visible_gpus = lambda: ["GPU-a"]
        mps.discovery.missing_gpu_package = lambda: None
        with mps.mps_if_sharing(2) as variables:
            print(variables["CUDA_MPS_PIPE_DIRECTORY"], end="", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    folder = Path(run([sys.executable, write_script(tmp_path, script)], tmp_path).stdout)
    assert wait_until(lambda: not folder.exists(), time.monotonic() + PROMISED_SECONDS)
    assert (tmp_path / "log").read_text().splitlines() == START_AND_QUIT


def test_mps_outlasts_a_forked_child_and_ends_whatever_its_user_inherited(tmp_path, mps_control):
    script = """
        import os, signal, sys
        from allreduce.launcher import mps
        mps.discovery.visible_gpus = lambda: ["GPU-a"]
        mps.discovery.missing_gpu_package = lambda: None
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.closerange(0, 3)
        with mps.mps_if_sharing(2) as variables:
            if not os.fork():
                sys.exit()
            os.wait()
            assert os.path.exists(variables["CUDA_MPS_PIPE_DIRECTORY"])
        assert not os.path.exists(variables["CUDA_MPS_PIPE_DIRECTORY"])
    """
    assert run([sys.executable, write_script(tmp_path, script)], tmp_path).returncode == 0
    assert (tmp_path / "log").read_text().splitlines() == START_AND_QUIT


def test_a_test_jobs_ranks_are_told_of_its_mps_daemon(tmp_path, mps_control):
    names = ["CUDA_VISIBLE_DEVICES", "CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"]
    with Job(3) as job:
        gpus, pipes, logs = job.run(lambda: [os.environ[name] for name in names])[0]
        assert (gpus, pipes) == ("GPU-a,GPU-b", logs)
        assert Path(pipes).is_dir()
        assert (tmp_path / "log").read_text().splitlines() == START_AND_QUIT[:1]
    assert not Path(pipes).exists()
    assert (tmp_path / "log").read_text().splitlines() == START_AND_QUIT


@pytest.mark.gpu
def test_a_real_mps_daemon_ends_with_a_killed_command(tmp_path):
    script = """
        import os, time, allreduce
        with allreduce.Pipeline() as pipe:
            if pipe.rank == 0:
                print(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", ""), flush=True)
            time.sleep(100)
    """
    ranks = str(len(discovery.visible_gpus()) + 1)
    command = [*ALLREDUCE, "run", "-n", ranks, write_script(tmp_path, script)]
    with subprocess.Popen(
        command, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    ) as job:
        try:
            assert select.select([job.stdout], [], [], DEADLINE)[0]
            folder = job.stdout.readline().strip()
            if "allreduce-mps-" not in folder or folder == os.getenv("CUDA_MPS_PIPE_DIRECTORY"):
                pytest.skip("the command started no daemon of its own")
            daemon = int(Path(folder, "nvidia-cuda-mps-control.pid").read_text())
        finally:
            job.kill()
    end = time.monotonic() + PROMISED_SECONDS
    assert wait_until(lambda: not birth_of(daemon) and not Path(folder).exists(), end)
