"""`allreduce run`, how jobs end, and the scripts in `launch/`."""

import os
import signal
import subprocess
import sys
import time

import pytest
from support.commands import ALLREDUCE, run, run_script, write_script
from support.job import TESTS

from allreduce.cli import mps
from allreduce.cli.mpirun import find_launcher
from allreduce.devices import discovery
from allreduce.group.processes import birth_of
from allreduce.group.waiting import becomes_true

LAUNCH = TESTS.parent / "launch"


def run_with_mpirun(folder, ranks, text):
    launcher = find_launcher()
    command = [*launcher.command(ranks), sys.executable, write_script(folder, text)]
    return run(command, folder, **launcher.environment())


def test_arguments_reach_the_script_as_they_are(tmp_path):
    write_script(tmp_path, "NAME = 'neighbour'", "neighbour.py")
    arguments = ["-n", "7", ":", "two words", "$HOME", "--", "", "é"]
    script = """
        import sys, allreduce, neighbour
        with allreduce.Pipeline(device="cpu") as pipe:
            if pipe.rank == 0:
                print(__name__, pipe.size, sys.argv[1:])
    """
    outcome = run_script(tmp_path, 3, script, *arguments)
    assert (outcome.returncode, outcome.stdout) == (0, f"__main__ 3 {arguments}\n")


RAISES_IN_PIPELINE = """
    import numpy, allreduce
    with allreduce.Pipeline(device="cpu") as pipe:
        if pipe.rank == 1:
            raise KeyError("weights")
        pipe.allreduce(numpy.ones(8))
"""
RAISES_WHILE_OTHERS_SLEEP = """
    import time, allreduce
    pipe = allreduce.Pipeline(device="cpu")
    if pipe.rank == 1:
        raise KeyError("weights")
    time.sleep(100)
"""
RAISES_BESIDE_A_THREAD = """
    import threading, time
    from mpi4py import MPI
    threading.Thread(target=time.sleep, args=[100]).start()
    if MPI.COMM_WORLD.rank == 1:
        raise KeyError("weights")
"""
EXITS_IN_PIPELINE = """
    import sys, allreduce
    from mpi4py import MPI
    with allreduce.Pipeline(device="cpu") as pipe:
        if pipe.rank == 1:
            sys.exit("no weights")
        MPI.COMM_WORLD.Barrier()
"""
PASSES_A_BAD_OPTION = """
    import allreduce
    from mpi4py import MPI
    allreduce.Pipeline(device="weights" if MPI.COMM_WORLD.rank == 1 else "cpu")
"""
RAISES_BEFORE_MPI = """
    import os, time
    if "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
        raise KeyError("weights")
    import allreduce
    allreduce.Pipeline(device="cpu")
"""


@pytest.mark.parametrize(
    ("start", "script"),
    [
        pytest.param(run_script, RAISES_IN_PIPELINE, id="run"),
        pytest.param(run_script, RAISES_BEFORE_MPI, id="run, before MPI"),
        pytest.param(run_script, RAISES_BESIDE_A_THREAD, id="run, with a thread"),
        pytest.param(run_with_mpirun, RAISES_IN_PIPELINE, id="mpirun"),
        pytest.param(run_with_mpirun, RAISES_WHILE_OTHERS_SLEEP, id="mpirun, others asleep"),
        pytest.param(run_with_mpirun, EXITS_IN_PIPELINE, id="mpirun, sys.exit"),
        pytest.param(run_with_mpirun, PASSES_A_BAD_OPTION, id="mpirun, bad option"),
    ],
)
def test_one_rank_that_raises_ends_the_job(tmp_path, start, script):
    began = time.monotonic()
    outcome = start(tmp_path, 2, script)
    assert outcome.returncode != 0
    assert "weights" in outcome.stderr
    assert time.monotonic() - began < 30  # Not the sleep, nor the deadline.


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("pass", 0),
        ("with pipe: sys.exit()", 0),
        ("MPI.Finalize()", 0),
        ("time.sleep(pipe.rank)", 0),
        ("with pipe: sys.exit(3)", 3),
        ("with pipe:\n if not os.fork(): pipe.close(); os._exit(0)\n os.wait(); pipe.barrier()", 0),
        ("with suppress(allreduce.MismatchError): pipe.allreduce(numpy.ones(pipe.rank))", 0),
        # Rank 0 never looks at its pipeline again, so its fault is not raised.
        (
            "with suppress(Exception): pipe.allreduce(numpy.ones(8) if pipe.rank else None)\n"
            "time.sleep(1)",
            1,
        ),
    ],
    ids=[
        "no close",
        "exit",
        "finalize",
        "late exit",
        "code",
        "fork",
        "handled fault",
        "unseen fault",
    ],
)
def test_exit_codes(tmp_path, body, code):
    script = (
        "import os, sys, time, numpy, allreduce\n"
        "from contextlib import suppress\n"
        "from mpi4py import MPI\n"
        "pipe = allreduce.Pipeline(device='cpu')\n"
        "pipe.allreduce(numpy.ones(8))\n"
    )
    outcome = run_script(tmp_path, 2, script + body)
    assert outcome.returncode == code, outcome.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_every_process(tmp_path, number):
    script = """
        import os, time, numpy, allreduce
        pipe = allreduce.Pipeline(device="cpu")
        os.write(1, f"{os.getpid()}\\n".encode())
        time.sleep(100 * pipe.rank)
        pipe.allreduce(numpy.ones(8))
    """
    command = [*ALLREDUCE, "run", "-n", "2", "--no-mps", write_script(tmp_path, script)]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        pids = [int(job.stdout.readline()) for _ in range(2)]
        job.send_signal(number)
        assert job.wait(5) == 128 + number
    assert becomes_true(lambda: not any(map(birth_of, pids)), 5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "script.py"], "-n"),
        (["run", "-n", "0", "script.py"], "from 1 up"),
        (["run", "-n", "2"], "name the script"),
        (["run", "-n", "2", "missing.py"], "missing.py: No such file"),
        (["run", "-n", "2", "."], "Is a directory"),
        (["walk"], "invalid choice"),
        ([], "COMMAND"),
    ],
)
def test_bad_command_lines_get_one_line(tmp_path, arguments, cause):
    outcome = run([*ALLREDUCE, *arguments], tmp_path)
    (line,) = outcome.stderr.splitlines()
    assert outcome.returncode == 2
    assert cause in line


def test_a_missing_mpi_names_the_extra(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('cannot load MPI library')")
    outcome = run([*ALLREDUCE, "run", "-n", "2", "mpi4py.py"], tmp_path, PYTHONPATH=str(tmp_path))
    (line,) = outcome.stderr.splitlines()
    assert "pip install 'allreduce[mpich]'" in line


@pytest.mark.parametrize(("ranks", "calls"), [(2, []), (3, ["-d|", "|quit -t 5"])])
def test_mps_runs_only_while_ranks_share_a_gpu(tmp_path, monkeypatch, ranks, calls):
    control, log = tmp_path / "nvidia-cuda-mps-control", tmp_path / "log"
    control.write_text('#!/bin/sh\necho "$*|$(cat)" >> "$(dirname "$0")/log"\n')
    control.chmod(0o755)
    log.touch()
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(discovery, "visible_gpus", lambda: ["GPU-a", "GPU-b"])
    monkeypatch.setattr(discovery, "missing_gpu_package", lambda: None)
    with pytest.raises(KeyError), mps.mps_if_sharing(ranks) as variables:
        raise KeyError
    assert log.read_text().splitlines() == calls
    assert variables.get("CUDA_VISIBLE_DEVICES") == ("GPU-a,GPU-b" if calls else None)


def run_example(folder, device, name):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    outcome = run([*ALLREDUCE, "run", "-n", 3, LAUNCH / name], folder, **hidden)
    assert outcome.returncode == 0, outcome.stderr
    return outcome.stdout


def test_the_first_sum(tmp_path, device):
    output = run_example(tmp_path, device, "first_sum.py")
    assert output.count("[6. 6. 6. 6.]") == 3
    assert ("peer" if device == "gpu" else "shared") in output


def test_the_training_loop_learns(tmp_path, device):
    output = run_example(tmp_path, device, "train_data_parallel.py")
    losses = [float(line.split()[-1]) for line in output.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 10
    assert "the same weights" in output
