"""`allreduce run`, how jobs end, and the scripts in `launch/`."""

import contextlib
import os
import signal
import sys
import time

import pytest
from support.commands import ALLREDUCE, run, run_script, write_script
from support.job import TESTS
from support.marks import slow_except
from support.watched import WatchedJob

from allreduce.launcher.mpirun import find_launcher

LAUNCH = TESTS.parent / "launch"
LAUNCHERS = ["run", "mpirun"]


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


def test_a_script_has_the_name_that_it_was_given(tmp_path):
    script = write_script(tmp_path, "import sys; print(sys.argv[0])")
    outcome = run([*ALLREDUCE, "run", "-n", 1, "--no-mps", script.name], tmp_path)
    assert (outcome.returncode, outcome.stdout) == (0, f"{script.name}\n")


def test_a_module_runs_as_under_python_m(tmp_path):
    (package := tmp_path / "package").mkdir()
    write_script(package, "NAME = 'neighbour'", "neighbour.py")
    module = """
        import os, sys, allreduce
        from .neighbour import NAME
        with allreduce.Pipeline(device="cpu") as pipe:
            if pipe.rank == 0:
                print(__name__, NAME, pipe.size, sys.argv, os.getenv("RANK"))
    """
    arguments = ["-m", "--torch", "-n", "7", ":", "--", ""]
    argv = [str(write_script(package, module, "__main__.py")), *arguments]
    outcome = run([*ALLREDUCE, "run", "-n", 2, "--no-mps", "-m", "package", *arguments], tmp_path)
    assert (outcome.returncode, outcome.stdout) == (0, f"__main__ neighbour 2 {argv} None\n")


# The first argument is the device. Warming up keeps compilation out of the time that is measured.
WITH_A_PIPELINE = """
    import importlib, allreduce
    from mpi4py import MPI
    rank, on_gpu = MPI.COMM_WORLD.rank, sys.argv[1] == "gpu"
    library = importlib.import_module("cupy" if on_gpu else "numpy")

    def open_pipe():
        return allreduce.Pipeline(device=None if on_gpu else "cpu")

    def add(pipe, path="auto"):
        if on_gpu:
            library.cuda.Device(pipe.device).use()
        pipe.allreduce(library.ones(8), path=path)
        pipe.synchronize()

    def warm_pipe(path="auto"):
        pipe = open_pipe()
        add(pipe, path)
        return pipe
"""
FAILS_IN_PIPELINE = """
    with warm_pipe() as pipe:
        report(rank)
        if rank == 1:
            time.sleep(0.1)  # Until its peer waits.
            {}
        add(pipe)
"""


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_rank_that_raises_in_a_pipeline_ends_the_job(tmp_path, launcher, device):
    script = WITH_A_PIPELINE + FAILS_IN_PIPELINE.format("raise KeyError('weights')")
    with WatchedJob(tmp_path, launcher, script, device) as job:
        assert job.exit_code_in_time() != 0
        assert launcher == "mpirun" or not job.leftovers()
    for words in ("Traceback", "script.py", "raise KeyError('weights')", "KeyError: 'weights'"):
        assert words in job.errors


def test_a_rank_that_is_killed_ends_the_job(tmp_path, device):
    script = WITH_A_PIPELINE + FAILS_IN_PIPELINE.format("os.kill(os.getpid(), signal.SIGKILL)")
    with WatchedJob(tmp_path, "mpirun", script, device) as job:
        assert job.exit_code_in_time() != 0


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_rank_that_exits_without_a_word_ends_the_job(tmp_path, launcher, device):
    script = WITH_A_PIPELINE + FAILS_IN_PIPELINE.format("os._exit(0)")
    with WatchedJob(tmp_path, launcher, script, device) as job:
        code = job.exit_code_in_time()  # MPICH's launcher kills the peers at once, and returns 0.
        if launcher == "run":
            assert code != 0 or "without finalising MPI" in job.errors
            assert not job.leftovers()


RAISES_WHILE_OTHERS_SLEEP = """
    pipe = open_pipe()
    report(rank)
    if rank == 1:
        raise KeyError("weights")
    time.sleep(100)
"""
RAISES_BESIDE_A_THREAD = """
    import threading
    from mpi4py import MPI
    threading.Thread(target=time.sleep, args=[100]).start()
    report(MPI.COMM_WORLD.rank)
    if MPI.COMM_WORLD.rank == 1:
        raise KeyError("weights")
"""
RAISES_BESIDE_A_POOL = """
    with open_pipe() as pipe:
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor().submit(time.sleep, 100)
        report(rank)
        if rank == 1:
            raise KeyError("weights")
        pipe.barrier()
"""
EXITS_IN_PIPELINE = """
    with open_pipe():
        report(rank)
        if rank == 1:
            sys.exit("no weights")
        MPI.COMM_WORLD.Barrier()
"""
PASSES_A_BAD_OPTION = """
    report(rank)
    allreduce.Pipeline(device="weights" if rank == 1 else "cpu")
"""
RAISES_WITHOUT_MPI = """
    rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    report(rank)
    if rank == 1:
        raise KeyError("weights")
    {}
"""
RAISES_WITH_OUTPUT_CLOSED = """
    from mpi4py import MPI
    report(MPI.COMM_WORLD.rank)
    if MPI.COMM_WORLD.rank == 1:
        with open(os.devnull, "w") as sys.stdout:
            raise KeyError("weights")
    MPI.COMM_WORLD.Barrier()
"""
JOINS_MPI = "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"
FAILURES = [
    pytest.param("run", RAISES_WITHOUT_MPI.format(JOINS_MPI), id="run, before MPI"),
    pytest.param("run", RAISES_WITHOUT_MPI.format("time.sleep(100)"), id="run, never MPI"),
    pytest.param("run", RAISES_WITH_OUTPUT_CLOSED, id="run, output closed"),
    pytest.param("run", RAISES_BESIDE_A_THREAD, id="run, with a thread"),
    pytest.param("mpirun", WITH_A_PIPELINE + RAISES_WHILE_OTHERS_SLEEP, id="others asleep"),
    pytest.param("mpirun", WITH_A_PIPELINE + RAISES_BESIDE_A_POOL, id="a thread pool"),
    pytest.param("mpirun", WITH_A_PIPELINE + EXITS_IN_PIPELINE, id="sys.exit"),
    pytest.param("mpirun", WITH_A_PIPELINE + PASSES_A_BAD_OPTION, id="bad option"),
]


@pytest.mark.parametrize(
    ("launcher", "script"), slow_except(FAILURES, "run, before MPI", "others asleep")
)
def test_a_rank_that_fails_elsewhere_ends_the_job(tmp_path, launcher, script):
    with WatchedJob(tmp_path, launcher, script, "cpu") as job:
        assert job.exit_code_in_time() != 0
    assert "weights" in job.errors


def test_a_first_pipeline_may_be_made_after_the_main_thread_has_ended(tmp_path):
    script = """
        import time, allreduce
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor().submit(
            lambda: (time.sleep(0.1), print(allreduce.LocalPipeline(["cpu"]).close()))
        )
    """
    assert run([sys.executable, write_script(tmp_path, script)], tmp_path).stdout == "None\n"


def test_a_launcher_that_mpi_did_not_join_sums_nothing(tmp_path):
    script = """
        import os, allreduce
        for name in list(os.environ):  # How MPI would reach the launcher.
            if name.startswith(("PMI_FD", "PMI_PORT", "PMIX_")):
                del os.environ[name]
        allreduce.Pipeline(device="cpu")
        print("alone")
    """
    launcher = find_launcher()
    command = [*launcher.command(2), sys.executable, write_script(tmp_path, script)]
    outcome = run(command, tmp_path, **launcher.environment())
    assert outcome.returncode != 0
    assert "alone" not in outcome.stdout
    assert "did not join them" in outcome.stderr


ENDINGS = [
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
]


@pytest.mark.parametrize(
    ("body", "code"),
    slow_except(ENDINGS, "pass", "with pipe: sys.exit(3)"),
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


# Rank 1 is deaf to Ctrl-C, so under a plain launcher only the rank that waits can end the job.
WAITS_IN_VAIN = """
    {}
    if rank == 1:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    report(rank)
    time.sleep(100 * rank)
    {}
"""
WAITS = {
    "kernel": ("pipe = warm_pipe('oneshot')", "with pipe: add(pipe, 'oneshot')"),
    "barrier": ("pipe = warm_pipe()", "pipe.barrier()"),
    "mpi path": ("pipe = warm_pipe('mpi')", "with pipe: add(pipe, 'mpi')"),
    "set-up": ("", "open_pipe()"),
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("wait", slow_except(WAITS, "kernel"))
def test_ctrl_c_during_a_wait_ends_every_process(tmp_path, launcher, wait, device):
    script = WITH_A_PIPELINE + WAITS_IN_VAIN.format(*WAITS[wait])
    with WatchedJob(tmp_path, launcher, script, device) as job:
        time.sleep(0.1)  # Until rank 0 waits.
        job.signal_group(signal.SIGINT)
        code = job.exit_code_in_time()
        if launcher == "run":
            assert (code, job.leftovers()) == (128 + signal.SIGINT, [])
        else:  # Open MPI's launcher passes Ctrl-C on as SIGTERM.
            assert "KeyboardInterrupt" in job.errors or find_launcher().is_open_mpi


STUBBORN = """
    from mpi4py import MPI
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    report(MPI.COMM_WORLD.rank)
    time.sleep(100)
"""


@pytest.mark.slow
def test_no_stopped_or_deaf_rank_outlives_the_command(tmp_path):
    endings = [
        (WatchedJob.signal_group, signal.SIGINT, 128 + signal.SIGINT),
        (WatchedJob.signal_command, signal.SIGTERM, 128 + signal.SIGTERM),
        (WatchedJob.signal_command, signal.SIGKILL, -signal.SIGKILL),
        (WatchedJob.signal_group, signal.SIGKILL, -signal.SIGKILL),
    ]
    with contextlib.ExitStack() as stack:  # Side by side, since each takes its grace period.
        jobs = []
        for index in range(len(endings) + 1):
            (folder := tmp_path / str(index)).mkdir()
            jobs.append(stack.enter_context(WatchedJob(folder, "run", STUBBORN)))
        bystander = jobs.pop()  # It began while the others ran, and its files are not theirs.
        for job, (send, number, _) in zip(jobs, endings, strict=True):
            os.kill(job.pids[1], signal.SIGSTOP)
            send(job, number)
        assert [job.exit_code_in_time() for job in jobs] == [code for _, _, code in endings]
        assert not any(job.leftovers() for job in jobs)
        assert set(bystander.leftovers()) == bystander.mpi_files
        assert set(bystander.pids) <= set(bystander.survivors())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "script.py"], "-n"),
        (["run", "-n", "0", "script.py"], "from 1 up"),
        (["run", "-n", "2"], "name the script"),
        (["run", "-n", "2", "missing.py"], "missing.py: No such file"),
        (["run", "-n", "2", "."], "Is a directory"),
        (["run", "-n", "2", "-m"], "name the module"),
        (["run", "-n", "2", "-m", "missing.train"], "no module 'missing.train'"),
        (["run", "-n", "2", "-m", "./train.py"], "no module './train.py'"),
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
    path = os.pathsep.join([str(tmp_path), *sys.path])
    outcome = run([*ALLREDUCE, "run", "-n", "2", "mpi4py.py"], tmp_path, PYTHONPATH=path)
    (line,) = outcome.stderr.splitlines()
    assert "pip install 'allreduce[mpich]'" in line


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


def test_the_conjugate_gradient_solver_agrees_with_numpy(tmp_path, device):
    output = run_example(tmp_path, device, "conjugate_gradient.py")
    assert "rows of each rank: [167, 167, 166]" in output
    assert float(output.split("largest difference from np.linalg.solve:")[1]) < 1e-9


def test_the_readmes_first_example_needs_no_gpu(tmp_path):
    readme = (TESTS.parent / "README.md").read_text(encoding="utf-8")
    example = readme.split("```python")[1].partition("```")[0]
    outcome = run_script(tmp_path, 4, example)
    assert outcome.stdout.count("[10. 10. 10. 10.]") == 4, outcome.stderr
