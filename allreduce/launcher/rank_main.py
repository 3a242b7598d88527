"""A script that runs the user's script on a rank, and aborts the job if it fails.

Else the rank would wait in MPI's finalisation for peers that are waiting for it.
"""

import json
import os
import runpy
import sys
import threading
import time
import traceback
from pathlib import Path
from types import TracebackType

from mpi4py.run import set_abort_status

_EXIT_SECONDS = 3
_LINGER_SECONDS = 0.1  # If MPI has only just started, the supervisor has yet to see its files.


def main() -> None:
    sys.argv = json.loads(sys.argv[1])
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    sys.excepthook = _show_from_script
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            # Peers may be waiting for this rank to start MPI, and only a started MPI can abort.
            from mpi4py import MPI  # noqa: F401

            set_abort_status(error if isinstance(error, SystemExit | KeyboardInterrupt) else 1)
            # The abort comes at exit, which a thread of the script's could put off for ever.
            timer = threading.Timer(_EXIT_SECONDS, _exit_now)
            timer.daemon = True
            timer.start()
            time.sleep(_LINGER_SECONDS)
        raise


def _exit_now() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)  # Launchers end a job whose rank exits without finalising MPI.


def _show_from_script(
    kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    while frames and frames.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
        frames = frames.tb_next
    # In one write, so that the tracebacks of several ranks do not interleave.
    sys.stderr.write("".join(traceback.format_exception(kind, error, frames)))


if __name__ == "__main__":
    main()
