"""Runs a job's own daemon of MPS, NVIDIA's Multi-Process Service.

Without one, processes that share a GPU take turns of milliseconds.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from allreduce.devices import discovery
from allreduce.errors import SetupError
from allreduce.launcher import supervisor

_CONTROL = "nvidia-cuda-mps-control"
_DEFAULT_PIPES = "/tmp/nvidia-mps"


@contextlib.contextmanager
def mps_if_sharing(ranks: int) -> Iterator[dict[str, str]]:
    """Run a daemon if there are more ranks than GPUs, and yield what the ranks need to find it."""
    gpus = discovery.visible_gpus()
    is_running = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", _DEFAULT_PIPES), "control").exists()
    if not 0 < len(gpus) < ranks or is_running or discovery.missing_gpu_package():
        yield {}
        return
    if shutil.which(_CONTROL) is None:
        print(f"allreduce: {_CONTROL} is missing, so ranks take turns on a GPU", file=sys.stderr)
        yield {}
        return
    # By UUID, because a client's indices would count within the daemon's own list.
    # A MIG slice goes by another prefix, so its name is kept as it was given.
    given = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    variables = {"CUDA_VISIBLE_DEVICES": given if given.startswith("MIG-") else ",".join(gpus)}
    with _daemon(variables) as folder:
        yield variables | dict.fromkeys(supervisor.MPS_FOLDER_VARIABLES, folder)


@contextlib.contextmanager
def _daemon(variables: dict[str, str]) -> Iterator[str]:
    """Run a daemon under a supervisor, and yield its folder."""
    with subprocess.Popen(
        supervisor.mps_command(_CONTROL),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | variables,
        start_new_session=True,  # What interrupts or kills our process group must spare it.
    ) as process:
        assert process.stdout is not None
        assert process.stderr is not None
        try:
            if folder := process.stdout.readline().removesuffix(b"\n"):
                yield os.fsdecode(folder)
        finally:
            process.stdout.close()  # This ends a supervisor that is too young to hear SIGTERM.
            process.terminate()
            process.wait()
        if process.returncode or not folder:
            reason = process.stderr.read().decode(errors="replace").strip()
            raise SetupError(f"MPS failed ({reason}); --no-mps runs without it")
