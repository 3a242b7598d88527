"""Starts the ranks of a job on this machine, and sees it to its end."""

import contextlib
import signal
import subprocess
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from allreduce.bootstrap.world import environment_for_new_job
from allreduce.errors import SetupError
from allreduce.launcher import guard
from allreduce.launcher.mpirun import find_launcher
from allreduce.launcher.mps import mps_if_sharing

_TERMINAL_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)


def run_job(
    ranks: int, python_arguments: Sequence[str], *, mps: bool, seconds: float | None = None
) -> int:
    """Run Python with these arguments on every rank, and return the job's exit code."""
    launcher = find_launcher()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _exit_cleanly)
    with contextlib.ExitStack() as stack:
        variables = stack.enter_context(mps_if_sharing(ranks)) if mps else {}
        try:
            job = subprocess.Popen(
                guard.guarded([*launcher.command(ranks), sys.executable, *python_arguments]),
                env=environment_for_new_job() | launcher.environment() | variables,
                # Launchers handle these even where `nohup` or a script's `&` has them ignored.
                start_new_session=signal.SIG_IGN in map(signal.getsignal, _TERMINAL_SIGNALS),
            )
        except OSError as error:  # As when the arguments, once joined, are too long.
            raise SetupError(f"the ranks cannot be started: {error.strerror}") from None
        try:
            code = job.wait(seconds)
        except subprocess.TimeoutExpired:
            raise SetupError(f"the ranks did not end within {seconds:g} s") from None
        finally:
            job.terminate()
            job.wait()
    return code if code >= 0 else 128 - code


def _exit_cleanly(number: int, frame: FrameType | None) -> NoReturn:
    sys.exit(128 + number)
