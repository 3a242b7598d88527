"""A private MPS daemon. Without one, processes that share a GPU take turns of milliseconds."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from allreduce.devices import discovery
from allreduce.errors import SetupError

_CONTROL = "nvidia-cuda-mps-control"
_DEFAULT_PIPES = "/tmp/nvidia-mps"
_SECONDS = 15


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
    with tempfile.TemporaryDirectory(prefix="allreduce-mps-", ignore_cleanup_errors=True) as folder:
        variables = {
            "CUDA_MPS_PIPE_DIRECTORY": folder,
            "CUDA_MPS_LOG_DIRECTORY": folder,
            # By UUID, because a client's indices would count within the daemon's own list.
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        }
        _control(["-d"], "", variables)
        try:
            yield variables
        finally:
            _control([], "quit -t 5\n", variables)


def _control(flags: list[str], commands: str, variables: dict[str, str]) -> None:
    try:
        # The daemon would hold a pipe for its output open. Its own session keeps Ctrl-C from it.
        subprocess.run(
            [_CONTROL, *flags],
            input=commands.encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | variables,
            start_new_session=True,
            timeout=_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError as error:
        raise SetupError(f"MPS failed ({error}); --no-mps runs without it") from None
