"""A script that runs the user's script or module on a rank, and aborts the job if it fails.

Else the rank would wait in MPI's finalisation for peers that are waiting for it. The rank of an
elastic job has no MPI, and just ends. This imports neither NumPy nor PyTorch, which the user's
script may want to configure first.
"""

import atexit
import contextlib
import faulthandler
import json
import os
import runpy
import sys
import threading
import time
import traceback
from pathlib import Path
from types import TracebackType

import _allreduce_torch

_EXIT_SECONDS = 3
_LINGER_SECONDS = 0.1  # If MPI has only just started, the supervisor has yet to see its files.
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PMI_ID")


def main(argv: list[str], is_module: bool, for_torch: bool, is_elastic: bool = False) -> None:
    sys.argv = argv
    sys.excepthook = _show_from_script
    try:
        if for_torch:
            _prepare_for_torch()
        if is_module:
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
        else:
            # Under torchrun `__file__` is absolute. runpy then makes `sys.argv[0]` so too.
            script = str(Path(argv[0]).absolute()) if for_torch else argv[0]
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(script, run_name="__main__")
    except BaseException as error:
        if not is_elastic and (not isinstance(error, SystemExit) or error.code):
            status = error if isinstance(error, SystemExit | KeyboardInterrupt) else 1
            atexit.register(_prepare_abort, status)  # By then the error has been shown.
            # A thread of the script's could put the exit off for ever.
            timer = threading.Timer(_EXIT_SECONDS, _exit_now)
            timer.daemon = True
            timer.start()
        raise


def _prepare_for_torch() -> None:
    rank = next(os.environ[name] for name in _RANKS if name in os.environ)
    os.environ.update(RANK=rank, ROLE_RANK=rank)
    os.environ.setdefault("LOCAL_RANK", rank)  # The user sets it to put all ranks on one GPU.
    if os.getenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":  # `import torch` will not do it.
        _allreduce_torch.load()


def _prepare_abort(status: SystemExit | KeyboardInterrupt | int) -> None:
    """Start MPI, since peers may be waiting for that, and only a started MPI can abort."""
    for stream in (sys.stdout, sys.stderr):
        # The script may have closed or replaced it. Its own error must still end the job.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    # If the peers never start it, that blocks with the GIL held. This timer needs no GIL.
    faulthandler.dump_traceback_later(
        _EXIT_SECONDS, file=os.open(os.devnull, os.O_WRONLY), exit=True
    )
    from mpi4py import MPI, run  # noqa: F401

    faulthandler.cancel_dump_traceback_later()
    run.set_abort_status(status)
    time.sleep(_LINGER_SECONDS)


def _exit_now() -> None:
    _prepare_abort(1)
    os._exit(1)  # Launchers end a job whose rank exits without finalising MPI.


def _show_from_script(
    kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    while frames and frames.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
        frames = frames.tb_next
    # In one write, so that the tracebacks of several ranks do not interleave.
    sys.stderr.write("".join(traceback.format_exception(kind, error, frames)))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
