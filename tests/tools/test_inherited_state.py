"""The commands, test jobs and this suite, started with odd signals or closed standard streams."""

import os
import signal
import subprocess
import sys

import pytest
from support.commands import ALLREDUCE, run, write_script
from support.job import DEADLINE, TESTS

IGNORING = "for each in ({},): signal.signal(each, signal.SIG_IGN)"
IN_BACKGROUND = IGNORING.format("signal.SIGHUP, signal.SIGINT, signal.SIGQUIT")
BLOCKING = "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())"
CLOSING = "os.closerange(0, 3)"


def after(preparations, command):
    code = ["import os, signal, sys", *preparations, "os.execv(sys.argv[1], sys.argv[1:])"]
    return [sys.executable, "-Sc", "\n".join(code), *map(str, command)]


def one_rank(folder, script):
    return [*ALLREDUCE, "run", "-n", 1, "--no-mps", write_script(folder, script)]


def test_the_suite_has_its_signals_however_it_was_started(tmp_path):
    """Each child of a test must die of its signal, and the test itself hear Ctrl-C."""
    script = """
        import signal, subprocess, pytest

        def test_signals():
            for name in ("HUP", "INT", "TERM", "PROF"):
                number = signal.Signals[f"SIG{name}"]
                assert subprocess.run(["sh", "-c", f"kill -{number:d} $$"]).returncode == -number
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
    """
    write_script(tmp_path, script, "test_signals.py")
    ignoring = IGNORING.format("signal.SIGTERM, signal.SIGCHLD")
    command = [sys.executable, "-m", "pytest", "-p", "conftest"]
    command = after([IN_BACKGROUND, ignoring, BLOCKING, "os.close(0)"], command)
    path = os.pathsep.join([str(TESTS), os.getenv("PYTHONPATH", "")])
    outcome = run(command, tmp_path, PYTHONPATH=path)
    assert "1 passed" in outcome.stdout, outcome.stdout + outcome.stderr


@pytest.mark.parametrize(
    "state", [IGNORING.format("signal.SIGCHLD"), CLOSING], ids=["CHLD", "closed"]
)
def test_run_has_the_jobs_exit_code(tmp_path, state):
    command = one_rank(tmp_path, "print('failing'); raise SystemExit(3)")
    assert run(after([state], command), tmp_path).returncode == 3


def test_a_job_outlasts_the_signals_that_its_command_ignores(tmp_path):
    command = one_rank(tmp_path, "import sys; print('up', flush=True); print(input())")
    with subprocess.Popen(
        after([IN_BACKGROUND], command),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as job:
        assert job.stdout.readline() == b"up\n"
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            os.killpg(job.pid, number)
        output, _ = job.communicate(b"still up\n", timeout=DEADLINE)
    assert (job.returncode, output) == (0, b"still up\n")


@pytest.mark.slow
def test_a_test_job_needs_no_signal_or_stream_of_its_callers(tmp_path):
    script = """
        import pathlib, time
        from allreduce.testing import Job, RankError

        def stuck():
            time.sleep(100)

        with Job(1, deadline=2, mps=False) as job:
            job.run(print, "to nobody")
            try:
                job.run(stuck)
            except RankError as error:
                pathlib.Path("error").write_text(str(error))
    """
    command = after([BLOCKING, CLOSING], [sys.executable, write_script(tmp_path, script)])
    assert run(command, tmp_path).returncode == 0
    assert "in stuck" in (tmp_path / "error").read_text()
