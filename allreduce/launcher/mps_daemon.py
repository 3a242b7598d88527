"""A script that runs an MPS daemon until it reads a line, or its caller dies.

It prints the daemon's folder once that is up. It imports nothing of the package, to start at once.
"""

import os
import signal
import subprocess
import sys
import tempfile

FOLDER_VARIABLES = ("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY")

_QUIT = "quit -t 2\n"  # After so many seconds it no longer waits for its clients.
_CONTROL_SECONDS = 15


def main() -> None:
    program = sys.argv[1]
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit())
    with tempfile.TemporaryDirectory(prefix="allreduce-mps-", ignore_cleanup_errors=True) as folder:
        os.environ.update(dict.fromkeys(FOLDER_VARIABLES, folder))
        _control([program, "-d"], "")
        try:
            os.write(sys.stdout.fileno(), os.fsencode(folder) + b"\n")
            sys.stdin.readline()
        finally:
            _control([program], _QUIT)


def _control(command: list[str], orders: str) -> None:
    try:
        # The daemon would hold a pipe for its output open.
        subprocess.run(
            command,
            input=orders.encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            timeout=_CONTROL_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
